//! Device copies of the caches that callers keep in shared buffers, found by the buffer's address.
//!
//! There is one table for the process, since any session's output may overwrite any mirrored buffer.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::lowering::{CallerCache, Growth};
use crate::mlx::Array;

/// How many generators of one session can take turns without reading their caches back.
const BUFFERS_FOR_EACH_CACHE: usize = 8;

/// Of one layer's two buffers.
pub struct Mirror {
    pub of: [CallerCache; 2],
    /// Evaluated. It may be shorter than the buffer, or longer.
    pub rows: Array,
    /// For each sequence, how many rows equal the buffer's.
    pub valid: Vec<i64>,
    /// Whether all later rows are zero.
    pub clean: bool,
}

impl Mirror {
    /// A ragged batch attends past its shorter sequences' ends with a weight of 0, which a stale NaN survives.
    pub fn serves(&self, pasts: [&CallerCache; 2], growth: &Growth) -> bool {
        self.of.each_ref() == pasts
            && growth.held.iter().zip(&self.valid).all(|(held, valid)| held <= valid)
            && (!growth.is_ragged() || self.stays_clean(growth))
    }

    pub fn stays_clean(&self, growth: &Growth) -> bool {
        self.clean && growth.held.iter().zip(&self.valid).all(|(held, &valid)| held + growth.added >= valid)
    }
}

struct Entry {
    /// Shared with the other buffer's entry, and of no use once that is gone.
    mirror: Arc<Mirror>,
    /// 0 for the keys and 1 for the values.
    side: usize,
    end: usize,
    owner: u64,
    last_run: u64,
}

impl Entry {
    fn bytes(&self) -> usize {
        self.mirror.rows.byte_size() / Arc::strong_count(&self.mirror)
    }
}

/// By first address. No two overlap.
static TABLE: Mutex<BTreeMap<usize, Entry>> = Mutex::new(BTreeMap::new());

fn table() -> MutexGuard<'static, BTreeMap<usize, Entry>> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn tick() -> u64 {
    static CLOCK: AtomicU64 = AtomicU64::new(0);
    CLOCK.fetch_add(1, Ordering::Relaxed)
}

pub fn addresses(bytes: &[u8]) -> Range<usize> {
    bytes.as_ptr().addr()..bytes.as_ptr().addr() + bytes.len()
}

/// To be called for all memory of the caller's that we write.
pub fn forget(written: &Range<usize>) {
    let mut table = table();
    while let Some((&start, _)) = table.range(..written.end).next_back().filter(|it| it.1.end > written.start)
    {
        table.remove(&start);
    }
}

/// One program's mirrors, which go when it does.
pub struct Mirrors {
    owner: u64,
    most: usize,
}

impl Mirrors {
    pub fn new(caches: usize) -> Self {
        Self { owner: tick(), most: caches * BUFFERS_FOR_EACH_CACHE }
    }

    pub fn bytes(&self) -> usize {
        table().values().filter(|entry| entry.owner == self.owner).map(Entry::bytes).sum()
    }

    pub fn clear(&self) {
        table().retain(|_, entry| entry.owner != self.owner);
    }

    /// The run becomes the only holder, so MLX can write to it in place, and a failed run leaves none behind.
    pub fn take(&self, buffers: [&[u8]; 2]) -> Option<Mirror> {
        let mut table = table();
        let [keys, values] = buffers.map(|buffer| table.remove(&addresses(buffer).start));
        let (keys, values) = keys.zip(values).filter(|(keys, _)| keys.owner == self.owner)?;
        let are_one = Arc::ptr_eq(&keys.mirror, &values.mirror) && keys.side < values.side;
        drop(values);
        Arc::into_inner(keys.mirror).filter(|_| are_one)
    }

    /// Keeps one run's mirrors, whatever their size, and drops the least recently used ones until all
    /// programs' together fit the budget.
    pub fn keep(&self, mirrors: Vec<([Range<usize>; 2], Mirror)>, budget: usize) {
        if mirrors.is_empty() {
            return;
        }
        let (mut table, now) = (table(), tick());
        for (buffers, mirror) in mirrors {
            let mirror = Arc::new(mirror);
            for (side, Range { start, end }) in buffers.into_iter().enumerate() {
                table.insert(
                    start,
                    Entry { mirror: mirror.clone(), side, end, owner: self.owner, last_run: now },
                );
            }
        }
        loop {
            let too_large = table.values().map(Entry::bytes).sum::<usize>() > budget;
            let too_many = table.values().filter(|entry| entry.owner == self.owner).count() > self.most;
            let can_go = |entry: &&Entry| {
                entry.last_run != now && (too_large || (too_many && entry.owner == self.owner))
            };
            let Some(oldest) = table.values().filter(can_go).map(|entry| entry.last_run).min() else {
                return;
            };
            table.retain(|_, entry| entry.last_run != oldest);
        }
    }
}

impl Drop for Mirrors {
    fn drop(&mut self) {
        self.clear();
    }
}
