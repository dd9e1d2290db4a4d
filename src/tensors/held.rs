//! Outputs that callers hold in the memory that they were computed in, found by address.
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
/// A smaller one would keep its session's whole arena alive for little gain.
const LEAST_FOREIGN_BYTES: usize = 64 << 10;

/// Counts the bytes that callers hold of one partition's outputs.
#[derive(Clone, Default)]
pub struct Holdings(Arc<AtomicUsize>);

/// A result that the CPU provider computed, and that nothing else refers to.
pub trait Foreign: Send + 'static {
    fn tensor(&self) -> Result<TensorView<'_>>;
}

pub enum Memory {
    Mlx(Array),
    Foreign(Box<dyn Foreign>),
}

impl Memory {
    /// `None` if it is better copied.
    fn bytes_to_share(&self) -> Option<usize> {
        match self {
            Self::Mlx(array) => array.is_worth_sharing().then(|| array.byte_size()),
            Self::Foreign(it) => {
                Some(it.tensor().ok()?.bytes().len()).filter(|&bytes| bytes >= LEAST_FOREIGN_BYTES)
            }
        }
    }

    fn make_writable(&mut self) -> Result<*mut u8> {
        match self {
            Self::Foreign(it) => Ok(it.tensor()?.bytes().as_ptr().cast_mut()),
            Self::Mlx(array) => {
                let (computed_at, address) = (array.exposed_address(), array.make_writable()?);
                if computed_at != Some(address) {
                    count_copy(array.byte_size());
                }
                Ok(address)
            }
        }
    }
}

struct Entry {
    memory: Memory,
    bytes: usize,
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

    /// Calls `ask`, during which ONNX Runtime may take the memory as the output. Returns it if not.
    pub fn offer<T>(&self, memory: Memory, ask: impl FnOnce() -> Result<T>) -> Result<(T, Option<Memory>)> {
        let Some(bytes) = memory.bytes_to_share() else { return Ok((ask()?, Some(memory))) };
        if ALL_BYTES.load(Relaxed) + bytes > memory::budget()?.usable() / BUDGET_SHARE {
            return Ok((ask()?, Some(memory)));
        }
        OFFER.set(Some(Entry { memory, bytes, holdings: self.clone() }));
        let answer = ask();
        let refused = OFFER.take().map(|entry| entry.memory);
        Ok((answer?, refused))
    }
}

/// For the allocator: the memory on offer, if it has that size. It lives until `release`.
pub fn accept(bytes: usize) -> Option<*mut u8> {
    let mut entry = OFFER.try_with(Cell::take).ok()??;
    let Some(memory) = (entry.bytes == bytes).then(|| entry.memory.make_writable().ok()).flatten() else {
        OFFER.set(Some(entry));
        return None;
    };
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
    let Some(entry) = lock(&TABLE).remove(&address) else { return false };
    entry.holdings.0.fetch_sub(entry.bytes, Relaxed);
    ALL_BYTES.fetch_sub(entry.bytes, Relaxed);
    mirrors::forget(&(address..address + entry.bytes));
    true
}

/// An earlier output that is fed back whole is read where it lies, with whatever the caller wrote to it.
pub fn borrow<'a>(tensor: &'a TensorView) -> Option<Loan<'a>> {
    match &lock(&TABLE).get(&tensor.bytes().as_ptr().addr())?.memory {
        Memory::Mlx(array) => Loan::of(array.clone(), tensor),
        Memory::Foreign(_) => None,
    }
}
