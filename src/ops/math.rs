//! Mathematical functions of one tensor.

use super::fold::{foldable, pair, unary};
use super::{Op, fused, onnx};
use crate::error::{Decline, Result};
use crate::ir::{Number, Types};
use crate::lowering::{Lowering, Reader};
use crate::mlx::Array;

pub const NO_FLOAT64: &str = "No float64.";

pub const OPS: &[Op] = &[
    onnx("Abs", 6..=13, |node| signed(node, i128::abs, f64::abs, Array::abs)),
    onnx("Neg", 6..=13, |node| signed(node, |x| -x, |x| -x, Array::neg)),
    onnx("Floor", 6..=13, |node| exact(node, f64::floor, Array::floor)),
    onnx("Ceil", 6..=13, |node| exact(node, f64::ceil, Array::ceil)),
    onnx("Round", 11..=22, |node| exact(node, f64::round_ties_even, Array::round)),
    onnx("Sqrt", 6..=13, |node| exact(node, f64::sqrt, Array::sqrt)),
    onnx("Reciprocal", 6..=13, |node| exact(node, f64::recip, Array::reciprocal)),
    onnx("Sign", 9..=13, |node| unary(node, Types::NUMERIC, sign)),
    onnx("Exp", 6..=13, |node| function(node, Types::FLOAT, Array::exp)),
    onnx("Log", 6..=13, |node| function(node, Types::FLOAT, Array::log)),
    onnx("Erf", 9..=13, |node| function(node, Types::GPU_FLOAT, Array::erf)).limits(NO_FLOAT64),
    onnx("Sin", 7..=22, |node| function(node, Types::GPU_FLOAT, Array::sin)).limits(NO_FLOAT64),
    onnx("Cos", 7..=22, |node| function(node, Types::GPU_FLOAT, Array::cos)).limits(NO_FLOAT64),
    onnx("Tan", 7..=22, |node| function(node, Types::FLOAT, Array::tan)),
    onnx("Asin", 7..=22, |node| function(node, Types::FLOAT, Array::asin)),
    onnx("Acos", 7..=22, |node| function(node, Types::FLOAT, Array::acos)),
    onnx("Atan", 7..=22, |node| function(node, Types::FLOAT, Array::atan)),
    onnx("Sinh", 9..=22, |node| function(node, Types::FLOAT, Array::sinh)),
    onnx("Cosh", 9..=22, |node| function(node, Types::FLOAT, Array::cosh)),
    onnx("Tanh", 6..=13, |node| function(node, Types::FLOAT, Array::tanh)),
    onnx("Asinh", 9..=22, |node| function(node, Types::FLOAT, Array::asinh)),
    onnx("Acosh", 9..=22, |node| function(node, Types::FLOAT, Array::acosh)),
    onnx("Atanh", 9..=22, |node| function(node, Types::FLOAT, Array::atanh)),
    fused("Angle", angle),
];

type OnDevice = fn(&Array) -> Result<Array>;

fn signed(
    node: &mut Reader,
    ints: fn(i128) -> i128,
    floats: fn(f64) -> f64,
    arrays: OnDevice,
) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::NUMERIC)?;
    let on_host = move |it: &[Number]| match it[0] {
        Number::Int(x) => Ok(Number::Int(ints(x))),
        Number::Float(x) => Ok(Number::Float(floats(x))),
    };
    Ok(foldable([x], x.dtype, on_host, move |_, it| arrays(&it[0])))
}

/// A function that rounds correctly on the host as on the device, so either may compute it.
fn exact(node: &mut Reader, floats: fn(f64) -> f64, arrays: OnDevice) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::FLOAT)?;
    Ok(foldable([x], x.dtype, move |it| Ok(floats(it[0].float()).into()), move |_, it| arrays(&it[0])))
}

fn function(node: &mut Reader, types: Types, arrays: OnDevice) -> Result<Lowering, Decline> {
    unary(node, types, move |x| x.widened(arrays))
}

fn sign(x: &Array) -> Result<Array> {
    if x.dtype().is_float() { x.sign()?.replace(&x.is_nan()?, x) } else { x.sign() }
}

/// The angle of the point (x, y) as PyTorch has it: 0 at the origin, and π on the negative axis.
fn angle(node: &mut Reader) -> Result<Lowering, Decline> {
    use std::f64::consts::PI;
    let [y, x] = pair(node, Types::FLOAT)?;
    let lowering = Lowering::new(move |cx| {
        let x = cx.array(x)?.widen()?;
        cx.array(y)?.widened(|y| {
            let angle = y.div(&x)?.atan()?.replace(&y.eq(0)?.and(&x.eq(0)?)?, 0)?;
            angle.replace(&x.lt(0)?, angle.add(PI)?.or_else(&y.ge(0)?, angle.sub(PI)?)?)
        })
    });
    Ok(lowering.elementwise())
}
