//! Fourier transforms and windows. A signal's last axis holds its real part and, if any, its imaginary part.

use std::f64::consts::TAU;

use super::window::Axis;
use super::{Op, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Lowering, Reader};
use crate::mlx::{Array, guard};

const TRANSFORM: &str = "No float64. At most 2^23 points.";
const IN_FLOAT32: &str = "Computed in float32.";

pub const OPS: &[Op] = &[
    onnx("DFT", 17..=20, dft).limits(TRANSFORM),
    onnx("STFT", 17..=17, stft).limits(TRANSFORM),
    onnx("HannWindow", 17..=17, |node| cosine_window(node, [0.5, 0.5, 0.0])).limits(IN_FLOAT32),
    onnx("HammingWindow", 17..=17, |node| cosine_window(node, [25.0 / 46.0, 21.0 / 46.0, 0.0]))
        .limits(IN_FLOAT32),
    onnx("BlackmanWindow", 17..=17, |node| cosine_window(node, [0.42, 0.5, 0.08])).limits(IN_FLOAT32),
    onnx("MelWeightMatrix", 17..=17, mel_weights),
];

/// The signal in float32, with both parts.
fn complex(signal: &Array) -> Result<Array> {
    let [_, .., parts @ (1 | 2)] = signal.shape() else {
        bail!("the signal has shape {:?}, expected a last dimension of 1 or 2", signal.shape())
    };
    signal.widen()?.pad_axis(signal.rank() - 1, (0, 2 - parts), 0)
}

fn dft(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, length, axis) =
        (node.input(0, Types::GPU_FLOAT)?, node.optional_host_input(1)?, node.parameter("axis", 2)?);
    let (inverse, one_sided) = (node.attr_or("inverse", false)?, node.attr_or("onesided", false)?);
    let default_axis = if node.version() < 20 { 1 } else { -2 };
    Ok(Lowering::new(move |cx| {
        let (axis, signal) =
            (cx.axis(axis.map_or(Ok(default_axis), |axis| cx.int(axis))?, x)?, complex(&cx.array(x)?)?);
        ensure!(axis + 1 < signal.rank(), "axis {axis} holds the real and imaginary parts");
        let given = signal.shape()[axis];
        let length = length
            .map_or(Ok(if inverse && one_sided { 2 * (given - 1) } else { given }), |length| {
                cx.int(length)
            })?;
        guard::fourier_length(length)?;
        let half = length / 2 + 1;
        match (inverse, one_sided) {
            (_, false) => signal.fourier(axis, length, inverse),
            (false, true) => signal.fourier(axis, length, false)?.narrow(axis, 0, half),
            (true, true) => {
                // The spectrum of a real signal continues as its mirrored conjugate.
                let lower = signal.pad_axis(axis, (0, half - given), 0)?;
                let upper = lower
                    .narrow(axis, 1, length - half)?
                    .flip(axis)?
                    .mul(Array::vector(DType::F32, [1, -1])?)?;
                Array::concat(&[lower, upper], axis)?.fourier(axis, length, true)?.narrow(
                    signal.rank() - 1,
                    0,
                    1,
                )
            }
        }?
        .cast(x.dtype)
    }))
}

fn stft(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::GPU_FLOAT)?;
    let (step, window, length) =
        (node.host_input(1)?, node.optional_like(2, x)?, node.optional_host_input(3)?);
    let one_sided = node.attr_or("onesided", true)?;
    let lowering = Lowering::new(move |cx| {
        let (signal, window, stride) = (cx.array(x)?, cx.optional(window)?, cx.int(step)?);
        let signal = complex(&if signal.rank() == 2 { signal.insert_axis(2)? } else { signal })?;
        let [_, input, _] = shape::dims(signal.shape(), "the signal")?;
        let kernel =
            length.map_or(Ok(window.as_ref().map_or(input, Array::size)), |length| cx.int(length))?;
        ensure!(
            stride > 0 && (1..=input).contains(&kernel),
            "frames of {kernel} every {stride} do not fit a signal of {input}"
        );
        let frames = Axis {
            input,
            kernel,
            stride: stride.min(input),
            dilation: 1,
            pads: (0, 0),
            output: (input - kernel) / stride + 1,
        };
        let mut frames = frames.unfold(&signal, 1, 0)?;
        if let Some(window) = window {
            shape::expect(window.shape(), &[kernel], "the window")?;
            frames = frames.mul(window.widen()?.insert_axis(1)?)?;
        }
        frames
            .fourier(2, kernel, false)?
            .narrow(2, 0, if one_sided { kernel / 2 + 1 } else { kernel })?
            .cast(x.dtype)
    });
    Ok(lowering.heavy())
}

fn output_type(node: &mut Reader) -> Result<DType, Decline> {
    node.ignore("output_datatype", "the output has that type");
    node.output_dtype(0)
}

fn cosine_window(node: &mut Reader, [constant, first, second]: [f64; 3]) -> Result<Lowering, Decline> {
    let (size, periodic, dtype) = (node.host_input(0)?, node.attr_or("periodic", true)?, output_type(node)?);
    ensure!(Types::GPU_FLOAT.contains(dtype), "the output is {dtype}, supported: {}", Types::GPU_FLOAT);
    Ok(Lowering::new(move |cx| {
        let size = cx.int(size)?;
        let angles = Array::iota(size, DType::F32)?.mul(TAU / (size - i64::from(!periodic)) as f64)?;
        angles.mul(2)?.cos()?.mul(second)?.sub(angles.cos()?.mul(first)?)?.add(constant)?.cast(dtype)
    }))
}

fn mel_weights(node: &mut Reader) -> Result<Lowering, Decline> {
    let (inputs, dtype) =
        ((0..5).map(|index| node.host_input(index)).collect::<Result<Vec<_>, _>>()?, output_type(node)?);
    Ok(Lowering::new(move |cx| {
        let (bands, length, rate) = (cx.int(inputs[0])?, cx.int(inputs[1])?, cx.int(inputs[2])?);
        let bins = length / 2 + 1;
        ensure!(
            rate > 0 && length > 0,
            "sample_rate is {rate} and dft_length is {length}, expected positive numbers"
        );
        guard::shape(&[bins, bands])?;
        let mel = |index: usize| {
            cx.number(inputs[index]).map(|hertz| 2595.0 * (1.0 + hertz.float() / 700.0).log10())
        };
        let (lowest, step) = (mel(3)?, (mel(4)? - mel(3)?) / (bands + 2) as f64);
        let bin = |edge: i64| {
            ((length + 1) as f64 * 700.0 * (10f64.powf((lowest + step * edge as f64) / 2595.0) - 1.0)
                / rate as f64)
                .floor()
        };
        let edges = Array::vector(DType::F32, (0..bands + 2).map(bin))?;
        let (low, peak, high) =
            (edges.narrow(0, 0, bands)?, edges.narrow(0, 1, bands)?, edges.narrow(0, 2, bands)?);
        let bins = Array::iota(bins, DType::F32)?.insert_axis(1)?;
        let (rising, falling) = (
            bins.sub(&low)?.div(peak.sub(&low)?.maximum(1)?)?,
            high.sub(&bins)?.div(high.sub(&peak)?.maximum(1)?)?,
        );
        rising.or_else(&bins.lt(&peak)?, falling)?.maximum(0)?.replace(&bins.eq(&peak)?, 1)?.cast(dtype)
    }))
}
