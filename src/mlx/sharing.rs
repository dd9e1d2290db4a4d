//! Lets the caller have a result's buffer as its own memory, to keep and to write to.

use std::ffi::c_void;

use super::Array;
use crate::error::{Error, Result};

unsafe extern "C" {
    fn ort_mlx_is_sole_holder(array: *const c_void) -> bool;
}

/// A smaller result costs less to copy than to wait for the device to let go of it.
const LEAST_BYTES: usize = 256 << 10;

impl Array {
    /// The CPU provider's 8-bit kernels for Arm read past an input's end, and MLX's buffers leave no room there.
    pub fn is_worth_sharing(&self) -> bool {
        self.byte_size() >= LEAST_BYTES && self.dtype().size() > 1
    }

    /// Returns the address of the elements, which must be exposed. They are copied first if a write could reach
    /// another array, such as a weight or a second output, or if they would keep a much larger buffer alive.
    pub fn make_writable(&mut self) -> Result<*mut u8> {
        let hidden = || Error::Internal("an array was shared before it was readable".into());
        // SAFETY: the handle is live.
        let is_alone = self.is_only_handle() && unsafe { ort_mlx_is_sole_holder(self.raw().ctx) };
        if !(is_alone && self.placement().is_some_and(|it| it.buffer_size < 2 * self.byte_size())) {
            let copy = Self::upload(&self.view().ok_or_else(hidden)?)?;
            copy.find_data()?;
            *self = copy;
        }
        self.exposed_address().ok_or_else(hidden)
    }
}
