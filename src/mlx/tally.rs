//! Counts what goes into the graph that is being built, where a user or a test wants to know which path it took.

use std::cell::Cell;

#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Tally {
    pub attention_fused_on_metal: usize,
    pub attention_unfused_on_metal: usize,
    pub attention_in_half_precision: usize,
    /// Of our own kernels.
    pub launches: usize,
}

thread_local! {
    static OPEN: Cell<Tally> = Cell::default();
    static OPERATIONS: Cell<usize> = Cell::default();
}

pub(super) fn count_operation() {
    OPERATIONS.set(OPERATIONS.get() + 1);
}

/// On this thread, ever.
pub fn operations_built() -> usize {
    OPERATIONS.get()
}

pub(super) fn count(change: impl FnOnce(&mut Tally)) {
    let mut tally = OPEN.get();
    change(&mut tally);
    OPEN.set(tally);
}

/// What `work` builds is counted for it alone.
pub fn tallied<T>(work: impl FnOnce() -> T) -> (T, Tally) {
    let outer = OPEN.take();
    (work(), OPEN.replace(outer))
}
