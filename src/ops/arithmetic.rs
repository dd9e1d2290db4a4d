//! Arithmetic between tensors.

use super::fold::{foldable, pair};
use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Number, Types};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::Array;

const ZERO_DIVISOR: &str = "An integer divisor of 0 is an error.";

pub const OPS: &[Op] = &[
    onnx("Add", 7..=14, |node| combine(node, i128::wrapping_add, |a, b| a + b, |a, b| a.add(b))),
    onnx("Sub", 7..=14, |node| combine(node, i128::wrapping_sub, |a, b| a - b, |a, b| a.sub(b))),
    onnx("Mul", 7..=14, |node| combine(node, i128::wrapping_mul, |a, b| a * b, |a, b| a.mul(b))),
    onnx("Max", 6..=13, |node| {
        combine(node, i128::max, |a, b| if a > b || a.is_nan() { a } else { b }, |a, b| a.maximum(b))
    }),
    onnx("Min", 6..=13, |node| {
        combine(node, i128::min, |a, b| if a < b || a.is_nan() { a } else { b }, |a, b| a.minimum(b))
    }),
    onnx("Sum", 6..=13, |node| total(node, false)),
    onnx("Mean", 6..=13, |node| total(node, true)),
    onnx("Div", 7..=14, divide).limits(ZERO_DIVISOR),
    onnx("Mod", 10..=28, modulo).limits(ZERO_DIVISOR),
    onnx("Pow", 7..=15, power).limits("An integer base with a float exponent runs in float64."),
];

fn combine(
    node: &mut Reader,
    ints: fn(i128, i128) -> i128,
    floats: fn(f64, f64) -> f64,
    arrays: fn(&Array, &Array) -> Result<Array>,
) -> Result<Lowering, Decline> {
    let inputs = node.all_inputs(Types::NUMERIC)?;
    let dtype = inputs[0].dtype;
    let numbers = move |a: Number, &b: &Number| match (a, b) {
        (Number::Int(a), Number::Int(b)) => Number::Int(ints(a, b)),
        (a, b) => Number::Float(floats(a.float(), b.float())),
    };
    Ok(foldable(
        inputs,
        dtype,
        move |all| Ok(all[1..].iter().fold(all[0], numbers)),
        move |_, all| all[1..].iter().try_fold(all[0].clone(), |so_far, next| arrays(&so_far, next)),
    ))
}

fn total(node: &mut Reader, average: bool) -> Result<Lowering, Decline> {
    let inputs = node.all_inputs(Types::FLOAT)?;
    let lowering = Lowering::new(move |cx| {
        cx.array(inputs[0])?.widened(|first| {
            let sum =
                inputs[1..].iter().try_fold(first.clone(), |sum, &next| sum.add(cx.array(next)?.widen()?))?;
            if average { sum.div(inputs.len() as i64) } else { Ok(sum) }
        })
    });
    Ok(lowering.elementwise())
}

fn nonzero(divisor: i128) -> Result<i128> {
    ensure!(divisor != 0, "integer division by zero: the divisor holds 0");
    Ok(divisor)
}

/// A divisor that cannot trap, with 1 in place of 0 and of -1 (the lowest integer over -1 traps too),
/// and where it was -1, if it can be.
fn safe_divisor(cx: &mut Context, input: In, divisor: &Array) -> Result<(Array, Option<Array>)> {
    if let Some(known) = cx.value(input).host() {
        known.numbers().try_for_each(|it| nonzero(it.int()).map(drop))?;
        if known.numbers().all(|it| it.int() != -1) {
            return Ok((divisor.clone(), None));
        }
    }
    let zero = divisor.eq(0)?;
    cx.check_greatest(&zero, |any_zero| nonzero(1 - any_zero.int()).map(drop))?;
    let safe = divisor.replace(&zero, 1)?;
    if !input.dtype.is_signed_integer() {
        return Ok((safe, None));
    }
    let minus_one = divisor.eq(-1)?;
    Ok((safe.replace(&minus_one, 1)?, Some(minus_one)))
}

fn divide(node: &mut Reader) -> Result<Lowering, Decline> {
    let [a, b] = pair(node, Types::NUMERIC)?;
    if a.dtype.is_float() {
        return Ok(foldable(
            [a, b],
            a.dtype,
            |it| Ok((it[0].float() / it[1].float()).into()),
            |_, it| it[0].div(&it[1]),
        ));
    }
    let on_device = move |cx: &mut Context, it: &[Array]| {
        let (divisor, minus_one) = safe_divisor(cx, b, &it[1])?;
        let quotient = it[0].div_truncating(divisor)?;
        minus_one.map_or(Ok(quotient.clone()), |minus_one| quotient.replace(&minus_one, quotient.neg()?))
    };
    Ok(foldable([a, b], a.dtype, |it| Ok(Number::Int(it[0].int() / nonzero(it[1].int())?)), on_device))
}

fn modulo(node: &mut Reader) -> Result<Lowering, Decline> {
    let [a, b] = pair(node, Types::NUMERIC)?;
    let sign_of_dividend = node.attr_or("fmod", false)?;
    let on_host = move |it: &[Number]| {
        let (divisor, rest) = match (it[0], it[1]) {
            (Number::Int(x), Number::Int(y)) => (it[1], Number::Int(x % nonzero(y)?)),
            (x, y) => (y, Number::Float(x.float() % y.float())),
        };
        Ok(match (rest, divisor) {
            _ if sign_of_dividend || !rest.is_true() || (rest.float() < 0.0) == (divisor.float() < 0.0) => {
                rest
            }
            (Number::Int(rest), Number::Int(divisor)) => Number::Int(rest + divisor),
            _ => Number::Float(rest.float() + divisor.float()),
        })
    };
    let on_device = move |cx: &mut Context, it: &[Array]| {
        let x = &it[0];
        let y = if a.dtype.is_float() { it[1].clone() } else { safe_divisor(cx, b, &it[1])?.0 };
        match (sign_of_dividend, a.dtype.is_float()) {
            (false, _) => x.remainder(y),
            (true, false) => x.sub(x.div_truncating(&y)?.mul(y)?),
            (true, true) => {
                let rest = x.abs()?.remainder(y.abs()?)?;
                rest.replace(&x.lt(0)?, rest.neg()?)
            }
        }
    };
    Ok(foldable([a, b], a.dtype, on_host, on_device))
}

fn power(node: &mut Reader) -> Result<Lowering, Decline> {
    let base = node.input(0, Types::FLOAT.or(Types::INDEX))?;
    let exponent = node.input(1, Types::NUMERIC)?;
    let on_host = |it: &[Number]| {
        Ok(match (it[0], it[1]) {
            (Number::Int(x), Number::Int(y)) if y >= 0 => {
                Number::Int(x.wrapping_pow(y.try_into().unwrap_or(64 + y as u32 % 2)))
            }
            (Number::Int(0), Number::Int(_)) => Number::Int(0),
            (x, y) => Number::Float(x.float().powf(y.float())),
        })
    };
    let on_device = move |cx: &mut Context, it: &[Array]| {
        let (x, y) = (&it[0], &it[1]);
        let fixed = cx.value(exponent).host().filter(|_| y.rank() <= x.rank()).and_then(|it| it.item().ok());
        match fixed.map(Number::float) {
            Some(2.0) => x.square(),
            Some(3.0) => x.widened(|x| x.square()?.mul(x)),
            _ if base.dtype.is_float() => x.widened(|x| x.pow(y.cast(x.dtype())?)),
            _ if exponent.dtype.is_float() => x.cast(DType::F64)?.pow(y.cast(DType::F64)?)?.cast(x.dtype()),
            _ => integer_power(x, &y.cast(x.dtype())?),
        }
    };
    Ok(foldable([base, exponent], base.dtype, on_host, on_device))
}

/// MLX gives 0 for every negative exponent, which is wrong for the bases 1 and -1.
fn integer_power(base: &Array, exponent: &Array) -> Result<Array> {
    let negative = exponent.lt(0)?;
    let power = base.pow(exponent.replace(&negative, exponent.bit_and(1)?)?)?;
    power.replace(&negative.and(&base.abs()?.ne(1)?)?, 0)
}
