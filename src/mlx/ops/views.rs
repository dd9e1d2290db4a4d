//! Keeps chains of reshapes, transposes and slices short.
//!
//! Each is a primitive, which costs host time on every run and stops MLX's fusion. So until an array is
//! evaluated it remembers what it is a view of, and later operations start from there. A view that nothing
//! uses after all is never evaluated.

use crate::error::Result;
use crate::ir::shape;
use crate::mlx::Array;

#[derive(Clone)]
pub(in crate::mlx) enum Origin {
    Reshaped(Array),
    Transposed(Array, Vec<usize>),
    Narrowed {
        whole: Array,
        axis: usize,
        start: i64,
    },
    /// The start of an axis of a buffer whose remainder is free to be written.
    Front {
        buffer: Array,
        axis: usize,
    },
    /// Any other view.
    Strided,
}

impl Array {
    /// The first `count` positions of an axis, which must have more. Joining something to them on that axis
    /// writes it after them, which MLX does in place if nothing else holds this array by then.
    pub fn front(self, axis: usize, count: i64) -> Result<Self> {
        assert!(count < self.shape()[axis]);
        Ok(self.narrow(axis, 0, count)?.with_origin(Origin::Front { buffer: self, axis }))
    }

    /// The array that this is the `front` of.
    pub fn behind_front(&self) -> Option<Self> {
        if let Origin::Front { buffer, .. } = self.origin()? { Some(buffer) } else { None }
    }

    pub(in crate::mlx) fn join_by_shortcut(&self, next: &Self, on: usize) -> Option<Result<Self>> {
        let Origin::Front { buffer, axis } = self.origin()? else { return None };
        let (held, mut corner) = (self.shape()[axis], vec![0; self.rank()]);
        let end = held + next.shape()[axis];
        corner[axis] = held;
        (on == axis && end < buffer.shape()[axis]).then(|| buffer.overwrite(&corner, next)?.front(axis, end))
    }

    /// Whether a reshape may have to copy it. This only steers speed.
    fn may_be_strided(&self) -> bool {
        match self.origin() {
            None => false,
            Some(Origin::Reshaped(source)) => source.may_be_strided(),
            Some(_) => true,
        }
    }

    fn packed_source(&self) -> Option<Self> {
        match self.origin()? {
            Origin::Reshaped(source) if !source.may_be_strided() => Some(source),
            _ => None,
        }
    }

    pub(in crate::mlx) fn reshape_by_shortcut(&self, to: &[i64]) -> Option<Result<Self>> {
        match self.origin()? {
            Origin::Reshaped(source) => Some(source.reshape(to)),
            // Splitting the whole's last axis instead gives all of its parts one reshape.
            Origin::Narrowed { whole, axis, start }
                if axis + 1 == whole.rank() && !whole.may_be_strided() =>
            {
                let (width, total) = (self.shape()[axis], whole.shape()[axis]);
                let sliced = match *to {
                    [.., last] if last == width => to.len() - 1,
                    [.., parts, last] if parts * last == width && start % last == 0 && total % last == 0 => {
                        to.len() - 2
                    }
                    _ => return None,
                };
                let unit = width / to[sliced];
                let reshaped = whole.reshape(&shape::splice(to, sliced, &[total / unit]));
                Some(reshaped.and_then(|it| it.narrow(sliced, start / unit, to[sliced])))
            }
            _ => None,
        }
    }

    /// `order` must be a permutation of the axes.
    pub(in crate::mlx) fn transpose_by_shortcut(&self, order: &[usize]) -> Option<Result<Self>> {
        match self.origin() {
            Some(Origin::Transposed(source, first)) => {
                Some(source.transpose(&order.iter().map(|&axis| first[axis]).collect::<Vec<_>>()))
            }
            Some(Origin::Narrowed { whole, axis, start }) => {
                let moved = order.iter().position(|&from| from == axis)?;
                Some(whole.transpose(order).and_then(|it| it.narrow(moved, start, self.shape()[axis])))
            }
            _ => {
                let keeps_order = order.iter().filter(|&&axis| self.shape()[axis] != 1).is_sorted();
                let to: Vec<_> = order.iter().map(|&axis| self.shape()[axis]).collect();
                (keeps_order && !self.may_be_strided()).then(|| self.reshape(&to))
            }
        }
    }

    /// Does elementwise work in the shape that an operand was reshaped from, if the others can follow for free.
    pub(in crate::mlx) fn unreshaped<const N: usize>(
        operands: [&Self; N],
        work: impl FnOnce([&Self; N]) -> Result<Self>,
    ) -> Result<Self> {
        let Some((result, source)) = operands.iter().find_map(|it| Some((it.shape(), it.packed_source()?)))
        else {
            return work(operands);
        };
        let same_rows = source.shape().last() == result.last();
        let follows = |it: &Self| match it.shape() {
            full if full == result => match it.packed_source() {
                Some(own) => same_rows || own.shape() == source.shape(),
                None => same_rows && !it.may_be_strided(),
            },
            [] => true,
            [1] => source.rank() > 0 && !result.is_empty(),
            [width] => same_rows && Some(width) == result.last(),
            _ => false,
        };
        if !operands.iter().all(|it| follows(it)) {
            return work(operands);
        }
        let moved =
            operands.map(|it| if it.shape() == result { it.reshape(source.shape()) } else { Ok(it.clone()) });
        let moved = moved.into_iter().collect::<Result<Vec<_>>>()?;
        work(std::array::from_fn(|at| &moved[at]))?.reshape(result)
    }

    /// The rows of the last axis in the shape that they came in, if they were reshaped since.
    pub fn source_of_rows(&self) -> Option<Self> {
        self.packed_source().filter(|it| it.rank() > 1 && it.shape().last() == self.shape().last())
    }

    /// Does work that maps each row of the last axis to a new one, in the shape that the rows came in.
    pub(in crate::mlx) fn by_rows(&self, work: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        match self.source_of_rows() {
            Some(source) => {
                let rows = work(&source)?;
                rows.reshape(&shape::splice(self.shape(), self.rank() - 1, &rows.shape()[rows.rank() - 1..]))
            }
            None => work(self),
        }
    }

    /// Does work that treats each position of `axis` alike to all parts at once, if they make up one array.
    pub(in crate::mlx) fn together<const N: usize>(
        parts: [&Self; N],
        axis: usize,
        work: impl Fn(&Self) -> Result<Self>,
    ) -> Result<[Self; N]> {
        let place = |part: &Self| match part.origin()? {
            Origin::Narrowed { whole, axis: narrowed, start } if narrowed == axis => Some((whole, start)),
            _ => None,
        };
        let total: i64 = parts.iter().map(|part| part.shape()[axis]).sum();
        let places = parts.iter().map(|part| place(part)).collect::<Option<Vec<_>>>();
        let places = places
            .filter(|all| all.iter().all(|it| it.0.shape()[axis] == total && it.0.is_view_like(&all[0].0)));
        let results: Vec<_> = match places {
            Some(places) => {
                let whole = work(&places[0].0)?;
                let part =
                    |(part, place): (&&Self, &(Self, i64))| whole.narrow(axis, place.1, part.shape()[axis]);
                parts.iter().zip(&places).map(part).collect::<Result<_>>()?
            }
            None => parts.iter().map(|part| work(part)).collect::<Result<_>>()?,
        };
        Ok(std::array::from_fn(|at| results[at].clone()))
    }

    /// Whether both are known to be the same view of one array.
    fn is_view_like(&self, other: &Self) -> bool {
        self.is_same(other)
            || self.shape() == other.shape()
                && match (self.origin(), other.origin()) {
                    (Some(Origin::Reshaped(a)), Some(Origin::Reshaped(b))) => a.is_view_like(&b),
                    (Some(Origin::Transposed(a, i)), Some(Origin::Transposed(b, j))) => {
                        i == j && a.is_view_like(&b)
                    }
                    _ => false,
                }
    }
}
