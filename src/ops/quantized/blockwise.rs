//! Weights of a few bits with a scale for each block. They stay packed in memory.

use super::linear::{Granularity, centred};
use super::packed::{PreparedMatrix, pack, unpack};
use crate::error::{Decline, Result, ensure};
use crate::ir::DType::{self, F32, I32, U8, U32};
use crate::ir::{Types, shape};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::Array;

const PACKED: Types = Types::of(&[U8]);
const WEIGHTS: usize = 1;
const SCALES: usize = 2;
const ZEROS: usize = 3;
const BLOCK_OF_COLUMN: usize = 4;

fn read_bits(node: &mut Reader) -> Result<i64, Decline> {
    let bits = node.attr_or("bits", 4)?;
    ensure!(matches!(bits, 2 | 4 | 8), "bits is {bits}, supported: 2, 4, 8");
    Ok(bits)
}

/// `array` in `dims`, which its attributes say that it has.
fn sized(array: &Array, dims: &[i64], what: &str) -> Result<Array> {
    ensure!(
        array.size() == shape::size(dims)?,
        "{what} has shape {:?}, and the attributes call for {dims:?}",
        array.shape()
    );
    array.reshape(dims)
}

/// A matrix of `rows` outputs and `columns` inputs, each row cut into blocks.
#[derive(Debug, Clone, Copy)]
pub struct BlockLayout {
    pub rows: i64,
    pub columns: i64,
    pub block: i64,
    pub bits: i64,
}

impl BlockLayout {
    fn blocks(self) -> i64 {
        shape::ceil_div(self.columns, self.block)
    }

    fn bytes(self, weights: &Array) -> Result<Array> {
        sized(weights, &[self.rows, self.blocks() * self.block * self.bits / 8], "B")
    }

    fn scales(self, scales: &Array) -> Result<Array> {
        sized(scales, &[self.rows, self.blocks()], "scales")
    }

    /// The inputs at these indices as operands of MLX's quantized product. The bytes are already in its
    /// order, and the block must be a multiple of 32.
    pub fn prepare(
        self,
        node: &mut Reader,
        weights: usize,
        scales: usize,
        zeros: usize,
        dtype: DType,
    ) -> Result<PreparedMatrix, Decline> {
        let (group, floats) = (1 << self.block.trailing_zeros().min(7), Types::of(&[dtype]));
        let per_group = move |per_block: Array| {
            let repeated =
                per_block.insert_axis(2)?.broadcast_to(&[self.rows, self.blocks(), self.block / group])?;
            repeated.as_matrix(1)?.contiguous()
        };
        let parameters =
            &[(scales, floats), (zeros, floats.or(PACKED))][..1 + usize::from(node.has_input(zeros))];
        Ok(PreparedMatrix {
            words: node.prepared(format!("words of {self:?}"), &[(weights, PACKED)], move |it| {
                self.bytes(&it[0])?.bit_cast(U32)
            })?,
            scales: node.prepared(format!("scales of {self:?}"), &parameters[..1], move |it| {
                per_group(self.scales(&it[0])?)
            })?,
            biases: node.prepared(format!("biases of {self:?}"), parameters, move |it| {
                per_group(self.scales(&it[0])?.widened(|scales| scales.mul(self.zeros(it.get(1))?)?.neg())?)
            })?,
            group,
            bits: self.bits,
        })
    }

    /// float32, `[rows, blocks]`.
    fn zeros(self, given: Option<&Array>) -> Result<Array> {
        let dims = [self.rows, self.blocks()];
        match given {
            None => Array::full(&dims, 1 << (self.bits - 1), F32),
            Some(zeros) if zeros.dtype().is_float() => sized(zeros, &dims, "zero_points")?.cast(F32),
            Some(zeros) => {
                let bytes =
                    sized(zeros, &[self.rows, shape::ceil_div(self.blocks() * self.bits, 8)], "zero_points")?;
                unpack(&bytes, self.bits, U8)?.narrow(1, 0, self.blocks())?.cast(F32)
            }
        }
    }
}

type Product = Box<dyn Fn(&mut Context, &Array) -> Result<Array> + Send + Sync>;

pub fn matmul(node: &mut Reader) -> Result<Lowering, Decline> {
    node.only("weight_prepacked", 0)?;
    node.ignore("accuracy_level", "it allows less accuracy, and does not demand it");
    let layout = BlockLayout {
        rows: node.positive("N")?,
        columns: node.positive("K")?,
        block: node.positive("block_size")?,
        bits: read_bits(node)?,
    };
    ensure!(
        layout.block >= 16 && layout.block.count_ones() == 1,
        "block_size is {}, expected a power of two from 16",
        layout.block
    );
    let x = node.input(0, Types::GPU_FLOAT)?;
    let bias = node.optional_like(5, x)?;
    let product = if layout.block < 32 || node.has_input(BLOCK_OF_COLUMN) {
        through_floats(node, layout, x)?
    } else {
        on_packed(node, layout, x)?
    };
    let lowering = Lowering::new(move |cx| {
        let x = cx.array(x)?;
        Array::product_shape(x.shape(), &[layout.columns, layout.rows])?;
        let y = product(cx, &x)?;
        cx.optional(bias)?.map_or(Ok(y.clone()), |bias| y.add(sized(&bias, &[layout.rows], "bias")?))
    });
    Ok(lowering.heavy())
}

fn on_packed(node: &mut Reader, layout: BlockLayout, x: In) -> Result<Product, Decline> {
    let matrix = layout.prepare(node, WEIGHTS, SCALES, ZEROS, x.dtype)?;
    let padding = (0, layout.blocks() * layout.block - layout.columns);
    Ok(Box::new(move |cx, x| x.pad_axis(x.rank() - 1, padding, 0)?.matmul_quantized(&matrix.get(cx)?)))
}

/// For blocks that MLX's product cannot express, the matrix is dequantized on each run.
fn through_floats(node: &mut Reader, layout: BlockLayout, x: In) -> Result<Product, Decline> {
    let (weights, scales) = (node.input(WEIGHTS, PACKED)?, node.input_like(SCALES, x)?);
    let (zeros, block_of_column) = (
        node.optional_input(ZEROS, PACKED.or(Types::of(&[x.dtype])))?,
        node.optional_input(BLOCK_OF_COLUMN, Types::INDEX)?,
    );
    let disputed = block_of_column.is_some() && zeros.is_some_and(|zeros| zeros.dtype == U8);
    ensure!(!disputed, "g_idx with packed zero points is not supported");
    Ok(Box::new(move |cx, x| {
        let blocks = match block_of_column {
            Some(given) => {
                cx.up_to(given, "g_idx", layout.blocks() - 1)?.flatten()?.narrow(0, 0, layout.columns)?
            }
            None => Array::iota(layout.columns, I32)?.div_flooring(layout.block)?,
        };
        let integers =
            unpack(&layout.bytes(&cx.array(weights)?)?, layout.bits, U8)?.narrow(1, 0, layout.columns)?;
        let (scales, zeros) =
            (layout.scales(&cx.array(scales)?)?.widen()?, layout.zeros(cx.optional(zeros)?.as_ref())?);
        let matrix = centred(&integers, Some(&zeros.take(&blocks, 1)?))?.mul(scales.take(&blocks, 1)?)?;
        x.matmul(&matrix.cast(x.dtype())?.transposed()?)
    }))
}

pub fn gather(node: &mut Reader) -> Result<Lowering, Decline> {
    let (indices, scales) = (node.input(1, Types::INDEX)?, node.input(2, Types::GPU_FLOAT)?);
    // Values of a 4-bit type arrive one to a byte. A matrix of them is packed again while loading.
    let nibbles =
        node.info(0).filter(|it| it.dtype().is_some_and(|it| it.bits() == 4)).and_then(|it| it.fixed_shape());
    let width = match (nibbles.as_deref(), node.attr_or("gather_axis", 0i64)?) {
        (Some(&[_, width]), 0) => Some(width),
        _ => None,
    };
    let data = match width {
        Some(_) => node.prepared("packed nibbles", &[(0, Types::NIBBLE)], |it| pack(&it[0], 4))?,
        None => node.input(0, PACKED.or(Types::NIBBLE))?,
    };
    let (zeros, bits, gather_axis) =
        (node.optional_like(3, data)?, read_bits(node)?, node.attr_or("gather_axis", 0)?);
    let granularity =
        Granularity { axis: node.attr_or("quantize_axis", 1)?, block: node.positive("block_size")? };
    let packed = data.dtype == U8;
    Ok(Lowering::new(move |cx| {
        let (axis, block_axis, rank) =
            (cx.axis(gather_axis, data)?, cx.axis(granularity.axis, data)?, cx.rank(data));
        ensure!(
            !packed || (block_axis + 1 == rank && axis != block_axis),
            "packed data must be quantized along its last axis and gathered along another"
        );
        let length = cx.shape(data)[axis];
        let rows = cx.indices(indices, length)?;
        // Gathering first dequantizes only the rows that are asked for.
        let chosen = |input: In, what: &str| {
            let array = cx.array(input)?;
            ensure!(
                array.rank() == rank && (axis == block_axis || array.shape()[axis] == length),
                "{what} has shape {:?}, which does not fit the data",
                array.shape()
            );
            if axis == block_axis { Ok(array) } else { array.take(&rows.flatten()?, axis) }
        };
        let values = |input: In, what| {
            if packed { unpack(&chosen(input, what)?, bits, U8) } else { chosen(input, what) }
        };
        let (mut integers, block_scales) = (values(data, "the data")?, chosen(scales, "scales")?);
        if let Some(width) = width {
            integers = unpack(&integers, 4, data.dtype.storage())?.narrow(1, 0, width)?;
        }
        let zeros = match zeros {
            Some(zeros) => {
                values(zeros, "zero_points")?.narrow(block_axis, 0, block_scales.shape()[block_axis])?
            }
            None => Array::scalar(if packed { 1 << (bits - 1) } else { 0 }, data.dtype)?,
        };
        let spread = |parameter: &Array, what| granularity.spread(parameter, integers.shape(), what);
        let real = centred(&integers, Some(&spread(&zeros, "zero_points")?))?
            .mul(spread(&block_scales, "scales")?.widen()?)?;
        if axis == block_axis { real.take(&rows, axis) } else { real.split_axis(axis, rows.shape()) }?
            .cast(scales.dtype)
    }))
}

/// The sixteen values of bitsandbytes' two 4-bit formats, FP4 and NF4.
fn code_book(normal: bool) -> Result<Array> {
    const FP4: [f64; 8] = [0.0, 1.0 / 192.0, 2.0 / 3.0, 1.0, 1.0 / 3.0, 0.5, 1.0 / 6.0, 0.25];
    const NF4: [f64; 16] = [
        -1.0,
        -0.6961928,
        -0.52507305,
        -0.3949175,
        -0.28444138,
        -0.18477343,
        -0.091050036,
        0.0,
        0.0795803,
        0.1609302,
        0.2461123,
        0.33791524,
        0.44070983,
        0.562617,
        0.72295684,
        1.0,
    ];
    if normal {
        Array::vector(F32, NF4)
    } else {
        Array::vector(F32, FP4.into_iter().chain(FP4.map(|value| -value)))
    }
}

pub fn matmul_with_code_book(node: &mut Reader) -> Result<Lowering, Decline> {
    node.only("transB", 1)?;
    node.ignore("training_mode", "it only stops the CPU provider from packing weights ahead");
    let (rows, columns, block, normal) = (
        node.positive("N")?,
        node.positive("K")?,
        node.positive("block_size")?,
        node.required("quant_type")?,
    );
    let x = node.input(0, Types::GPU_FLOAT)?;
    let (weights, peaks) = (node.input(1, PACKED)?, node.input_like(2, x)?);
    let lowering = Lowering::new(move |cx| {
        let (size, blocks) = (rows * columns, shape::ceil_div(rows * columns, block));
        let bytes = sized(&cx.array(weights)?, &[shape::ceil_div(size, 2), 1], "B")?;
        // The high nibble comes first, and blocks run on across rows.
        let codes = bytes.shift_right(Array::vector(DType::U8, [4, 0])?)?.bit_and(15)?.flatten()?;
        let values = code_book(normal)?
            .take(&codes.pad_axis(0, (0, blocks * block - codes.size()), 0)?.reshape(&[blocks, block])?, 0)?;
        let scaled = values.mul(sized(&cx.array(peaks)?, &[blocks, 1], "absmax")?.widen()?)?;
        let scaled = scaled.cast(cx.provisional(x.dtype))?;
        cx.array(x)?.matmul(&scaled.flatten()?.narrow(0, 0, size)?.reshape(&[rows, columns])?.transposed()?)
    });
    Ok(lowering.heavy())
}
