//! Activation functions.

use std::f64::consts::{FRAC_1_SQRT_2, PI};

use super::fold::{pair, unary};
use super::math::NO_FLOAT64;
use super::{Op, microsoft, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::Types;
use crate::lowering::{Lowering, Reader};
use crate::mlx::{Array, Formula};

pub const OPS: &[Op] = &[
    onnx("Relu", 6..=14, |node| unary(node, Types::NUMERIC, |x| x.maximum(0))),
    onnx("Sigmoid", 6..=13, |node| apply(node, Activation::Sigmoid)),
    onnx("Softplus", 1..=22, |node| apply(node, Activation::Softplus)),
    onnx("Softsign", 1..=22, |node| apply(node, Activation::Softsign)),
    onnx("Mish", 18..=22, |node| apply(node, Activation::Mish)),
    onnx("HardSwish", 14..=22, |node| apply(node, Activation::HardSwish)),
    onnx("LeakyRelu", 6..=16, |node| with_alpha(node, 0.01, Activation::LeakyRelu)),
    onnx("ThresholdedRelu", 10..=22, |node| with_alpha(node, 1.0, Activation::ThresholdedRelu)),
    onnx("Elu", 6..=22, |node| with_alpha(node, 1.0, Activation::Elu)),
    onnx("Celu", 12..=28, |node| with_alpha(node, 1.0, Activation::Celu)),
    onnx("Swish", 24..=24, |node| with_alpha(node, 1.0, Activation::Swish)),
    onnx("Selu", 6..=22, selu),
    onnx("HardSigmoid", 6..=22, hard_sigmoid),
    onnx("Gelu", 20..=20, gelu).limits(NO_FLOAT64),
    onnx("Shrink", 9..=9, shrink),
    onnx("PRelu", 7..=16, parametric_relu),
    onnx("Clip", 6..=13, clip),
    microsoft("Gelu", |node| biased(node, exact_gelu)).limits(NO_FLOAT64),
    microsoft("BiasGelu", |node| biased(node, exact_gelu)).limits(NO_FLOAT64),
    microsoft("FastGelu", |node| biased(node, tanh_gelu)).limits(NO_FLOAT64),
    microsoft("QuickGelu", |node| with_alpha(node, 1.702, Activation::Swish)),
];

/// Also what recurrent ops and fused convolutions name in their attributes.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activation {
    Relu,
    Tanh,
    Sigmoid,
    Softplus,
    Softsign,
    Mish,
    HardSwish,
    TanhGelu,
    LeakyRelu(f64),
    ThresholdedRelu(f64),
    Elu(f64),
    Celu(f64),
    Swish(f64),
    Selu(f64, f64),
    HardSigmoid(f64, f64),
    Affine(f64, f64),
    ScaledTanh(f64, f64),
    Clip(f64, f64),
}

impl Activation {
    pub fn of(self, x: &Array) -> Result<Array> {
        x.widened(|x| match self {
            Self::Relu => x.maximum(0),
            Self::Tanh => x.tanh(),
            Self::Sigmoid => x.sigmoid(),
            Self::Softplus => x.maximum(0)?.add(x.abs()?.neg()?.exp()?.log1p()?),
            Self::Softsign => x.div(x.abs()?.add(1)?),
            Self::Mish => x.mul(Self::Softplus.of(x)?.tanh()?),
            Self::HardSwish => x.mul(Self::HardSigmoid(1.0 / 6.0, 0.5).of(x)?),
            Self::TanhGelu => tanh_gelu(x, false),
            Self::LeakyRelu(alpha) => x.or_else(&x.ge(0)?, x.mul(alpha)?),
            Self::ThresholdedRelu(alpha) => x.or_else(&x.gt(alpha)?, 0),
            Self::Elu(alpha) => x.or_else(&x.ge(0)?, x.expm1()?.mul(alpha)?),
            Self::Celu(alpha) => x.maximum(0)?.add(x.div(alpha)?.expm1()?.mul(alpha)?.minimum(0)?),
            Self::Swish(1.0) => x.mul(x.sigmoid()?),
            Self::Swish(alpha) => x.mul(x.mul(alpha)?.sigmoid()?),
            Self::Selu(alpha, gamma) => Self::Elu(alpha).of(x)?.mul(gamma),
            Self::HardSigmoid(alpha, beta) => Self::Affine(alpha, beta).of(x)?.clamp(0, 1),
            Self::Affine(alpha, beta) => x.mul(alpha)?.add(beta),
            Self::ScaledTanh(alpha, beta) => x.mul(beta)?.tanh()?.mul(alpha),
            Self::Clip(low, high) => x.clamp(low, high),
        })
    }
}

/// Takes whether it may be a kernel of its own.
type Gelu = fn(&Array, bool) -> Result<Array>;

fn exact_gelu(x: &Array, fuse: bool) -> Result<Array> {
    static FORMULA: Formula<2> =
        Formula::new(|[x, slope]| x.widened(|x| x.mul(0.5)?.mul(x.mul(slope)?.erf()?.add(1)?)));
    FORMULA.apply([x.clone(), Array::scalar(FRAC_1_SQRT_2, x.dtype().widened())?], fuse)
}

fn tanh_gelu(x: &Array, fuse: bool) -> Result<Array> {
    static FORMULA: Formula<3> = Formula::new(|[x, slope, bend]| {
        x.widened(|x| x.mul(0.5)?.mul(x.square()?.mul(bend)?.add(slope)?.mul(x)?.tanh()?.add(1)?))
    });
    let (slope, scalar) = ((2.0 / PI).sqrt(), |value: f64| Array::scalar(value, x.dtype().widened()));
    FORMULA.apply([x.clone(), scalar(slope)?, scalar(0.044715 * slope)?], fuse)
}

fn apply(node: &mut Reader, activation: Activation) -> Result<Lowering, Decline> {
    unary(node, Types::FLOAT, move |x| activation.of(x))
}

fn with_alpha(
    node: &mut Reader,
    default: f64,
    activation: fn(f64) -> Activation,
) -> Result<Lowering, Decline> {
    let alpha = node.attr_or("alpha", default)?;
    apply(node, activation(alpha))
}

fn selu(node: &mut Reader) -> Result<Lowering, Decline> {
    let activation =
        Activation::Selu(node.attr_or("alpha", 1.673_263_192)?, node.attr_or("gamma", 1.050_701_022)?);
    apply(node, activation)
}

fn hard_sigmoid(node: &mut Reader) -> Result<Lowering, Decline> {
    let activation = Activation::HardSigmoid(node.attr_or("alpha", 0.2)?, node.attr_or("beta", 0.5)?);
    apply(node, activation)
}

fn gelu(node: &mut Reader) -> Result<Lowering, Decline> {
    let form = node.choice("approximate", &[("none", exact_gelu as Gelu), ("tanh", tanh_gelu)])?;
    biased(node, form)
}

fn biased(node: &mut Reader, form: Gelu) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::GPU_FLOAT)?;
    let bias = node.optional_like(1, x)?;
    let lowering = Lowering::new(move |cx| match cx.optional(bias)? {
        Some(bias) => cx.array(x)?.widened(|x| form(&x.add(bias.widen()?)?, cx.fuses_formulas())),
        None => form(&cx.array(x)?, cx.fuses_formulas()),
    });
    Ok(lowering.elementwise())
}

fn shrink(node: &mut Reader) -> Result<Lowering, Decline> {
    let (bias, threshold) = (node.attr_or("bias", 0.0)?, node.attr_or("lambd", 0.5)?);
    unary(node, Types::NUMERIC, move |input| {
        // ONNX Runtime computes integers in float32 too.
        let x = if input.dtype().is_float() { input.widen()? } else { input.cast(crate::ir::DType::F32)? };
        let above = x.sub(bias)?.or_else(&x.gt(threshold)?, 0)?;
        super::cast::convert(&x.add(bias)?.or_else(&x.lt(-threshold)?, above)?, input.dtype())
    })
}

fn parametric_relu(node: &mut Reader) -> Result<Lowering, Decline> {
    let [x, slope] = pair(node, Types::NUMERIC)?;
    let lowering = Lowering::new(move |cx| {
        let x = cx.array(x)?;
        x.or_else(&x.gt(0)?, x.mul(cx.array(slope)?)?)
    });
    Ok(lowering.elementwise())
}

fn clip(node: &mut Reader) -> Result<Lowering, Decline> {
    if node.version() < 11 {
        let bounds =
            Activation::Clip(node.attr_or("min", f32::MIN.into())?, node.attr_or("max", f32::MAX.into())?);
        return apply(node, bounds);
    }
    let x = node.input(0, Types::NUMERIC)?;
    let (low, high) = (node.optional_like(1, x)?, node.optional_like(2, x)?);
    let lowering = Lowering::new(move |cx| {
        let bound = |input| {
            let bound = cx.array(input)?;
            ensure!(bound.size() == 1, "a bound has shape {:?}, expected one value", bound.shape());
            bound.reshape(&[])
        };
        let x = cx.array(x)?;
        let x = low.map_or(Ok(x.clone()), |low| x.maximum(bound(low)?))?;
        high.map_or(Ok(x.clone()), |high| x.minimum(bound(high)?))
    });
    Ok(lowering.elementwise())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ir::DType;
    use crate::mlx::{self, Device};

    /// Sessions on the CPU device do not take this way.
    #[test]
    fn gelu_as_one_kernel_serves_every_shape() {
        let shapes: [&[i64]; 5] = [&[1, 1], &[3, 4], &[1, 7], &[5, 1], &[]];
        for form in [exact_gelu as Gelu, tanh_gelu] {
            for (dtype, shape) in
                [DType::F32, DType::F16].into_iter().flat_map(|it| shapes.map(|shape| (it, shape)))
            {
                let gap = mlx::run(Device::Cpu, || {
                    let values = (0..shape.iter().product()).map(|at: i64| at as f64 * 0.6 - 2.0);
                    let x = Array::vector(dtype, values)?.reshape(shape)?;
                    let (fused, composed) = (form(&x, true)?, form(&x, false)?);
                    assert_eq!((fused.dtype(), fused.shape()), (dtype, shape));
                    fused.widen()?.sub(composed.widen()?)?.abs()?.gt(1e-6)?.cast(DType::I64)?.to_host()
                });
                assert!(gap.unwrap().ints().iter().all(|&it| it == 0), "{dtype} {shape:?}");
            }
        }
    }
}
