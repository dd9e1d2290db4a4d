//! Random ops. Each run draws new values. With a seed, each session draws the same series of them, though
//! not the CPU provider's.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};

use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Tensor, Types, shape};
use crate::lowering::{Context, In, Lowering, Reader, Value};
use crate::mlx::Array;

const OWN_SERIES: &str = "A seed repeats the values, which are not the CPU provider's.";

pub const OPS: &[Op] = &[
    onnx("RandomUniform", 1..=22, uniform).limits(OWN_SERIES),
    onnx("RandomUniformLike", 1..=22, uniform).limits(OWN_SERIES),
    onnx("RandomNormal", 1..=22, normal).limits(OWN_SERIES),
    onnx("RandomNormalLike", 1..=22, normal).limits(OWN_SERIES),
    onnx("Bernoulli", 15..=22, bernoulli).limits(OWN_SERIES),
    onnx("Multinomial", 7..=22, multinomial).limits(OWN_SERIES),
    onnx("Dropout", 7..=22, dropout).limits(OWN_SERIES),
];

/// A key that is new on each run.
fn key(node: &mut Reader, seed: Option<u64>) -> In {
    let next = AtomicU64::new(seed.unwrap_or_else(|| RandomState::new().hash_one(())));
    node.fresh(DType::U32, move || {
        let key = next.fetch_add(1, Ordering::Relaxed);
        Tensor::vector(DType::U32, [(key >> 32) as i64, key as i64])
    })
}

/// The key of an op with a float seed, and the type of its output.
fn key_and_type(node: &mut Reader) -> Result<(In, DType), Decline> {
    node.ignore("dtype", "the output has that type");
    let seed = node.attr::<f64>("seed")?.map(|seed| u64::from((seed as f32).to_bits()) << 32);
    Ok((key(node, seed), node.output_dtype(0)?))
}

/// `offset + spread * draw`, shaped by the attribute or like the input.
fn drawn(
    node: &mut Reader,
    draw: fn(&Array, &[i64]) -> Result<Array>,
    offset: f64,
    spread: f64,
) -> Result<Lowering, Decline> {
    let like = node.has_input(0).then(|| node.shape_input(0)).transpose()?;
    let (dims, (key, dtype)) =
        (if like.is_some() { Vec::new() } else { node.required("shape")? }, key_and_type(node)?);
    Ok(Lowering::new(move |cx| {
        let dims = like.map_or(dims.clone(), |like| cx.shape(like).into_owned());
        draw(&cx.array(key)?, &dims)?.cast(dtype.widened())?.mul(spread)?.add(offset)?.cast(dtype)
    }))
}

fn uniform(node: &mut Reader) -> Result<Lowering, Decline> {
    let (low, high) = (node.attr_or("low", 0.0)?, node.attr_or("high", 1.0)?);
    drawn(node, Array::draw_uniform, low, high - low)
}

fn normal(node: &mut Reader) -> Result<Lowering, Decline> {
    let (mean, deviation) = (node.attr_or("mean", 0.0)?, node.attr_or("scale", 1.0)?);
    drawn(node, Array::draw_normal, mean, deviation)
}

fn bernoulli(node: &mut Reader) -> Result<Lowering, Decline> {
    let (chances, (key, dtype)) = (node.input(0, Types::FLOAT)?, key_and_type(node)?);
    Ok(Lowering::new(move |cx| {
        cx.array(key)?.draw_uniform(&cx.shape(chances))?.lt(cx.array(chances)?.cast(DType::F32)?)?.cast(dtype)
    }))
}

fn multinomial(node: &mut Reader) -> Result<Lowering, Decline> {
    let (logits, samples, (key, dtype)) =
        (node.input(0, Types::FLOAT)?, node.positive("sample_size")?, key_and_type(node)?);
    Ok(Lowering::new(move |cx| {
        let [batch, classes] = shape::dims(&cx.shape(logits), "the input")?;
        // With Gumbel noise added, each class is the greatest as often as its probability says.
        let noise =
            cx.array(key)?.draw_uniform(&[batch, samples, classes])?.maximum(1e-30)?.log()?.neg()?.log()?;
        cx.array(logits)?
            .cast(DType::F32)?
            .insert_axis(1)?
            .sub(noise)?
            .arg_extreme(2, true)?
            .split_axis(2, &[])?
            .cast(dtype)
    }))
}

fn dropout(node: &mut Reader) -> Result<Lowering, Decline> {
    node.ignore("ratio", "before opset 12, inference drops nothing");
    node.makes_outputs(2);
    let (x, seed, mask_type) = (
        node.input(0, Types::FLOAT)?,
        node.attr::<i64>("seed")?,
        node.output_dtype(1).unwrap_or(DType::Bool),
    );
    let unchanged =
        move |cx: &Context| Ok([cx.value(x).clone(), Array::full(&cx.shape(x), 1, mask_type)?.into()]);
    let Some(training) = node.optional_host_input(2)? else {
        node.ignore_input(1, "inference drops nothing");
        return Ok(Lowering::many(move |cx| unchanged(cx)));
    };
    let (ratio, key) =
        (node.optional_host_input(1)?, key(node, seed.map(|seed| (seed as u64).rotate_left(32))));
    Ok(Lowering::many(move |cx| {
        let ratio = ratio.map_or(Ok(0.5), |ratio| cx.number(ratio).map(|it| it.float()))?;
        ensure!((0.0..1.0).contains(&ratio), "ratio is {ratio}, expected at least 0 and less than 1");
        if ratio == 0.0 || !cx.number(training)?.is_true() {
            return unchanged(cx);
        }
        let kept = cx.array(key)?.draw_uniform(&cx.shape(x))?.ge(ratio)?;
        Ok([Value::from(cx.array(x)?.widened(|x| x.div(1.0 - ratio))?.or_else(&kept, 0)?), kept.into()])
    }))
}
