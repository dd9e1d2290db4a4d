//! Comparisons, boolean and bitwise logic, and selection.

use super::fold::{foldable, pair, unary};
use super::{Op, onnx};
use crate::error::{Decline, Result};
use crate::ir::{DType, Number, Types};
use crate::lowering::{Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("Equal", 7..=19, |node| predicate(node, Types::ANY, |a, b| a == b, |a, b| a.eq(b))),
    onnx("Less", 7..=13, |node| predicate(node, Types::NUMERIC, |a, b| a < b, |a, b| a.lt(b))),
    onnx("Greater", 7..=13, |node| predicate(node, Types::NUMERIC, |a, b| a > b, |a, b| a.gt(b))),
    onnx("LessOrEqual", 12..=16, |node| predicate(node, Types::NUMERIC, |a, b| a <= b, |a, b| a.le(b))),
    onnx("GreaterOrEqual", 12..=16, |node| predicate(node, Types::NUMERIC, |a, b| a >= b, |a, b| a.ge(b))),
    onnx("And", 7..=7, |node| {
        predicate(node, Types::BOOL, |a, b| a.is_true() && b.is_true(), |a, b| a.and(b))
    }),
    onnx("Or", 7..=7, |node| predicate(node, Types::BOOL, |a, b| a.is_true() || b.is_true(), |a, b| a.or(b))),
    onnx("Xor", 7..=7, |node| predicate(node, Types::BOOL, |a, b| a != b, |a, b| a.ne(b))),
    onnx("Not", 1..=1, not),
    onnx("Where", 9..=16, select),
    onnx("IsNaN", 9..=20, |node| unary(node, Types::FLOAT, Array::is_nan)),
    onnx("IsInf", 10..=20, is_inf),
    onnx("BitwiseAnd", 18..=18, |node| bitwise(node, |a, b| a.bit_and(b))),
    onnx("BitwiseOr", 18..=18, |node| bitwise(node, |a, b| a.bit_or(b))),
    onnx("BitwiseXor", 18..=18, |node| bitwise(node, |a, b| a.bit_xor(b))),
    onnx("BitwiseNot", 18..=18, |node| unary(node, Types::INTEGER, Array::bit_not)),
    onnx("BitShift", 11..=28, bit_shift),
];

type OnDevice = fn(&Array, &Array) -> Result<Array>;

fn predicate(
    node: &mut Reader,
    types: Types,
    numbers: fn(Number, Number) -> bool,
    arrays: OnDevice,
) -> Result<Lowering, Decline> {
    let inputs = pair(node, types)?;
    Ok(foldable(
        inputs,
        DType::Bool,
        move |it| Ok(numbers(it[0], it[1]).into()),
        move |_, it| arrays(&it[0], &it[1]),
    ))
}

fn not(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::BOOL)?;
    Ok(foldable([x], DType::Bool, |it| Ok((!it[0].is_true()).into()), |_, it| it[0].not()))
}

fn select(node: &mut Reader) -> Result<Lowering, Decline> {
    let (condition, yes) = (node.input(0, Types::BOOL)?, node.input(1, Types::ANY)?);
    let inputs = [condition, yes, node.input_like(2, yes)?];
    Ok(foldable(
        inputs,
        yes.dtype,
        |it| Ok(if it[0].is_true() { it[1] } else { it[2] }),
        |_, it| it[1].or_else(&it[0], &it[2]),
    ))
}

fn is_inf(node: &mut Reader) -> Result<Lowering, Decline> {
    let signs = (node.attr_or("detect_negative", true)?, node.attr_or("detect_positive", true)?);
    unary(node, Types::FLOAT, move |x| match signs {
        (true, true) => x.abs()?.eq(f64::INFINITY),
        (true, false) => x.eq(f64::NEG_INFINITY),
        (false, true) => x.eq(f64::INFINITY),
        (false, false) => Array::zeros(x.shape(), DType::Bool),
    })
}

fn bitwise(node: &mut Reader, formula: OnDevice) -> Result<Lowering, Decline> {
    let [a, b] = pair(node, Types::INTEGER)?;
    Ok(Lowering::new(move |cx| formula(&cx.array(a)?, &cx.array(b)?)).elementwise())
}

fn bit_shift(node: &mut Reader) -> Result<Lowering, Decline> {
    type Shift = fn(&Array, &Array, &Array) -> Result<Array>;
    // Hardware wraps an amount that is too large, so it is capped at the last bit and the rest cleared.
    let left: Shift = |x, amount, fits| x.shift_left(amount)?.or_else(fits, 0);
    let right: Shift = |x, amount, fits| match x.dtype().is_signed_integer() {
        true => x.shift_right(amount),
        false => x.shift_right(amount)?.or_else(fits, 0),
    };
    let shift = node.choice("direction", &[("LEFT", left), ("RIGHT", right)])?;
    let [x, amount] = pair(node, Types::INTEGER)?;
    let lowering = Lowering::new(move |cx| {
        let (amount, last_bit) = (cx.array(amount)?, i64::from(x.dtype.bits()) - 1);
        let fits = amount.ge(0)?.and(&amount.le(last_bit)?)?;
        shift(&cx.array(x)?, &amount.or_else(&fits, last_bit)?, &fits)
    });
    Ok(lowering.elementwise())
}
