//! Reductions, scans and softmax. Reductions keep their axes, with size 1.
//!
//! MLX accumulates half precision in half precision, so everything here that sums goes through float32.

use crate::error::{Result, ensure};
use crate::ir::{DType, Number};
use crate::mlx::call::{build, int, ints};
use crate::mlx::device::{self, Backend};
use crate::mlx::guard::{self, Primitive};
use crate::mlx::{Array, sys};

macro_rules! reduce {
    ($array:expr, $axes:expr, $function:ident) => {{
        let (array, axes): (&Array, _) = ($array, ints($axes)?);
        build!([array] $function(array.raw(), axes.as_ptr(), axes.len(), true))
    }};
}

impl Array {
    /// The result of reducing over nothing, or over axes of size 1. `None` if there is real work.
    fn trivially_reduced(&self, axes: &[usize], identity: impl Into<Number>) -> Option<Result<Self>> {
        let mut reduced = self.shape().to_vec();
        axes.iter().for_each(|&axis| reduced[axis] = 1);
        if reduced == self.shape() {
            return Some(Ok(self.clone()));
        }
        self.is_empty().then(|| Self::full(&reduced, identity, self.dtype()))
    }

    pub fn sum(&self, axes: &[usize]) -> Result<Self> {
        self.trivially_reduced(axes, 0).unwrap_or_else(|| self.widened(|x| reduce!(x, axes, mlx_sum_axes)))
    }

    pub fn product(&self, axes: &[usize]) -> Result<Self> {
        self.trivially_reduced(axes, 1).unwrap_or_else(|| self.widened(|x| reduce!(x, axes, mlx_prod_axes)))
    }

    pub fn max(&self, axes: &[usize]) -> Result<Self> {
        self.trivially_reduced(axes, self.dtype().limits().0)
            .unwrap_or_else(|| reduce!(self, axes, mlx_max_axes))
    }

    pub fn min(&self, axes: &[usize]) -> Result<Self> {
        self.trivially_reduced(axes, self.dtype().limits().1)
            .unwrap_or_else(|| reduce!(self, axes, mlx_min_axes))
    }

    /// For floats. The mean of nothing is 0, as in ONNX Runtime.
    pub fn mean(&self, axes: &[usize]) -> Result<Self> {
        let count: i64 = axes.iter().map(|&axis| self.shape()[axis]).product();
        self.widened(|x| x.sum(axes)?.div(count.max(1)))
    }

    pub fn log_sum_exp(&self, axes: &[usize]) -> Result<Self> {
        self.trivially_reduced(axes, f64::NEG_INFINITY).unwrap_or_else(|| {
            if self.dtype() != DType::F64 {
                return self.widened(|x| reduce!(x, axes, mlx_logsumexp_axes));
            }
            let peak = self.max(axes)?;
            let total = self.sub(&peak)?.exp()?.sum(axes)?.log()?.add(&peak)?;
            total.or_else(&peak.abs()?.ne(f64::INFINITY)?, peak)
        })
    }

    /// The greatest of all elements, as a scalar.
    pub fn max_of_all(&self) -> Result<Self> {
        self.max(&(0..self.rank()).collect::<Vec<_>>())?.reshape(&[])
    }

    /// The first position of the greatest or least element, as uint32.
    pub fn arg_extreme(&self, axis: usize, greatest: bool) -> Result<Self> {
        guard::require(Primitive::ArgReduce, self.dtype())?;
        ensure!(self.shape()[axis] > 0, "axis {axis} of shape {:?} has no element to choose", self.shape());
        let axis = int(axis)?;
        match greatest {
            true => build!([self] mlx_argmax_axis(self.raw(), axis, true)),
            false => build!([self] mlx_argmin_axis(self.raw(), axis, true)),
        }
    }

    /// The stable ascending order, as uint32, with NaN last.
    pub fn argsort(&self, axis: usize) -> Result<Self> {
        guard::require(Primitive::Sort, self.dtype())?;
        // Both GPUs can sort the wrong rows of a transposed view.
        let (packed, axis) = (self.contiguous()?, int(axis)?);
        build!([&packed] mlx_argsort_axis(packed.raw(), axis))
    }

    pub fn cumulative_sum(&self, axis: usize, reverse: bool, inclusive: bool) -> Result<Self> {
        self.scan(
            axis,
            inclusive,
            0,
            |x, axis, dtype| build!([x] mlx_cumsum_axis(x.raw(), axis, reverse, inclusive, dtype)),
        )
    }

    pub fn cumulative_product(&self, axis: usize, reverse: bool, inclusive: bool) -> Result<Self> {
        self.scan(
            axis,
            inclusive,
            1,
            |x, axis, dtype| build!([x] mlx_cumprod_axis(x.raw(), axis, reverse, inclusive, dtype)),
        )
    }

    fn scan(
        &self,
        axis: usize,
        inclusive: bool,
        identity: i64,
        scan: impl FnOnce(&Self, i32, sys::mlx_optional_dtype) -> Result<Self>,
    ) -> Result<Self> {
        match self.shape()[axis] {
            0 | 1 if inclusive => Ok(self.clone()),
            0 | 1 => Self::full(self.shape(), identity, self.dtype()),
            _ => self.widened(|x| {
                // Metal scans a view in place, where an exclusive scan overwrites what it has yet to read.
                let x = if inclusive { x.clone() } else { x.contiguous()? };
                scan(&x, int(axis)?, sys::mlx_optional_dtype::default())
            }),
        }
    }

    pub fn softmax(&self, axis: usize) -> Result<Self> {
        if self.is_empty() {
            return Ok(self.clone());
        }
        if self.dtype() == DType::F64 {
            let weights = self.sub(self.max(&[axis])?)?.exp()?;
            return weights.div(weights.sum(&[axis])?);
        }
        let index = int(axis)?;
        let softmax = |x: &Self| build!([x] mlx_softmax_axis(x.raw(), index, true));
        if axis + 1 == self.rank() { self.widened_on_cpu(softmax) } else { self.widened(softmax) }
    }

    fn widened_on_cpu(&self, work: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        work(&self.cast(kernel_dtype(self.dtype())?)?)?.cast(self.dtype())
    }
}

/// The type that heavy kernels run in. The CPU's half-precision ones are slow and inexact.
pub(in crate::mlx) fn kernel_dtype(dtype: DType) -> Result<DType> {
    Ok(if device::selected()?.backend == Backend::Cpu { dtype.widened() } else { dtype })
}
