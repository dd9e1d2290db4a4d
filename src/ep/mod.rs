//! The C callbacks that ONNX Runtime calls. Each object that it holds is a `#[repr(C)]` struct of ours
//! that begins with the table of callbacks, so a pointer to the table is a pointer to the object.

mod allocator;
mod compute;
mod exports;
mod factory;
#[cfg(target_os = "macos")]
mod pressure;
mod profiler;
mod provider;
mod reporting;
mod requests;
mod session;

use std::ffi::CStr;

use crate::error::{Result, catch_panic};
use crate::ort::{Api, sys};

const NAME: &CStr = c"MLXExecutionProvider";
const APPLE_VENDOR_ID: u32 = 0x106B;

/// Runs the body of a callback, so that neither an error nor a panic goes further than a status.
fn guard(api: Api, work: impl FnOnce() -> Result<()>) -> sys::OrtStatusPtr {
    api.status(catch_panic(work))
}

/// Drops an object that was handed to ONNX Runtime as its table of callbacks.
///
/// # Safety
/// `table` must be null, or come from `Box::<T>::into_raw` and not be used again.
unsafe fn release<T, Table>(table: *mut Table) {
    if !table.is_null() {
        // SAFETY: the caller vouches for it.
        let owned = unsafe { Box::from_raw(table.cast::<T>()) };
        // A release callback has no way to report anything.
        let _ = catch_panic(|| {
            drop(owned);
            Ok(())
        });
    }
}
