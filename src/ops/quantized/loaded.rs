//! Float matrices that the `weights` option quantizes while loading, and the ops that read them.

use crate::error::{Decline, Result};
use crate::ir::DType::{I64, U8, U32};
use crate::ir::{Tensor, Types, shape};
use crate::kernels;
use crate::lowering::{Context, HostIn, In, Lowering, Reader, Value};
use crate::mlx::{Array, QuantizedMatrix};

/// `[N, K]` as the words, scales and biases of MLX's quantized product, and `K`.
pub fn quantize(node: &mut Reader) -> Result<Lowering, Decline> {
    let (matrix, bits) = (node.input(0, Types::GPU_FLOAT)?, node.positive("bits")?);
    node.makes_outputs(4);
    Ok(Lowering::many(move |cx| {
        let [_, columns] = shape::dims(&cx.shape(matrix), "the weights")?;
        // Eight bits get a scale for each 256 values, so a smaller group would only repeat it.
        let group = if bits == 8 && columns % 128 == 0 { 128 } else { 64 };
        let padded = cx.array(matrix)?.pad_axis(1, (0, (-columns).rem_euclid(group)), 0)?;
        let QuantizedMatrix { words, scales, biases, .. } =
            if bits == 8 { in_blocks(&padded, group) } else { padded.quantize(group, bits) }?;
        Ok([words.into(), scales.into(), biases.into(), Value::from(Tensor::scalar(I64, columns))])
    }))
}

/// Blocks run on across rows, and each holds whole groups.
fn in_blocks(matrix: &Array, group: i64) -> Result<QuantizedMatrix> {
    let ([q, scales], [rows, columns]) =
        (kernels::quantize(matrix)?, shape::dims(matrix.shape(), "the weights")?);
    let repeated =
        scales.insert_axis(1)?.broadcast_to(&[scales.size(), kernels::BLOCK / group])?.flatten()?;
    let scales = repeated
        .narrow(0, 0, matrix.size() / group)?
        .reshape(&[rows, columns / group])?
        .cast(matrix.dtype())?;
    // MLX's integers are unsigned. Flipping the top bit adds 128, which the bias takes off again.
    let words = q.bit_cast(U8)?.bit_xor(128)?.bit_cast(U32)?;
    Ok(QuantizedMatrix { words, biases: scales.mul(-128)?, scales, group, bits: 8 })
}

/// The results of `quantize`, as inputs 1 to 4.
#[derive(Clone, Copy)]
struct Loaded {
    words: In,
    scales: In,
    biases: In,
    columns: HostIn,
    bits: i64,
}

impl Loaded {
    fn read(node: &mut Reader) -> Result<Self, Decline> {
        let (words, scales) = (node.input(1, Types::of(&[U32]))?, node.input(2, Types::GPU_FLOAT)?);
        Ok(Self {
            words,
            scales,
            biases: node.input_like(3, scales)?,
            columns: node.host_input(4)?,
            bits: node.positive("bits")?,
        })
    }

    fn padded_columns(self, cx: &Context) -> i64 {
        cx.shape(self.words)[1] * 32 / self.bits
    }

    fn matrix(self, cx: &Context, of: impl Fn(Array) -> Result<Array>) -> Result<QuantizedMatrix> {
        let [words, scales, biases] = [self.words, self.scales, self.biases].map(|it| of(cx.array(it)?));
        let group = self.padded_columns(cx) / cx.shape(self.scales)[1];
        Ok(QuantizedMatrix { words: words?, scales: scales?, biases: biases?, group, bits: self.bits })
    }
}

pub fn product(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, loaded) = (node.input(0, Types::GPU_FLOAT)?, Loaded::read(node)?);
    let bias = node.optional_like(5, x)?;
    let lowering = Lowering::new(move |cx| {
        let (x, columns) = (cx.array(x)?, cx.int(loaded.columns)?);
        Array::product_shape(x.shape(), &[columns, cx.shape(loaded.words)[0]])?;
        let padded = x.pad_axis(x.rank() - 1, (0, loaded.padded_columns(cx) - columns), 0)?;
        let y = padded.matmul_quantized(&loaded.matrix(cx, Ok)?)?;
        cx.optional(bias)?.map_or(Ok(y.clone()), |bias| y.add(bias))
    });
    Ok(lowering.heavy())
}

pub fn rows(node: &mut Reader) -> Result<Lowering, Decline> {
    let (indices, loaded) = (node.input(0, Types::INDEX)?, Loaded::read(node)?);
    Ok(Lowering::new(move |cx| {
        let (length, columns) = (cx.shape(loaded.words)[0], cx.int(loaded.columns)?);
        let indices = cx.indices(indices, length)?;
        let chosen = loaded.matrix(cx, |it| it.take(&indices.flatten()?, 0))?;
        chosen.dequantize()?.narrow(1, 0, columns)?.split_axis(0, indices.shape())
    }))
}
