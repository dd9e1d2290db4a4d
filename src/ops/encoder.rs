//! The norms that ONNX Runtime's transformer optimizer fuses with what comes before them.

use super::activation::Activation;
use super::group_norm::normalize_groups;
use super::norm::{Norm, per_channel};
use super::{Op, fused, microsoft};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::kernels::Residual;
use crate::lowering::{Context, In, Lowering, Reader, Value};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    microsoft("SkipLayerNormalization", |node| skip_norm(node, true)),
    microsoft("SkipSimplifiedLayerNormalization", |node| skip_norm(node, false)),
    fused("ResidualNorm", residual_norm),
    microsoft("EmbedLayerNormalization", embed_norm),
    microsoft("GroupNorm", group_norm),
];

const DEFAULT_EPSILON: f64 = 1e-12;

fn normalize_rows(cx: &Context, norm: Norm, x: &Array, scale: In, bias: Option<In>) -> Result<Array> {
    let vector = |input: In, what| {
        shape::expect(&cx.shape(input), &x.shape()[x.rank() - 1..], what)
            .and_then(|()| cx.array(input)?.cast(x.dtype()))
    };
    norm.apply(
        x,
        &[x.rank() - 1],
        Some(&vector(scale, "gamma")?),
        bias.map(|bias| vector(bias, "beta")).transpose()?.as_ref(),
    )
}

fn skip_norm(node: &mut Reader, centred: bool) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::FLOAT)?;
    let (skip, scale, shift) = (
        node.input_like(1, x)?,
        node.input_like(2, x)?,
        if centred { node.optional_like(3, x)? } else { None },
    );
    let (bias, norm) = (
        node.optional_like(3 + usize::from(centred), x)?,
        Norm { centred, epsilon: node.attr_or("epsilon", DEFAULT_EPSILON)? },
    );
    let (with_statistics, with_sum) = (node.has_output(1) || node.has_output(2), node.has_output(3));
    node.makes_outputs(4);
    Ok(Lowering::many(move |cx| {
        let dims = cx.shape(x);
        ensure!(
            !dims.is_empty() && shape::broadcasts_to(&cx.shape(skip), &dims),
            "skip has shape {:?}, which does not fit the input's {dims:?}",
            cx.shape(skip)
        );
        if with_sum && !(centred || with_statistics) && bias.is_none() && x.dtype != DType::F64 {
            shape::expect(&cx.shape(scale), &dims[dims.len() - 1..], "gamma")?;
            let residual = Residual {
                addends: [cx.array(x)?, cx.array(skip)?],
                gain: cx.array(scale)?,
                shift: None,
                centred,
                epsilon: norm.epsilon,
                carries_sum: true,
                result: x.dtype,
            };
            let [sum, y] = residual.add_and_normalize()?;
            return Ok([y.clone(), y.clone(), y, sum]);
        }
        // A sum of two that is rounded at once needs no wider type.
        let wide = if with_sum && bias.is_none() { x.dtype } else { x.dtype.widened() };
        let mut sum = cx.array(x)?.cast(wide)?.add(cx.array(skip)?.cast(wide)?)?;
        if let Some(bias) = bias {
            sum = sum.add(per_channel(cx, bias, &sum, "bias")?)?;
        }
        // A sum that the model passes on must fit its type anyway, and then one rounded copy serves both.
        let sum = if with_sum { sum.cast(x.dtype)? } else { sum };
        let y = normalize_rows(cx, norm, &sum, scale, shift)?.cast(x.dtype)?;
        if !with_statistics {
            return Ok([y.clone(), y.clone(), y, sum]);
        }
        let found = norm.statistics(&sum, &[sum.rank() - 1])?;
        let mean = if centred { found.mean } else { Array::zeros(found.mean.shape(), DType::F32)? };
        Ok([y, mean.cast(DType::F32)?, norm.inverse_deviation(&found.variance)?.cast(DType::F32)?, sum])
    }))
}

/// The norm of a sum of mixed types. It gives the norm and the sum in float32, and the norm in half precision.
fn residual_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, skip) = (node.input(0, Types::GPU_FLOAT)?, node.input(1, Types::GPU_FLOAT)?);
    let gain = node.input(2, Types::of(&[DType::F32]))?;
    let shift = node.optional_like(3, gain)?;
    let norm = Norm { centred: node.required("centred")?, epsilon: node.required("epsilon")? };
    let (wide, with_sum, half) = (node.has_output(0), node.has_output(1), node.output_dtype(2).ok());
    node.makes_outputs(3);
    Ok(Lowering::many(move |cx| {
        let (addends, gain, shift) = ([cx.array(x)?, cx.array(skip)?], cx.array(gain)?, cx.optional(shift)?);
        let (dims, half) = (
            shape::broadcast(addends[0].shape(), addends[1].shape())?,
            cx.provisional(half.unwrap_or(DType::F32)),
        );
        ensure!(!dims.is_empty(), "the input is a scalar, expected an axis to normalize");
        let last = dims.len() - 1;
        if [Some(&gain), shift.as_ref()].into_iter().flatten().any(|it| it.shape() != &dims[last..]) {
            let sum = addends[0].widen()?.add(addends[1].widen()?)?;
            let y = norm.apply(&sum, &[last], Some(&gain), shift.as_ref())?;
            return Ok([y.clone(), sum, y.cast(half)?]);
        }
        // The kernel has two results, so with all three wanted the last is a cast.
        let (carries_sum, result) = (with_sum || !wide, if wide && with_sum { DType::F32 } else { half });
        let Norm { centred, epsilon } = norm;
        let [carried, y] =
            Residual { addends, gain, shift, centred, epsilon, carries_sum, result }.add_and_normalize()?;
        Ok([if carries_sum { y.clone() } else { carried.clone() }, carried, y.cast(half)?])
    }))
}

fn embed_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    node.ignore("mask_index_type", "the counts are the same for each");
    let (ids, words) = (node.input(0, Types::INDEX)?, node.input(2, Types::FLOAT)?);
    let (places, scale, shift) =
        (node.input_like(3, words)?, node.input_like(5, words)?, node.input_like(6, words)?);
    let segments = node.optional_input(1, Types::INDEX)?.zip(node.optional_like(4, words)?);
    let (mask, positions) = (node.optional_input(7, Types::INDEX)?, node.optional_input(8, Types::INDEX)?);
    let norm = Norm { centred: true, epsilon: node.attr_or("epsilon", DEFAULT_EPSILON)? };
    node.makes_outputs(3);
    Ok(Lowering::many(move |cx| {
        let [batch, length] = shape::dims(&cx.shape(ids), "input_ids")?;
        let look_up = |cx: &mut Context, ids: In, table: In, what: &'static str| {
            let [rows, _] = shape::dims(&cx.shape(table), "an embedding table")?;
            ensure!(
                shape::broadcasts_to(&cx.shape(ids), &[batch, length]),
                "{what} has shape {:?}, expected {:?}",
                cx.shape(ids),
                [batch, length]
            );
            cx.array(table)?.take(&cx.up_to(ids, what, rows - 1)?, 0)?.widen()
        };
        let placed = match positions {
            Some(positions) => look_up(cx, positions, places, "position_ids")?,
            None => {
                let [rows, _] = shape::dims(&cx.shape(places), "the position table")?;
                ensure!(length <= rows, "there are {length} tokens, and the position table has {rows} rows");
                cx.array(places)?.narrow(0, 0, length)?.widen()?
            }
        };
        let mut sum = look_up(cx, ids, words, "input_ids")?.add(placed)?;
        if let Some((ids, table)) = segments {
            sum = sum.add(look_up(cx, ids, table, "segment_ids")?)?;
        }
        let mask = cx.optional(mask)?.map_or(Array::zeros(&[batch, length], DType::I32), Ok)?;
        shape::expect(mask.shape(), &[batch, length], "the mask")?;
        let counts = mask.eq(1)?.cast(DType::I32)?.sum(&[1])?.flatten()?;
        Ok([
            normalize_rows(cx, norm, &sum, scale, Some(shift))?.cast(words.dtype)?,
            counts,
            sum.cast(words.dtype)?,
        ])
    }))
}

fn group_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, scale, bias) =
        (node.input(0, Types::FLOAT)?, node.input(1, Types::FLOAT)?, node.input(2, Types::FLOAT)?);
    let (groups, epsilon) = (node.positive("groups")?, node.attr_or("epsilon", 1e-5)?);
    let (swish, channels_last) = (node.required("activation")?, node.attr_or("channels_last", true)?);
    Ok(Lowering::new(move |cx| {
        shape::dims::<4>(&cx.shape(x), "the input")?;
        let x = if channels_last { cx.array(x)? } else { cx.channels_last(x)? };
        let y = normalize_groups(&x, groups, epsilon)?
            .mul(per_channel(cx, scale, &x, "gamma")?)?
            .add(per_channel(cx, bias, &x, "beta")?)?;
        let y = if swish { Activation::Swish(1.0).of(&y)? } else { y }.cast(x.dtype())?;
        Ok(if channels_last { Value::Device(y) } else { Value::ChannelsLast(y) })
    }))
}
