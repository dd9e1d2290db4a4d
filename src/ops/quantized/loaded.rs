//! Float matrices that the `weights` option quantizes while loading, and the ops that read them.

use crate::error::{Decline, Result};
use crate::ir::DType::{U8, U32};
use crate::ir::{Types, shape};
use crate::kernels;
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::{Array, QuantizedMatrix};

const GROUP: i64 = 64;

/// `[N, K]` as the words, scales and biases of MLX's quantized product, and a factor for each column.
pub fn quantize(node: &mut Reader) -> Result<Lowering, Decline> {
    let (matrix, bits) = (node.input(0, Types::GPU_FLOAT)?, node.positive("bits")?);
    node.makes_outputs(4);
    Ok(Lowering::many(move |cx| {
        let ([_, columns], wide) =
            (shape::dims(&cx.shape(matrix), "the weights")?, cx.array(matrix)?.widen()?);
        let factors = column_factors(&wide)?.cast(matrix.dtype)?;
        let level = wide.div(factors.widen()?)?.pad_axis(1, (0, (-columns).rem_euclid(GROUP)), 0)?;
        let QuantizedMatrix { words, scales, biases, .. } =
            if bits == 8 { in_eight_bits(&level) } else { level.quantize(GROUP, bits) }?;
        Ok([words, scales.cast(matrix.dtype)?, biases.cast(matrix.dtype)?, factors])
    }))
}

/// A column of large weights would coarsen the steps of its whole group. Half of its excess, in the
/// logarithm, moves to the input, where it costs no accuracy.
fn column_factors(matrix: &Array) -> Result<Array> {
    let energy = matrix.square()?.mean(&[0])?.flatten()?;
    let factors = energy.div(energy.mean(&[0])?)?.sqrt()?.sqrt()?;
    factors.replace(&factors.is_nan()?, 1)?.clamp(1.0 / 16.0, 16)
}

/// Each group is first stretched to fill -1 to 1, since one outlier would otherwise set the step of a whole block.
fn in_eight_bits(matrix: &Array) -> Result<QuantizedMatrix> {
    let [rows, columns] = shape::dims(matrix.shape(), "the weights")?;
    let groups = matrix.reshape(&[rows, columns / GROUP, GROUP])?;
    let (least, greatest) = (groups.min(&[2])?, groups.max(&[2])?);
    let (centres, radii) = (greatest.add(&least)?.mul(0.5)?, greatest.sub(&least)?.mul(0.5)?);
    // A constant group gives NaN, which is quantized to 0.
    let [q, of_blocks] = kernels::quantize(&groups.sub(&centres)?.div(&radii)?)?;
    let of_groups =
        of_blocks.insert_axis(1)?.broadcast_to(&[of_blocks.size(), kernels::BLOCK / GROUP])?.flatten()?;
    let scales = of_groups
        .narrow(0, 0, radii.size())?
        .widen()?
        .reshape(&[rows, columns / GROUP])?
        .mul(radii.as_matrix(1)?)?;
    // MLX's integers are unsigned. Flipping the top bit adds 128, which the bias takes off again.
    let words = q.as_matrix(1)?.bit_cast(U8)?.bit_xor(128)?.bit_cast(U32)?;
    Ok(QuantizedMatrix {
        words,
        biases: centres.as_matrix(1)?.sub(scales.mul(128)?)?,
        scales,
        group: GROUP,
        bits: 8,
    })
}

/// The results of `quantize`, as inputs 1 to 4.
#[derive(Clone, Copy)]
struct Loaded {
    words: In,
    scales: In,
    biases: In,
    factors: In,
    bits: i64,
}

impl Loaded {
    fn read(node: &mut Reader) -> Result<Self, Decline> {
        let (words, scales) = (node.input(1, Types::of(&[U32]))?, node.input(2, Types::GPU_FLOAT)?);
        Ok(Self {
            words,
            scales,
            biases: node.input_like(3, scales)?,
            factors: node.input_like(4, scales)?,
            bits: node.positive("bits")?,
        })
    }

    fn matrix(self, cx: &Context, of: impl Fn(Array) -> Result<Array>) -> Result<QuantizedMatrix> {
        let [words, scales, biases] = [self.words, self.scales, self.biases].map(|it| of(cx.array(it)?));

        Ok(QuantizedMatrix { words: words?, scales: scales?, biases: biases?, group: GROUP, bits: self.bits })
    }
}

pub fn product(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, loaded) = (node.input(0, Types::GPU_FLOAT)?, Loaded::read(node)?);
    let bias = node.optional_like(5, x)?;
    let lowering = Lowering::new(move |cx| {
        let (x, columns) = (cx.array(x)?, cx.shape(loaded.factors)[0]);
        Array::product_shape(x.shape(), &[columns, cx.shape(loaded.words)[0]])?;
        let padded =
            x.mul(cx.array(loaded.factors)?)?.pad_axis(x.rank() - 1, (0, (-columns).rem_euclid(GROUP)), 0)?;
        let y = padded.matmul_quantized(&loaded.matrix(cx, Ok)?)?;
        cx.optional(bias)?.map_or(Ok(y.clone()), |bias| y.add(bias))
    });
    Ok(lowering.heavy())
}

pub fn rows(node: &mut Reader) -> Result<Lowering, Decline> {
    let (indices, loaded) = (node.input(0, Types::INDEX)?, Loaded::read(node)?);
    Ok(Lowering::new(move |cx| {
        let (length, columns) = (cx.shape(loaded.words)[0], cx.shape(loaded.factors)[0]);
        let indices = cx.indices(indices, length)?;
        let chosen = loaded.matrix(cx, |it| it.take(&indices.flatten()?, 0))?;
        chosen
            .dequantize()?
            .narrow(1, 0, columns)?
            .mul(cx.array(loaded.factors)?)?
            .split_axis(0, indices.shape())
    }))
}
