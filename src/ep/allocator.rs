//! The memory of our nodes' outputs. ONNX Runtime takes it for the host's, and a large output's is MLX's buffer.

use std::ffi::c_void;
use std::ptr::null_mut;

use super::APPLE_VENDOR_ID;
use crate::error::Result;
use crate::ort::{Api, call, sys};
use crate::tensors::held;

/// As ONNX Runtime's own allocator aligns.
const ALIGNMENT: usize = 64;
/// The CPU provider's 8-bit kernels for Arm read a little past an input's end.
const SLACK: usize = 64;

#[repr(C)]
pub struct Allocator {
    table: sys::OrtAllocator,
    pub info: *mut sys::OrtMemoryInfo,
}

impl Allocator {
    /// It is never freed, since a tensor may outlive the provider's registration.
    pub fn new(api: Api) -> Result<&'static Self> {
        let (host, memory) = (sys::OrtMemoryInfoDeviceType_CPU, sys::OrtDeviceMemoryType_DEFAULT);
        // Some language bindings tell host memory by this name.
        let (name, kind, mut info) = (c"Cpu".as_ptr(), sys::OrtDeviceAllocator, null_mut());
        // With an alignment of our own, ONNX Runtime would copy each input to meet it.
        // SAFETY: the name is a static C string, and `info` is writable.
        unsafe {
            call!(api, CreateMemoryInfo_V2(name, host, APPLE_VENDOR_ID, 0, memory, 0, kind, &mut info))
        }?;
        let table = sys::OrtAllocator {
            version: sys::ORT_API_VERSION,
            Alloc: Some(allocate),
            Free: Some(free),
            Info: Some(memory_info),
            ..Default::default()
        };
        Ok(Box::leak(Box::new(Self { table, info })))
    }

    pub fn raw(&self) -> *mut sys::OrtAllocator {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

extern "C" fn allocate(_: *mut sys::OrtAllocator, bytes: usize) -> *mut c_void {
    held::accept(bytes).map(<*mut u8>::cast).unwrap_or_else(|| {
        let mut memory = null_mut();
        // SAFETY: `memory` is writable, and stays null on failure.
        unsafe { libc::posix_memalign(&mut memory, ALIGNMENT, bytes.saturating_add(SLACK)) };
        memory
    })
}

unsafe extern "C" fn free(_: *mut sys::OrtAllocator, memory: *mut c_void) {
    if !held::release(memory.addr()) {
        // SAFETY: it is null, or `allocate` got it from the C library.
        unsafe { libc::free(memory) };
    }
}

unsafe extern "C" fn memory_info(this: *const sys::OrtAllocator) -> *const sys::OrtMemoryInfo {
    // SAFETY: `this` is our allocator.
    unsafe { (*this.cast::<Allocator>()).info }
}
