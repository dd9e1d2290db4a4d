//! The layers of hybrid decoders that carry a fixed-size state in place of a growing cache.

use super::attention::head_size;
use super::{Op, microsoft};
use crate::error::{Decline, Error, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::kernels::{CausalConv, LinearAttention};
use crate::lowering::{In, Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    microsoft("CausalConvWithState", causal_conv)
        .limits("Every attribute but `activation` must have its default."),
    microsoft("LinearAttention", linear_attention).limits("No `state_window`."),
];

/// The past state, and the type of that and of the new one, which may be narrower than the input's.
fn read_state(node: &mut Reader, input: In) -> Result<(Option<In>, DType), Decline> {
    let past = node.optional_input(3, Types::FLOAT)?;
    let stored = past.map(|it| it.dtype).or(node.output_dtype(1).ok()).unwrap_or(input.dtype);
    ensure!(
        stored.widened() == input.dtype.widened(),
        "the state is {stored}, and the input {}",
        input.dtype
    );
    ensure!(
        node.output_dtype(1).is_ok_and(|it| it == stored) || !node.has_output(1),
        "the new state is not {stored}"
    );
    Ok((past, stored))
}

fn causal_conv(node: &mut Reader) -> Result<Lowering, Decline> {
    for (name, default) in [("ndim", 1), ("dilation", 1), ("state_channels_last", -1)] {
        node.only(name, default)?;
    }
    for name in [
        "channels_last",
        "state_window",
        "state_length",
        "state_update_capacity",
        "input_channels",
        "input_channel_offset",
    ] {
        node.only(name, 0)?;
    }
    let x = node.input(0, Types::FLOAT)?;
    let (weights, bias, (state, stored)) =
        (node.input_like(1, x)?, node.optional_like(2, x)?, read_state(node, x)?);
    let swish = node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    node.makes_outputs(2);
    Ok(Lowering::many(move |cx| {
        let ([batch, channels, _], [_, _, taps]) =
            (shape::dims(&cx.shape(x), "the input")?, shape::dims(&cx.shape(weights), "the weights")?);
        shape::expect(&cx.shape(weights), &[channels, 1, taps.max(1)], "the weights")?;
        let state = cx.optional(state)?.map_or(Array::zeros(&[batch, channels, taps - 1], stored), Ok)?;
        shape::expect(state.shape(), &[batch, channels, taps - 1], "the state")?;
        let bias = cx.optional(bias)?.map(|it| it.reshape(&[channels, 1, 1])).transpose()?;
        CausalConv { x: cx.array(x)?, weights: cx.array(weights)?, bias, state, swish }.run()
    }))
}

fn linear_attention(node: &mut Reader) -> Result<Lowering, Decline> {
    node.only("state_window", 0)?;
    node.ignore("chunk_size", "a hint on how to compute it");
    let rules = [
        ("gated_delta", (true, true)),
        ("gated", (true, false)),
        ("delta", (false, true)),
        ("linear", (false, false)),
    ];
    let ((gated, delta), q) = (node.choice("update_rule", &rules)?, node.input(0, Types::FLOAT)?);
    let (k, v, (state, stored)) = (node.input_like(1, q)?, node.input_like(2, q)?, read_state(node, q)?);
    let (decay, rate) = (
        gated.then(|| node.input_like(4, q)).transpose()?,
        delta.then(|| node.input_like(5, q)).transpose()?,
    );
    (4..=5).for_each(|index| node.ignore_input(index, "the rule has no use for it"));
    let (heads, state_heads, scale) =
        (node.positive("q_num_heads")?, node.positive("kv_num_heads")?, node.attr_or("scale", 0.0)?);
    ensure!(
        heads % state_heads == 0 || state_heads % heads == 0,
        "{heads} query heads cannot share {state_heads} states"
    );
    node.makes_outputs(2);
    let lowering = Lowering::many(move |cx| {
        let queries = in_heads(&cx.array(q)?, heads, "the query")?;
        let [batch, tokens, _, depth] = shape::dims(queries.shape(), "the query")?;
        let width_of = |input| cx.shape(input).last().copied().unwrap_or(0);
        let read = |input, heads, sizes: &[i64], what| {
            let x = in_heads(&cx.array(input)?, heads, what)?;
            let fits = x.shape()[..2] == [batch, tokens] && state_heads % heads == 0;
            ensure!(
                fits && (sizes.is_empty() || sizes.contains(&x.shape()[3])),
                "{what} has shape {:?}, expected {batch} sequences of {tokens} tokens that suit {state_heads} states with keys of {depth}",
                cx.shape(input)
            );
            Ok::<_, Error>(x)
        };
        let values = read(v, state_heads, &[], "the value")?;
        let dims = [batch, state_heads, depth, values.shape()[3]];
        let state = cx.optional(state)?.map_or_else(|| Array::zeros(&dims, stored), Ok)?;
        shape::expect(state.shape(), &dims, "the state")?;
        let layer = LinearAttention {
            keys: read(k, width_of(k) / depth.max(1), &[depth], "the key")?,
            decay: decay.map(|it| read(it, state_heads, &[1, depth], "the decay")).transpose()?,
            rate: rate.map(|it| read(it, width_of(it), &[1], "beta")).transpose()?,
            scale: if scale == 0.0 { (depth as f64).sqrt().recip() } else { scale },
            queries,
            values,
            state,
        };
        layer.run()
    });
    Ok(lowering.heavy())
}

/// `[batch, tokens, heads, size]`.
fn in_heads(x: &Array, heads: i64, what: &str) -> Result<Array> {
    x.split_axis(2, &[heads, head_size(x, heads, what)?])
}
