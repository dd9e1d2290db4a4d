//! `QLinearAdd` and `QLinearMul`, as tables of all 65,536 pairs of bytes.
//!
//! Common scales put many results on a tie, so each rounding of the CPU provider's shows. A GPU's compiler may
//! join or split such roundings, so the host fills the table.

use std::sync::{Mutex, PoisonError};

use super::linear::BYTES;
use crate::error::{Decline, Result};
use crate::ir::{DType, Number, Tensor, shape};
use crate::lowering::{Context, HostIn, Lowering, Reader};
use crate::mlx::Array;

#[derive(Clone, Copy, PartialEq)]
pub struct Coding {
    scale: f32,
    zero: i32,
}

/// Of the two operands and the result.
type Codings = [Coding; 3];
/// The result, before it is limited to its type.
type Formula = fn([i32; 2], Codings) -> i32;

/// The CPU provider's own arithmetic differs by processor.
pub const ADD: Formula = if cfg!(target_arch = "aarch64") { add_as_on_arm } else { add_as_on_x86 };

fn add_as_on_x86([a, b]: [i32; 2], [left, right, result]: Codings) -> i32 {
    let [first, second] = [left, right].map(|it| it.scale / result.scale);
    let offset = result.zero as f32 - first.mul_add(left.zero as f32, second * right.zero as f32);
    (a as f32).mul_add(first, (b as f32).mul_add(second, offset)).round_ties_even() as i32
}

/// In fixed point with ties away from zero, unless the scales are too far apart for that.
fn add_as_on_arm([a, b]: [i32; 2], [left, right, result]: Codings) -> i32 {
    let (ratios, steps) = ([left, right].map(|it| it.scale / result.scale), [a - left.zero, b - right.zero]);
    if ratios.iter().all(|ratio| (2f32.powi(-14)..256.0).contains(ratio)) {
        let shift = 21 + 127 - (ratios[0].max(ratios[1]).to_bits() >> 23) as i32;
        let factors = ratios.map(|ratio| (ratio * 2f32.powi(shift)).round_ties_even() as i32);
        if shift <= 31 && factors.iter().all(|&factor| factor < 1 << 22) {
            let sum = f64::from(steps[0] * factors[0] + steps[1] * factors[1]);
            return (sum / 2f64.powi(shift)).round() as i32 + result.zero;
        }
    }
    let sum = left.scale * steps[0] as f32 + right.scale * steps[1] as f32;
    (sum / result.scale + result.zero as f32).round_ties_even() as i32
}

pub fn multiply([a, b]: [i32; 2], [left, right, result]: Codings) -> i32 {
    let product = ((a - left.zero) * (b - right.zero)) as f32;
    (product * (left.scale * right.scale / result.scale) + result.zero as f32).round_ties_even() as i32
}

/// By the first operand's byte and then the second's.
fn table(formula: Formula, codings: Codings, dtype: DType) -> Result<Tensor> {
    let (least, greatest) = dtype.limits();
    let value = |byte: u8| if dtype == DType::I8 { i32::from(byte as i8) } else { i32::from(byte) };
    Tensor::generate(dtype, &[1 << 16], |index| {
        let result = formula((index as u16).to_be_bytes().map(value), codings);
        Ok(Number::Int(i128::from(result).clamp(least.int(), greatest.int())))
    })
}

/// The CPU provider swaps the operands if the first is the one that is repeated innermost.
fn is_repeated_innermost(a: &[i64], b: &[i64]) -> Result<bool> {
    let both = shape::broadcast(a, b)?;
    Ok(both.iter().rposition(|&dim| dim > 1).is_none_or(|axis| shape::with_rank(a, both.len())[axis] == 1))
}

pub fn binary(node: &mut Reader, formula: Formula) -> Result<Lowering, Decline> {
    let a = node.input(0, BYTES)?;
    let b = node.input_like(3, a)?;
    let mut read = |scale| Ok::<_, Decline>((node.host_input(scale)?, node.optional_host_input(scale + 1)?));
    let parameters = [read(1)?, read(4)?, read(6)?];
    let coding = |cx: &Context, (scale, zero): (HostIn, Option<HostIn>)| -> Result<Coding> {
        let zero = zero.map_or(Ok(0), |zero| cx.int(zero))? as i32;
        Ok(Coding { scale: cx.number(scale)?.float() as f32, zero })
    };
    let latest = Mutex::new(None);
    let lowering = Lowering::new(move |cx| {
        let [left, right, result] = parameters.map(|it| coding(cx, it));
        let (mut operands, mut codings) = ([cx.array(a)?, cx.array(b)?], [left?, right?, result?]);
        if is_repeated_innermost(operands[0].shape(), operands[1].shape())? {
            operands.reverse();
            codings.swap(0, 1);
        }
        let mut latest = latest.lock().unwrap_or_else(PoisonError::into_inner);
        let (_, table) = match latest.take().filter(|(known, _)| *known == codings) {
            Some(known) => latest.insert(known),
            None => latest.insert((codings, table(formula, codings, a.dtype)?)),
        };
        let [high, low] = operands.map(|it| it.cast(DType::I32)?.bit_and(255));
        Array::from_host(table)?.take(&high?.mul(256)?.add(low?)?, 0)
    });
    Ok(lowering.elementwise())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ties_go_to_even_on_x86_and_away_from_zero_on_arm() {
        let codings = [(2.0, 128), (1.0, 0), (2.0, 100)].map(|(it, zero)| Coding { scale: it / 255.0, zero });
        // 0.5, 1.5, -0.5 and -1.5 steps.
        let pairs = [[128, 1], [128, 3], [127, 1], [126, 1]];
        assert_eq!(pairs.map(|it| add_as_on_x86(it, codings)), [100, 102, 100, 98]);
        assert_eq!(pairs.map(|it| add_as_on_arm(it, codings)), [101, 102, 99, 98]);
    }
}
