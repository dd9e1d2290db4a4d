//! Conversions between element types.

use super::fold::{foldable, unary};
use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types};
use crate::lowering::{Lowering, Reader};
use crate::mlx::Array;

const LIMITS: &str =
    "Not to 4 bits. A float that is NaN or outside the integer type gives an unspecified value.";

pub const OPS: &[Op] = &[
    onnx("Cast", 6..=28, cast).limits(LIMITS),
    onnx("CastLike", 15..=25, cast).limits(LIMITS),
    onnx("BitCast", 26..=26, bit_cast).limits("Not 4-bit types."),
];

pub fn convert(x: &Array, to: DType) -> Result<Array> {
    // CPUs narrow a float through 32 bits, where a GPU would saturate at once.
    let through_int32 = x.dtype().is_float() && to.is_integer() && to.bits() < 32;
    if through_int32 { x.cast(DType::I32)?.cast(to) } else { x.cast(to) }
}

fn target(node: &mut Reader) -> Result<DType, Decline> {
    node.ignore("to", "the output has that type");
    let to = node.output_dtype(0)?;
    ensure!(to.bits() > 4, "the target is {to}, supported: types of 8 bits or more");
    Ok(to)
}

fn cast(node: &mut Reader) -> Result<Lowering, Decline> {
    node.ignore("saturate", "float8 only");
    node.ignore("round_mode", "float8 only");
    node.ignore_input(1, "only its type matters, which the output has");
    let (x, to) = (node.input(0, Types::ANY)?, target(node)?);
    let lowering = foldable([x], to, |it| Ok(it[0]), move |_, it| convert(&it[0], to));
    let keeps_every_index = x.dtype == to || (x.dtype, to) == (DType::I32, DType::I64);
    Ok(if keeps_every_index { lowering.rearranges() } else { lowering })
}

fn bit_cast(node: &mut Reader) -> Result<Lowering, Decline> {
    let to = target(node)?;
    let from = node.info(0).and_then(|info| info.dtype()).unwrap_or(to);
    ensure!(from.bits() == to.bits(), "{from} and {to} differ in width");
    unary(node, Types::ANY, move |x| x.bit_cast(to))
}
