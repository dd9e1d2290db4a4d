//! MLX's pool of freed buffers, which is one for the process.

use super::call::check;
use super::sys;
use super::thread::on_thread;
use crate::error::Result;

/// MLX reuses a freed buffer only for nearly the same size, so growing shapes would fill all memory.
pub(super) fn limit_spare_memory(bytes: usize) -> Result<()> {
    // SAFETY: the out-parameter outlives the call.
    check(unsafe { sys::mlx_set_cache_limit(&mut 0, bytes) })
}

/// Gives freed buffers back to the system, and returns the bytes that are still in use.
pub fn release_spare_memory() -> Result<usize> {
    on_thread(|| {
        let mut in_use = 0;
        // SAFETY: the out-parameter outlives the call.
        unsafe {
            check(sys::mlx_clear_cache())?;
            check(sys::mlx_get_active_memory(&mut in_use))?;
        }
        Ok(in_use)
    })
}
