//! Remembers a stretch's recent signatures, and decides from them how much work a graph is worth.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lru::LruCache;

use super::signature::{Outline, Signature};
use crate::lowering::Check;
use crate::mlx::Tape;

/// A tape holds no activations, but it does hold a node for each operation. So a plan keeps as many
/// signatures as make about this many steps.
const KEPT_STEPS: usize = 1 << 17;
/// An unrolled layer makes many operations of one step, so the tapes' real size has a limit too.
const KEPT_BYTES: usize = 64 << 20;
/// The time that MLX takes to compile a graph grows with the square of its operations.
const MOST_OPERATIONS: usize = 1 << 16;
const FEWEST_SIGNATURES: usize = 32;
const MOST_SIGNATURES: usize = 1024;
/// Once this many signatures have come back after others, new ones are expected to.
const TELLING_RETURNS: usize = 8;
/// Compiling takes about twice as long as recording, which a rare signature does not earn back.
const REPLAYS_BEFORE_COMPILING: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Built,
    /// Onto a tape, as it is.
    Recorded,
    /// Onto a tape, after MLX has simplified and fused it.
    Compiled,
    Replayed,
}

/// What tracing learns besides the arrays. It holds for every run with the same signature.
#[derive(Default)]
pub struct Traced {
    pub outputs: Vec<Outline>,
    pub checks: Vec<(Arc<str>, Check)>,
}

enum Entry {
    Seen,
    /// With how often it was replayed.
    Recorded(Tape, Traced, usize),
    Compiled(Tape, Traced),
    /// It is too large, or its tape failed where the plain graph worked.
    NeverCompile,
}

impl Entry {
    fn bytes(&self) -> usize {
        match self {
            Self::Recorded(tape, ..) | Self::Compiled(tape, _) => tape.graph_bytes(),
            Self::Seen | Self::NeverCompile => 0,
        }
    }
}

pub struct History(Mutex<Known>);

pub struct Known {
    entries: LruCache<Signature, Entry>,
    /// How many came a second time with others in between.
    returns: usize,
    /// Tapes have been dropped for their size.
    is_full: bool,
}

impl History {
    /// For a stretch of a plan with that many steps.
    pub fn new(plan_steps: usize) -> Self {
        let capacity = (KEPT_STEPS / plan_steps.max(1)).clamp(FEWEST_SIGNATURES, MOST_SIGNATURES);
        let mut entries = LruCache::unbounded();
        entries.resize(NonZeroUsize::new(capacity).expect("a positive capacity"));
        Self(Mutex::new(Known { entries, returns: 0, is_full: false }))
    }

    /// Only the MLX thread locks, so this never waits.
    pub fn lock(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn clear(&self) {
        let mut known = self.lock();
        known.entries.clear();
        (known.returns, known.is_full) = (0, false);
    }

    pub fn never_compile_latest(&self) {
        if let Some((_, entry)) = self.lock().entries.iter_mut().next() {
            *entry = Entry::NeverCompile;
        }
    }
}

impl Known {
    /// Makes the signature the latest, and says how its graph is to be made.
    pub fn visit(&mut self, signature: &Signature, always_compiles: bool, in_decoder: bool) -> Way {
        let is_due =
            always_compiles || self.entries.iter().next().is_some_and(|latest| latest.0 == signature);
        let Some(entry) = self.entries.get_mut(signature) else {
            let expects_repeats = self.returns >= TELLING_RETURNS
                && !self.is_full
                && self.entries.len() < self.entries.cap().get();
            self.entries.put(signature.clone(), Entry::Seen);
            return match (is_due, expects_repeats) {
                (true, _) => Way::Compiled,
                (_, true) => Way::Recorded,
                _ => Way::Built,
            };
        };
        match entry {
            Entry::Compiled(..) => Way::Replayed,
            Entry::NeverCompile => Way::Built,
            _ if is_due => Way::Compiled,
            // A decoder's lengths come round again in its next generation, which is no reason to keep each.
            Entry::Seen if in_decoder || self.is_full => Way::Built,
            Entry::Seen => {
                self.returns += 1;
                Way::Recorded
            }
            Entry::Recorded(.., REPLAYS_BEFORE_COMPILING..) => Way::Compiled,
            Entry::Recorded(.., replays) => {
                *replays += 1;
                Way::Replayed
            }
        }
    }

    pub fn latest_tape(&self) -> Option<(&Tape, &Traced)> {
        match self.entries.iter().next()?.1 {
            Entry::Recorded(tape, traced, _) | Entry::Compiled(tape, traced) => Some((tape, traced)),
            Entry::Seen | Entry::NeverCompile => None,
        }
    }

    pub fn keep(&mut self, signature: Signature, way: Way, tape: Tape, traced: Traced) {
        let entry = match way {
            Way::Recorded => Entry::Recorded(tape, traced, 0),
            _ => Entry::Compiled(tape, traced),
        };
        self.entries.put(signature, entry);
        let mut bytes: usize = self.entries.iter().map(|it| it.1.bytes()).sum();
        for (_, older) in self.entries.iter_mut().skip(1).rev() {
            if bytes > KEPT_BYTES && older.bytes() > 0 {
                bytes -= std::mem::replace(older, Entry::Seen).bytes();
                self.is_full = true;
            }
        }
    }

    /// For the latest signature, whose graph was built directly.
    pub fn note_size(&mut self, operations: usize) {
        if let Some((_, entry)) = self.entries.iter_mut().next().filter(|_| operations > MOST_OPERATIONS) {
            *entry = Entry::NeverCompile;
        }
    }
}
