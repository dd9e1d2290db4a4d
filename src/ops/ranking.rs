//! Puts the elements along an axis in order.

use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[onnx("TopK", 1..=24, top_k).limits("Always sorted. NaN comes last.")];

/// MLX sorts this many in one threadgroup.
const SHORT: i64 = 2048;
const LEAST_BLOCK: i64 = 8;

fn top_k(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, count) = (node.input(0, Types::NUMERIC)?, node.required_parameter("k", 1)?);
    let (axis, largest) = (node.attr_or("axis", -1)?, node.attr_or("largest", true)?);
    node.ignore("sorted", "a sorted result satisfies both");
    node.makes_outputs(2);
    Ok(Lowering::many(move |cx| {
        let (axis, x, count) = (cx.axis(axis, x)?, cx.array(x)?, cx.int(count)?);
        ensure!((0..=x.shape()[axis]).contains(&count), "k is {count}, expected 0 to {}", x.shape()[axis]);
        let positions = leading_positions(&x, axis, count, largest)?;
        Ok([x.take_along(&positions, axis)?, positions.cast(DType::I64)?])
    }))
}

/// Of the `count` largest or least elements, as uint32, with the first of ties first and NaN last.
pub fn leading_positions(x: &Array, axis: usize, count: i64, largest: bool) -> Result<Array> {
    let keys = match (largest, x.dtype().is_float()) {
        (false, _) => x.clone(),
        (true, true) => x.neg()?,
        (true, false) => x.bit_not()?,
    };
    let length = x.shape()[axis];
    let block = ((length / count.max(1)).isqrt() as u64).next_power_of_two() as i64;
    if length <= SHORT || block < LEAST_BLOCK || count == 0 || x.is_empty() || x.dtype() == DType::F64 {
        return keys.argsort(axis)?.narrow(axis, 0, count);
    }
    let last = x.rank() - 1;
    let rows = in_integers(&keys)?.move_axis(axis, last)?;
    let positions = least_by_blocks(&rows.as_matrix(last)?, count, block)?;
    positions.reshape(&shape::splice(rows.shape(), last, &[count]))?.move_axis(last, axis)
}

/// In the same order, which then holds for `min` too: that would pass NaN on.
fn in_integers(keys: &Array) -> Result<Array> {
    if !keys.dtype().is_float() {
        return Ok(keys.clone());
    }
    let (bits, all_but_sign) = (keys.widen()?.bit_cast(DType::I32)?, i64::from(i32::MAX));
    let magnitude = bits.bit_and(all_but_sign)?;
    let is_nan = magnitude.gt(i64::from(f32::INFINITY.to_bits()))?;
    magnitude.or_else(&bits.ge(0)?, magnitude.neg()?)?.replace(&is_nan, all_but_sign)
}

/// The least keys of a row all lie in the `count` blocks whose own least are least, so only those are sorted.
fn least_by_blocks(keys: &Array, count: i64, block: i64) -> Result<Array> {
    let [rows, length] = shape::dims(keys.shape(), "the rows")?;
    let blocks = shape::ceil_div(length, block);
    let keys = keys.pad_axis(1, (0, blocks * block - length), keys.dtype().limits().1)?;
    let least = keys.reshape(&[rows, blocks, block])?.min(&[2])?;
    let chosen = least.argsort(1)?.narrow(1, 0, count)?;
    // In their first order, so that ties stay in theirs.
    let chosen = chosen.take_along(&chosen.argsort(1)?, 1)?;
    let candidates =
        chosen.mul(block)?.add(Array::iota(block, DType::U32)?)?.reshape(&[rows, count * block])?;
    candidates.take_along(&keys.take_along(&candidates, 1)?.argsort(1)?.narrow(1, 0, count)?, 1)
}
