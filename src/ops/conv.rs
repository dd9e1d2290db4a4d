//! Convolutions. They run channels-last, and so does whatever follows them for as long as it can.

use super::activation::Activation;
use super::overflow::marked;
use super::window::{Axis, Window};
use super::{Op, microsoft, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{Types, shape};
use crate::lowering::{Context, In, Lowering, Reader, Value};
use crate::mlx::{Array, Convolution};

pub const SPATIAL_AXES: &str = "One to three spatial axes.";

pub const OPS: &[Op] = &[
    onnx("Conv", 1..=22, |node| conv(node, None, None)).limits(SPATIAL_AXES),
    microsoft("FusedConv", fused_conv).limits(SPATIAL_AXES),
];

/// The attributes of a convolution.
#[derive(Debug, Clone)]
pub struct Conv {
    pub window: Window,
    pub groups: i64,
}

impl Conv {
    /// `weights` is the index of that input.
    pub fn read(node: &mut Reader, weights: usize) -> Result<Self, Decline> {
        let conv = Self { window: Window::read(node)?, groups: node.attr_or("group", 1)? };
        ensure!(conv.groups > 0, "group is {}, expected 1 or more", conv.groups);
        let stated = Some(conv.window.kernel.len() + 2).filter(|&rank| rank > 2);
        let rank = [weights, 0].iter().find_map(|&index| node.info(index)?.rank()).or(stated).unwrap_or(3);
        ensure!((3..=5).contains(&rank), "the weights have rank {rank}, supported: 3 to 5");
        Ok(conv)
    }

    /// Checks that the shapes of a channels-last input and weights go together, and returns their spatial dimensions.
    pub fn spatial<'a>(&self, x: &'a [i64], weights: &'a [i64]) -> Result<(&'a [i64], &'a [i64])> {
        let ([_, input @ .., channels], [outputs, kernel @ .., per_group]) = (x, weights) else {
            bail!("the input and the weights must have rank 3 to 5");
        };
        ensure!(
            (1..=3).contains(&input.len()),
            "the input has {} spatial axes, supported: 1 to 3",
            input.len()
        );
        let wanted = per_group.saturating_mul(self.groups);
        ensure!(*channels == wanted, "the input has {channels} channels, expected {wanted}");
        ensure!(
            outputs % self.groups == 0,
            "the weights have {outputs} filters, expected a multiple of the {} groups",
            self.groups
        );
        Ok((input, kernel))
    }

    /// `x` is `[N, spatial..., C]` and `weights` is `[M, kernel..., C / groups]`.
    pub fn apply(&self, x: &Array, weights: &Array, bias: Option<&Array>) -> Result<Array> {
        let (input, kernel) = self.spatial(x.shape(), weights.shape())?;
        let (mut axes, mut x) = (self.window.resolve(input, kernel)?, x.clone());
        for (index, axis) in (1..).zip(&mut axes) {
            let total = axis.pads.0 + axis.pads.1;
            if total < 0 {
                // A long stride under SAME. ONNX Runtime's convolutions crop by one less than its pooling.
                let skipped = -self.window.auto_pad.split(total + 1).0;
                (axis.input, axis.pads) = (axis.input - skipped, (0, 0));
                x = x.narrow(index, skipped, axis.input)?;
            }
        }
        let result = result_shape(&x, weights, &axes);
        let y = if x.is_empty() || weights.is_empty() || result.contains(&0) {
            Array::zeros(&result, x.dtype())?
        } else {
            let overhangs = axes.iter().any(|axis| axis.exact_pads().1 > axis.pads.1);
            ensure!(
                !overhangs,
                "a kernel of {kernel:?} does not fit the padded input, whose spatial shape is {input:?}"
            );
            let list = |field: fn(&Axis) -> i64| axes.iter().map(field).collect();
            let (strides, dilations) = (list(|it| it.stride), list(|it| it.dilation));
            let pads = axes.iter().map(|axis| axis.pads).collect();
            x.convolve(weights, &Convolution { strides, pads, dilations, groups: self.groups })?
        };
        add_bias(y, bias)
    }
}

fn result_shape(x: &Array, weights: &Array, axes: &[Axis]) -> Vec<i64> {
    [&x.shape()[..1], &axes.iter().map(|axis| axis.output).collect::<Vec<_>>(), &weights.shape()[..1]]
        .concat()
}

pub fn add_bias(y: Array, bias: Option<&Array>) -> Result<Array> {
    let Some(bias) = bias else { return Ok(y) };
    shape::expect(bias.shape(), &y.shape()[y.rank() - 1..], "the bias")?;
    y.add(bias)
}

/// `[M, C / groups, kernel...]` as `[M, kernel..., C / groups]`.
pub fn filters_channels_last(weights: &Array) -> Result<Array> {
    ensure!(weights.rank() >= 3, "the weights have shape {:?}, expected rank 3 to 5", weights.shape());
    weights.move_axis(1, weights.rank() - 1)?.contiguous()
}

fn conv(node: &mut Reader, addend: Option<In>, activation: Option<Activation>) -> Result<Lowering, Decline> {
    let (conv, x) = (Conv::read(node, 1)?, node.input(0, Types::FLOAT)?);
    let weights = node.prepared("filters channels last", &[(1, Types::of(&[x.dtype]))], |it| {
        filters_channels_last(&it[0])
    })?;
    let bias = node.optional_like(2, x)?;
    let lowering = Lowering::new(move |cx: &mut Context| {
        let y = conv.apply(&cx.channels_last(x)?, &cx.array(weights)?, cx.optional(bias)?.as_ref())?;
        let y = addend.map_or(Ok(y.clone()), |addend| y.add(cx.channels_last(addend)?))?;
        activation.map_or(Ok(y.clone()), |activation| activation.of(&marked(&y)?)).map(Value::ChannelsLast)
    });
    Ok(lowering.heavy())
}

fn fused_conv(node: &mut Reader) -> Result<Lowering, Decline> {
    let parameters = node.attr_or("activation_params", Vec::<f64>::new())?;
    let activation = match (node.attr::<String>("activation")?.as_deref(), &parameters[..]) {
        (None, _) => None,
        (Some("Relu"), _) => Some(Activation::Relu),
        (Some("Tanh"), _) => Some(Activation::Tanh),
        (Some("Sigmoid"), _) => Some(Activation::Sigmoid),
        (Some("HardSwish"), _) => Some(Activation::HardSwish),
        (Some("LeakyRelu"), &[alpha]) => Some(Activation::LeakyRelu(alpha)),
        (Some("Clip"), &[low, high]) => Some(Activation::Clip(low, high)),
        (Some("HardSigmoid"), &[alpha, beta]) => Some(Activation::HardSigmoid(alpha, beta)),
        (Some(other), _) => bail!(
            "activation is \"{other}\" with {parameters:?}, supported: Relu, Tanh, Sigmoid, HardSwish, LeakyRelu, Clip, HardSigmoid"
        ),
    };
    let addend = node.optional_input(3, Types::FLOAT)?;
    conv(node, addend, activation)
}
