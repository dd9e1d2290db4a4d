//! Gathers and scatters. MLX checks no index, so callers pass only indices that they know are in range.
//! A negative one counts from the end.

use crate::error::{Result, ensure};
use crate::ir::{DType, shape};
use crate::mlx::call::{ArrayList, build, check, int};
use crate::mlx::guard::{self, Primitive};
use crate::mlx::{Array, Operand, sys, tally};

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
        tally::count_elements(shape::size(&result)?);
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

    /// For a cache `[B, H, capacity, D]` that is no slice of another array: writes each sequence of `new` at its
    /// own start, with one scatter. MLX reuses the buffer if nothing else holds it by then.
    pub fn overwrite_each(self, starts: &[i64], new: &Self) -> Result<Self> {
        guard::require(Primitive::Scatter, self.dtype())?;
        let [batch, heads, capacity, width] = shape::dims(self.shape(), "the cache")?;
        let [_, _, added, _] = shape::dims(new.shape(), "the new rows")?;
        shape::expect(new.shape(), &[batch, heads, added, width], "the new rows")?;
        let fits =
            starts.len() as i64 == batch && starts.iter().all(|it| (0..=capacity - added).contains(it));
        ensure!(fits, "{added} rows at {starts:?} do not fit a cache of shape {:?}", self.shape());
        if new.is_empty() {
            return Ok(self);
        }
        let sequences = Self::vector(DType::I32, (0..batch * added).map(|row| row / added))?;
        let positions = Self::vector(DType::I32, starts.iter().flat_map(|&start| start..start + added))?;
        let rows =
            new.to_array(self.dtype())?.move_axis(2, 1)?.reshape(&[batch * added, 1, heads, 1, width])?;
        let (indices, axes) = (ArrayList::new([&sequences, &positions]), [0, 2]);
        build!([&self] mlx_scatter(self.raw(), indices.0, rows.raw(), axes.as_ptr(), axes.len()))
    }

    /// The same array, which keeps `other` alive until it is computed.
    fn holding(&self, other: &Self) -> Result<Self> {
        let (mut result, [own, held]) = (ArrayList::unset(), [self, other].map(|it| ArrayList::new([it])));
        // SAFETY: all three lists outlive the call.
        check(unsafe { sys::mlx_depends(&mut result.0, own.0, held.0) })?;
        Ok(result.to_vec()?.remove(0))
    }
}
