//! The library's entry points, and the factory that makes a provider for each session.

use std::ffi::{c_char, c_void};
use std::ptr::{null, null_mut};

use super::allocator::Allocator;
use super::provider::Provider;
use super::{APPLE_VENDOR_ID, NAME, guard, release};
use crate::error::ensure;
use crate::ort::{Api, Version, call, sys};

#[repr(C)]
struct Factory {
    table: sys::OrtEpFactory,
    api: Api,
    allocator: Option<&'static Allocator>,
}

/// # Safety
/// For ONNX Runtime to call, as its header describes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn CreateEpFactories(
    _registered_name: *const c_char,
    base: *const sys::OrtApiBase,
    _default_logger: *const sys::OrtLogger,
    factories: *mut *mut sys::OrtEpFactory,
    capacity: usize,
    count: *mut usize,
) -> sys::OrtStatusPtr {
    // SAFETY: `base` is the calling runtime's, which outlives the factories that it holds.
    let api = match unsafe { Api::new(&*base) } {
        Ok(api) => api,
        Err(status) => return status,
    };
    guard(api, || {
        ensure!(capacity > 0, "ONNX Runtime left no room for a factory");
        pin_library();
        let allocator =
            (api.version >= Version::KEEPS_ALLOCATORS).then(|| Allocator::new(api)).transpose()?;
        let factory = Box::new(Factory { table: callbacks(), api, allocator });
        // SAFETY: both are writable, and there is room for one factory.
        unsafe { (*factories, *count) = (Box::into_raw(factory).cast(), 1) };
        Ok(())
    })
}

/// The factory stays: ONNX Runtime calls it when it frees the last of our tensors, which may be later.
#[unsafe(no_mangle)]
pub extern "C" fn ReleaseEpFactory(_: *mut sys::OrtEpFactory) -> sys::OrtStatusPtr {
    null_mut()
}

/// Unregistering unloads the library, but our thread and MLX's outlive that.
fn pin_library() {
    // SAFETY: `Dl_info` is plain pointers, which `dladdr` fills. The handle is leaked on purpose.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(pin_library as *const c_void, &mut info) != 0 {
            libc::dlopen(info.dli_fname, libc::RTLD_NOW | libc::RTLD_NOLOAD | libc::RTLD_NODELETE);
        }
    }
}

fn callbacks() -> sys::OrtEpFactory {
    sys::OrtEpFactory {
        ort_version_supported: sys::ORT_API_VERSION,
        GetName: Some(name),
        GetVendor: Some(vendor),
        GetVendorId: Some(vendor_id),
        GetVersion: Some(version),
        GetSupportedDevices: Some(supported_devices),
        CreateEp: Some(create_provider),
        ReleaseEp: Some(release_provider),
        CreateAllocator: Some(create_allocator),
        ReleaseAllocator: Some(release_allocator),
        CreateDataTransfer: Some(no_data_transfer),
        IsStreamAware: Some(is_stream_aware),
        ..Default::default()
    }
}

extern "C" fn name(_: *const sys::OrtEpFactory) -> *const c_char {
    NAME.as_ptr()
}

extern "C" fn vendor(_: *const sys::OrtEpFactory) -> *const c_char {
    c"ort-mlx".as_ptr()
}

extern "C" fn vendor_id(_: *const sys::OrtEpFactory) -> u32 {
    APPLE_VENDOR_ID
}

extern "C" fn version(_: *const sys::OrtEpFactory) -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Publishes one device: Apple's GPU if it is listed, else the CPU. Its memory is the host's.
unsafe extern "C" fn supported_devices(
    this: *mut sys::OrtEpFactory,
    devices: *const *const sys::OrtHardwareDevice,
    device_count: usize,
    published: *mut *mut sys::OrtEpDevice,
    capacity: usize,
    published_count: *mut usize,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our factory, `devices` has `device_count` entries and `published` room for `capacity`.
    unsafe {
        let Factory { api, allocator, .. } = *this.cast::<Factory>();
        guard(api, || {
            let listed = || (0..device_count).map(|index| *devices.add(index));
            let is_a = |device, kind| api.core.HardwareDevice_Type.is_some_and(|get| get(device) == kind);
            let is_apple =
                |device| api.core.HardwareDevice_VendorId.is_some_and(|get| get(device) == APPLE_VENDOR_ID);
            let gpu =
                listed().find(|&device| is_a(device, sys::OrtHardwareDeviceType_GPU) && is_apple(device));
            *published_count = 0;
            if let Some(device) =
                gpu.or_else(|| listed().find(|&device| is_a(device, sys::OrtHardwareDeviceType_CPU)))
                && capacity > 0
            {
                call!(api, ep.CreateEpDevice(this, device, null(), null(), published))?;
                *published_count = 1;
                if let Some(allocator) = allocator {
                    call!(api, ep.EpDevice_AddAllocatorInfo(*published, allocator.info))?;
                }
            }
            Ok(())
        })
    }
}

unsafe extern "C" fn create_provider(
    this: *mut sys::OrtEpFactory,
    _devices: *const *const sys::OrtHardwareDevice,
    _metadata: *const *const sys::OrtKeyValuePairs,
    _device_count: usize,
    options: *const sys::OrtSessionOptions,
    logger: *const sys::OrtLogger,
    provider: *mut *mut sys::OrtEp,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our factory, the options and the logger are the session's, and `provider` is writable.
    unsafe {
        let api = (*this.cast::<Factory>()).api;
        guard(api, || {
            *provider = Box::into_raw(Box::new(Provider::new(api, options, logger)?)).cast();
            Ok(())
        })
    }
}

unsafe extern "C" fn release_provider(_: *mut sys::OrtEpFactory, provider: *mut sys::OrtEp) {
    // SAFETY: it came from `create_provider`.
    unsafe { release::<Provider, _>(provider) };
}

unsafe extern "C" fn create_allocator(
    this: *mut sys::OrtEpFactory,
    _: *const sys::OrtMemoryInfo,
    _: *const sys::OrtKeyValuePairs,
    allocator: *mut *mut sys::OrtAllocator,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our factory, and `allocator` is writable.
    unsafe { *allocator = (*this.cast::<Factory>()).allocator.map_or(null_mut(), Allocator::raw) };
    null_mut()
}

extern "C" fn release_allocator(_: *mut sys::OrtEpFactory, _: *mut sys::OrtAllocator) {}

unsafe extern "C" fn no_data_transfer(
    _: *mut sys::OrtEpFactory,
    transfer: *mut *mut sys::OrtDataTransferImpl,
) -> sys::OrtStatusPtr {
    // SAFETY: it is writable.
    unsafe { *transfer = null_mut() };
    null_mut()
}

extern "C" fn is_stream_aware(_: *const sys::OrtEpFactory) -> bool {
    false
}
