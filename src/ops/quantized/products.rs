//! Matrix products and convolutions of 8-bit integers.

use super::linear::{BYTES, centred, fit_to_bytes, to_integers};
use crate::error::{Decline, Result, ensure};
use crate::ir::DType::{self, F32, I32};
use crate::ir::{Types, shape};
use crate::kernels::{ByteFactor, byte_product};
use crate::lowering::{Context, In, Lowering, Reader, Value};
use crate::mlx::Array;
use crate::ops::conv::{Conv, filters_channels_last};
use crate::ops::integer_product::{EXACT_TERMS, exact, exact_product, in_pieces};

/// A parameter of the left factor: one value, or one for each row.
fn per_row(parameter: Array) -> Result<Array> {
    match parameter.rank() {
        _ if parameter.size() == 1 => parameter.reshape(&[]),
        1 => parameter.insert_axis(1),
        _ => Ok(parameter),
    }
}

/// A parameter of the right factor: one value, or one for each column.
fn per_column(parameter: Array) -> Result<Array> {
    if parameter.size() == 1 { parameter.reshape(&[]) } else { Ok(parameter) }
}

#[derive(Clone, Copy)]
struct Factor {
    integers: In,
    zero: Option<In>,
}

impl Factor {
    fn read(node: &mut Reader, integers: usize, zero: usize) -> Result<Self, Decline> {
        let integers = node.input(integers, BYTES)?;
        Ok(Self { integers, zero: node.optional_like(zero, integers)? })
    }

    fn filters(node: &mut Reader, integers: usize, zero: usize) -> Result<Self, Decline> {
        let integers =
            node.prepared("filters channels last", &[(integers, BYTES)], |it| filters_channels_last(&it[0]))?;
        Ok(Self { integers, zero: node.optional_like(zero, integers)? })
    }

    /// The integers as they were laid out, with the zero point as `shaped` makes it.
    fn with_zero(
        self,
        cx: &Context,
        integers: Array,
        shaped: impl Fn(Array) -> Result<Array>,
    ) -> Result<ByteFactor> {
        let zero = cx.optional(self.zero)?.map_or_else(|| Array::scalar(0, integers.dtype()), shaped)?;
        ensure!(
            shape::broadcasts_to(zero.shape(), integers.shape()),
            "a zero point of shape {:?} does not fit its tensor's {:?}",
            zero.shape(),
            integers.shape()
        );
        Ok((integers, zero))
    }
}

fn centre((integers, zero): &ByteFactor) -> Result<Array> {
    centred(integers, Some(zero))
}

fn multiply(a: &ByteFactor, b: &ByteFactor) -> Result<Array> {
    byte_product(a, b, |a, b| exact_product(&centre(a)?, &centre(b)?))
}

fn product(cx: &Context, a: Factor, b: Factor) -> Result<Array> {
    multiply(
        &a.with_zero(cx, cx.array(a.integers)?, per_row)?,
        &b.with_zero(cx, cx.array(b.integers)?, per_column)?,
    )
}

/// The scales of two factors, and how their product's sums become the output.
#[derive(Clone, Copy)]
struct Rescale {
    left: In,
    right: In,
    /// Without an output scale, the output is in floats.
    output: Option<In>,
    zero: Option<In>,
    dtype: DType,
}

impl Rescale {
    fn read(node: &mut Reader, left: usize, right: usize, output: usize) -> Result<Self, Decline> {
        let (left, right) = (node.input(left, Types::GPU_FLOAT)?, node.input(right, Types::GPU_FLOAT)?);
        Ok(Self {
            left,
            right,
            output: node.optional_input(output, Types::GPU_FLOAT)?,
            zero: node.optional_input(output + 1, BYTES)?,
            dtype: node.output_dtype(0)?,
        })
    }

    fn apply(self, cx: &Context, sums: &Array, alpha: f64) -> Result<Array> {
        let scale = per_row(cx.array(self.left)?)?
            .cast(F32)?
            .mul(alpha)?
            .mul(per_column(cx.array(self.right)?)?.cast(F32)?)?;
        let Some(output) = cx.optional(self.output)? else {
            return sums.cast(F32)?.mul(scale)?.cast(self.dtype);
        };
        let zero = cx.optional(self.zero)?.map(per_column).transpose()?;
        to_integers(
            &sums.cast(F32)?.mul(scale.div(per_column(output)?.cast(F32)?)?)?,
            zero.as_ref(),
            self.dtype,
        )
    }
}

pub fn matmul_integer(node: &mut Reader) -> Result<Lowering, Decline> {
    let (a, b) = (Factor::read(node, 0, 2)?, Factor::read(node, 1, 3)?);
    Ok(Lowering::new(move |cx| product(cx, a, b)).heavy())
}

pub fn matmul(node: &mut Reader) -> Result<Lowering, Decline> {
    let (a, b, rescale) =
        (Factor::read(node, 0, 2)?, Factor::read(node, 3, 5)?, Rescale::read(node, 1, 4, 6)?);
    Ok(Lowering::new(move |cx| rescale.apply(cx, &product(cx, a, b)?, 1.0)).heavy())
}

fn plus(cx: &Context, y: Array, bias: Option<In>) -> Result<Array> {
    cx.optional(bias)?.map_or(Ok(y.clone()), |bias| y.add(bias))
}

pub fn matmul_to_float(node: &mut Reader) -> Result<Lowering, Decline> {
    const NO_OUTPUT_SCALE: usize = 7;
    let (a, b, rescale) =
        (Factor::read(node, 0, 4)?, Factor::read(node, 1, 5)?, Rescale::read(node, 2, 3, NO_OUTPUT_SCALE)?);
    let bias = node.optional_like(6, rescale.left)?;
    Ok(Lowering::new(move |cx| plus(cx, rescale.apply(cx, &product(cx, a, b)?, 1.0)?, bias)).heavy())
}

pub fn dynamic_matmul(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, b) = (node.input(0, Types::of(&[F32]))?, Factor::read(node, 1, 3)?);
    let (b_scale, bias) = (node.input_like(2, x)?, node.optional_like(4, x)?);
    let lowering = Lowering::new(move |cx| {
        let [a, a_scale, a_zero] = fit_to_bytes(&cx.array(x)?)?;
        let sums = multiply(&(a, a_zero), &b.with_zero(cx, cx.array(b.integers)?, per_column)?)?;
        plus(cx, sums.cast(F32)?.mul(a_scale.mul(per_column(cx.array(b_scale)?)?)?)?, bias)
    });
    Ok(lowering.heavy())
}

pub fn gemm(node: &mut Reader) -> Result<Lowering, Decline> {
    let (a, b, rescale) =
        (Factor::read(node, 0, 2)?, Factor::read(node, 3, 5)?, Rescale::read(node, 1, 4, 7)?);
    let (bias, alpha) = (node.optional_input(6, Types::of(&[I32]))?, node.attr_or("alpha", 1.0)?);
    let (turn_a, turn_b) = (node.attr_or("transA", false)?, node.attr_or("transB", false)?);
    let lowering = Lowering::new(move |cx| {
        let matrix = |factor: Factor, turned| {
            if turned { cx.array(factor.integers)?.transposed() } else { cx.array(factor.integers) }
        };
        let sums = multiply(
            &a.with_zero(cx, matrix(a, turn_a)?, per_row)?,
            &b.with_zero(cx, matrix(b, turn_b)?, per_column)?,
        )?;
        rescale.apply(cx, &plus(cx, sums, bias)?, alpha)
    });
    Ok(lowering.heavy())
}

/// Channels-last int32.
fn convolve(cx: &Context, conv: &Conv, x: Factor, filters: Factor) -> Result<Array> {
    let x = centre(&x.with_zero(cx, cx.channels_last(x.integers)?, |zero| zero.reshape(&[]))?)?;
    let filters =
        centre(&filters.with_zero(cx, cx.array(filters.integers)?, |zero| zero.along(0, x.rank()))?)?;
    let (last, cells) = (x.rank() - 1, shape::size(conv.spatial(x.shape(), filters.shape())?.1)?);
    let per_group = filters.shape()[last];
    in_pieces(per_group, (EXACT_TERMS / cells.max(1)).max(1), |start, count| {
        let channels = x.split_axis(last, &[conv.groups, per_group])?.narrow(last + 1, start, count)?;
        let channels = channels.reshape(&shape::splice(x.shape(), last, &[conv.groups * count]))?;
        let filters = filters.narrow(last, start, count)?;
        if cells <= EXACT_TERMS {
            return exact(&conv.apply(&channels, &filters, None)?);
        }
        // One channel of such a kernel is too long already, so all but a run of its cells are zeroed.
        let cell = Array::iota(cells, I32)?.reshape(&[&filters.shape()[1..last], &[1]].concat())?;
        in_pieces(cells, EXACT_TERMS, |first, count| {
            let run = filters.or_else(&cell.ge(first)?.and(cell.lt(first + count)?)?, 0)?;
            exact(&conv.apply(&channels, &run, None)?)
        })
    })
}

pub fn conv_integer(node: &mut Reader) -> Result<Lowering, Decline> {
    let (conv, x, filters) = (Conv::read(node, 1)?, Factor::read(node, 0, 2)?, Factor::filters(node, 1, 3)?);
    Ok(Lowering::new(move |cx| convolve(cx, &conv, x, filters).map(Value::ChannelsLast)).heavy())
}

pub fn conv(node: &mut Reader) -> Result<Lowering, Decline> {
    let (conv, x, filters) = (Conv::read(node, 3)?, Factor::read(node, 0, 2)?, Factor::filters(node, 3, 5)?);
    let (rescale, bias) = (Rescale::read(node, 1, 4, 6)?, node.optional_input(8, Types::of(&[I32]))?);
    Ok(Lowering::new(move |cx| {
        rescale.apply(cx, &plus(cx, convolve(cx, &conv, x, filters)?, bias)?, 1.0).map(Value::ChannelsLast)
    })
    .heavy())
}
