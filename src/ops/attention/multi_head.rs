//! `com.microsoft`'s `Attention`, which includes the projection, and `MultiHeadAttention`, which does not.

use super::core::{Attention, bias_from, merge_heads, split_heads};
use super::standard::as_past;
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::Array;
use crate::ops::overflow::marked;

/// What the two ops have in common.
#[derive(Clone, Copy)]
struct Shared {
    heads: i64,
    scale: Option<f64>,
    causal: bool,
    mask: Option<In>,
    /// Added to masked scores. It is finite, so a row that is all masked is an ordinary softmax.
    masked_value: f64,
    bias: Option<In>,
}

impl Shared {
    fn read(node: &mut Reader, like: In, mask: usize, bias: usize) -> Result<Self, Decline> {
        ensure!(
            node.info(mask).and_then(|mask| mask.rank()) != Some(4),
            "the mask has rank 4, supported: 1 to 3"
        );
        Ok(Self {
            heads: node.positive("num_heads")?,
            scale: node.attr("scale")?.filter(|&scale| scale != 0.0),
            causal: node.attr_or("unidirectional", false)?,
            mask: node.optional_input(mask, Types::INDEX)?,
            masked_value: node.attr_or("mask_filter_value", -10000.0)?,
            bias: node.optional_like(bias, like)?,
        })
    }

    fn attend(&self, cx: &Context, queries: Array, keys: &Array, values: &Array) -> Result<Array> {
        let (batch, length) = (queries.shape()[0], keys.shape()[2]);
        let mut attention = Attention {
            scale: self.scale,
            causal: self.causal,
            ..Attention::new(queries, keys.clone(), values.clone())
        };
        if let Some(mask) = cx.optional(self.mask)? {
            attention.add_finite_bias(bias_from(
                &visible(&mask, batch, length)?,
                self.masked_value,
                DType::F32,
            )?)?;
        }
        if let Some(bias) = cx.optional(self.bias)? {
            attention.add_bias(bias)?;
        }
        merge_heads(&attention.run()?)
    }
}

/// Which keys a mask leaves, ready to broadcast to the scores.
fn visible(mask: &Array, batch: i64, length: i64) -> Result<Array> {
    let keys = Array::iota(length, mask.dtype())?;
    let bound = |first| mask.narrow(0, first, batch)?.along(0, 4);
    match *mask.shape() {
        [ends] if ends == batch => keys.lt(bound(0)?),
        [bounds] if bounds == 2 * batch => keys.lt(bound(0)?)?.and(&keys.ge(bound(batch)?)?),
        // One value for a whole row changes no softmax.
        [_, 1] => Array::scalar(true, DType::Bool),
        [_, _] => mask.gt(0)?.insert_axis(1)?.insert_axis(1),
        [_, _, _] => mask.gt(0)?.insert_axis(1),
        _ => bail!(
            "the mask has shape {:?}, expected [{batch}], [{}], [{batch}, {length}] or rank 3",
            mask.shape(),
            2 * batch
        ),
    }
}

pub fn with_projection(node: &mut Reader) -> Result<Lowering, Decline> {
    node.only("do_rotary", 0)?;
    node.only("past_present_share_buffer", 0)?;
    node.ignore("rotary_embedding_dim", "there is no rotation");
    let x = node.input(0, Types::GPU_FLOAT)?;
    let (weights, bias, past, shared) = (
        node.input_like(1, x)?,
        node.optional_like(2, x)?,
        node.optional_like(4, x)?,
        Shared::read(node, x, 3, 5)?,
    );
    let (widths, with_present) = (node.attr::<Vec<i64>>("qkv_hidden_sizes")?, node.has_output(1));
    ensure!(
        widths.as_ref().is_none_or(|widths| widths.len() == 3),
        "qkv_hidden_sizes is {widths:?}, expected 3 sizes"
    );
    node.makes_outputs(2);
    let lowering = Lowering::many(move |cx| {
        let (x, weights) = (cx.array(x)?, cx.array(weights)?);
        let ([_, _, _], [_, width]) =
            (shape::dims(x.shape(), "the input")?, shape::dims(weights.shape(), "the weights")?);
        let projected =
            cx.optional(bias)?.map_or_else(|| x.matmul(&weights), |bias| x.matmul_add(&weights, &bias))?;
        let parts = crate::ops::movement::cut(
            &marked(&projected)?.into(),
            2,
            &widths.clone().unwrap_or(vec![width / 3; 3]),
        )?;
        let heads = |part: usize| split_heads(&parts[part].to_array()?, shared.heads, "the projection");
        let (mut keys, mut values) = (heads(1)?, heads(2)?);
        if let Some(past) = cx.optional(past)? {
            ensure!(
                matches!(past.shape(), [2, _, _, _, _]),
                "the past has shape {:?}, expected [2, batch, heads, length, size]",
                past.shape()
            );
            (keys, values) = (
                Array::concat(&[past.select(0, 0)?, keys], 2)?,
                Array::concat(&[past.select(0, 1)?, values], 2)?,
            );
        }
        let y = shared.attend(cx, heads(0)?, &keys, &values)?;
        Ok(std::iter::once(y).chain(with_present.then(|| Array::stack(&[keys, values], 0)).transpose()?))
    });
    Ok(lowering.heavy().lengthens())
}

pub fn multi_head(node: &mut Reader) -> Result<Lowering, Decline> {
    ensure!(node.has_input(1) && node.has_input(2), "packed keys and values are not supported");
    let q = node.input(0, Types::GPU_FLOAT)?;
    let (k, v, bias, shared) = (
        node.input_like(1, q)?,
        node.input_like(2, q)?,
        node.optional_like(3, q)?,
        Shared::read(node, q, 4, 5)?,
    );
    let (past_k, past_v) = (node.optional_like(6, q)?, node.optional_like(7, q)?);
    let fixed_length = |index| node.info(index)?.shape.as_ref().filter(|dims| dims.len() == 3)?[1];
    let uneven = fixed_length(0).zip(fixed_length(1)).is_some_and(|(queries, keys)| queries != keys);
    ensure!(!(shared.causal && uneven), "unidirectional needs as many new keys as queries");
    node.makes_outputs(3);
    let lowering = Lowering::many(move |cx| {
        let [_, length, width] = shape::dims(&cx.shape(q), "the query")?;
        let heads = |input: In, part: i64, what| {
            let x = cx.array(input)?;
            match (cx.optional(bias)?, x.shape()) {
                (_, [_, _, _, _]) => Ok(x.clone()),
                (Some(bias), &[_, _, own]) => {
                    split_heads(&x.add(bias.flatten()?.narrow(0, part * width, own)?)?, shared.heads, what)
                }
                _ => split_heads(&x, shared.heads, what),
            }
        };
        let after = |past: Option<In>, new: Array| {
            past.map_or(Ok(new.clone()), |past| Array::concat(&[as_past(cx, past)?, new], 2))
        };
        let new_keys = heads(k, 1, "the key")?;
        ensure!(
            !shared.causal || new_keys.shape()[2] == length,
            "there are {length} queries and {} new keys, and unidirectional needs as many of each",
            new_keys.shape()[2]
        );
        let (keys, values) = (after(past_k, new_keys)?, after(past_v, heads(v, 2, "the value")?)?);
        Ok([shared.attend(cx, heads(q, 0, "the query")?, &keys, &values)?, keys, values])
    });
    Ok(lowering.heavy().lengthens())
}
