//! Pooling, one spatial axis at a time and channels-last.

use super::gather::from_front;
use super::scatter::scatter_in_order;
use super::window::{Axis, Combination, Window};
use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Lowering, Reader, Value};
use crate::mlx::{Array, Combine, guard};

pub const OPS: &[Op] = &[
    onnx("MaxPool", 1..=22, max_pool).limits("Indices for one to three spatial axes."),
    onnx("AveragePool", 7..=22, average_pool),
    onnx("LpPool", 2..=22, lp_pool),
    onnx("GlobalMaxPool", 1..=22, |node| global(node, Array::max)),
    onnx("GlobalAveragePool", 1..=22, |node| global(node, Array::mean)),
    onnx("GlobalLpPool", 2..=22, global_lp_pool),
    onnx("MaxUnpool", 9..=22, max_unpool).limits(super::gather::CHECKED),
];

pub fn spatial(x: &Array) -> &[i64] {
    &x.shape()[1..x.rank() - 1]
}

pub fn pooled(x: &Array, axes: &[Axis], combination: Combination) -> Result<Array> {
    if axes.iter().any(|axis| axis.output == 0) {
        let outputs: Vec<_> = axes.iter().map(|axis| axis.output).collect();
        return Array::zeros(&[&x.shape()[..1], &outputs, &x.shape()[x.rank() - 1..]].concat(), x.dtype());
    }
    // One copy pads all axes.
    let amounts = [vec![(0, 0)], axes.iter().map(Axis::exact_pads).collect(), vec![(0, 0)]].concat();
    let padded = x.pad(&amounts, combination.neutral(x.dtype()))?;
    (1..).zip(axes).try_fold(padded, |x, (at, axis)| {
        Axis { input: x.shape()[at], pads: (0, 0), ..*axis }.combine(&x, at, combination)
    })
}

/// A pool of floats, given the widened input and its windows.
fn float_pool(
    node: &mut Reader,
    formula: impl Fn(&Array, &[Axis]) -> Result<Array> + Send + Sync + 'static,
) -> Result<Lowering, Decline> {
    let (x, window) = (node.input(0, Types::FLOAT)?, Window::read(node)?);
    Ok(Lowering::new(move |cx| {
        cx.channels_last(x)?
            .widened(|x| formula(x, &window.resolve(spatial(x), &window.kernel)?))
            .map(Value::ChannelsLast)
    }))
}

/// How many cells each window of a channels-last `x` averages.
pub fn window_counts(x: &Array, axes: &[Axis], padding_counts: bool) -> Result<Array> {
    let mut counts = Array::scalar(1, x.dtype())?;
    for (index, axis) in axes.iter().enumerate() {
        // What ceil_mode adds beyond the padding never counts.
        let (low, high) =
            if padding_counts { (-axis.pads.0, axis.input + axis.pads.1) } else { (0, axis.input) };
        let count = |window: i64| {
            let first = window * axis.stride - axis.pads.0;
            let offsets_before =
                |position: i64| shape::ceil_div(position - first, axis.dilation).clamp(0, axis.kernel);
            (offsets_before(high) - offsets_before(low)).max(1)
        };
        guard::shape(&[axis.output])?;
        counts =
            counts.mul(Array::vector(x.dtype(), (0..axis.output).map(count))?.along(index + 1, x.rank())?)?;
    }
    Ok(counts)
}

fn window_means(x: &Array, axes: &[Axis], padding_counts: bool) -> Result<Array> {
    pooled(x, axes, Combination::Sum)?.div(window_counts(x, axes, padding_counts)?)
}

fn average_pool(node: &mut Reader) -> Result<Lowering, Decline> {
    let padding_counts = node.attr_or("count_include_pad", false)?;
    float_pool(node, move |x, axes| window_means(x, axes, padding_counts))
}

/// The p-norm of whatever `sum` adds up.
fn p_norm(x: &Array, order: i64, sum: impl FnOnce(&Array) -> Result<Array>) -> Result<Array> {
    match order {
        2 => sum(&x.square()?)?.sqrt(),
        _ => sum(&x.abs()?.pow(order)?)?.pow(1.0 / order as f64),
    }
}

fn lp_pool(node: &mut Reader) -> Result<Lowering, Decline> {
    let order = node.positive("p")?;
    float_pool(node, move |x, axes| p_norm(x, order, |powers| pooled(powers, axes, Combination::Sum)))
}

fn global(
    node: &mut Reader,
    formula: impl Fn(&Array, &[usize]) -> Result<Array> + Send + Sync + 'static,
) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::FLOAT)?;
    Ok(Lowering::new(move |cx| {
        formula(&cx.channels_last(x)?, &(1..cx.rank(x) - 1).collect::<Vec<_>>()).map(Value::ChannelsLast)
    }))
}

fn global_lp_pool(node: &mut Reader) -> Result<Lowering, Decline> {
    let order = node.positive("p")?;
    global(node, move |x, axes| x.widened(|x| p_norm(x, order, |powers| powers.sum(axes))))
}

fn max_pool(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, window) = (node.input(0, Types::NUMERIC)?, Window::read(node)?);
    let (column_major, with_indices) = (node.attr_or("storage_order", false)?, node.has_output(1));
    ensure!(
        !with_indices || window.kernel.len() <= 3,
        "there are {} spatial axes, supported with indices: 1 to 3",
        window.kernel.len()
    );
    node.makes_outputs(2);
    Ok(Lowering::many(move |cx| {
        let x = cx.channels_last(x)?;
        let axes = window.resolve(spatial(&x), &window.kernel)?;
        let peaks = pooled(&x, &axes, Combination::Max)?;
        let indices = with_indices.then(|| peak_indices(&x, &peaks, &axes, column_major)).transpose()?;
        Ok([peaks].into_iter().chain(indices).map(Value::ChannelsLast))
    }))
}

/// The index of the first peak of each window in the flattened `[N, C, spatial...]` input.
fn peak_indices(x: &Array, peaks: &Array, axes: &[Axis], column_major: bool) -> Result<Array> {
    if peaks.is_empty() {
        return Array::zeros(peaks.shape(), DType::I64);
    }
    let (dims, area, rank) = (spatial(x), shape::size(spatial(x))?, x.rank());
    let mut places = Array::iota(area, DType::I32)?.reshape(&[&[1], dims, &[1]].concat())?;
    // From the last axis to the first, which finds the first peak in row-major order.
    let mut values = x.clone();
    for (at, axis) in axes.iter().enumerate().map(|(index, axis)| (index + 1, axis)).rev() {
        let best = axis.combine(&values, at, Combination::Max)?;
        let (padded, padded_places) =
            (values.pad_axis(at, axis.exact_pads(), 0)?, places.pad_axis(at, axis.exact_pads(), area)?);
        let candidate = |offset| {
            let value = axis.at_offset(&padded, at, offset)?;
            axis.at_offset(&padded_places, at, offset)?
                .or_else(&value.eq(&best)?.or(value.ne(&value)?)?, area)
        };
        places =
            (1..axis.kernel).try_fold(candidate(0)?, |first, offset| first.minimum(candidate(offset)?))?;
        values = best;
    }
    let mut place = places;
    if column_major && area > 0 {
        let (mut rest, mut turned) = (place, Array::scalar(0, DType::I32)?);
        for &dim in dims.iter().rev() {
            (turned, rest) = (turned.mul(dim)?.add(rest.remainder(dim)?)?, rest.div_flooring(dim)?);
        }
        place = turned;
    }
    let (batch, channels) = (x.shape()[0], x.shape()[rank - 1]);
    let planes = Array::iota(batch * channels, DType::I64)?
        .reshape(&[&[batch], &vec![1; rank - 2][..], &[channels]].concat())?;
    planes.mul(area)?.add(place.cast(DType::I64)?)
}

fn max_unpool(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, indices, wanted) =
        (node.input(0, Types::FLOAT)?, node.input(1, Types::INDEX)?, node.optional_host_input(2)?);
    let window = Window::read(node)?;
    Ok(Lowering::new(move |cx| {
        let x = cx.array(x)?;
        ensure!(
            x.rank() >= 3,
            "the input has shape {:?}, expected a batch, channels and spatial axes",
            x.shape()
        );
        shape::expect(&cx.shape(indices), x.shape(), "the indices")?;
        let unpooled = |axis: &Axis| (axis.input - 1) * axis.stride + axis.kernel - axis.pads.0 - axis.pads.1;
        let natural = x.shape()[..2]
            .iter()
            .copied()
            .chain(window.stated(&x.shape()[2..], &window.kernel)?.iter().map(unpooled))
            .collect();
        let dims = cx.optional_ints(wanted)?.unwrap_or(natural);
        let size = guard::shape(&dims)?;
        let rows = from_front(&cx.indices(indices, size)?, size)?.flatten()?;
        scatter_in_order(
            &Array::zeros(&[size, 1], x.dtype())?,
            &rows,
            &x.as_matrix(x.rank())?,
            Combine::Replace,
        )?
        .reshape(&dims)
    }))
}
