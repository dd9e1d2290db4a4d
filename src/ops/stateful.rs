//! The layers of hybrid decoders that carry a fixed-size state in place of a growing cache.

use super::activation::Activation;
use super::attention::split_heads;
use super::{Op, microsoft};
use crate::error::{Decline, Result, ensure};
use crate::ir::{Types, shape};
use crate::lowering::{Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    microsoft("CausalConvWithState", causal_conv)
        .limits("Every attribute but `activation` must have its default."),
    microsoft("LinearAttention", linear_attention)
        .limits("No `state_window`. It is unrolled over the tokens."),
];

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
    let (weights, bias, state) =
        (node.input_like(1, x)?, node.optional_like(2, x)?, node.optional_like(3, x)?);
    let swish = node.choice("activation", &[("none", false), ("silu", true), ("swish", true)])?;
    node.makes_outputs(2);
    Ok(Lowering::many(move |cx| {
        let ([batch, channels, length], [_, _, taps]) =
            (shape::dims(&cx.shape(x), "the input")?, shape::dims(&cx.shape(weights), "the weights")?);
        shape::expect(&cx.shape(weights), &[channels, 1, taps.max(1)], "the weights")?;
        let state = cx.optional(state)?.map_or(Array::zeros(&[batch, channels, taps - 1], x.dtype), Ok)?;
        shape::expect(state.shape(), &[batch, channels, taps - 1], "the state")?;
        let (history, weights) = (Array::concat(&[state, cx.array(x)?], 2)?, cx.array(weights)?.widen()?);
        let mut y = cx
            .optional(bias)?
            .map_or(Array::scalar(0, weights.dtype()), |bias| bias.widen()?.reshape(&[channels, 1]))?;
        for tap in 0..taps {
            y = y.add(history.narrow(2, tap, length)?.widen()?.mul(weights.select(2, tap)?)?)?;
        }
        let y = if swish { Activation::Swish(1.0).of(&y)? } else { y };
        Ok([y.cast(x.dtype)?, history.narrow(2, length, taps - 1)?])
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
    let (k, v, state) = (node.input_like(1, q)?, node.input_like(2, q)?, node.optional_like(3, q)?);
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
        let queries = split_heads(&cx.array(q)?.widen()?, heads, "the query")?;
        let ([batch, _, length, depth], values) = (
            shape::dims(queries.shape(), "the query")?,
            split_heads(&cx.array(v)?.widen()?, state_heads, "the value")?,
        );
        // Where there are fewer heads than states, neighbouring states share one.
        let at_least_per_state = |x: Array| {
            let (own, most) = (x.shape()[1], x.shape()[1].max(state_heads));
            x.insert_axis(2)?.broadcast_to(&[batch, own, most / own, length, x.shape()[3]])?.reshape(&[
                batch,
                most,
                length,
                x.shape()[3],
            ])
        };
        let width_of = |input| cx.shape(input).last().copied().unwrap_or(0);
        let keys =
            at_least_per_state(split_heads(&cx.array(k)?.widen()?, width_of(k) / depth.max(1), "the key")?)?;
        let (queries, width) = (at_least_per_state(queries)?, values.shape()[3]);
        shape::expect(keys.shape(), &[batch, state_heads, length, depth], "the key, in heads,")?;
        shape::expect(values.shape(), &[batch, state_heads, length, width], "the value, in heads,")?;
        let decay = cx
            .optional(decay)?
            .map(|decay| split_heads(&decay.widen()?.exp()?, state_heads, "the decay"))
            .transpose()?;
        let rate =
            rate.map(|rate| split_heads(&cx.array(rate)?.widen()?, width_of(rate), "beta")).transpose()?;
        let mut state = cx
            .optional(state)?
            .map_or(Array::zeros(&[batch, state_heads, depth, width], keys.dtype()), |state| state.widen())?;
        shape::expect(state.shape(), &[batch, state_heads, depth, width], "the state")?;

        let (group, mut outputs) = (queries.shape()[1] / state_heads, Vec::new());
        for token in 0..length {
            let at = |x: &Array| x.narrow(2, token, 1);
            if let Some(decay) = &decay {
                state = state.mul(at(decay)?.transposed()?)?;
            }
            let written = rate.as_ref().map_or_else(
                || at(&values),
                |rate| at(&values)?.sub(at(&keys)?.matmul(&state)?)?.mul(at(rate)?),
            )?;
            state = state.add(at(&keys)?.transposed()?.mul(written)?)?;
            outputs.push(
                at(&queries)?.reshape(&[batch, state_heads, group, depth])?.matmul(&state)?.reshape(&[
                    batch,
                    1,
                    state_heads * group * width,
                ])?,
            );
        }
        outputs.push(Array::zeros(&[batch, 0, state_heads * group * width], state.dtype())?);
        let y = Array::concat(&outputs, 1)?.mul(if scale == 0.0 {
            (depth as f64).sqrt().recip()
        } else {
            scale
        })?;
        Ok::<_, crate::error::Error>([y.cast(q.dtype)?, state.cast(q.dtype)?])
    });
    Ok(lowering.heavy())
}
