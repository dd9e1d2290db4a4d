//! Exact matrix products of integers.
//!
//! MLX multiplies only floats. float32 holds any sum of 256 products of bytes exactly, so longer sums are
//! taken in pieces of that length, and wider integers byte by byte.

use crate::error::Result;
use crate::ir::DType::{F32, I32, U32, U64};
use crate::ir::shape;
use crate::mlx::Array;

pub const EXACT_TERMS: i64 = 256;
/// int32 holds any sum of this many products of bytes.
const TERMS_IN_INT32: i64 = 1 << 15;
/// Up to this many terms in all, one elementwise product is less work than those of the bytes.
const FEW_TERMS: i64 = 1 << 20;

/// Adds up `piece(start, count)` over `length` in pieces of at most `most`.
pub fn in_pieces(length: i64, most: i64, piece: impl Fn(i64, i64) -> Result<Array>) -> Result<Array> {
    let integers = |start: i64| piece(start, most.min(length - start));
    (most..length).step_by(most as usize).try_fold(integers(0)?, |sum, start| sum.add(integers(start)?))
}

pub fn exact(sums: &Array) -> Result<Array> {
    sums.round()?.cast(I32)
}

/// Adds up `product` over pieces of the axis that the factors share.
fn over_terms(
    a: &Array,
    b: &Array,
    most: i64,
    product: impl Fn(&Array, &Array) -> Result<Array>,
) -> Result<Array> {
    let (a_axis, b_axis) = (a.rank() - 1, b.rank().saturating_sub(2));
    in_pieces(a.shape()[a_axis], most, |start, count| {
        product(&a.narrow(a_axis, start, count)?, &b.narrow(b_axis, start, count)?)
    })
}

/// Of float32 factors from -255 to 255, as int32.
pub fn exact_product(a: &Array, b: &Array) -> Result<Array> {
    Array::product_shape(a.shape(), b.shape())?;
    over_terms(a, b, EXACT_TERMS, |a, b| exact(&a.matmul(b)?))
}

/// As NumPy's `matmul`, which wraps round.
pub fn wrapping_product(a: &Array, b: &Array) -> Result<Array> {
    let result = Array::product_shape(a.shape(), b.shape())?;
    let (results, given) = (shape::size(&result)?, a.size() + b.size());
    if results.saturating_mul(a.shape()[a.rank() - 1]) > FEW_TERMS.max(4 * (given + results)) {
        return by_bytes(a, b);
    }
    let (a, b) = (a.with_rank(2)?, if b.rank() == 1 { b.insert_axis(1)? } else { b.clone() });
    let terms = a.insert_axis(a.rank())?.mul(b.insert_axis(b.rank() - 2)?)?;
    terms.sum(&[terms.rank() - 2])?.reshape(&result)
}

/// Long multiplication, without the digits that would fall off the top.
fn by_bytes(a: &Array, b: &Array) -> Result<Array> {
    let (digits, unsigned) = (a.dtype().size(), if a.dtype().size() == 8 { U64 } else { U32 });
    let bytes_of = |x: &Array| {
        let x = x.cast(unsigned)?;
        (0..digits as i64)
            .map(|at| x.shift_right(8 * at)?.bit_and(255)?.cast(F32))
            .collect::<Result<Vec<_>>>()
    };
    let (left, right, mut total) = (bytes_of(a)?, bytes_of(b)?, Array::scalar(0, unsigned)?);
    for (i, j) in (0..digits).flat_map(|i| (0..digits - i).map(move |j| (i, j))) {
        let sums =
            over_terms(&left[i], &right[j], TERMS_IN_INT32, |a, b| exact_product(a, b)?.cast(unsigned))?;
        total = total.add(sums.shift_left(8 * (i + j) as i64)?)?;
    }
    total.cast(a.dtype())
}
