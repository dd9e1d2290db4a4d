//! Remembers a stage's recent signatures, and the compiled graphs of those that repeated.

use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard, PoisonError};

use lru::LruCache;

use super::signature::Signature;
use super::stage::Traced;
use crate::mlx::Compiled;

/// A compiled graph holds no activations, but it does hold a node for each operation.
const SIGNATURES: NonZeroUsize = NonZeroUsize::new(32).unwrap();

pub enum Entry {
    SeenOnce,
    Compiled(Compiled, Traced),
    /// Its compiled graph failed where the plain one worked.
    NeverCompile,
}

pub struct StageCache(Mutex<LruCache<Signature, Entry>>);

impl StageCache {
    pub fn new() -> Self {
        Self(Mutex::new(LruCache::new(SIGNATURES)))
    }

    /// Only the MLX thread locks, so this never waits.
    pub fn lock(&self) -> MutexGuard<'_, LruCache<Signature, Entry>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
