//! The array handle, and the ways that data gets into and out of it.

use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};

use super::call::{ArrayList, build, check, int, ints, last_error, mlx_dtype, our_dtype, stream_for};
use super::ops::Origin;
use super::{census, device, gradient, guard, sys};
use crate::error::{Error, Result};
use crate::ir::{DType, Number, Tensor, TensorView};

unsafe extern "C" {
    fn ort_mlx_copy_in(
        array: *mut c_void,
        dims: *const c_int,
        rank: c_int,
        data: *const u8,
        bytes: usize,
    ) -> c_int;
}

#[derive(Clone)]
pub struct Array(Arc<Handle>);

/// Finds an array again without keeping it alive.
pub struct WeakArray(Weak<Handle>);

struct Handle {
    raw: sys::mlx_array,
    shape: Vec<i64>,
    dtype: DType,
    /// Where the evaluated, row-major elements are, once `expose` has found them.
    data: OnceLock<*const u8>,
    /// Forgotten at evaluation, so that it keeps no buffer alive.
    origin: Mutex<Option<Origin>>,
}

// SAFETY: an MLX array is an atomically counted pointer. Whatever builds on it or evaluates it needs the
// selected device, which only the MLX thread has. Other threads only create and read evaluated ones, and
// drop those or a call's lazy ones, whose graph shares nothing but leaves with any other.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        unsafe { sys::mlx_array_free(self.raw) };
    }
}

impl WeakArray {
    pub fn upgrade(&self) -> Option<Array> {
        self.0.upgrade().map(Array)
    }
}

impl Array {
    /// # Safety
    /// `raw` must be unset, or a live handle that nobody else frees.
    pub(super) unsafe fn adopt(raw: sys::mlx_array) -> Result<Self> {
        if raw.ctx.is_null() {
            return Err(last_error());
        }
        // SAFETY: `raw` is live, and its shape has `ndim` entries.
        let (shape, dtype) = unsafe {
            let dims = sys::mlx_array_shape(raw);
            let shape = (0..sys::mlx_array_ndim(raw)).map(|axis| i64::from(*dims.add(axis))).collect();
            (shape, our_dtype(sys::mlx_array_dtype(raw)))
        };
        Ok(Self(Arc::new(Handle { raw, shape, dtype, data: OnceLock::new(), origin: Mutex::default() })))
    }

    pub(super) fn raw(&self) -> sys::mlx_array {
        self.0.raw
    }

    /// The handle that mlx-c takes for an optional array.
    pub(super) fn raw_or_unset(array: Option<&Self>) -> sys::mlx_array {
        array.map(Self::raw).unwrap_or_default()
    }

    fn lock_origin(&self) -> MutexGuard<'_, Option<Origin>> {
        self.0.origin.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn origin(&self) -> Option<Origin> {
        self.lock_origin().clone()
    }

    /// Later operations take the array as it is, and not as a view of another.
    pub fn forget_origin(&self) {
        drop(self.lock_origin().take());
    }

    /// For a new handle.
    pub(super) fn with_origin(self, origin: Origin) -> Self {
        *self.lock_origin() = (!self.is_empty()).then_some(origin);
        self
    }

    pub fn downgrade(&self) -> WeakArray {
        WeakArray(Arc::downgrade(&self.0))
    }

    pub fn shape(&self) -> &[i64] {
        &self.0.shape
    }

    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    pub fn rank(&self) -> usize {
        self.shape().len()
    }

    pub fn size(&self) -> i64 {
        if self.is_empty() { 0 } else { self.shape().iter().product() }
    }

    pub fn byte_size(&self) -> usize {
        self.size() as usize * self.dtype().size()
    }

    /// Whether both are the same handle.
    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(super) fn is_only_handle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    /// Unique among the live handles.
    pub fn address(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// Copies a tensor in, on any thread. The result is for passing to a graph as an input or a weight;
    /// while building one, use `from_host`.
    pub fn upload(tensor: &Tensor<impl AsRef<[u8]>>) -> Result<Self> {
        guard::shape(tensor.shape())?;
        Self::copy_of(tensor.bytes(), tensor.shape(), tensor.dtype())
    }

    fn copy_of(bytes: &[u8], shape: &[i64], dtype: DType) -> Result<Self> {
        const SMALL: usize = 64 << 10;
        let (dims, rank, is_small) = (ints(shape)?, int(shape.len())?, bytes.len() <= SMALL);
        let (data, first_rank) = (bytes.as_ptr(), if is_small { rank } else { 0 });
        // SAFETY: callers pass as many bytes as the shape and type need, and MLX copies them. The handle is new.
        unsafe {
            let raw = sys::mlx_array_new_data(data.cast(), dims.as_ptr(), first_rank, mlx_dtype(dtype));
            let copied = match is_small {
                true => Ok(()),
                false => check(ort_mlx_copy_in(raw.ctx, dims.as_ptr(), rank, data, bytes.len())),
            };
            copied.and(Self::adopt(raw))
        }
    }

    pub(super) fn empty(shape: &[i64], dtype: DType) -> Result<Self> {
        assert!(shape.contains(&0));
        Self::copy_of(&[], shape, dtype)
    }

    /// A host tensor as a constant of the graph being built.
    ///
    /// MLX pastes a one-element leaf into a fused kernel's source, and so compiles a kernel for each value.
    /// Behind a bit cast it is no leaf, and is passed as a buffer.
    pub fn from_host(tensor: &Tensor) -> Result<Self> {
        if tensor.size() != 1 {
            return Self::upload(tensor);
        }
        let same_width =
            [DType::U8, DType::I8, DType::U16, DType::I16, DType::U32, DType::I32, DType::U64, DType::I64]
                .into_iter()
                .find(|&other| other.size() == tensor.dtype().size() && other != tensor.dtype());
        Self::copy_of(tensor.bytes(), tensor.shape(), same_width.expect("an integer of each width"))?
            .bit_cast(tensor.dtype())
    }

    /// A scalar of the graph being built. Only what is exact in few digits and unlikely to come from a
    /// shape is left for MLX to paste into kernels.
    pub fn scalar(value: impl Into<Number>, dtype: DType) -> Result<Self> {
        let value = value.into();
        let tensor = Tensor::scalar(dtype, value);
        let pasted = match value {
            Number::Int(value) => (-1..=2).contains(&value) && tensor.get(0).int() == value,
            Number::Float(_) => {
                let stored = tensor.get(0).float();
                let printed = format!("{stored:.6e}").parse::<f64>();
                stored.abs() < 1e6 && printed.is_ok_and(|it| Tensor::scalar(dtype, it) == tensor)
            }
        };
        if pasted { Self::upload(&tensor) } else { Self::from_host(&tensor) }
    }

    pub fn vector(dtype: DType, values: impl IntoIterator<Item = impl Into<Number>>) -> Result<Self> {
        Self::from_host(&Tensor::vector(dtype, values))
    }

    pub fn full(shape: &[i64], value: impl Into<Number>, dtype: DType) -> Result<Self> {
        Self::scalar(value, dtype)?.broadcast_to(shape)
    }

    pub fn zeros(shape: &[i64], dtype: DType) -> Result<Self> {
        Self::full(shape, 0, dtype)
    }

    /// 0, 1, ... `count - 1`.
    pub fn iota(count: i64, dtype: DType) -> Result<Self> {
        guard::tensor(&[count], dtype)?;
        let stream = stream_for([])?;
        build!(on stream, &[], mlx_arange(0.0, count as f64, 1.0, sys::MLX_INT32))?.cast(dtype)
    }

    /// The same elements, in the memory that the device reads fastest. On CUDA an upload lies in pages that
    /// move to the host whenever it touches a neighbour. Elsewhere there is only one memory.
    ///
    /// `self` must be held until the result is evaluated, or MLX hands its buffer on in place of copying.
    pub fn resident(&self) -> Result<Self> {
        if !device::has_own_memory()? || self.dtype() == DType::F64 {
            return Ok(self.clone());
        }
        let dims = ints(self.shape())?;
        build!([self] mlx_full(dims.as_ptr(), dims.len(), self.raw(), mlx_dtype(self.dtype())))
    }

    /// As `resident`, and evaluated.
    pub fn to_resident(&self) -> Result<Self> {
        let copy = self.resident()?;
        evaluate([&copy]).map(|()| copy)
    }

    /// Makes `view` work. The array must be evaluated and come from `contiguous`.
    pub fn expose(&self) -> Result<()> {
        device::selected()?;
        self.find_data()
    }

    /// As `expose`. Off the MLX thread, only for an upload.
    pub(super) fn find_data(&self) -> Result<()> {
        if !self.is_empty() && self.0.data.get().is_none() {
            let (mut ready, mut packed) = (false, false);
            // SAFETY: the handle is live, and its data is only asked for once it exists.
            let data = unsafe {
                check(sys::_mlx_array_is_available(&mut ready, self.raw()))?;
                check(sys::_mlx_array_is_row_contiguous(&mut packed, self.raw()))?;
                if !(ready && packed) {
                    return Err(Error::Internal(
                        "an array was read before it was packed and evaluated".into(),
                    ));
                }
                sys::mlx_array_data_uint8(self.raw())
            };
            if data.is_null() {
                return Err(last_error());
            }
            self.0.data.get_or_init(|| data);
        }
        Ok(())
    }

    /// The elements, on any thread, if `expose` was called.
    pub fn view(&self) -> Option<TensorView<'_>> {
        Tensor::new(self.dtype(), self.shape().to_vec(), self.exposed_bytes()?.into()).ok()
    }

    pub fn exposed_bytes(&self) -> Option<&[u8]> {
        Some(match self.is_empty() {
            true => &[],
            // SAFETY: `expose` saw this many packed elements there. MLX only reuses the buffer of an array
            // that nobody else holds, and we hold this one.
            false => unsafe { std::slice::from_raw_parts(*self.0.data.get()?, self.byte_size()) },
        })
    }

    pub fn exposed_address(&self) -> Option<*mut u8> {
        self.0.data.get().map(|data| data.cast_mut())
    }

    /// Evaluates the array and returns one with the same elements whose `view` works.
    pub fn to_readable(&self) -> Result<Self> {
        if self.expose().is_ok() {
            return Ok(self.clone());
        }
        let packed = self.contiguous()?;
        evaluate([&packed])?;
        packed.expose()?;
        Ok(packed)
    }

    /// Evaluates the array and copies it out.
    pub fn to_host(&self) -> Result<Tensor> {
        Ok(self.to_readable()?.view().expect("just exposed").to_shared())
    }
}

fn submit<'a>(arrays: impl IntoIterator<Item = &'a Array>, waits: bool) -> Result<()> {
    device::selected()?;
    let arrays: Vec<_> = arrays.into_iter().inspect(|array| array.forget_origin()).collect();
    gradient::note(arrays.iter().copied())?;
    let list = ArrayList::new(arrays);
    census::count(&list, waits)?;
    // SAFETY: the list is live, and we are on the thread that owns the streams.
    check(unsafe { if waits { sys::mlx_eval(list.0) } else { sys::mlx_async_eval(list.0) } })
}

/// Computes the arrays and waits for them.
pub fn evaluate<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
    submit(arrays, true)
}

/// Hands the device the arrays that it does not have yet. They can be built on at once, and read after `evaluate`.
pub fn start<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
    // MLX holds all that it is given until the last is computed, and none can be written in place meanwhile.
    submit(arrays.into_iter().filter(|array| array.buffer_id() == 0), false)
}
