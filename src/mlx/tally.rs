//! Counts what goes into the graph that is being built, where a user or a test wants to know which path it took.

use std::cell::Cell;

#[derive(Clone, Copy, Default, serde::Serialize)]
pub struct Tally {
    pub attention_fused_on_metal: usize,
    pub attention_unfused_on_metal: usize,
    pub attention_in_half_precision: usize,
    /// Of our own kernels.
    pub launches: usize,
    #[serde(skip)]
    pub operations: usize,
    #[serde(skip)]
    pub work: Work,
}

/// What it takes to compute a graph, beyond one pass over each step's elements.
#[derive(Clone, Copy, Default)]
pub struct Work {
    pub elements: i64,
    pub multiplications: i64,
    /// The elements of products' second factors, reading which bounds a product of few rows.
    pub weights: i64,
    /// Steps inside a kernel that must follow each other.
    pub turns: i64,
    pub weights_on_one_core: i64,
}

impl std::ops::AddAssign for Work {
    fn add_assign(&mut self, other: Self) {
        self.elements += other.elements;
        self.multiplications += other.multiplications;
        self.weights += other.weights;
        self.turns += other.turns;
        self.weights_on_one_core += other.weights_on_one_core;
    }
}

pub fn count_work(work: Work) {
    count(|it| it.work += work);
}

/// Of a product whose results are each a sum of that many terms.
pub(super) fn count_product(result: &[i64], terms: i64, weights: i64) {
    // Far more than any machine can do, and far from overflowing when summed.
    const MOST: i64 = 1 << 44;
    let multiplications = result.iter().fold(terms, |so_far, &dim| so_far.saturating_mul(dim)).min(MOST);
    count_work(Work { multiplications, weights, ..Work::default() });
}

pub fn count_elements(elements: i64) {
    count_work(Work { elements, ..Work::default() });
}

thread_local! {
    static OPEN: Cell<Tally> = Cell::default();
}

/// Within the innermost `tallied`.
pub fn operations_built() -> usize {
    OPEN.get().operations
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
