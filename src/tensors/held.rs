//! Outputs that callers hold in MLX's own buffers, found by address.
//!
//! There is one table for the process, since an output outlives its session and may be fed to any other.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::{count_copy, mirrors};
use crate::error::Result;
use crate::ir::TensorView;
use crate::memory::{self, lock};
use crate::mlx::{Array, Loan};

/// Held outputs cannot be taken back, so they get one part in this many of the budget. Later ones are copied.
const BUDGET_SHARE: usize = 8;

/// Counts the bytes that callers hold of one partition's outputs.
#[derive(Clone, Default)]
pub struct Holdings(Arc<AtomicUsize>);

struct Entry {
    array: Array,
    holdings: Holdings,
}

static TABLE: Mutex<BTreeMap<usize, Entry>> = Mutex::new(BTreeMap::new());
static ALL_BYTES: AtomicUsize = AtomicUsize::new(0);
/// The process that filled the table, or 0.
static PROCESS: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// ONNX Runtime allocates an output on the thread that asks for it.
    static OFFER: Cell<Option<Entry>> = const { Cell::new(None) };
}

impl Holdings {
    pub fn bytes(&self) -> usize {
        self.0.load(Relaxed)
    }

    /// Calls `ask`, during which ONNX Runtime may take the array's buffer as the output. Returns the array if not.
    pub fn offer<T>(&self, array: Array, ask: impl FnOnce() -> Result<T>) -> Result<(T, Option<Array>)> {
        if !array.is_worth_sharing()
            || ALL_BYTES.load(Relaxed) + array.byte_size() > memory::budget()?.usable() / BUDGET_SHARE
        {
            return Ok((ask()?, Some(array)));
        }
        OFFER.set(Some(Entry { array, holdings: self.clone() }));
        let answer = ask();
        let refused = OFFER.take().map(|entry| entry.array);
        Ok((answer?, refused))
    }
}

/// For the allocator: the memory of the array on offer, if it has that size. It lives until `release`.
pub fn accept(bytes: usize) -> Option<*mut u8> {
    let mut entry = OFFER.try_with(Cell::take).ok()??;
    let computed_at = entry.array.exposed_address();
    let memory = (entry.array.byte_size() == bytes).then(|| entry.array.make_writable().ok()).flatten();
    let Some(memory) = memory else {
        OFFER.set(Some(entry));
        return None;
    };
    if computed_at != Some(memory) {
        count_copy(bytes);
    }
    entry.holdings.0.fetch_add(bytes, Relaxed);
    ALL_BYTES.fetch_add(bytes, Relaxed);
    PROCESS.store(std::process::id(), Relaxed);
    lock(&TABLE).insert(memory.addr(), entry);
    Some(memory)
}

/// For the allocator. Returns false if the memory did not come from `accept`, and is the allocator's to free.
pub fn release(address: usize) -> bool {
    match PROCESS.load(Relaxed) {
        0 => return false,
        // A forked child may have inherited the table's lock, and must not touch MLX.
        process if process != std::process::id() => return true,
        _ => {}
    }
    let Some(Entry { array, holdings }) = lock(&TABLE).remove(&address) else { return false };
    holdings.0.fetch_sub(array.byte_size(), Relaxed);
    ALL_BYTES.fetch_sub(array.byte_size(), Relaxed);
    mirrors::forget(&(address..address + array.byte_size()));
    true
}

/// An earlier output that is fed back whole is read where it lies, with whatever the caller wrote to it.
pub fn borrow<'a>(tensor: &'a TensorView) -> Option<Loan<'a>> {
    let array = lock(&TABLE).get(&tensor.bytes().as_ptr().addr())?.array.clone();
    Loan::of(array, tensor)
}
