//! Counts evaluations and their primitives, which say what a run costs without timing it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};

use serde_json::{Value, json};

use super::call::{ArrayList, check};
use super::sys;
use crate::error::Result;

/// How often one evaluation runs each primitive.
type Census = BTreeMap<String, usize>;

unsafe extern "C" {
    fn ort_mlx_visit_primitives(
        outputs: *const c_void,
        visit: unsafe extern "C" fn(*mut c_void, *const c_char),
        payload: *mut c_void,
    ) -> c_int;
}

thread_local! {
    static TAKEN: RefCell<Option<Vec<Value>>> = const { RefCell::new(None) };
}

/// Also returns an event for each evaluation in `work` that had anything to do, and for each wait.
pub(super) fn taking<T>(work: impl FnOnce() -> T) -> (T, Vec<Value>) {
    TAKEN.set(Some(Vec::new()));
    (work(), TAKEN.take().unwrap_or_default())
}

pub(super) fn count(outputs: &ArrayList, waits: bool) -> Result<()> {
    unsafe extern "C" fn add(census: *mut c_void, name: *const c_char) {
        // SAFETY: these are the census below and a C string of a live primitive.
        let (census, name) = unsafe { (&mut *census.cast::<Census>(), CStr::from_ptr(name)) };
        *census.entry(name.to_string_lossy().into()).or_default() += 1;
    }
    TAKEN.with_borrow_mut(|taken| {
        let Some(taken) = taken.as_mut() else { return Ok(()) };
        let mut census = Census::new();
        // SAFETY: the list is live, and the census outlives the call.
        check(unsafe { ort_mlx_visit_primitives(outputs.context()?, add, (&raw mut census).cast()) })?;
        taken.extend((!census.is_empty()).then(|| json!({ "event": "evaluation", "primitives": census })));
        // SAFETY: the list is live.
        let has_arrays = unsafe { sys::mlx_vector_array_size(outputs.0) } > 0;
        taken.extend((waits && has_arrays).then(|| json!({ "event": "wait" })));
        Ok(())
    })
}
