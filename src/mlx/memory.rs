//! MLX's allocator, which is one for the process and may be asked from any thread, and the buffers in it.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use super::call::{build, check, ints, last_error};
use super::{Array, device, sys};
use crate::error::{Error, Result};
use crate::ir::DType;

unsafe extern "C" {
    fn ort_mlx_buffer_of(array: *const c_void, offset: *mut usize, size: *mut usize) -> *const c_void;
}

fn count(read: unsafe extern "C" fn(*mut usize) -> std::ffi::c_int) -> Result<usize> {
    let mut bytes = 0;
    // SAFETY: each of these functions only fills its out-parameter.
    check(unsafe { read(&mut bytes) }).map(|()| bytes)
}

/// The bytes that arrays hold.
pub fn active_memory() -> Result<usize> {
    count(sys::mlx_get_active_memory)
}

/// The bytes of freed buffers that MLX keeps for reuse.
pub fn spare_memory() -> Result<usize> {
    count(sys::mlx_get_cache_memory)
}

/// Returns the earlier limit.
pub fn limit_spare_memory(bytes: usize) -> Result<usize> {
    /// Setting it waits for a stream on the CPU back end, and most runs ask for the same one.
    static LIMIT: Mutex<Option<usize>> = Mutex::new(None);
    let (mut limit, mut earlier) = (LIMIT.lock().unwrap_or_else(PoisonError::into_inner), bytes);
    if *limit != Some(bytes) {
        // SAFETY: the out-parameter outlives the call.
        check(unsafe { sys::mlx_set_cache_limit(&mut earlier, bytes) })?;
        *limit = Some(bytes);
    }
    Ok(earlier)
}

/// Sets it to what `limit` gives on the MLX thread, and returns that. MLX wires buffers until it is reached, and
/// with `anew` first lets go of those that it has. Only Metal wires anything.
pub fn limit_wired_memory(anew: bool, limit: impl FnOnce() -> usize + Send) -> Result<usize> {
    super::thread::on_thread(|| {
        let (bytes, mut earlier) = (limit(), 0);
        for step in anew.then_some(0).into_iter().chain([bytes]) {
            // SAFETY: the out-parameter outlives the call.
            check(unsafe { sys::mlx_set_wired_limit(&mut earlier, step) })?;
        }
        Ok(bytes)
    })
}

/// Waits for all started work, and until it has let go of its buffers. Only the MLX thread may call it.
pub fn wait_for_device() -> Result<()> {
    // SAFETY: the streams are this thread's, and are never freed.
    device::streams().into_iter().try_for_each(|stream| check(unsafe { sys::mlx_synchronize(stream) }))
}

/// Waits for the buffers that finished work still holds, and gives all spare ones back to the system.
pub fn release_spare_memory() -> Result<()> {
    // SAFETY: it has no preconditions.
    super::thread::on_thread(|| wait_for_device().and_then(|()| check(unsafe { sys::mlx_clear_cache() })))
}

/// Also returns by how much `work` raised the active memory at most. Only the MLX thread may call it.
pub fn with_peak<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, usize)> {
    let before = active_memory()?;
    // SAFETY: it has no preconditions.
    check(unsafe { sys::mlx_reset_peak_memory() })?;
    let result = work()?;
    Ok((result, count(sys::mlx_get_peak_memory)?.saturating_sub(before)))
}

/// How an array lies in its buffer.
#[derive(Clone)]
pub struct Layout {
    pub dtype: DType,
    shape: Vec<i64>,
    strides: Vec<i64>,
    /// In bytes.
    offset: usize,
}

pub struct Placement {
    /// Equal for views of one buffer.
    pub buffer: usize,
    pub buffer_size: usize,
    pub layout: Layout,
}

impl Layout {
    /// The bytes from the buffer's start to the end of the last element.
    pub fn reach(&self) -> usize {
        let last: i64 =
            self.shape.iter().zip(&self.strides).map(|(dim, stride)| (dim - 1) * stride.max(&0)).sum();
        self.offset + (last as usize + 1) * self.dtype.size()
    }

    /// The same view of another buffer, which is a packed vector at least as long as the reach.
    pub fn view_of(&self, buffer: &Array) -> Result<Array> {
        assert!(buffer.rank() == 1 && buffer.byte_size() >= self.reach());
        let elements =
            if buffer.dtype() == self.dtype { buffer.clone() } else { buffer.bit_cast(self.dtype)? };
        let (dims, strides, offset) = (ints(&self.shape)?, &self.strides, self.offset / self.dtype.size());
        build!([&elements] mlx_as_strided(elements.raw(), dims.as_ptr(), dims.len(), strides.as_ptr(), strides.len(), offset))
    }
}

impl Array {
    /// Equal for views of one buffer. It is 0 before the array is started, and if it has no elements.
    pub fn buffer_id(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        // SAFETY: the handle is live.
        unsafe { ort_mlx_buffer_of(self.raw().ctx, &mut 0, &mut 0) }.addr()
    }

    /// `None` unless the array is evaluated and has elements.
    pub fn placement(&self) -> Option<Placement> {
        let (mut ready, mut offset, mut buffer_size) = (false, 0, 0);
        // SAFETY: the handle is live, and an available array has a buffer and a stride for each axis.
        unsafe {
            check(sys::_mlx_array_is_available(&mut ready, self.raw()))
                .ok()
                .filter(|()| ready && !self.is_empty())?;
            let buffer = ort_mlx_buffer_of(self.raw().ctx, &mut offset, &mut buffer_size).addr();
            let strides =
                (0..self.rank()).map(|axis| *sys::mlx_array_strides(self.raw()).add(axis) as i64).collect();
            Some(Placement {
                buffer,
                buffer_size,
                layout: Layout { dtype: self.dtype(), shape: self.shape().to_vec(), strides, offset },
            })
        }
    }

    /// The array's buffer, up to the array's last element.
    pub fn buffer_bytes(&self) -> Result<&[u8]> {
        let Placement { layout, .. } =
            self.placement().ok_or_else(|| Error::Internal("an array has no buffer".into()))?;
        // SAFETY: the data lies `offset` bytes into a buffer that reaches its last element, and MLX only
        // reuses the buffer of an array that nobody else holds.
        unsafe {
            let data = sys::mlx_array_data_uint8(self.raw());
            if data.is_null() {
                return Err(last_error());
            }
            Ok(std::slice::from_raw_parts(data.sub(layout.offset), layout.reach()))
        }
    }
}
