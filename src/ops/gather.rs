//! Ops that read elements at indices.

use super::{Op, fused, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::shape::{self, Span};
use crate::ir::{DType, Types};
use crate::lowering::{Bounds, Context, Lowering, Reader, Value};
use crate::mlx::Array;

pub const CHECKED: &str = "An index out of range is an error.";

pub const OPS: &[Op] = &[
    onnx("Gather", 1..=13, gather).limits(CHECKED),
    onnx("GatherElements", 11..=13, gather_elements).limits(CHECKED),
    onnx("GatherND", 11..=13, gather_nd).limits(CHECKED),
    onnx("ReverseSequence", 10..=28, reverse_sequence),
    fused("Rows", rows),
];

fn gather(node: &mut Reader) -> Result<Lowering, Decline> {
    let (data, indices, axis) =
        (node.input(0, Types::ANY)?, node.input(1, Types::INDEX)?, node.attr_or("axis", 0)?);
    let lowering = Lowering::new(move |cx| {
        let (axis, dims) = (cx.axis(axis, data)?, cx.shape(data).into_owned());
        let (length, result) = (dims[axis], shape::splice(&dims, axis, &cx.shape(indices)));
        if let Some(known) = cx.value(indices).host() {
            Bounds::indices(length).check_all(known)?;
            if cx.folds(&result) {
                return cx.folded(data).take(known, axis).map(Value::from);
            }
            if known.size() == 1 {
                return cx
                    .value(data)
                    .slice(&Span::new(known.ints()[0].rem_euclid(length), 1).on(axis, &dims))?
                    .reshape(&result);
            }
        }
        cx.array(data)?.take(&cx.indices(indices, length)?, axis).map(Value::from)
    });
    Ok(lowering.folds())
}

/// The first or last position of one axis of several inputs that broadcast along it. The axis stays.
fn rows(node: &mut Reader) -> Result<Lowering, Decline> {
    let inputs =
        (0..node.output_count()).map(|index| node.input(index, Types::ANY)).collect::<Result<Vec<_>, _>>()?;
    let (trailing, last) = (node.positive("trailing")? as usize, node.required::<bool>("last")?);
    node.makes_outputs(inputs.len());
    Ok(Lowering::many(move |cx| {
        let mut common = None;
        let row = |&input| {
            let dims = cx.shape(input);
            let Some(axis) = dims.len().checked_sub(trailing + 1).filter(|&axis| dims[axis] != 1) else {
                return Ok(cx.value(input).clone());
            };
            let length = *common.get_or_insert(dims[axis]);
            ensure!(
                dims[axis] == length,
                "a tensor of shape {dims:?} is combined with {length} rows on axis {axis}"
            );
            cx.value(input)
                .slice(&Span::new(if last { (length - 1).max(0) } else { 0 }, length.min(1)).on(axis, &dims))
        };
        inputs.iter().map(row).collect::<Result<Vec<_>>>()
    }))
}

/// Elementwise indices have the data's rank, and reach no further than it does off their own axis.
pub fn check_element_indices(data: &[i64], indices: &[i64], axis: usize) -> Result<()> {
    let fits = indices.len() == data.len()
        && (0..data.len()).all(|other| other == axis || indices[other] <= data[other]);
    ensure!(fits, "the indices have shape {indices:?}, which does not fit in the data's {data:?}");
    Ok(())
}

fn gather_elements(node: &mut Reader) -> Result<Lowering, Decline> {
    let (data, indices, axis) =
        (node.input(0, Types::ANY)?, node.input(1, Types::INDEX)?, node.attr_or("axis", 0)?);
    Ok(Lowering::new(move |cx| {
        let (axis, data) = (cx.axis(axis, data)?, cx.array(data)?);
        check_element_indices(data.shape(), &cx.shape(indices), axis)?;
        let length = data.shape()[axis];
        let indices = cx.indices(indices, length)?;
        data.slice(&Span::new(0, length).on(axis, indices.shape()))?.take_along(&indices, axis)
    }))
}

/// Checked indices as int32, counted from the front.
pub fn from_front(indices: &Array, length: i64) -> Result<Array> {
    let indices = indices.cast(DType::I32)?;
    indices.replace(&indices.lt(0)?, indices.add(length)?)
}

/// Checks the coordinates in the last axis of `indices` against `dims`, and returns the flat position of
/// each, without that axis.
pub fn flat_positions(cx: &mut Context, indices: &Array, dims: &[i64]) -> Result<Array> {
    let last = indices.rank() - 1;
    let mut flat = Array::zeros(&indices.shape()[..last], DType::I32)?;
    for (column, &length) in dims.iter().enumerate() {
        let coordinates = cx.clamped(&indices.select(last, column as i64)?, Bounds::indices(length))?;
        flat = flat.mul(length)?.add(from_front(&coordinates, length)?)?;
    }
    Ok(flat)
}

/// The number of leading axes of `data` that `indices` address, counting the `shared` batch axes.
pub fn addressed_axes(data: &[i64], indices: &[i64], shared: usize) -> Result<usize> {
    let end = indices.last().map(|&depth| shared + depth as usize).filter(|&end| end <= data.len());
    let fits = end.is_some() && shared < indices.len() && data[..shared] == indices[..shared];
    ensure!(fits, "indices of shape {indices:?} cannot address data of shape {data:?}");
    Ok(end.unwrap_or_default())
}

fn gather_nd(node: &mut Reader) -> Result<Lowering, Decline> {
    let (data, indices) = (node.input(0, Types::ANY)?, node.input(1, Types::INDEX)?);
    let shared = node.attr_or("batch_dims", 0i64)?;
    ensure!((0..16).contains(&shared), "batch_dims is {shared}, expected a number of axes");
    let shared = shared as usize;
    Ok(Lowering::new(move |cx| {
        let (data, indices) = (cx.array(data)?, cx.array(indices)?);
        let (dims, end) = (data.shape(), addressed_axes(data.shape(), indices.shape(), shared)?);
        let positions = flat_positions(cx, &indices, &dims[shared..end])?;
        let batch_starts =
            Array::iota(shape::size(&dims[..shared])?, DType::I32)?.mul(shape::size(&dims[shared..end])?)?;
        let rows = positions.as_matrix(shared)?.add(batch_starts.insert_axis(1)?)?;
        data.as_matrix(end)?.take(&rows, 0)?.reshape(&[positions.shape(), &dims[end..]].concat())
    }))
}

/// Reverses the first `lengths[b]` steps of each row of `[time, batch, ...]`. The lengths are checked int32.
pub fn reverse_steps(x: &Array, lengths: &Array) -> Result<Array> {
    let (steps, lengths) =
        (Array::iota(x.shape()[0], DType::I32)?.along(0, x.rank())?, lengths.along(1, x.rank())?);
    let sources = lengths.sub(1)?.sub(&steps)?.or_else(&steps.lt(&lengths)?, steps)?;
    x.take_along(&sources.broadcast_to(x.shape())?, 0)
}

fn reverse_sequence(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, lengths) = (node.input(0, Types::ANY)?, node.input(1, Types::INDEX)?);
    let time = usize::from(node.attr_or("time_axis", false)?);
    node.only("batch_axis", 1 - time as i64)?;
    Ok(Lowering::new(move |cx| {
        ensure!(cx.rank(x) >= 2, "the input has shape {:?}, expected a time and a batch axis", cx.shape(x));
        let x = cx.array(x)?.move_axis(time, 0)?;
        shape::expect(&cx.shape(lengths), &x.shape()[1..2], "sequence_lens")?;
        reverse_steps(&x, &cx.up_to(lengths, "sequence length", x.shape()[0])?)?.move_axis(0, time)
    }))
}
