//! Integers of fewer than 8 bits packed into bytes, and matrices in the form of MLX's quantized product.

use super::linear::{BYTES, Granularity};
use crate::error::{Decline, Result};
use crate::ir::DType::{self, F32, I32, U8, U32};
use crate::ir::{Types, shape};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::{Array, QuantizedMatrix};

fn shifts(bits: i64, dtype: DType) -> Result<Array> {
    Array::vector(dtype, (0..8).step_by(bits as usize))
}

/// Packs the low `bits` of each byte along the last axis, the first value lowest, and pads the last byte.
pub fn pack(values: &Array, bits: i64) -> Result<Array> {
    let (last, per_byte) = (values.rank() - 1, 8 / bits);
    let (length, bytes) = (values.shape()[last], shape::ceil_div(values.shape()[last], per_byte));
    let grouped = values
        .cast(U8)?
        .pad_axis(last, (0, bytes * per_byte - length), 0)?
        .split_axis(last, &[bytes, per_byte])?;
    grouped
        .bit_and((1 << bits) - 1)?
        .shift_left(shifts(bits, U8)?)?
        .sum(&[last + 1])?
        .split_axis(last + 1, &[])
}

/// The reverse of `pack`, padding included, as int8 or uint8.
pub fn unpack(bytes: &Array, bits: i64, dtype: DType) -> Result<Array> {
    let last = bytes.rank() - 1;
    // Moving a value to the top and back extends its sign, if its type has one.
    let at_top = bytes.insert_axis(last + 1)?.shift_left(shifts(bits, U8)?.neg()?.add(8 - bits)?)?;
    at_top.cast(dtype)?.shift_right(8 - bits)?.reshape(&shape::splice(
        bytes.shape(),
        last,
        &[bytes.shape()[last] * 8 / bits],
    ))
}

/// The operands that make a `QuantizedMatrix`.
pub struct PreparedMatrix {
    pub words: In,
    pub scales: In,
    pub biases: In,
    pub group: i64,
    pub bits: i64,
}

impl PreparedMatrix {
    pub fn get(&self, cx: &Context) -> Result<QuantizedMatrix> {
        let (words, scales, biases) = (cx.array(self.words)?, cx.array(self.scales)?, cx.array(self.biases)?);
        Ok(QuantizedMatrix { words, scales, biases, group: self.group, bits: self.bits })
    }
}

/// A product with a dequantized constant `[K, N]`, which `fuse` has checked to have scales that MLX's
/// groups along K can express.
pub fn dequantized_product(node: &mut Reader) -> Result<Lowering, Decline> {
    const WEIGHTS: usize = 1;
    let (x, granularity, group) =
        (node.input(0, Types::GPU_FLOAT)?, Granularity::read(node)?, node.positive("group")?);
    let (integers, bias) = (BYTES.or(Types::NIBBLE), node.optional_like(4, x)?);
    let info = node.info(WEIGHTS).ok_or_else(|| Decline("the weights are missing".into()))?;
    let ([rows, columns], dtype) =
        (shape::dims(&info.fixed_shape().unwrap_or_default(), "the weights")?, info.dtype().unwrap_or(U8));
    let (bits, groups) = (i64::from(dtype.bits()), shape::ceil_div(rows, group));
    // MLX's integers are unsigned, so signed ones and their zero points move up by half the range.
    let shift = if dtype.is_signed_integer() { 1 << (bits - 1) } else { 0 };

    let words =
        node.prepared(format!("columns as words in groups of {group}"), &[(WEIGHTS, integers)], move |it| {
            let unsigned =
                it[0].transposed()?.cast(I32)?.add(shift)?.pad_axis(1, (0, groups * group - rows), 0)?;
            pack(&unsigned, bits)?.contiguous()?.bit_cast(U32)
        })?;
    let per_group = move |parameter: &Array| {
        let full =
            granularity.spread(parameter, &[rows, columns], "a parameter")?.broadcast_to(&[rows, columns])?;
        full.slice(&shape::Span { start: 0, step: group, count: groups }.on(0, &[rows, columns]))?
            .transposed()
    };
    let recipe =
        |what| format!("{what} of {rows} by {columns} {dtype} in groups of {group}, {granularity:?}");
    let scales =
        node.prepared(recipe("scales"), &[(2, Types::GPU_FLOAT)], move |it| per_group(&it[0])?.contiguous())?;
    let parameters = [(2, Types::GPU_FLOAT), (3, integers)];
    let biases =
        node.prepared(recipe("biases"), &parameters[..1 + usize::from(node.has_input(3))], move |it| {
            let zero = it.get(1).map_or(Array::scalar(0, F32), |zero| per_group(zero)?.cast(F32))?;
            per_group(&it[0])?.widened(|scales| scales.mul(zero.add(shift)?)?.neg())?.contiguous()
        })?;
    let matrix = PreparedMatrix { words, scales, biases, group, bits };
    let lowering = Lowering::new(move |cx| {
        let (x, matrix) = (cx.array(x)?, matrix.get(cx)?);
        Array::product_shape(x.shape(), &[rows, columns])?;
        let y = x.pad_axis(x.rank() - 1, (0, groups * group - rows), 0)?.matmul_quantized(&matrix)?;
        cx.optional(bias)?.map_or(Ok(y.clone()), |bias| y.add(bias))
    });
    Ok(lowering.heavy())
}
