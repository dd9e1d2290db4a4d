//! Normalizations. Statistics are always taken in float32 or better.

use super::{Op, fused, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Context, In, Lowering, Reader, Value};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("LayerNormalization", 1..=17, |node| layer_norm(node, true)),
    onnx("RMSNormalization", 23..=23, |node| layer_norm(node, false)),
    onnx("SimplifiedLayerNormalization", 1..=1, |node| layer_norm(node, false)),
    onnx("BatchNormalization", 7..=15, batch_norm)
        .limits("`spatial` must be 1. Training mode from version 14."),
    onnx("MeanVarianceNormalization", 9..=13, mean_variance_norm),
    onnx("LpNormalization", 1..=22, lp_norm)
        .limits("With `p` 2, a row whose elements are all under 1e-16 comes out too short."),
    onnx("LRN", 1..=13, local_response_norm),
    fused("SpelledNorm", spelled_norm),
];

#[derive(Clone, Copy)]
pub struct Norm {
    /// Whether the mean is subtracted. Without that it is an RMS norm.
    pub centred: bool,
    pub epsilon: f64,
}

/// All widened, and the last two with the reduced axes kept.
pub struct Statistics {
    pub deviations: Array,
    pub mean: Array,
    pub variance: Array,
}

impl Norm {
    pub fn statistics(self, x: &Array, axes: &[usize]) -> Result<Statistics> {
        let x = x.widen()?;
        let mean = x.mean(axes)?;
        let deviations = if self.centred { x.sub(&mean)? } else { x };
        Ok(Statistics { variance: deviations.square()?.mean(axes)?, deviations, mean })
    }

    pub fn inverse_deviation(self, variance: &Array) -> Result<Array> {
        variance.add(self.epsilon)?.rsqrt()
    }

    /// Normalizes over `axes`, then multiplies by `scale` and adds `bias`, which broadcast.
    pub fn apply(
        self,
        x: &Array,
        axes: &[usize],
        scale: Option<&Array>,
        bias: Option<&Array>,
    ) -> Result<Array> {
        let first = x.rank() - axes.len();
        // MLX's kernels cover the last axis, and keep only float32's accuracy.
        if axes.is_empty() || axes.iter().any(|&axis| axis < first) || x.dtype() == DType::F64 {
            let Statistics { deviations, variance, .. } = self.statistics(x, axes)?;
            return affine(&deviations.mul(self.inverse_deviation(&variance)?)?, scale, bias)?
                .cast(x.dtype());
        }
        let row = shape::with_rank(&x.shape()[first..], x.rank());
        let fits = |it: &Array| it.dtype() == x.dtype() && shape::with_rank(it.shape(), x.rank()) == row;
        let kernel = |x: &Array, scale: Option<Array>, bias: Option<Array>| {
            let rows = x.reshape(&[&x.shape()[..first], &[shape::size(&row)?]].concat())?;
            match self.centred {
                true => rows.layer_norm(scale.as_ref(), bias.as_ref(), self.epsilon as f32),
                false => rows.rms_norm(scale.as_ref(), self.epsilon as f32),
            }?
            .reshape(x.shape())
        };
        if scale.is_none_or(fits) && bias.is_none_or(|bias| self.centred && fits(bias)) {
            return kernel(x, scale.map(Array::flatten).transpose()?, bias.map(Array::flatten).transpose()?);
        }
        x.widened(|x| affine(&kernel(x, None, None)?, scale, bias))
    }
}

pub fn affine(x: &Array, scale: Option<&Array>, bias: Option<&Array>) -> Result<Array> {
    let x = scale.map_or(Ok(x.clone()), |scale| x.mul(scale.cast(x.dtype())?))?;
    bias.map_or(Ok(x.clone()), |bias| x.add(bias.cast(x.dtype())?))
}

fn layer_norm(node: &mut Reader, centred: bool) -> Result<Lowering, Decline> {
    node.ignore("stash_type", "statistics are in float32 or better");
    let (x, scale, bias) =
        (node.input(0, Types::FLOAT)?, node.input(1, Types::FLOAT)?, node.optional_input(2, Types::FLOAT)?);
    let (axis, norm) = (node.attr_or("axis", -1)?, Norm { centred, epsilon: node.attr_or("epsilon", 1e-5)? });
    node.makes_outputs(if centred { 3 } else { 2 });
    let (result, stash) = (node.output_dtype(0)?, (1..3).find_map(|index| node.output_dtype(index).ok()));
    Ok(Lowering::many(move |cx| {
        let (axes, x): (Vec<_>, _) = ((cx.axis(axis, x)?..cx.rank(x)).collect(), cx.array(x)?);
        let (scale, bias) = (cx.array(scale)?, cx.optional(bias)?);
        for (what, it) in [("scale", Some(&scale)), ("bias", bias.as_ref())] {
            let dims = it.map_or(&[][..], Array::shape);
            ensure!(
                shape::broadcasts_to(dims, x.shape()),
                "the {what} has shape {dims:?}, which does not broadcast to the input's {:?}",
                x.shape()
            );
        }
        let (result, stash) = (cx.provisional(result), stash.map(|it| cx.provisional(it)));
        let input = if result.bits() > x.dtype().bits() { x.cast(result)? } else { x.clone() };
        let mut outputs = vec![norm.apply(&input, &axes, Some(&scale), bias.as_ref())?.cast(result)?];
        if let Some(stash) = stash {
            let Statistics { mean, variance, .. } = norm.statistics(&x, &axes)?;
            outputs.extend(centred.then_some(mean.cast(stash)?));
            outputs.push(norm.inverse_deviation(&variance)?.cast(stash)?);
        }
        Ok(outputs)
    }))
}

/// A norm that the model spelled out in elementwise ops, so its axes and its weights' shapes are anything.
fn spelled_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::FLOAT)?;
    let (scale, bias) = (node.optional_like(1, x)?, node.optional_like(2, x)?);
    let (axes, norm) = (
        node.required::<Vec<i64>>("axes")?,
        Norm { centred: node.required("centred")?, epsilon: node.required("epsilon")? },
    );
    Ok(Lowering::new(move |cx| {
        let mut axes = axes.iter().map(|&axis| cx.axis(axis, x)).collect::<Result<Vec<_>>>()?;
        axes.sort_unstable();
        axes.dedup();
        norm.apply(&cx.array(x)?, &axes, cx.optional(scale)?.as_ref(), cx.optional(bias)?.as_ref())
    }))
}

/// An input with one value for each channel of the channels-last `x`, in its widened type.
pub fn per_channel(cx: &Context, input: In, x: &Array, what: &str) -> Result<Array> {
    shape::expect(&cx.shape(input), &x.shape()[x.rank() - 1..], what)?;
    cx.array(input)?.cast(x.dtype().widened())
}

fn batch_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    node.only("spatial", 1)?;
    let [x, scale, bias, mean, variance] = [0, 1, 2, 3, 4].map(|index| node.input(index, Types::FLOAT));
    let (x, scale, bias, mean, variance) = (x?, scale?, bias?, mean?, variance?);
    let (norm, momentum) =
        (Norm { centred: true, epsilon: node.attr_or("epsilon", 1e-5)? }, node.attr_or("momentum", 0.9)?);
    let training = node.attr_or("training_mode", false)?;
    node.makes_outputs(if training { 3 } else { 1 });
    Ok(Lowering::many(move |cx| {
        let dims = cx.shape(x);
        let x = if dims.len() == 1 { cx.array(x)?.insert_axis(1)? } else { cx.channels_last(x)? };
        let vector = |input, what| per_channel(cx, input, &x, what);
        let (mut centre, mut spread, mut running) =
            (vector(mean, "the mean")?, vector(variance, "the variance")?, Vec::new());
        if training {
            let batch = norm.statistics(&x, &(0..x.rank() - 1).collect::<Vec<_>>())?;
            let blend = |old: &Array, new: &Array| {
                old.mul(momentum)?.add(new.flatten()?.mul(1.0 - momentum)?)?.cast(mean.dtype)
            };
            running = vec![blend(&centre, &batch.mean)?.into(), blend(&spread, &batch.variance)?.into()];
            (centre, spread) = (batch.mean, batch.variance);
        }
        let factor = vector(scale, "the scale")?.mul(norm.inverse_deviation(&spread)?)?;
        let y = x.widened(|x| x.sub(centre)?.mul(factor)?.add(vector(bias, "the bias")?))?;
        Ok([vec![if dims.len() == 1 { y.flatten()?.into() } else { Value::ChannelsLast(y) }], running]
            .concat())
    }))
}

fn mean_variance_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    const EPSILON_OF_THE_STANDARD: f64 = 1e-9;
    let (x, axes) = (node.input(0, Types::FLOAT)?, node.attr_or("axes", vec![0, 2, 3])?);
    Ok(Lowering::new(move |cx| {
        let found = Norm { centred: true, epsilon: 0.0 }
            .statistics(&cx.array(x)?, &shape::axes(&axes, cx.rank(x))?)?;
        found.deviations.div(found.variance.sqrt()?.add(EPSILON_OF_THE_STANDARD)?)?.cast(x.dtype)
    }))
}

fn lp_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, axis, order) =
        (node.input(0, Types::FLOAT)?, node.attr_or("axis", -1)?, node.attr_or("p", 2i64)?);
    ensure!(order == 1 || order == 2, "p is {order}, supported: 1, 2");
    Ok(Lowering::new(move |cx| {
        let axes = [cx.axis(axis, x)?];
        cx.array(x)?.widened(|x| {
            if let (2, [width], DType::F32) = (order, &x.shape()[axes[0]..], x.dtype()) {
                // One kernel. The least epsilon there is keeps a row of zeros at 0.
                let gain = Array::full(&[*width], (*width as f64).powf(-0.5), x.dtype())?.contiguous()?;
                return x.rms_norm(Some(&gain), f32::MIN_POSITIVE);
            }
            let length = if order == 1 { x.abs()?.sum(&axes)? } else { x.square()?.sum(&axes)?.sqrt()? };
            x.div(&length)?.or_else(&length.ne(0)?, 0)
        })
    }))
}

fn local_response_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, size) = (node.input(0, Types::FLOAT)?, node.positive("size")?);
    let (alpha, beta, bias) =
        (node.attr_or("alpha", 1e-4)?, node.attr_or("beta", 0.75)?, node.attr_or("bias", 1.0)?);
    Ok(Lowering::new(move |cx| {
        let normalized = cx.channels_last(x)?.widened(|x| {
            let last = x.rank() - 1;
            let window = super::window::Axis::centred(x.shape()[last], size);
            let energy = window.combine(&x.square()?, last, super::window::Combination::Sum)?;
            x.div(energy.mul(alpha / size as f64)?.add(bias)?.pow(beta)?)
        });
        normalized.map(Value::ChannelsLast)
    }))
}
