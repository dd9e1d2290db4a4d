//! Our spans in ONNX Runtime's profile. It says on which thread each of its own events runs, and ours go there.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

use crate::memory::lock;

/// ONNX Runtime keeps as many of its own.
const MOST_SPANS: usize = 1_000_000;

pub struct Span {
    pub name: &'static str,
    pub start: Instant,
    pub end: Instant,
    /// An object.
    pub details: serde_json::Value,
}

pub type Spans = Mutex<Vec<Span>>;

thread_local! {
    /// ONNX Runtime's open events, each with the profile that it is for.
    static OPEN: RefCell<Vec<(u64, Weak<Spans>)>> = const { RefCell::new(Vec::new()) };
}

pub fn enter(event: u64, spans: &Arc<Spans>) {
    OPEN.with_borrow_mut(|open| {
        // An event that fails is never closed.
        open.retain(|it| it.1.strong_count() > 0);
        open.push((event, Arc::downgrade(spans)));
    });
}

pub fn leave(event: u64, spans: &Arc<Spans>) {
    OPEN.with_borrow_mut(|open| {
        let is_this_profile = |it: &Weak<Spans>| it.as_ptr() == Arc::as_ptr(spans);
        if let Some(place) = open.iter().rposition(|it| it.0 == event && is_this_profile(&it.1)) {
            let later = open.split_off(place);
            open.extend(later.into_iter().filter(|it| !is_this_profile(&it.1)));
        }
    });
}

pub fn add(name: &'static str, start: Instant, end: Instant, details: impl Fn() -> serde_json::Value) {
    OPEN.with_borrow(|open| {
        let is_first = |(place, it): &(usize, &(u64, Weak<Spans>))| {
            open[..*place].iter().all(|other| !other.1.ptr_eq(&it.1))
        };
        for spans in open.iter().enumerate().filter(is_first).filter_map(|(_, it)| it.1.upgrade()) {
            let mut spans = lock(&spans);
            if spans.len() < MOST_SPANS {
                spans.push(Span { name, start, end, details: details() });
            }
        }
    });
}

pub fn timed<T>(name: &'static str, work: impl FnOnce() -> T) -> T {
    let (start, result) = (Instant::now(), work());
    add(name, start, Instant::now(), || serde_json::json!({}));
    result
}
