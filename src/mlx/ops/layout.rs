//! Operations that move or view elements without computing on them.

use super::views::Origin;
use crate::error::{Result, ensure};
use crate::ir::shape::{self, Span};
use crate::mlx::call::{ArrayList, build, check, int, ints, stream_for};
use crate::mlx::{Array, Operand, guard, sys};

impl Array {
    pub fn reshape(&self, to: &[i64]) -> Result<Self> {
        if self.shape() == to {
            return Ok(self.clone());
        }
        ensure!(guard::shape(to)? == self.size(), "shape {:?} cannot be reshaped to {to:?}", self.shape());
        if self.is_empty() {
            return Self::empty(to, self.dtype());
        }
        self.reshape_by_shortcut(to).unwrap_or_else(|| {
            let dims = ints(to)?;
            let reshaped = build!([self] mlx_reshape(self.raw(), dims.as_ptr(), dims.len()))?;
            Ok(reshaped.with_origin(Origin::Reshaped(self.clone())))
        })
    }

    pub fn flatten(&self) -> Result<Self> {
        self.reshape(&[self.size()])
    }

    /// A matrix whose rows are everything from `axis` on.
    pub fn as_matrix(&self, axis: usize) -> Result<Self> {
        self.reshape(&[shape::size(&self.shape()[..axis])?, shape::size(&self.shape()[axis..])?])
    }

    /// Replaces one dimension by others with the same product.
    pub fn split_axis(&self, axis: usize, dims: &[i64]) -> Result<Self> {
        self.reshape(&shape::splice(self.shape(), axis, dims))
    }

    pub fn insert_axis(&self, axis: usize) -> Result<Self> {
        self.reshape(&[&self.shape()[..axis], &[1], &self.shape()[axis..]].concat())
    }

    pub fn with_rank(&self, rank: usize) -> Result<Self> {
        self.reshape(&shape::with_rank(self.shape(), rank))
    }

    /// The elements as a vector along `axis` of an array of that rank, ready to broadcast.
    pub fn along(&self, axis: usize, rank: usize) -> Result<Self> {
        self.reshape(&shape::along(axis, self.size(), rank))
    }

    pub fn transpose(&self, order: &[usize]) -> Result<Self> {
        if order.iter().copied().eq(0..self.rank()) {
            return Ok(self.clone());
        }
        let permutes = order.len() == self.rank() && (0..self.rank()).all(|axis| order.contains(&axis));
        ensure!(permutes, "{order:?} is not an order of the axes of shape {:?}", self.shape());
        self.transpose_by_shortcut(order).unwrap_or_else(|| {
            let axes = ints(order)?;
            let transposed = build!([self] mlx_transpose_axes(self.raw(), axes.as_ptr(), axes.len()))?;
            Ok(transposed.with_origin(Origin::Transposed(self.clone(), order.to_vec())))
        })
    }

    pub fn move_axis(&self, from: usize, to: usize) -> Result<Self> {
        let mut order: Vec<_> = (0..self.rank()).filter(|&axis| axis != from).collect();
        order.insert(to, from);
        self.transpose(&order)
    }

    /// Swaps the last two axes.
    pub fn transposed(&self) -> Result<Self> {
        ensure!(
            self.rank() >= 2,
            "a tensor of shape {:?} was given where a matrix is expected",
            self.shape()
        );
        self.move_axis(self.rank() - 1, self.rank() - 2)
    }

    pub fn broadcast_to(&self, to: &[i64]) -> Result<Self> {
        if self.shape() == to {
            return Ok(self.clone());
        }
        guard::tensor(to, self.dtype())?;
        ensure!(
            shape::broadcasts_to(self.shape(), to),
            "shape {:?} cannot be broadcast to {to:?}",
            self.shape()
        );
        let dims = ints(to)?;
        Ok(build!([self] mlx_broadcast_to(self.raw(), dims.as_ptr(), dims.len()))?
            .with_origin(Origin::Strided))
    }

    /// The same elements, packed in row-major order.
    pub fn contiguous(&self) -> Result<Self> {
        build!([self] mlx_contiguous(self.raw(), false))
    }

    /// The same elements, once `earlier` is computed. MLX works on many branches of a graph at once, so work that
    /// is done in parts to save memory must say that each follows the last.
    pub fn after<'a>(&self, earlier: impl IntoIterator<Item = &'a Self>) -> Result<Self> {
        let earlier: Vec<_> = earlier.into_iter().filter(|it| !it.is_empty()).collect();
        if earlier.is_empty() || self.is_empty() {
            return Ok(self.clone());
        }
        let (mut results, own, earlier) =
            (ArrayList::unset(), ArrayList::new([self]), ArrayList::new(earlier));
        // SAFETY: both lists are live, and mlx-c fills an unset one.
        check(unsafe { sys::mlx_depends(&mut results.0, own.0, earlier.0) })?;
        Ok(results.to_vec()?.remove(0))
    }

    /// One span for each axis.
    pub fn slice(&self, spans: &[Span]) -> Result<Self> {
        let counts: Vec<_> = spans.iter().map(|span| span.count).collect();
        if counts.contains(&0) {
            return Self::empty(&counts, self.dtype());
        }
        if spans.iter().zip(self.shape()).all(|(&span, &dim)| span == Span::new(0, dim)) {
            return Ok(self.clone());
        }
        let [starts, stops, steps] = self.bounds(spans)?;
        let rank = starts.len();
        let view = build!([self] mlx_slice(self.raw(), starts.as_ptr(), rank, stops.as_ptr(), rank, steps.as_ptr(), rank))?;
        // Several GPU kernels have misread negative strides.
        if steps.iter().any(|&step| step < 0) {
            return view.contiguous();
        }
        let mut cut = (0..rank).filter(|&axis| counts[axis] != self.shape()[axis]);
        Ok(view.with_origin(match (cut.next(), cut.next()) {
            (Some(axis), None) if steps[axis] == 1 => {
                Origin::Narrowed { whole: self.clone(), axis, start: spans[axis].start }
            }
            _ => Origin::Strided,
        }))
    }

    /// The array with `part` written at `corner`. MLX reuses the buffer if nothing else holds it by then.
    pub fn overwrite(self, corner: &[i64], part: &Self) -> Result<Self> {
        if part.is_empty() {
            return Ok(self);
        }
        let spans: Vec<_> =
            corner.iter().zip(part.shape()).map(|(&start, &count)| Span::new(start, count)).collect();
        let ([starts, stops, steps], part) = (self.bounds(&spans)?, part.to_array(self.dtype())?);
        let rank = starts.len();
        build!([&self, &part] mlx_slice_update(self.raw(), part.raw(), starts.as_ptr(), rank, stops.as_ptr(), rank, steps.as_ptr(), rank))
    }

    /// Starts, stops and steps as MLX reads them, where a negative stop counts from the end.
    fn bounds(&self, spans: &[Span]) -> Result<[Vec<i32>; 3]> {
        let (mut starts, mut stops, mut steps) = (Vec::new(), Vec::new(), Vec::new());
        for (span, &dim) in spans.iter().zip(self.shape()) {
            let step = if span.count == 1 { 1 } else { span.step };
            let last = span.start + (span.count - 1) * step;
            ensure!(
                (0..dim).contains(&span.start) && (0..dim).contains(&last),
                "positions {} to {last} are out of range for a dimension of {dim}",
                span.start
            );
            let stop = last + step.signum();
            starts.push(int(span.start)?);
            stops.push(int(if stop < 0 { -dim - 1 } else { stop })?);
            steps.push(int(step)?);
        }
        Ok([starts, stops, steps])
    }

    /// `count` positions of one axis, from `start`.
    pub fn narrow(&self, axis: usize, start: i64, count: i64) -> Result<Self> {
        self.slice(&Span::new(start, count).on(axis, self.shape()))
    }

    /// One position of an axis, without that axis.
    pub fn select(&self, axis: usize, position: i64) -> Result<Self> {
        self.narrow(axis, position, 1)?.split_axis(axis, &[])
    }

    pub fn flip(&self, axis: usize) -> Result<Self> {
        let count = self.shape()[axis];
        self.slice(&Span { start: count - 1, step: -1, count }.on(axis, self.shape()))
    }

    /// `N` equal parts of one axis.
    pub fn chunks<const N: usize>(&self, axis: usize) -> Result<[Self; N]> {
        let length = self.shape()[axis];
        ensure!(length % N as i64 == 0, "a dimension of {length} cannot be split into {N} equal parts");
        let width = length / N as i64;
        let parts: Vec<_> =
            (0..N as i64).map(|part| self.narrow(axis, part * width, width)).collect::<Result<_>>()?;
        Ok(std::array::from_fn(|part| parts[part].clone()))
    }

    pub fn concat(parts: &[Self], axis: usize) -> Result<Self> {
        let shape = shape::concatenated(parts.iter().map(Self::shape), axis)?;
        let dtype = parts[0].dtype();
        let filled = parts.iter().filter(|part| !part.is_empty()).map(|part| part.to_array(dtype));
        match &filled.collect::<Result<Vec<_>>>()?[..] {
            [] => Self::empty(&shape, dtype),
            [only] => Ok(only.clone()),
            filled => {
                if let [first, second] = filled
                    && let Some(joined) = first.join_by_shortcut(second, axis)
                {
                    return joined;
                }
                guard::tensor(&shape, dtype)?;
                let (list, axis, stream) = (ArrayList::new(filled), int(axis)?, stream_for([dtype])?);
                build!(on stream, &[], mlx_concatenate_axis(list.0, axis))
            }
        }
    }

    pub fn stack(parts: &[Self], axis: usize) -> Result<Self> {
        Self::concat(&parts.iter().map(|part| part.insert_axis(axis)).collect::<Result<Vec<_>>>()?, axis)
    }

    /// Adds `value` before and after each axis. Negative amounts crop.
    pub fn pad(&self, amounts: &[(i64, i64)], value: impl Operand) -> Result<Self> {
        if amounts.iter().all(|&amount| amount == (0, 0)) {
            return Ok(self.clone());
        }
        let value = value.to_array(self.dtype())?;
        let with_dims = || amounts.iter().zip(self.shape());
        let padded: Vec<_> = with_dims()
            .map(|(&(before, after), &dim)| dim.saturating_add(before).saturating_add(after))
            .collect();
        guard::tensor(&padded, self.dtype())?;
        let kept = |(&(before, after), &dim): (&(i64, i64), &i64)| {
            Span::new(-before.min(0), (dim + before.min(0) + after.min(0)).max(0))
        };
        let cropped = self.slice(&with_dims().map(kept).collect::<Vec<_>>())?;
        if cropped.is_empty() {
            return value.broadcast_to(&padded);
        }
        if cropped.shape() == padded {
            return Ok(cropped);
        }
        let axes = ints(&(0..self.rank()).collect::<Vec<_>>())?;
        let before = ints(&amounts.iter().map(|amount| amount.0.max(0)).collect::<Vec<_>>())?;
        let after = ints(&amounts.iter().map(|amount| amount.1.max(0)).collect::<Vec<_>>())?;
        let rank = axes.len();
        build!([&cropped] mlx_pad(cropped.raw(), axes.as_ptr(), rank, before.as_ptr(), rank, after.as_ptr(), rank, value.raw(), c"constant".as_ptr()))
    }

    pub fn pad_axis(&self, axis: usize, amount: (i64, i64), value: impl Operand) -> Result<Self> {
        let mut amounts = vec![(0, 0); self.rank()];
        amounts[axis] = amount;
        self.pad(&amounts, value)
    }

    /// A view whose element at each index is the one at the index times `strides` of the packed array.
    pub fn strided(&self, dims: &[i64], strides: &[i64]) -> Result<Self> {
        if guard::shape(dims)? == 0 {
            return Self::empty(dims, self.dtype());
        }
        let last: i64 = dims.iter().zip(strides).map(|(dim, stride)| (dim - 1) * stride).sum();
        let inside = dims.len() == strides.len() && strides.iter().all(|&it| it >= 0) && last < self.size();
        ensure!(inside, "a window reaches outside a tensor of shape {:?}", self.shape());
        // MLX only flattens its input, which leaves a stepped or repeated vector as it is, and then refuses that.
        let (dims, packed) = (ints(dims)?, self.contiguous()?);
        let view = build!([&packed] mlx_as_strided(packed.raw(), dims.as_ptr(), dims.len(), strides.as_ptr(), strides.len(), 0))?;
        Ok(view.with_origin(Origin::Strided))
    }
}
