//! Keeps resident weights wired. macOS 15 otherwise pages a large model in and out on every token.
//!
//! MLX takes only a limit, and wires whichever buffers fit under it. So the limit is the size of the weights,
//! and it is set anew before a run, when there is little else.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use crate::error::Result;
use crate::{mlx, report};

/// Metal rounds each buffer up to whole pages.
const ROUNDING: usize = 16 << 20;

static RESIDENT: AtomicUsize = AtomicUsize::new(0);
static CHANGED: AtomicBool = AtomicBool::new(false);

pub(super) fn weights_arrived(bytes: usize) {
    RESIDENT.fetch_add(bytes, Relaxed);
    CHANGED.store(true, Relaxed);
}

/// Their share must not pass to working memory.
pub(super) fn weights_left(bytes: usize) {
    RESIDENT.fetch_sub(bytes, Relaxed);
    CHANGED.store(true, Relaxed);
    // It fails only in a forked child, which has nothing wired.
    let _ = set_limit(false);
}

pub(super) fn before_run() -> Result<()> {
    if !CHANGED.swap(false, Relaxed) {
        return Ok(());
    }
    mlx::release_spare_memory()?;
    set_limit(true)
}

fn set_limit(choose_anew: bool) -> Result<()> {
    // Wiring all of the recommended working set has frozen Macs.
    let recommended = super::settings()?.default_total;
    let most = recommended - super::default_reserve(recommended);
    let limit = || match RESIDENT.load(Relaxed) {
        0 => 0,
        weights => (weights + ROUNDING).min(most),
    };
    let bytes = mlx::limit_wired_memory(choose_anew, limit)?;
    report::add(|| serde_json::json!({ "event": "wired", "bytes": bytes }));
    Ok(())
}
