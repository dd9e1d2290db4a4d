//! Ops that move, join, cut or repeat elements.

use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::shape::{self, Span};
use crate::ir::{DType, Tensor, Types};
use crate::lowering::{Lowering, Reader, Value};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("Transpose", 1..=25, transpose),
    onnx("Concat", 4..=13, concat),
    onnx("Split", 2..=18, split),
    onnx("Slice", 1..=13, slice),
    onnx("Expand", 8..=13, expand),
    onnx("Tile", 6..=13, tile),
    onnx("DepthToSpace", 1..=28, depth_to_space),
    onnx("SpaceToDepth", 1..=28, space_to_depth),
    onnx("Trilu", 14..=14, triangle),
];

fn transpose(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, order) = (node.input(0, Types::ANY)?, node.attr::<Vec<i64>>("perm")?);
    let lowering = Lowering::new(move |cx| {
        let dims = cx.shape(x);
        let order = order
            .as_ref()
            .map_or(Ok((0..dims.len()).rev().collect()), |order| shape::axes(order, dims.len()))?;
        ensure!(
            order.len() == dims.len(),
            "perm is {order:?}, expected one entry for each axis of shape {dims:?}"
        );
        match cx.folds(&dims) {
            true => cx.folded(x).transpose(&order).map(Value::from),
            false => cx.array(x)?.transpose(&order).map(Value::from),
        }
    });
    Ok(lowering.folds().rearranges())
}

fn concat(node: &mut Reader) -> Result<Lowering, Decline> {
    let (inputs, axis) = (node.all_inputs(Types::ANY)?, node.required("axis")?);
    let lowering = Lowering::new(move |cx| {
        let (axis, rank) = (cx.axis(axis, inputs[0])?, cx.rank(inputs[0]));
        // ONNX Runtime lets an empty input have any dimensions, and exporters rely on it.
        let mut parts: Vec<_> =
            inputs.iter().copied().filter(|&input| !cx.shape(input).contains(&0)).collect();
        if parts.is_empty() {
            parts.clone_from(&inputs);
        }
        let shapes: Vec<_> = parts.iter().map(|&part| cx.shape(part)).collect();
        ensure!(
            shapes[0].len() == rank,
            "shapes {:?} and {:?} differ in rank",
            cx.shape(inputs[0]),
            shapes[0]
        );
        let joined = shape::concatenated(shapes.iter().map(|dims| &**dims), axis)?;
        if cx.folds(&joined) {
            return Tensor::concat(
                &parts.iter().map(|&part| cx.folded(part)).collect::<Vec<_>>(),
                axis,
                &joined,
            )
            .map(Value::from);
        }
        if parts.iter().any(|&part| matches!(cx.value(part), Value::ChannelsLast(_))) {
            let arrays = parts.iter().map(|&part| cx.channels_last(part)).collect::<Result<Vec<_>>>()?;
            return Array::concat(&arrays, shape::channels_last_axis(axis, rank)).map(Value::ChannelsLast);
        }
        Array::concat(&cx.arrays(&parts)?, axis).map(Value::from)
    });
    Ok(lowering.folds().lengthens())
}

/// Cuts `axis` into consecutive parts of the given sizes.
pub fn cut(value: &Value, axis: usize, sizes: &[i64]) -> Result<Vec<Value>> {
    let dims = value.shape();
    let fits =
        sizes.iter().all(|size| (0..=dims[axis]).contains(size)) && sizes.iter().sum::<i64>() == dims[axis];
    ensure!(fits, "parts of {sizes:?} do not add up to axis {axis} of shape {dims:?}");
    let mut end = 0;
    let part = |&size: &i64| {
        end += size;
        value.slice(&Span::new(end - size, size).on(axis, &dims))
    };
    sizes.iter().map(part).collect()
}

fn split(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, sizes) = (node.input(0, Types::ANY)?, node.parameter("split", 1)?);
    let (axis, count) = (node.attr_or("axis", 0)?, node.output_count());
    let last_may_be_short = node.attr::<i64>("num_outputs")?.is_some();
    node.only("num_outputs", count as i64)?;
    node.makes_outputs(count);
    let lowering = Lowering::many(move |cx| {
        let axis = cx.axis(axis, x)?;
        let sizes = cx.optional_ints(sizes)?.filter(|sizes| !sizes.is_empty()).unwrap_or_else(|| {
            let length = cx.shape(x)[axis];
            let mut sizes = vec![shape::ceil_div(length, count as i64); count];
            if last_may_be_short {
                sizes[count - 1] = length - sizes[0] * (count as i64 - 1);
            }
            sizes
        });
        ensure!(sizes.len() == count, "split is {sizes:?}, expected {count} sizes");
        cut(cx.value(x), axis, &sizes)
    });
    Ok(lowering.folds())
}

fn slice(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::ANY)?;
    let (starts, ends) = (node.required_parameter("starts", 1)?, node.required_parameter("ends", 2)?);
    let (axes, steps) = (node.parameter("axes", 3)?, node.optional_host_input(4)?);
    let lowering = Lowering::new(move |cx| {
        let (dims, starts, ends) = (cx.shape(x), cx.ints(starts)?, cx.ints(ends)?);
        let axes = cx.optional_ints(axes)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
        let steps = cx.optional_ints(steps)?.unwrap_or_else(|| vec![1; starts.len()]);
        let same_length = [&ends, &axes, &steps].iter().all(|list| list.len() == starts.len());
        ensure!(
            same_length,
            "starts {starts:?}, ends {ends:?}, axes {axes:?} and steps {steps:?} differ in length"
        );
        let mut spans: Vec<_> = dims.iter().map(|&dim| Span::new(0, dim)).collect();
        for (index, axis) in shape::axes(&axes, dims.len())?.into_iter().enumerate() {
            spans[axis] = clamped_span(starts[index], ends[index], steps[index], dims[axis])?;
        }
        cx.value(x).slice(&spans)
    });
    Ok(lowering.folds())
}

fn clamped_span(start: i64, end: i64, step: i64, dim: i64) -> Result<Span> {
    ensure!(step != 0, "a step is 0, expected any other integer");
    if dim == 0 {
        return Ok(Span::new(0, 0));
    }
    let step = step.clamp(-dim, dim);
    let from_front = |position: i64| if position < 0 { position + dim } else { position };
    let (start, end) = match step > 0 {
        true => (from_front(start).clamp(0, dim), from_front(end).clamp(0, dim)),
        // ONNX Runtime reads the largest integer as "to the end" in either direction.
        false if end == i64::MAX || end == i64::from(i32::MAX) => (from_front(start).clamp(0, dim - 1), -1),
        false => (from_front(start).clamp(0, dim - 1), from_front(end).clamp(-1, dim - 1)),
    };
    Ok(Span { start, step, count: shape::ceil_div((end - start) * step.signum(), step.abs()).max(0) })
}

fn expand(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, target) = (node.input(0, Types::ANY)?, node.host_input(1)?);
    let lowering = Lowering::new(move |cx| {
        let dims = shape::broadcast(&cx.shape(x), &cx.ints(target)?)?;
        match cx.folds(&dims) {
            true => cx.folded(x).broadcast_to(&dims).map(Value::from),
            false => cx.array(x)?.broadcast_to(&dims).map(Value::from),
        }
    });
    Ok(lowering.folds())
}

fn tile(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, repeats) = (node.input(0, Types::ANY)?, node.host_input(1)?);
    Ok(Lowering::new(move |cx| {
        let (mut x, repeats) = (cx.array(x)?, cx.ints(repeats)?);
        let fits = repeats.len() == x.rank() && repeats.iter().all(|&count| count >= 0);
        ensure!(
            fits,
            "repeats is {repeats:?}, expected a count of 0 or more for each axis of shape {:?}",
            x.shape()
        );
        for (axis, &count) in repeats.iter().enumerate().filter(|(_, count)| **count != 1) {
            let tiled = shape::splice(x.shape(), axis, &[x.shape()[axis].saturating_mul(count)]);
            let rows = x.as_matrix(axis)?.insert_axis(1)?;
            x = rows.broadcast_to(&shape::splice(rows.shape(), 1, &[count]))?.reshape(&tiled)?;
        }
        Ok(x)
    }))
}

/// The block size, and whether the depth counts blocks first (DCR) or channels first (CRD).
fn blocks(node: &mut Reader) -> Result<(i64, bool), Decline> {
    Ok((node.positive("blocksize")?, node.choice("mode", &[("DCR", true), ("CRD", false)])?))
}

fn depth_to_space(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, (side, blocks_first)) = (node.input(0, Types::ANY)?, blocks(node)?);
    Ok(Lowering::new(move |cx| {
        let [batch, depth, height, width] = shape::dims(&cx.shape(x), "the input")?;
        ensure!(
            depth % (side * side) == 0,
            "the input has {depth} channels, expected a multiple of {}",
            side * side
        );
        let (x, channels) = (cx.channels_last(x)?, depth / (side * side));
        let cells = match blocks_first {
            true => x.split_axis(3, &[side, side, channels])?.transpose(&[0, 1, 3, 2, 4, 5])?,
            false => x.split_axis(3, &[channels, side, side])?.transpose(&[0, 1, 4, 2, 5, 3])?,
        };
        cells.reshape(&[batch, height * side, width * side, channels]).map(Value::ChannelsLast)
    }))
}

fn space_to_depth(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, (side, blocks_first)) = (node.input(0, Types::ANY)?, blocks(node)?);
    Ok(Lowering::new(move |cx| {
        let [batch, channels, height, width] = shape::dims(&cx.shape(x), "the input")?;
        ensure!(
            height % side == 0 && width % side == 0,
            "the image is {height} by {width}, expected multiples of {side}"
        );
        let cells =
            cx.channels_last(x)?.reshape(&[batch, height / side, side, width / side, side, channels])?;
        let order = if blocks_first { [0, 1, 3, 2, 4, 5] } else { [0, 1, 3, 5, 2, 4] };
        cells
            .transpose(&order)?
            .reshape(&[batch, height / side, width / side, channels * side * side])
            .map(Value::ChannelsLast)
    }))
}

/// Each element's column minus its row, as int32.
pub fn diagonal_offsets(rows: i64, columns: i64) -> Result<Array> {
    Array::iota(columns, DType::I32)?.sub(Array::iota(rows, DType::I32)?.insert_axis(1)?)
}

fn triangle(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, diagonal) = (node.input(0, Types::ANY)?, node.optional_input(1, Types::INDEX)?);
    let upper = node.attr_or("upper", true)?;
    Ok(Lowering::new(move |cx| {
        let x = cx.array(x)?;
        let [rows, columns] = shape::dims(&x.shape()[x.rank().saturating_sub(2)..], "the matrix")?;
        let diagonal = cx
            .optional(diagonal)?
            .map_or(Array::scalar(0, DType::I64), |k| k.reshape(&[])?.cast(DType::I64))?;
        let offsets = diagonal_offsets(rows, columns)?.cast(DType::I64)?;
        x.or_else(&if upper { offsets.ge(diagonal) } else { offsets.le(diagonal) }?, 0)
    }))
}
