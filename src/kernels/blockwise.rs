//! int8 in blocks of 256 over the flattened tensor, each with a float16 scale.

use super::{LANES, kernel, parameters, trust};
use crate::error::{Result, ensure};
use crate::ir::DType::{F16, F32, I8, I32};
use crate::ir::shape;
use crate::mlx::{Array, Kernel, Launch, Setting, THREADS};

pub const BLOCK: i64 = 256;
const GREATEST: f64 = 127.0;
const TRIAL_SIZE: i64 = 5 * BLOCK + 133;

static QUANTIZE: Kernel = kernel!("blockwise_quantize", [], strided: false);
static DEQUANTIZE: Kernel = kernel!("blockwise_dequantize", [], strided: false);

fn blocks(x: &Array) -> i64 {
    shape::ceil_div(x.size(), BLOCK)
}

/// The integers, shaped as `x`, and the scales.
pub fn quantize(x: &Array) -> Result<[Array; 2]> {
    let trial = || {
        let x = trust::sample(&[TRIAL_SIZE], x.dtype(), 0)?;
        Ok(launch_quantize(&x)?.into_iter().zip(compose_quantize(&x)?).collect())
    };
    match !x.is_empty() && trust::allows(&QUANTIZE, &[("T", Setting::Type(x.dtype()))], trial)? {
        true => launch_quantize(x),
        false => compose_quantize(x),
    }
}

pub fn dequantize(q: &Array, scales: &Array) -> Result<Array> {
    ensure!(
        scales.shape() == [blocks(q)],
        "scales has shape {:?}, expected [{}] for {} values",
        scales.shape(),
        blocks(q),
        q.size()
    );
    let trial = || {
        let q = trust::sample(&[TRIAL_SIZE], I8, 0)?;
        let scales = trust::sample(&[blocks(&q)], F16, 1)?;
        Ok(vec![(launch_dequantize(&q, &scales)?, compose_dequantize(&q, &scales)?)])
    };
    match !q.is_empty() && trust::allows(&DEQUANTIZE, &[], trial)? {
        true => launch_dequantize(q, scales),
        false => compose_dequantize(q, scales),
    }
}

fn launch_quantize(x: &Array) -> Result<[Array; 2]> {
    let [q, scales] = QUANTIZE.launch(&Launch {
        settings: &[("T", Setting::Type(x.dtype()))],
        inputs: &[("x", &x.flatten()?), ("sizes", &parameters(I32, &[x.size()])?)],
        outputs: &[("q", &[x.size()], I8), ("scales", &[blocks(x)], F16)],
        threadgroups: shape::ceil_div(blocks(x) * LANES, THREADS),
    })?;
    Ok([q.reshape(x.shape())?, scales])
}

fn launch_dequantize(q: &Array, scales: &Array) -> Result<Array> {
    let [y] = DEQUANTIZE.launch(&Launch {
        settings: &[],
        inputs: &[("q", &q.flatten()?), ("scales", scales), ("sizes", &parameters(I32, &[q.size()])?)],
        outputs: &[("y", &[q.size()], F32)],
        threadgroups: shape::ceil_div(blocks(q) * LANES, THREADS),
    })?;
    y.reshape(q.shape())
}

fn in_blocks(x: &Array) -> Result<Array> {
    x.flatten()?.cast(F32)?.pad_axis(0, (0, blocks(x) * BLOCK - x.size()), 0)?.reshape(&[blocks(x), BLOCK])
}

fn shaped_as(blocks: &Array, like: &Array) -> Result<Array> {
    blocks.flatten()?.narrow(0, 0, like.size())?.reshape(like.shape())
}

fn compose_quantize(x: &Array) -> Result<[Array; 2]> {
    let values = in_blocks(x)?;
    let peaks = values.abs()?.or_else(&values.abs()?.lt(f64::INFINITY)?, 0)?.max(&[1])?;
    let (least, greatest) = (half::f16::MIN_POSITIVE_SUBNORMAL.to_f64(), half::f16::MAX.to_f64());
    let scales = peaks
        .div(GREATEST)?
        .clamp(least, greatest)?
        .replace(&peaks.lt(f64::from(f32::MIN_POSITIVE))?, 1)?
        .cast(F16)?;
    let ratios = values.div(scales.cast(F32)?)?;
    let ratios = ratios.replace(&ratios.is_nan()?, 0)?.clamp(-GREATEST, GREATEST)?;
    // Adding a half first would round up the float just below it.
    let whole = ratios.abs()?.floor()?;
    let rounded = whole.add(ratios.abs()?.sub(&whole)?.ge(0.5)?.cast(F32)?)?.mul(ratios.sign()?)?;
    Ok([shaped_as(&rounded.cast(I8)?, x)?, scales.flatten()?])
}

fn compose_dequantize(q: &Array, scales: &Array) -> Result<Array> {
    shaped_as(&in_blocks(q)?.mul(scales.cast(F32)?.insert_axis(1)?)?, q)
}
