//! How a call into mlx-c is made: its arguments, its status and the checks on its result.

use std::ffi::{CStr, c_char, c_int, c_void};

use super::device::{self, Device};
use super::{Array, guard, sys};
use crate::error::{Error, Result, bail};
use crate::ir::DType;

unsafe extern "C" {
    fn ort_mlx_last_error() -> *const c_char;
}

pub(super) fn last_error() -> Error {
    // SAFETY: errors.c returns this thread's buffer, which always holds a C string.
    Error::Mlx(unsafe { CStr::from_ptr(ort_mlx_last_error()) }.to_string_lossy().into_owned())
}

pub(super) fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(last_error()) }
}

const DTYPES: [(DType, sys::mlx_dtype); 14] = [
    (DType::F32, sys::MLX_FLOAT32),
    (DType::F16, sys::MLX_FLOAT16),
    (DType::I64, sys::MLX_INT64),
    (DType::I32, sys::MLX_INT32),
    (DType::Bool, sys::MLX_BOOL),
    (DType::BF16, sys::MLX_BFLOAT16),
    (DType::F64, sys::MLX_FLOAT64),
    (DType::I8, sys::MLX_INT8),
    (DType::I16, sys::MLX_INT16),
    (DType::U8, sys::MLX_UINT8),
    (DType::U16, sys::MLX_UINT16),
    (DType::U32, sys::MLX_UINT32),
    (DType::U64, sys::MLX_UINT64),
    (DType::Complex64, sys::MLX_COMPLEX64),
];

pub(super) fn mlx_dtype(dtype: DType) -> sys::mlx_dtype {
    DTYPES.iter().find(|row| row.0 == dtype.storage()).expect("every stored type is listed").1
}

pub(super) fn our_dtype(dtype: sys::mlx_dtype) -> DType {
    DTYPES.iter().find(|row| row.1 == dtype).expect("every MLX type is listed").0
}

/// A size or axis as MLX's 32-bit `int`.
pub(super) fn int<T: TryInto<c_int> + Copy + std::fmt::Display>(value: T) -> Result<c_int> {
    match value.try_into() {
        Ok(value) => Ok(value),
        Err(_) => bail!("{value} is too large for MLX, whose sizes are at most {}", c_int::MAX),
    }
}

pub(super) fn ints<T: TryInto<c_int> + Copy + std::fmt::Display>(values: &[T]) -> Result<Vec<c_int>> {
    values.iter().map(|&value| int(value)).collect()
}

/// The stream for an operation. No GPU has float64, so that goes to the CPU.
pub(super) fn stream_for(dtypes: impl IntoIterator<Item = DType>) -> Result<sys::mlx_stream> {
    let selected = device::selected()?;
    let needs_cpu = dtypes.into_iter().any(|dtype| dtype == DType::F64);
    Ok(if needs_cpu { device::target(Device::Cpu)?.stream } else { selected.stream })
}

/// Builds one lazy operation on `inputs` through `call`, which gets the result handle and the stream.
///
/// MLX works out shapes for empty arrays but its kernels crash on them. So an empty result is replaced
/// by a leaf, which cuts the operation out of the graph, and any other use of an empty input is refused.
pub(super) fn build_on(
    stream: sys::mlx_stream,
    inputs: &[&Array],
    call: impl FnOnce(*mut sys::mlx_array, sys::mlx_stream) -> c_int,
) -> Result<Array> {
    let mut raw = sys::mlx_array::default();
    let status = call(&mut raw, stream);
    super::tally::count(|it| it.operations += 1);
    // SAFETY: mlx-c left `raw` unset or made it a new handle.
    let result = unsafe { Array::adopt(raw) };
    check(status)?;
    let result = result?;
    guard::tensor(result.shape(), result.dtype())?;
    if result.is_empty() {
        return Array::empty(result.shape(), result.dtype());
    }
    match inputs.iter().find(|input| input.is_empty()) {
        Some(empty) => bail!("an input of shape {:?} is empty, and the result would not be", empty.shape()),
        None => Ok(result),
    }
}

/// Calls the mlx-c operation `function(&result, arguments..., stream)`, which reads the listed arrays.
macro_rules! build {
    ([$($input:expr),*] $function:ident($($argument:expr),* $(,)?)) => {{
        let inputs: &[&Array] = &[$($input),*];
        let stream = $crate::mlx::call::stream_for(inputs.iter().map(|input| input.dtype()))?;
        $crate::mlx::call::build!(on stream, inputs, $function($($argument),*))
    }};
    (on $stream:expr, $inputs:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::mlx::call::build_on($stream, $inputs, |result, stream| {
            // SAFETY: every handle and list among the arguments is borrowed from a local that outlives
            // the call, and mlx-c copies what it keeps and catches every exception.
            unsafe { $crate::mlx::sys::$function(result, $($argument,)* stream) }
        })
    };
}

pub(super) use build;

/// An owned `mlx_vector_array`.
pub(super) struct ArrayList(pub sys::mlx_vector_array);

impl ArrayList {
    pub fn unset() -> Self {
        Self(sys::mlx_vector_array::default())
    }

    pub fn new<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Self {
        let handles: Vec<_> = arrays.into_iter().map(Array::raw).collect();
        // SAFETY: the handles are live, and mlx-c copies them. Later calls report a failure here.
        Self(unsafe { sys::mlx_vector_array_new_data(handles.as_ptr(), handles.len()) })
    }

    /// The C++ vector, for our own shims.
    pub fn context(&self) -> Result<*mut c_void> {
        if self.0.ctx.is_null() { Err(last_error()) } else { Ok(self.0.ctx) }
    }

    pub fn to_vec(&self) -> Result<Vec<Array>> {
        // SAFETY: `self` is live.
        unsafe { Self::read(self.0) }
    }

    /// # Safety
    /// `list` must be a live or unset handle.
    pub unsafe fn read(list: sys::mlx_vector_array) -> Result<Vec<Array>> {
        // SAFETY: the caller vouches for `list`, and each `raw` is a new handle.
        unsafe {
            (0..sys::mlx_vector_array_size(list))
                .map(|index| {
                    let mut raw = sys::mlx_array::default();
                    check(sys::mlx_vector_array_get(&mut raw, list, index))?;
                    Array::adopt(raw)
                })
                .collect()
        }
    }
}

impl Drop for ArrayList {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner, and freeing an unset handle does nothing.
        unsafe { sys::mlx_vector_array_free(self.0) };
    }
}
