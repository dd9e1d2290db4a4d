//! Devices, their streams, and the settings that are made once for each.

use std::cell::{Cell, OnceCell};
use std::ffi::{CStr, CString, c_char, c_int};

use super::call::check;
use super::thread::on_thread;
use super::{Array, sys};
use crate::error::{Error, Result, ensure};
use crate::ir::DType;

unsafe extern "C" {
    fn ort_mlx_configure(name: *const c_char, value: c_int);
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Gpu,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Backend {
    Cpu,
    Metal,
    Cuda,
}

#[derive(Debug, Clone)]
pub struct DeviceInfo {
    /// Such as `gpu (Metal, Apple M3)`.
    pub description: String,
    /// Whether float32 products were seen to lose precision.
    pub rounds_to_tf32: bool,
}

/// What operations need to know of the selected device. Its handles are never freed.
#[derive(Clone, Copy)]
pub(super) struct Target {
    handle: sys::mlx_device,
    pub stream: sys::mlx_stream,
    pub backend: Backend,
    pub largest_buffer: usize,
}

thread_local! {
    static TARGETS: [OnceCell<Target>; 2] = const { [OnceCell::new(), OnceCell::new()] };
    static INFOS: [OnceCell<DeviceInfo>; 2] = const { [OnceCell::new(), OnceCell::new()] };
    static SELECTED: Cell<Option<(Device, Target)>> = const { Cell::new(None) };
}

pub fn has_gpu() -> Result<bool> {
    on_thread(|| {
        // Counting hides why Metal did not start. The allocator tells, and without it not even the CPU works.
        super::active_memory().map_err(|error| match error {
            Error::Mlx(cause) => Error::Invalid(format!("MLX cannot start: {cause}")),
            other => other,
        })?;
        let mut count = 0;
        // SAFETY: `count` outlives the call. CUDA without a driver fails here, which means no GPU.
        Ok(unsafe { sys::mlx_device_count(&mut count, sys::MLX_GPU) } == 0 && count > 0)
    })
}

/// The bytes that the best device can work with, without the system having to page.
pub fn recommended_memory() -> Result<usize> {
    on_thread(|| {
        let properties = Properties::of(target(if has_gpu()? { Device::Gpu } else { Device::Cpu })?.handle)?;
        let stated =
            properties.size(c"max_recommended_working_set_size").or(properties.size(c"total_memory"));
        Ok(stated.unwrap_or_else(physical_memory))
    })
}

/// Whether the selected device's memory is apart from the host's.
pub fn has_own_memory() -> Result<bool> {
    Ok(selected()?.backend == Backend::Cuda)
}

/// Those that this thread has used.
pub(super) fn streams() -> Vec<sys::mlx_stream> {
    TARGETS.with(|targets| targets.iter().filter_map(|target| Some(target.get()?.stream)).collect())
}

/// Makes a device ready for its first session.
pub fn open(device: Device) -> Result<DeviceInfo> {
    ensure!(
        has_gpu()? || device == Device::Cpu,
        "provider option device is \"gpu\", but MLX has no GPU here"
    );
    super::run(device, || INFOS.with(|infos| cached(&infos[device as usize], || describe(device))))
}

fn cached<T: Clone>(cell: &OnceCell<T>, make: impl FnOnce() -> Result<T>) -> Result<T> {
    if let Some(value) = cell.get() {
        return Ok(value.clone());
    }
    let value = make()?;
    Ok(cell.get_or_init(|| value).clone())
}

fn describe(device: Device) -> Result<DeviceInfo> {
    let target = selected()?;

    if device == Device::Cpu {
        return Ok(DeviceInfo { description: "cpu".into(), rounds_to_tf32: false });
    }

    let name = Properties::of(target.handle)?.text(c"device_name").unwrap_or_default();
    let backend = if target.backend == Backend::Metal { "Metal" } else { "CUDA" };
    Ok(DeviceInfo { description: format!("gpu ({backend}, {name})"), rounds_to_tf32: settle_tf32()? })
}

/// Turns TF32 off, unless the user has chosen. Returns whether a product is rounded to it.
fn settle_tf32() -> Result<bool> {
    const LOST_IN_TF32: f64 = 1.0 + 1.0 / 4096.0;
    const SIDE: i64 = 128;
    if std::env::var_os("MLX_ENABLE_TF32").is_none() {
        // SAFETY: MLX copies the name.
        unsafe { ort_mlx_configure(c"MLX_ENABLE_TF32".as_ptr(), 0) };
    }
    let square = |value: f64| Array::full(&[SIDE, SIDE], value, DType::F32)?.contiguous();
    let product = square(LOST_IN_TF32)?.matmul(&square(1.0)?)?.to_host()?;
    Ok(product.get(0).float() != LOST_IN_TF32 * SIDE as f64)
}

pub(super) fn select(device: Device) -> Result<()> {
    if SELECTED.get().is_none_or(|(selected, _)| selected != device) {
        let target = target(device)?;
        // Some MLX ops put their inner casts on the default device, whatever stream they are given.
        // SAFETY: the handle is never freed.
        check(unsafe { sys::mlx_set_default_device(target.handle) })?;
        SELECTED.set(Some((device, target)));
    }
    Ok(())
}

pub(super) fn selected() -> Result<Target> {
    match SELECTED.get() {
        Some((_, target)) => Ok(target),
        None => Err(Error::Internal("an MLX operation was used outside the MLX thread".into())),
    }
}

pub(super) fn selected_backend() -> Result<Backend> {
    Ok(selected()?.backend)
}

pub(super) fn target(device: Device) -> Result<Target> {
    TARGETS.with(|targets| cached(&targets[device as usize], || new_target(device)))
}

fn new_target(device: Device) -> Result<Target> {
    let kind = if device == Device::Gpu { sys::MLX_GPU } else { sys::MLX_CPU };
    let (mut stream, mut metal) = (sys::mlx_stream::default(), false);
    // SAFETY: the out-parameters outlive the calls, and mlx-c reports an unset device as an error.
    let handle = unsafe {
        let handle = sys::mlx_device_new_type(kind, 0);
        check(sys::mlx_get_default_stream(&mut stream, handle))?;
        check(sys::mlx_metal_is_available(&mut metal))?;
        handle
    };
    let backend = match device {
        Device::Cpu => Backend::Cpu,
        Device::Gpu if metal => Backend::Metal,
        Device::Gpu => Backend::Cuda,
    };
    let properties = Properties::of(handle)?;
    let limit = properties.size(c"max_buffer_length").or(properties.size(c"total_memory"));
    Ok(Target { handle, stream, backend, largest_buffer: limit.unwrap_or_else(physical_memory) })
}

fn physical_memory() -> usize {
    // SAFETY: sysconf has no preconditions.
    let (pages, page) = unsafe { (libc::sysconf(libc::_SC_PHYS_PAGES), libc::sysconf(libc::_SC_PAGESIZE)) };
    usize::try_from(pages).map_or(usize::MAX, |pages| pages.saturating_mul(page as usize))
}

struct Properties(sys::mlx_device_info);

impl Properties {
    fn of(device: sys::mlx_device) -> Result<Self> {
        let mut properties = Self(sys::mlx_device_info::default());
        // SAFETY: the device is live, and mlx-c fills an unset handle.
        check(unsafe { sys::mlx_device_info_get(&mut properties.0, device) })?;
        Ok(properties)
    }

    fn size(&self, key: &CStr) -> Option<usize> {
        let mut value = 0;
        // SAFETY: all three arguments outlive the call.
        (unsafe { sys::mlx_device_info_get_size(&mut value, self.0, key.as_ptr()) } == 0).then_some(value)
    }

    fn text(&self, key: &CStr) -> Option<String> {
        let mut text = std::ptr::null();
        // SAFETY: on success `text` points to a C string that `self` owns.
        let owned = unsafe {
            (sys::mlx_device_info_get_string(&mut text, self.0, key.as_ptr()) == 0)
                .then(|| CString::from(CStr::from_ptr(text)))
        };
        owned?.into_string().ok()
    }
}

impl Drop for Properties {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        unsafe { sys::mlx_device_info_free(self.0) };
    }
}
