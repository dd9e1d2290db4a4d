//! Gathers and scatters. MLX checks no index, so callers pass only indices that they know are in range.
//! A negative one counts from the end.

use super::call::{ArrayList, build, check, int};
use super::guard::{self, Primitive};
use super::{Array, Operand, sys};
use crate::error::{Result, ensure};
use crate::ir::shape;

/// What a scatter does with the value that is already there.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Combine {
    Replace,
    Add,
    Multiply,
    Max,
    Min,
}

impl Array {
    /// Replaces `axis` by the axes of `indices`.
    pub fn take(&self, indices: &Self, axis: usize) -> Result<Self> {
        let result = shape::splice(self.shape(), axis, indices.shape());
        if guard::shape(&result)? == 0 {
            return Self::empty(&result, self.dtype());
        }
        // MLX's gather makes an intermediate of the two ranks added.
        if indices.rank() > 1 && self.rank() + indices.rank() > guard::MAX_RANK {
            return self.take(&indices.flatten()?, axis)?.reshape(&result);
        }
        let axis = int(axis)?;
        build!([self, indices] mlx_take_axis(self.raw(), indices.raw(), axis))
    }

    /// `indices` has this array's rank, and its other axes broadcast against this array's.
    pub fn take_along(&self, indices: &Self, axis: usize) -> Result<Self> {
        if indices.is_empty() {
            return Self::empty(indices.shape(), self.dtype());
        }
        let axis = int(axis)?;
        build!([self, indices] mlx_take_along_axis(self.raw(), indices.raw(), axis))
    }

    /// Writes row `i` of the matrix `updates` to row `rows[i]` of this matrix.
    pub fn scatter_rows(&self, rows: &Self, updates: &Self, combine: Combine) -> Result<Self> {
        guard::require(Primitive::Scatter, self.dtype())?;
        let [count, width] = shape::dims(updates.shape(), "the updates")?;
        ensure!(
            rows.shape() == [count] && self.shape()[1..] == [width],
            "the updates do not fit the indices"
        );
        if updates.is_empty() {
            return Ok(self.clone());
        }
        let updates = updates.to_array(self.dtype())?.insert_axis(1)?;
        let (base, at, new) = (self.raw(), rows.raw(), updates.raw());
        match combine {
            // Metal writes narrow elements through 32-bit atomics, counted from the start of the result. That is
            // aligned in a new buffer, but not in the slice that MLX would reuse if nothing else held it.
            Combine::Replace if self.dtype().bits() < 32 => {
                build!([self] mlx_scatter_single(base, at, new, 0))?.holding(self)
            }
            Combine::Replace => build!([self] mlx_scatter_single(base, at, new, 0)),
            Combine::Add => build!([self] mlx_scatter_add_single(base, at, new, 0)),
            Combine::Multiply => build!([self] mlx_scatter_prod_single(base, at, new, 0)),
            Combine::Max => build!([self] mlx_scatter_max_single(base, at, new, 0)),
            Combine::Min => build!([self] mlx_scatter_min_single(base, at, new, 0)),
        }
    }

    /// The same array, which keeps `other` alive until it is computed.
    fn holding(&self, other: &Self) -> Result<Self> {
        let (mut result, [own, held]) = (ArrayList::unset(), [self, other].map(|it| ArrayList::new([it])));
        // SAFETY: all three lists outlive the call.
        check(unsafe { sys::mlx_depends(&mut result.0, own.0, held.0) })?;
        Ok(result.to_vec()?.remove(0))
    }
}
