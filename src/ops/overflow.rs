//! The ops that `fuse/precision` puts around provisional nodes. On a repeated run their operands are float32.

use super::{Op, fused};
use crate::error::{Decline, Error, Result};
use crate::ir::{DType, Types};
use crate::lowering::{Lowering, Reader};
use crate::mlx::{Array, Formula};

pub const OPS: &[Op] = &[fused("Narrow", narrow), fused("MarkOverflow", mark), fused("WatchOverflow", watch)];

const HALF: Types = Types::of(&[DType::F16]);

/// A float16 product with NaN for its infinities, which what follows could otherwise turn into numbers.
pub fn marked(x: &Array) -> Result<Array> {
    if x.dtype() == DType::F16 { x.sub(x.sub(x)?) } else { Ok(x.clone()) }
}

fn narrow(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::of(&[DType::F32]))?;
    // Not while loading, since a repeated run needs the operand.
    Ok(Lowering::new(move |cx| cx.array(x)?.cast(cx.provisional(DType::F16))).elementwise().expands())
}

/// Bounds a product of normalized rows, whose magnitudes sum to at most their length, and its operand.
fn reach(operands: &[Array]) -> Result<Array> {
    let greatest = |it: &Array| it.abs()?.max_of_all()?.widen();
    let [weights, bias, gain, shift] = [0, 1, 2, 3].map(|index| greatest(&operands[index]));
    let length = operands[0].shape().iter().rev().take(2).next_back().map_or(1.0, |&it| it as f64);
    let element = gain?.add(shift?)?;
    element.mul(weights?)?.mul(length)?.add(bias?)?.maximum(element.mul(length.sqrt())?)
}

/// The other inputs are the constants of a product of normalized rows, which may show that it needs no mark.
fn mark(node: &mut Reader) -> Result<Lowering, Decline> {
    static KEEPING: Formula<1> = Formula::new(|[x]| marked(x));
    static WIDENING: Formula<1> = Formula::new(|[x]| marked(x)?.widen());
    /// Leaves room for rounding.
    const SAFE: f64 = 60_000.0;
    let x = node.input(0, HALF)?;
    let formula = if node.output_dtype(0)? == DType::F16 { &KEEPING } else { &WIDENING };
    let operands = [1, 2, 3, 4].map(|index| (index, Types::GPU_FLOAT));
    let reach = node.has_input(1).then(|| node.prepared("reach", &operands, reach)).transpose()?;
    let lowering = Lowering::new(move |cx| {
        let known = reach.and_then(|it| cx.value(it).host()?.item().ok());
        match cx.keeps_range || known.is_some_and(|it| it.float() < SAFE) {
            true => cx.array(x),
            false => formula.apply([cx.array(x)?], cx.fuses_formulas()),
        }
    });
    Ok(lowering.elementwise())
}

fn watch(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, infinite) = (node.input(0, Types::FLOAT)?, node.required("infinite")?);
    let lowering = Lowering::many(move |cx| {
        if !cx.keeps_range {
            let values = if infinite { marked(&cx.array(x)?) } else { cx.array(x) }?;
            cx.check_greatest(&values, |it| if it.float().is_nan() { Err(Error::Overflow) } else { Ok(()) })?;
        }
        Ok(None::<Array>)
    });
    Ok(lowering.elementwise())
}
