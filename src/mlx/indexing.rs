//! Gathers and scatters. MLX checks no index, so callers pass only indices that they know are in range.
//! A negative one counts from the end.

use super::call::{build, int};
use super::guard::{self, Primitive};
use super::{Array, Operand};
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
            Combine::Replace => build!([self] mlx_scatter_single(base, at, new, 0)),
            Combine::Add => build!([self] mlx_scatter_add_single(base, at, new, 0)),
            Combine::Multiply => build!([self] mlx_scatter_prod_single(base, at, new, 0)),
            Combine::Max => build!([self] mlx_scatter_max_single(base, at, new, 0)),
            Combine::Min => build!([self] mlx_scatter_min_single(base, at, new, 0)),
        }
    }
}
