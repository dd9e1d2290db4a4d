//! The gates around a hybrid decoder's linear attention and its shared expert.

use super::activation::Activation;
use super::{Op, microsoft};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Lowering, Reader};

pub const OPS: &[Op] = &[
    microsoft("LinearAttentionGate", decay_and_rate),
    microsoft("GatedRMSNorm", gated_norm),
    microsoft("GatedAdd", gated_add).limits("No `gate_weight`."),
];

fn decay_and_rate(node: &mut Reader) -> Result<Lowering, Decline> {
    let (a, float) = (node.input(0, Types::GPU_FLOAT)?, Types::of(&[DType::F32]));
    let (bias, factor, b) = (node.input(1, float)?, node.input(2, float)?, node.optional_like(3, a)?);
    node.makes_outputs(1 + usize::from(b.is_some()));
    Ok(Lowering::many(move |cx| {
        let dims = shape::dims::<3>(&cx.shape(a), "a")?;
        shape::expect(&cx.shape(bias), &dims[2..], "dt_bias")?;
        shape::expect(&cx.shape(factor), &dims[2..], "decay_scale")?;
        let decay = cx
            .array(a)?
            .widened(|a| Activation::Softplus.of(&a.add(cx.array(bias)?)?)?.mul(cx.array(factor)?))?;
        let rate = cx.optional(b)?.map(|b| {
            shape::expect(b.shape(), &dims, "b")?;
            Activation::Sigmoid.of(&b)
        });
        std::iter::once(Ok(decay)).chain(rate).collect::<Result<Vec<_>>>()
    }))
}

fn gated_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::GPU_FLOAT)?;
    let (gain, gate, epsilon) =
        (node.input_like(1, x)?, node.input_like(2, x)?, node.attr_or("epsilon", 1e-5)?);
    let swish = Activation::Swish(1.0);
    let activation =
        node.choice("activation", &[("silu", swish), ("swish", swish), ("sigmoid", Activation::Sigmoid)])?;
    Ok(Lowering::new(move |cx| {
        let (dims, [group]) = (cx.shape(x), shape::dims(&cx.shape(gain), "scale")?);
        shape::expect(&cx.shape(gate), &dims, "the gate")?;
        ensure!(
            group > 0 && dims.last().is_some_and(|width| width % group == 0),
            "X has shape {dims:?}, expected its last dimension to be a multiple of the scale's {group}"
        );
        cx.array(x)?.widened(|x| {
            let groups = x.reshape(&[x.size() / group, group])?;
            let normalized = groups.rms_norm(Some(&cx.array(gain)?.widen()?), epsilon as f32)?;
            normalized.reshape(&dims)?.mul(activation.of(&cx.array(gate)?.widen()?)?)
        })
    }))
}

fn gated_add(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::GPU_FLOAT)?;
    let (y, gate) = (node.input_like(1, x)?, node.input_like(2, x)?);
    Ok(Lowering::new(move |cx| {
        let dims = cx.shape(x);
        ensure!(!dims.is_empty(), "X is a scalar, expected a rank of 1 or more");
        shape::expect(&cx.shape(y), &dims, "Y")?;
        shape::expect(&cx.shape(gate), &shape::splice(&dims, dims.len() - 1, &[1]), "the gate")?;
        cx.array(x)?.add(cx.array(y)?.mul(cx.array(gate)?)?)
    }))
}
