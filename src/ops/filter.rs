//! Ops whose output size depends on the data. Of a large input, the host reads only that size.

use super::scatter::scatter_rows;
use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Tensor, Types, shape};
use crate::lowering::{Context, Lowering, Reader};
use crate::mlx::{Array, Combine};

pub const OPS: &[Op] = &[
    onnx("NonZero", 9..=13, non_zero),
    onnx("Compress", 9..=28, compress),
    onnx("Unique", 11..=28, unique).limits("With `axis`, it sorts once for each element of a slice."),
];

/// The host looks through so many elements in less time than it would wait for the device to count them.
const FEW_ELEMENTS: i64 = 1 << 14;

/// A vector of `length` that has each of `values` at its place, and 0 elsewhere.
fn placed(values: &Array, places: &Array, length: i64) -> Result<Array> {
    scatter_rows(
        &Array::zeros(&[length, 1], values.dtype())?,
        places,
        &values.insert_axis(1)?,
        Combine::Replace,
    )?
    .flatten()
}

/// Where a boolean vector is true, as int32.
fn true_positions(cx: &Context, flags: &Array) -> Result<Array> {
    let ones = flags.cast(DType::I32)?;
    let count = cx.read(&ones.sum(&[0])?)?.ints()[0];
    // The false ones all go to a spare place at the end.
    let places = ones.cumulative_sum(0, false, false)?.or_else(flags, count)?;
    placed(&Array::iota(flags.size(), DType::I32)?, &places, count + 1)?.narrow(0, 0, count)
}

/// Of the elements that are not 0, as `[rank, count]`.
fn coordinates(x: &Tensor) -> Result<Tensor> {
    let dims = shape::with_rank(x.shape(), x.shape().len().max(1));
    let places: Vec<_> = (0..).zip(x.numbers()).filter(|it| it.1.is_true()).map(|it| it.0).collect();
    let along = |(&dim, stride): (&i64, i64)| places.iter().map(move |place: &i64| place / stride % dim);
    let all = dims.iter().zip(shape::strides(&dims)).flat_map(along);
    Tensor::vector(DType::I64, all).reshape(&[dims.len() as i64, places.len() as i64])
}

fn non_zero(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::ANY)?;
    let lowering = Lowering::new(move |cx| {
        if shape::size(&cx.shape(x))? <= FEW_ELEMENTS {
            return Array::upload(&coordinates(&cx.read(&cx.array(x)?)?)?);
        }
        let x = cx.array(x)?;
        let positions = true_positions(cx, &x.ne(0)?.flatten()?)?;
        let per_axis =
            |values: &[i64]| Array::vector(DType::I32, values.iter().map(|&it| it.max(1)))?.insert_axis(1);
        positions
            .div_flooring(per_axis(&shape::strides(x.shape()))?)?
            .remainder(per_axis(x.shape())?)?
            .cast(DType::I64)
    });
    Ok(lowering.reads_back())
}

/// The input and the axis to work along, which without one is the flattened input's.
fn along_axis(x: Array, axis: Option<i64>) -> Result<(Array, usize)> {
    match axis {
        Some(axis) => shape::axis(axis, x.rank()).map(|axis| (x, axis)),
        None => Ok((x.flatten()?, 0)),
    }
}

fn compress(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, keep, axis) = (node.input(0, Types::ANY)?, node.input(1, Types::BOOL)?, node.attr("axis")?);
    let lowering = Lowering::new(move |cx| {
        let ((x, axis), keep) = (along_axis(cx.array(x)?, axis)?, cx.array(keep)?.flatten()?);
        x.take(&true_positions(cx, &keep.narrow(0, 0, keep.size().min(x.shape()[axis]))?)?, axis)
    });
    Ok(lowering.reads_back())
}

fn unique(node: &mut Reader) -> Result<Lowering, Decline> {
    const WIDEST_SLICE: i64 = 1 << 14;
    let (x, axis, sorted) =
        (node.input(0, Types::NUMERIC)?, node.attr("axis")?, node.attr_or("sorted", true)?);
    node.makes_outputs(4);
    let lowering = Lowering::many(move |cx| {
        let (x, axis) = along_axis(cx.array(x)?, axis)?;
        let rows = x.move_axis(axis, 0)?.as_matrix(1)?;
        let [count, width] = shape::dims(rows.shape(), "the rows")?;
        ensure!(width <= WIDEST_SLICE, "each slice has {width} elements, supported: at most {WIDEST_SLICE}");
        // Stable sorts from the last column to the first leave the rows in lexicographic order.
        let mut order = Array::iota(count, DType::I32)?;
        for column in (0..width).rev() {
            order = order.take(&rows.select(1, column)?.take(&order, 0)?.argsort(0)?, 0)?;
        }
        let (ordered, rest) = (rows.take(&order, 0)?, (count - 1).max(0));
        let differs = ordered.narrow(0, 1, rest)?.ne(ordered.narrow(0, 0, rest)?)?.max(&[1])?.flatten()?;
        let begins = differs.pad_axis(0, (count.min(1), 0), true)?;
        let starts = true_positions(cx, &begins)?;
        let groups = starts.size();

        let mut firsts = order.take(&starts, 0)?;
        let mut sizes = starts.pad_axis(0, (-groups.min(1), groups.min(1)), count)?.sub(&starts)?;
        let mut inverse =
            placed(&begins.cast(DType::I32)?.cumulative_sum(0, false, true)?.sub(1)?, &order, count)?;
        if !sorted {
            let by_appearance = firsts.argsort(0)?;
            inverse = by_appearance.argsort(0)?.take(&inverse, 0)?;
            (firsts, sizes) = (firsts.take(&by_appearance, 0)?, sizes.take(&by_appearance, 0)?);
        }
        Ok([
            x.take(&firsts, axis)?,
            firsts.cast(DType::I64)?,
            inverse.cast(DType::I64)?,
            sizes.cast(DType::I64)?,
        ])
    });
    Ok(lowering.reads_back())
}
