//! C functions of our own, as `include/ort_mlx.h` declares them. The Python package calls them too.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use crate::error::{Result, catch_panic, ensure};
use crate::memory::{self, Split, Step};
use crate::mlx::{self, Device};

#[repr(C)]
pub struct ProcessMemory {
    budget: usize,
    reserve: usize,
    active: usize,
    spare: usize,
    sessions: usize,
}

#[repr(C)]
pub struct SessionMemory {
    id: u64,
    weights: usize,
    cache: usize,
    working_peak: usize,
    spilled: usize,
    model: [u8; 1024],
}

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

fn status(work: impl FnOnce() -> Result<()>) -> c_int {
    let Err(error) = catch_panic(work) else { return 0 };
    // The thread's storage is gone if this is called while it exits.
    let _ = MESSAGE.try_with(|message| message.replace(CString::new(error.to_string()).unwrap_or_default()));
    1
}

/// Cuts the text to fit, and terminates it.
fn copy_text(text: &str, to: &mut [u8]) {
    if let Some(room) = to.len().checked_sub(1) {
        let length = text.len().min(room);
        to[..length].copy_from_slice(&text.as_bytes()[..length]);
        to[length] = 0;
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ort_mlx_error_message() -> *const c_char {
    MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// # Safety
/// `text` must be null or have room for `capacity` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ort_mlx_describe_device(text: *mut c_char, capacity: usize) -> c_int {
    let result =
        catch_panic(|| Ok(mlx::open(if mlx::has_gpu()? { Device::Gpu } else { Device::Cpu })?.description));
    let (status, message) =
        result.map_or_else(|error| (1, error.to_string()), |description| (0, description));
    if !text.is_null() {
        // SAFETY: the caller vouches for the room.
        copy_text(&message, unsafe { std::slice::from_raw_parts_mut(text.cast(), capacity) });
    }
    status
}

/// # Safety
/// `process` must be null or writable, and `sessions` null or have room for `capacity`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ort_mlx_memory(
    process: *mut ProcessMemory,
    sessions: *mut SessionMemory,
    capacity: usize,
) -> c_int {
    status(|| {
        ensure!(
            !process.is_null() && (capacity == 0 || !sessions.is_null()),
            "a pointer is null, expected room for the results"
        );
        let (budget, splits) = (memory::budget()?, memory::splits()?);
        let (active, spare) = (mlx::active_memory()?, mlx::spare_memory()?);
        // SAFETY: it is writable.
        unsafe {
            process.write(ProcessMemory {
                budget: budget.total,
                reserve: budget.reserve,
                active,
                spare,
                sessions: splits.len(),
            })
        };
        for (index, Split { id, model, weights, cache, working_peak, spilled }) in
            splits.into_iter().take(capacity).enumerate()
        {
            let mut session = SessionMemory { id, weights, cache, working_peak, spilled, model: [0; 1024] };
            copy_text(&model, &mut session.model);
            // SAFETY: the index is below the capacity.
            unsafe { sessions.add(index).write(session) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ort_mlx_set_memory_budget(budget: usize, reserve: usize) -> c_int {
    let given = |bytes: usize| (bytes != usize::MAX).then_some(bytes);
    status(|| memory::set_budget(given(budget), given(reserve)))
}

#[unsafe(no_mangle)]
pub extern "C" fn ort_mlx_release_memory() -> c_int {
    status(|| memory::release(Step::Weights))
}
