//! Transposed convolutions, as plain ones.
//!
//! With a stride of `s`, every `s`th output comes from every `s`th tap. So each such phase gets filters of its own,
//! and their results are interleaved. MLX's way fills the input with zeros, which Metal may unfold into a temporary
//! as large as its largest buffer.

use super::conv::{Conv, SPATIAL_AXES, add_bias};
use super::window::{AutoPad, Axis, sizes};
use super::{Op, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{Types, shape};
use crate::lowering::{Lowering, Reader, Value};
use crate::mlx::{Array, Convolution};

pub const OPS: &[Op] = &[onnx("ConvTranspose", 1..=22, conv_transpose).limits(SPATIAL_AXES)];

fn conv_transpose(node: &mut Reader) -> Result<Lowering, Decline> {
    let (conv, x) = (Conv::read(node, 1)?, node.input(0, Types::FLOAT)?);
    let (weights, bias, own) = ([(1, Types::of(&[x.dtype]))], node.optional_like(2, x)?, conv.clone());
    // Reading the weights' own shape on each run would keep them in memory beside the filters.
    let outline = node.prepared("no rows of this shape", &weights, |it| {
        Array::zeros(&[&[0], it[0].shape()].concat(), it[0].dtype())
    })?;
    let recipe = format!("phases of {conv:?}");
    let filters = node.prepared(recipe, &weights, move |it| in_phases(&it[0], &own))?;
    let (extras, wanted) = (sizes(node, "output_padding", 0)?, sizes(node, "output_shape", 0)?);
    let lowering = Lowering::new(move |cx| {
        let (x, plain) = (cx.channels_last(x)?, plain_shape(&cx.shape(outline)[1..], conv.groups)?);
        let (input, kernel) = conv.spatial(x.shape(), &plain)?;
        let mut axes = conv.window.stated(input, kernel)?;
        let wanted = &wanted[wanted.len().saturating_sub(axes.len())..];
        for (index, axis) in axes.iter_mut().enumerate() {
            let full = (axis.input - 1) * axis.stride + axis.reach() + extras.get(index).unwrap_or(&0);
            let same = matches!(conv.window.auto_pad, AutoPad::SameUpper | AutoPad::SameLower)
                .then_some((axis.input * axis.stride).min(full));
            axis.output = wanted.get(index).copied().or(same).unwrap_or(full - axis.pads.0 - axis.pads.1);
            if !wanted.is_empty() || same.is_some() {
                axis.pads = conv.window.auto_pad.split((full - axis.output).max(0));
            }
        }
        let result = [&x.shape()[..1], &each(&axes, |it| it.output), &plain[..1]].concat();
        let y = match shape::size(&result)? == 0 || x.is_empty() {
            true => Array::zeros(&result, x.dtype()),
            false => spread(&x, &cx.array(filters)?, &axes, conv.groups, plain[0]),
        };
        add_bias(y?, cx.optional(bias)?.as_ref()).map(Value::ChannelsLast)
    });
    Ok(lowering.heavy())
}

fn each<T>(axes: &[Axis], field: impl Fn(&Axis) -> T) -> Vec<T> {
    axes.iter().map(field).collect()
}

/// Those that have a tap.
fn phases(axis: &Axis) -> i64 {
    axis.stride.min(axis.reach())
}

/// How many inputs reach one output.
fn span(axis: &Axis) -> i64 {
    shape::ceil_div(axis.reach(), axis.stride)
}

/// `[C, M / groups, kernel...]` as `[M, kernel..., C / groups]`.
fn plain_shape(weights: &[i64], groups: i64) -> Result<Vec<i64>> {
    let (3..=5, [channels, per_group, kernel @ ..]) = (weights.len(), weights) else {
        bail!("the weights have shape {weights:?}, expected rank 3 to 5")
    };
    ensure!(
        channels % groups == 0,
        "the weights have {channels} input channels, expected a multiple of the {groups} groups"
    );
    Ok([&[groups * per_group], kernel, &[channels / groups]].concat())
}

/// `[C, M / groups, kernel...]` as `[groups * phases... * M / groups, taps..., C / groups]`.
fn in_phases(weights: &Array, conv: &Conv) -> Result<Array> {
    let plain = plain_shape(weights.shape(), conv.groups)?;
    let (kernel, inputs) = (&plain[1..plain.len() - 1], plain[plain.len() - 1]);
    let axes = conv.window.stated(kernel, kernel)?;
    let (mut taps, rank) = (weights.split_axis(0, &[conv.groups, inputs])?, axes.len());
    for (index, axis) in axes.iter().enumerate() {
        let at = 3 + 2 * index;
        let (count, gap) = match axis.stride {
            1 => (axis.kernel, 0),
            _ => (span(axis), axis.dilation - 1),
        };
        let spaced = taps.insert_axis(at + 1)?.pad_axis(at + 1, (0, gap), 0)?;
        let length = axis.kernel * (gap + 1);
        taps = spaced
            .reshape(&shape::splice(taps.shape(), at, &[length]))?
            .pad_axis(at, (0, count * phases(axis) - length), 0)?
            .split_axis(at, &[count, phases(axis)])?
            .flip(at)?;
    }
    let every_other = |first: usize| (first..).step_by(2).take(rank);
    let order: Vec<_> =
        [0].into_iter().chain(every_other(4)).chain([2]).chain(every_other(3)).chain([1]).collect();
    let filters = taps.transpose(&order)?;
    let outputs = shape::size(&filters.shape()[..rank + 2])?;
    filters.reshape(&[&[outputs], &filters.shape()[rank + 2..]].concat())?.contiguous()
}

/// The axes have their output size, and the amount that is cropped from the front.
fn spread(x: &Array, filters: &Array, axes: &[Axis], groups: i64, outputs: i64) -> Result<Array> {
    // The same number of positions is left out at both ends, which every back end has a fast path for. The
    // result is then cut or extended to size.
    let skipped = |axis: &Axis| {
        let last = axis.input + span(axis) - 1 - shape::ceil_div(axis.pads.0 + axis.output, axis.stride);
        (axis.pads.0 / axis.stride).min(last).clamp(0, span(axis) - 1)
    };
    let convolution = Convolution {
        strides: each(axes, |_| 1),
        pads: each(axes, |it| [span(it) - 1 - skipped(it); 2].into()),
        dilations: each(axes, |it| if it.stride == 1 { it.dilation } else { 1 }),
        groups,
    };
    let y = x.convolve(filters, &convolution)?;

    let (rank, positions) = (axes.len(), &y.shape()[1..=axes.len()]);
    let apart =
        y.split_axis(rank + 1, &[&[groups], &each(axes, phases)[..], &[outputs / groups]].concat())?;
    let pairs = (1..=rank).flat_map(|axis| [axis, rank + 1 + axis]);
    let order: Vec<_> = [0].into_iter().chain(pairs).chain([rank + 1, 2 * rank + 2]).collect();
    let (mut idle, mut joined, mut edges) = (vec![(0, 0); order.len()], vec![y.shape()[0]], vec![(0, 0)]);
    for (index, (axis, count)) in axes.iter().zip(positions).enumerate() {
        let (length, before) = (count * axis.stride, skipped(axis) * axis.stride - axis.pads.0);
        idle[2 + 2 * index].1 = axis.stride - phases(axis);
        joined.push(length);
        edges.push((before, axis.output - length - before));
    }
    joined.push(outputs);
    edges.push((0, 0));
    apart.transpose(&order)?.pad(&idle, 0)?.reshape(&joined)?.pad(&edges, 0)
}
