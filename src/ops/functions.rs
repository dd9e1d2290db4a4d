//! The functions of the `ort_mlx` domain. A model carries their bodies, which run if we decline.

use super::{Op, own};
use crate::error::{Decline, Result};
use crate::ir::{DType, Types, shape};
use crate::kernels::{self, AttentionGradient};
use crate::lowering::{Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    own("AttentionGrad", attention_gradient).limits("Head sizes outside 32 to 128 keep a matrix of scores."),
    own("BlockwiseQuantize", quantize),
    own("BlockwiseDequantize", dequantize),
];

fn attention_gradient(node: &mut Reader) -> Result<Lowering, Decline> {
    let query = node.input(0, Types::GPU_FLOAT)?;
    let [key, value, result, slope] = [1, 2, 3, 4].map(|index| node.input_like(index, query));
    let (key, value, result, slope) = (key?, value?, result?, slope?);
    let mask = node.optional_input(5, Types::GPU_FLOAT.or(Types::BOOL))?;
    let (scale, causal) =
        (node.attr("scale")?.filter(|&scale: &f64| scale != 0.0), node.attr_or("is_causal", false)?);
    node.makes_outputs(3);
    let lowering = Lowering::many(move |cx| {
        let [.., head] = shape::dims::<4>(&cx.shape(query), "the query")?;
        AttentionGradient {
            query: cx.array(query)?,
            key: cx.array(key)?,
            value: cx.array(value)?,
            result: cx.array(result)?,
            slope: cx.array(slope)?,
            mask: cx.optional(mask)?,
            scale: scale.unwrap_or((head as f64).sqrt().recip()),
            causal,
        }
        .compute()
    });
    Ok(lowering.heavy())
}

fn quantize(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::GPU_FLOAT)?;
    node.makes_outputs(3);
    let lowering = Lowering::many(move |cx| {
        let [q, scales] = kernels::quantize(&cx.array(x)?)?;
        let offsets = Array::zeros(scales.shape(), DType::F16)?;
        Ok([q, scales, offsets])
    });
    Ok(lowering.heavy())
}

fn dequantize(node: &mut Reader) -> Result<Lowering, Decline> {
    let (q, scales) = (node.input(0, Types::of(&[DType::I8]))?, node.input(1, Types::of(&[DType::F16]))?);
    // Stored integers stay integers in memory.
    Ok(Lowering::new(move |cx| kernels::dequantize(&cx.array(q)?, &cx.array(scales)?)).heavy().expands())
}
