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

fn mark(node: &mut Reader) -> Result<Lowering, Decline> {
    static KEEPING: Formula<1> = Formula::new(|[x]| marked(x));
    static WIDENING: Formula<1> = Formula::new(|[x]| marked(x)?.widen());
    let x = node.input(0, HALF)?;
    let formula = if node.output_dtype(0)? == DType::F16 { &KEEPING } else { &WIDENING };
    let lowering = Lowering::new(move |cx| match cx.keeps_range {
        true => cx.array(x),
        false => formula.apply([cx.array(x)?], cx.fuses_formulas()),
    });
    Ok(lowering.elementwise())
}

fn watch(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, infinite) = (node.input(0, Types::FLOAT)?, node.required("infinite")?);
    let lowering = Lowering::many(move |cx| {
        if !cx.keeps_range {
            let spoiled = if infinite { marked(&cx.array(x)?) } else { cx.array(x) }?.is_nan()?;
            cx.check_greatest(&spoiled, |any| if any == 0 { Ok(()) } else { Err(Error::Overflow) })?;
        }
        Ok(None::<Array>)
    });
    Ok(lowering.elementwise())
}
