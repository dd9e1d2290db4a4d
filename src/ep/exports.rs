//! C functions of our own, which the Python package calls.

use std::ffi::{c_char, c_int};

use crate::error::catch_panic;
use crate::mlx::{self, Device};

/// Writes what `device=auto` runs on and returns 0, or writes an error and returns 1. The text is cut to fit.
///
/// # Safety
/// `text` must have room for `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ort_mlx_describe_device(text: *mut c_char, capacity: usize) -> c_int {
    let result =
        catch_panic(|| Ok(mlx::open(if mlx::has_gpu()? { Device::Gpu } else { Device::Cpu })?.description));
    let (status, message) =
        result.map_or_else(|error| (1, error.to_string()), |description| (0, description));
    if let Some(room) = capacity.checked_sub(1) {
        let length = message.len().min(room);
        // SAFETY: at most `capacity` bytes are written, the terminator included.
        unsafe {
            std::ptr::copy_nonoverlapping(message.as_ptr().cast(), text, length);
            *text.add(length) = 0;
        }
    }
    status
}
