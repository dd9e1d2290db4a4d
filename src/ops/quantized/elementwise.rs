//! `com.microsoft`'s QLinear ops that dequantize, apply a float op and quantize again.

use super::linear::{BYTES, centred, to_integers};
use crate::error::{Decline, Result};
use crate::ir::{DType, Types};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::Array;
use crate::ops::activation::Activation;
use crate::ops::softmax::SoftmaxAxis;

/// One scale and zero point for a whole tensor.
#[derive(Clone, Copy)]
pub struct Coding {
    scale: In,
    zero: Option<In>,
}

impl Coding {
    pub fn read(node: &mut Reader, scale: usize) -> Result<Self, Decline> {
        Ok(Self {
            scale: node.input(scale, Types::of(&[DType::F32]))?,
            zero: node.optional_input(scale + 1, BYTES)?,
        })
    }

    pub fn scalars(self, cx: &Context) -> Result<(Array, Option<Array>)> {
        Ok((
            cx.array(self.scale)?.reshape(&[])?,
            cx.optional(self.zero)?.map(|zero| zero.reshape(&[])).transpose()?,
        ))
    }

    pub fn decode(self, cx: &Context, integers: &Array) -> Result<Array> {
        let (scale, zero) = self.scalars(cx)?;
        centred(integers, zero.as_ref())?.mul(scale)
    }

    fn encode(self, cx: &Context, x: &Array, dtype: DType) -> Result<Array> {
        let (scale, zero) = self.scalars(cx)?;
        to_integers(&x.div(scale)?, zero.as_ref(), dtype)
    }
}

/// A quantized input, which its scale and zero point follow.
pub fn coded(node: &mut Reader, index: usize) -> Result<(In, Coding), Decline> {
    Ok((node.input(index, BYTES)?, Coding::read(node, index + 1)?))
}

fn decoded(cx: &Context, (input, coding): (In, Coding)) -> Result<Array> {
    coding.decode(cx, &cx.array(input)?)
}

fn activate(node: &mut Reader, activation: Activation) -> Result<Lowering, Decline> {
    let (x, output) = (coded(node, 0)?, Coding::read(node, 3)?);
    Ok(Lowering::new(move |cx| output.encode(cx, &activation.of(&decoded(cx, x)?)?, x.0.dtype)).elementwise())
}

pub fn sigmoid(node: &mut Reader) -> Result<Lowering, Decline> {
    activate(node, Activation::Sigmoid)
}

pub fn leaky_relu(node: &mut Reader) -> Result<Lowering, Decline> {
    let alpha = node.attr_or("alpha", 0.01)?;
    activate(node, Activation::LeakyRelu(alpha))
}

pub fn softmax(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, output, version) = (coded(node, 0)?, Coding::read(node, 3)?, node.required("opset")?);
    let axis = SoftmaxAxis::read(node, version)?;
    Ok(Lowering::new(move |cx| {
        let (shares, (scale, zero)) = (axis.apply(&decoded(cx, x)?, Array::softmax)?, output.scalars(cx)?);
        // The CPU provider divides 1 into a whole number of steps.
        let steps = Array::scalar(1, DType::F32)?.div(scale)?.floor()?;
        to_integers(&shares.mul(steps)?, zero.as_ref(), x.0.dtype)
    }))
}

pub fn choose(node: &mut Reader) -> Result<Lowering, Decline> {
    let (condition, output) = (node.input(0, Types::of(&[DType::Bool]))?, Coding::read(node, 7)?);
    let (a, b) = (coded(node, 1)?, coded(node, 4)?);
    let lowering = Lowering::new(move |cx| {
        output.encode(cx, &decoded(cx, a)?.or_else(&cx.array(condition)?, decoded(cx, b)?)?, a.0.dtype)
    });
    Ok(lowering.elementwise())
}

pub fn concat(node: &mut Reader) -> Result<Lowering, Decline> {
    let (output, axis, dtype) = (Coding::read(node, 0)?, node.required("axis")?, node.output_dtype(0)?);
    let parts = (2..node.input_count().max(3))
        .step_by(3)
        .map(|index| coded(node, index))
        .collect::<Result<Vec<_>, _>>()?;
    Ok(Lowering::new(move |cx| {
        let recoded = parts
            .iter()
            .map(|&part| output.encode(cx, &decoded(cx, part)?, dtype))
            .collect::<Result<Vec<_>>>()?;
        Array::concat(&recoded, cx.axis(axis, parts[0].0)?)
    }))
}
