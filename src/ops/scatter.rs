//! Ops that write elements at indices.

use super::gather::{addressed_axes, check_element_indices, flat_positions, from_front};
use super::window::Window;
use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Bounds, In, Lowering, Reader};
use crate::mlx::guard::{self, Primitive};
use crate::mlx::{Array, Combine};

const LIMITS: &str = "An index out of range is an error. No `mul` on 64-bit integers.";

pub const OPS: &[Op] = &[
    onnx("Scatter", 9..=9, scatter_elements).limits("As ScatterElements."),
    onnx("ScatterElements", 11..=18, scatter_elements).limits(LIMITS),
    onnx("ScatterND", 11..=18, scatter_nd).limits(LIMITS),
    onnx("Col2Im", 18..=18, columns_to_image).limits("Not bool."),
    onnx("TensorScatter", 24..=24, tensor_scatter),
];

/// As `scatter_rows`, where of several updates that replace one row the last stays. A GPU would keep any.
pub fn scatter_in_order(base: &Array, rows: &Array, updates: &Array, combine: Combine) -> Result<Array> {
    if combine != Combine::Replace || rows.size() < 2 || !guard::allows(Primitive::Scatter, base.dtype()) {
        return scatter_rows(base, rows, updates, combine);
    }
    let winners = last_writers(base, rows)?.take(rows, 0)?.flatten()?;
    scatter_rows(base, rows, &updates.take(&winners, 0)?, combine)
}

/// A column that has, for each row of `base`, the last position in `rows` that names it, or -1.
fn last_writers(base: &Array, rows: &Array) -> Result<Array> {
    let positions = Array::iota(rows.size(), DType::I32)?.insert_axis(1)?;
    Array::full(&[base.shape()[0], 1], -1, DType::I32)?.scatter_rows(rows, &positions, Combine::Max)
}

/// As `Array::scatter_rows`, for every element type. `rows` is int32, in range and not negative.
pub fn scatter_rows(base: &Array, rows: &Array, updates: &Array, combine: Combine) -> Result<Array> {
    let dtype = base.dtype();
    if updates.is_empty() {
        return Ok(base.clone());
    }
    if guard::allows(Primitive::Scatter, dtype) {
        // The GPUs' atomic updates are surest at 32 bits.
        let narrow = dtype.bits() < 32 && combine != Combine::Replace;
        let wide = if narrow && !dtype.is_float() {
            DType::I32
        } else if narrow {
            DType::F32
        } else {
            dtype
        };
        return base.cast(wide)?.scatter_rows(rows, &updates.cast(wide)?, combine)?.cast(dtype);
    }
    match combine {
        Combine::Add => add_wide(base, rows, updates),
        Combine::Max => max_wide(base, rows, updates),
        Combine::Min => max_wide(&base.bit_not()?, rows, &updates.bit_not()?)?.bit_not(),
        Combine::Replace | Combine::Multiply => {
            ensure!(combine == Combine::Replace, "reduction mul is not supported for {dtype}");
            let writers = last_writers(base, rows)?;
            updates.take(&writers.flatten()?, 0)?.or_else(&writers.ge(0)?, base)
        }
    }
}

/// Adds 64-bit integers in pieces so narrow that their sums fit 32 bits.
fn add_wide(base: &Array, rows: &Array, updates: &Array) -> Result<Array> {
    let width = i64::from((rows.size() as u32).leading_zeros()).max(1);
    let (bits, zeros) = (updates.cast(DType::U64)?, Array::zeros(base.shape(), DType::U32)?);
    (0..64).step_by(width as usize).try_fold(base.clone(), |total, shift: i64| {
        let piece = bits.shift_right(shift)?.bit_and((1 << width) - 1)?.cast(DType::U32)?;
        total.add(zeros.scatter_rows(rows, &piece, Combine::Add)?.cast(base.dtype())?.shift_left(shift)?)
    })
}

/// Finds the greatest upper half, then the greatest lower half among the values that have it.
fn max_wide(base: &Array, rows: &Array, updates: &Array) -> Result<Array> {
    let half = if base.dtype().is_signed_integer() { DType::I32 } else { DType::U32 };
    let upper = |x: &Array| x.shift_right(32)?.cast(half);
    let best = upper(base)?.scatter_rows(rows, &upper(updates)?, Combine::Max)?;
    let lower = |x: &Array, best: &Array| x.cast(DType::U32)?.or_else(&upper(x)?.eq(best)?, 0);
    let rest =
        lower(base, &best)?.scatter_rows(rows, &lower(updates, &best.take(rows, 0)?)?, Combine::Max)?;
    best.cast(base.dtype())?.shift_left(32)?.bit_or(rest.cast(base.dtype())?)
}

fn operands(node: &mut Reader) -> Result<([In; 3], Combine), Decline> {
    use Combine::*;
    let combine = node.choice(
        "reduction",
        &[("none", Replace), ("add", Add), ("mul", Multiply), ("max", Max), ("min", Min)],
    )?;
    let data = node.input(0, Types::ANY)?;
    ensure!(
        combine != Multiply || guard::allows(Primitive::Scatter, data.dtype),
        "reduction mul is not supported for {}",
        data.dtype
    );
    Ok(([data, node.input(1, Types::INDEX)?, node.input_like(2, data)?], combine))
}

/// The flat position in `data` of each update: its own position, but for its coordinate along `axis`.
fn positions_along(data: &Array, coordinates: &Array, updates: &Array, axis: usize) -> Result<Array> {
    let strides = shape::strides(data.shape());
    let mut flat = coordinates.mul(strides[axis])?;
    for other in (0..data.rank()).filter(|&other| other != axis) {
        flat = flat.add(
            Array::iota(updates.shape()[other], DType::I32)?
                .mul(strides[other])?
                .along(other, data.rank())?,
        )?;
    }
    flat.flatten()
}

fn column(x: &Array) -> Result<Array> {
    x.as_matrix(x.rank())
}

fn scatter_elements(node: &mut Reader) -> Result<Lowering, Decline> {
    let (([data, indices, updates], combine), axis) = (operands(node)?, node.attr_or("axis", 0)?);
    Ok(Lowering::new(move |cx| {
        let (axis, data, updates) = (cx.axis(axis, data)?, cx.array(data)?, cx.array(updates)?);
        check_element_indices(data.shape(), &cx.shape(indices), axis)?;
        shape::expect(updates.shape(), &cx.shape(indices), "updates")?;
        let length = data.shape()[axis];
        let rows =
            positions_along(&data, &from_front(&cx.indices(indices, length)?, length)?, &updates, axis)?;
        scatter_in_order(&column(&data)?, &rows, &column(&updates)?, combine)?.reshape(data.shape())
    }))
}

fn scatter_nd(node: &mut Reader) -> Result<Lowering, Decline> {
    let ([data, indices, updates], combine) = operands(node)?;
    Ok(Lowering::new(move |cx| {
        let (data, indices, updates) = (cx.array(data)?, cx.array(indices)?, cx.array(updates)?);
        let (dims, end) = (data.shape(), addressed_axes(data.shape(), indices.shape(), 0)?);
        let rows = flat_positions(cx, &indices, &dims[..end])?;
        shape::expect(updates.shape(), &[rows.shape(), &dims[end..]].concat(), "updates")?;
        scatter_in_order(&data.as_matrix(end)?, &rows.flatten()?, &updates.as_matrix(rows.rank())?, combine)?
            .reshape(dims)
    }))
}

fn tensor_scatter(node: &mut Reader) -> Result<Lowering, Decline> {
    let cache = node.input(0, Types::ANY)?;
    let (update, starts) = (node.input_like(1, cache)?, node.optional_input(2, Types::INDEX)?);
    let (axis, circular) =
        (node.attr_or("axis", -2)?, node.choice("mode", &[("linear", false), ("circular", true)])?);
    Ok(Lowering::new(move |cx| {
        let (axis, cache, update) = (cx.axis(axis, cache)?, cx.array(cache)?, cx.array(update)?);
        ensure!(axis > 0, "axis is 0, which is the batch");
        let (capacity, count) = (cache.shape()[axis], update.shape().get(axis).copied().unwrap_or(0));
        shape::expect(update.shape(), &shape::splice(cache.shape(), axis, &[count.min(capacity)]), "update")?;
        let bounds = Bounds {
            least: 0,
            greatest: if circular { i64::MAX - count } else { capacity - count },
            what: "write index",
        };
        let starts = starts
            .map_or(Array::zeros(&cache.shape()[..1], DType::I64), |starts| cx.bounded(starts, bounds))?;
        shape::expect(starts.shape(), &cache.shape()[..1], "write_indices")?;
        let steps = Array::iota(count, starts.dtype())?.along(axis, cache.rank())?;
        let positions =
            starts.along(0, cache.rank())?.add(steps)?.remainder(capacity.max(1))?.cast(DType::I32)?;
        let rows = positions_along(&cache, &positions, &update, axis)?;
        scatter_rows(&column(&cache)?, &rows, &column(&update)?, Combine::Replace)?.reshape(cache.shape())
    }))
}

fn columns_to_image(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, image, block, window) =
        (node.input(0, Types::NUMERIC)?, node.host_input(1)?, node.host_input(2)?, Window::read(node)?);
    Ok(Lowering::new(move |cx| {
        let (x, image, block) = (cx.array(x)?, cx.ints(image)?, cx.ints(block)?);
        let ([batch, depth, _], area, cells) =
            (shape::dims(x.shape(), "the input")?, guard::shape(&image)?, guard::shape(&block)?);
        // Unfolding the pixels' own numbers says where each element goes. Padding goes to a spare row.
        let mut pixels = Array::iota(area, DType::I32)?.reshape(&image)?;
        for (index, axis) in window.resolve(&image, &block)?.iter().enumerate().rev() {
            pixels = axis.unfold(&pixels, index, area)?;
        }
        let cells_first: Vec<_> =
            (1..pixels.rank()).step_by(2).chain((0..pixels.rank()).step_by(2)).collect();
        let (pixels, channels) = (pixels.transpose(&cells_first)?.flatten()?, depth / cells);
        shape::expect(x.shape(), &[batch, channels * cells, pixels.size() / cells], "the input")?;
        let columns = x.reshape(&[batch * channels, pixels.size()])?.transposed()?;
        let sums = scatter_rows(
            &Array::zeros(&[area + 1, batch * channels], x.dtype())?,
            &pixels,
            &columns,
            Combine::Add,
        )?;
        sums.narrow(0, 0, area)?.transposed()?.reshape(&[&[batch, channels], &image[..]].concat())
    }))
}
