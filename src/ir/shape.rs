//! Checked arithmetic on shapes and axes.

use crate::error::{Result, bail, ensure};

/// The number of elements. Fails on a negative dimension or an overflow.
pub fn size(shape: &[i64]) -> Result<i64> {
    ensure!(shape.iter().all(|&dim| dim >= 0), "shape {shape:?} has a negative dimension");
    if shape.contains(&0) {
        return Ok(0);
    }
    match shape.iter().try_fold(1i64, |size, &dim| size.checked_mul(dim)) {
        Some(size) => Ok(size),
        None => bail!("shape {shape:?} is too large"),
    }
}

/// Row-major strides, in elements.
pub fn strides(shape: &[i64]) -> Vec<i64> {
    let mut strides = vec![1i64; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis]);
    }
    strides
}

pub fn broadcast(a: &[i64], b: &[i64]) -> Result<Vec<i64>> {
    let rank = a.len().max(b.len());
    let dims = with_rank(a, rank).into_iter().zip(with_rank(b, rank));
    dims.map(|(x, y)| {
        ensure!(x == y || x == 1 || y == 1, "shapes {a:?} and {b:?} cannot be broadcast together");
        Ok(if x == 1 { y } else { x })
    })
    .collect()
}

/// Whether `shape` stretches to `target` without enlarging it.
pub fn broadcasts_to(shape: &[i64], target: &[i64]) -> bool {
    broadcast(shape, target).is_ok_and(|both| both == target)
}

/// `shape` with leading ones up to `rank`.
pub fn with_rank(shape: &[i64], rank: usize) -> Vec<i64> {
    [&vec![1; rank.saturating_sub(shape.len())], shape].concat()
}

/// `shape` with one dimension replaced by any number of others.
pub fn splice(shape: &[i64], axis: usize, dims: &[i64]) -> Vec<i64> {
    [&shape[..axis], dims, &shape[axis + 1..]].concat()
}

/// A shape of ones, but for `length` at `axis`.
pub fn along(axis: usize, length: i64, rank: usize) -> Vec<i64> {
    splice(&vec![1; rank], axis, &[length])
}

/// An axis counted from the front, given one that may count from the back.
pub fn axis(axis: i64, rank: usize) -> Result<usize> {
    let rank = rank as i64;
    ensure!((-rank..rank).contains(&axis), "axis {axis} is out of range for a tensor of rank {rank}");
    Ok(axis.rem_euclid(rank) as usize)
}

pub fn axes(given: &[i64], rank: usize) -> Result<Vec<usize>> {
    let mut axes = Vec::with_capacity(given.len());
    for &one in given {
        let one = axis(one, rank)?;
        ensure!(!axes.contains(&one), "axes {given:?} name axis {one} twice");
        axes.push(one);
    }
    Ok(axes)
}

/// The dimensions of a tensor that must have rank `N`.
pub fn dims<const N: usize>(shape: &[i64], what: &str) -> Result<[i64; N]> {
    match shape.try_into() {
        Ok(dims) => Ok(dims),
        Err(_) => bail!("{what} has shape {shape:?}, expected rank {N}"),
    }
}

pub fn expect(shape: &[i64], wanted: &[i64], what: &str) -> Result<()> {
    ensure!(shape == wanted, "{what} has shape {shape:?}, expected {wanted:?}");
    Ok(())
}

/// Division that rounds up, for a positive divisor.
pub fn ceil_div(a: i64, b: i64) -> i64 {
    a.div_euclid(b) + i64::from(a.rem_euclid(b) != 0)
}

/// Evenly spaced positions along one axis, all of them inside it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    pub start: i64,
    pub step: i64,
    pub count: i64,
}

impl Span {
    pub fn new(start: i64, count: i64) -> Self {
        Self { start, step: 1, count }
    }

    /// Spans that take all of `shape`, but `self` along `axis`.
    pub fn on(self, axis: usize, shape: &[i64]) -> Vec<Self> {
        let span = |(index, &dim)| if index == axis { self } else { Self::new(0, dim) };
        shape.iter().enumerate().map(span).collect()
    }
}

/// The shape of tensors joined along `axis`.
pub fn concatenated<'a>(shapes: impl IntoIterator<Item = &'a [i64]>, axis: usize) -> Result<Vec<i64>> {
    let mut shapes = shapes.into_iter();
    let Some(first) = shapes.next() else { bail!("there are no tensors to join") };
    let mut joined = first.to_vec();
    for shape in shapes {
        let fits = shape.len() == first.len() && splice(shape, axis, &[]) == splice(first, axis, &[]);
        ensure!(fits, "shapes {first:?} and {shape:?} cannot be joined along axis {axis}");
        joined[axis] += shape[axis];
    }
    Ok(joined)
}

/// Where an axis of `[N, C, spatial...]` is in `[N, spatial..., C]`.
pub fn channels_last_axis(axis: usize, rank: usize) -> usize {
    match axis {
        0 => 0,
        1 => rank - 1,
        _ => axis - 1,
    }
}
