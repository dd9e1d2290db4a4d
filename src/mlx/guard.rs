//! What Metal refuses, gets wrong or does slowly. It applies on every back end, so that tests on Linux trip it.
//!
//! Most of these refusals come only when Metal evaluates a graph that was built without complaint.

use super::device;
use crate::error::{Error, Result, ensure};
use crate::ir::DType::{self, Bool, Complex64, I64, U64};
use crate::ir::{Types, shape};

/// CUDA's strided kernels stop here.
pub const MAX_RANK: usize = 10;
/// Several Metal kernels index with 32 bits.
pub const MAX_ELEMENTS: i64 = i32::MAX as i64;
/// Metal transforms longer signals only when the length is a power of two, and then up to twice this.
const MAX_FFT_LENGTH: i64 = 1 << 23;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Primitive {
    Scatter,
    Sort,
    ArgReduce,
    Product,
}

const REFUSED: [(Primitive, Types); 4] = [
    (Primitive::Scatter, Types::of(&[I64, U64, Complex64])),
    (Primitive::Sort, Types::of(&[Bool])),
    (Primitive::ArgReduce, Types::of(&[Complex64])),
    (Primitive::Product, Types::INTEGER.or(Types::of(&[Bool, Complex64]))),
];

pub fn allows(primitive: Primitive, dtype: DType) -> bool {
    !REFUSED.iter().any(|&(refused, types)| refused == primitive && types.contains(dtype))
}

/// A lowering must work around each refusal, so tripping one is our fault.
pub(super) fn require(primitive: Primitive, dtype: DType) -> Result<()> {
    match allows(primitive, dtype) {
        true => Ok(()),
        false => Err(Error::Internal(format!("Metal has no {primitive:?} kernel for {dtype}"))),
    }
}

/// Arguments that Metal accepts and gets wrong. docs/metal.md lists the other faults, which no argument shows.
#[derive(Debug, Clone, Copy)]
pub(super) enum Fault {
    /// Some convolutions ignore the padding after an axis, and read out of bounds.
    TrailingPadding,
    /// Winograd's transforms are stored in the input's type, and grow values up to 225 times.
    HalfWinograd,
    /// A biased product with one column steps through the bias by the wrong stride.
    ColumnOfBiases,
    /// A plain sum accumulates in the input's type.
    HalfSum,
}

/// Each fault has a way round, so meeting one is our fault.
pub(super) fn avoid(fault: Fault, is_met: bool) -> Result<()> {
    if is_met { Err(Error::Internal(format!("Metal would be wrong here: {fault:?}"))) } else { Ok(()) }
}

/// The limits that hold for any tensor on any device. Returns the number of elements.
pub fn shape(dims: &[i64]) -> Result<i64> {
    ensure!(dims.len() <= MAX_RANK, "shape {dims:?} has rank {}, supported: at most {MAX_RANK}", dims.len());
    let size = shape::size(dims)?;
    ensure!(size <= MAX_ELEMENTS, "shape {dims:?} has {size} elements, supported: at most {MAX_ELEMENTS}");
    Ok(size)
}

/// Refuses a tensor that the selected device cannot hold, before anything is allocated.
pub fn tensor(dims: &[i64], dtype: DType) -> Result<()> {
    let (bytes, limit) = (shape(dims)? as usize * dtype.size(), device::selected()?.largest_buffer);
    ensure!(
        bytes <= limit,
        "a {dtype} tensor of shape {dims:?} needs {bytes} bytes, and the device allows {limit}"
    );
    Ok(())
}

pub fn fourier_length(length: i64) -> Result<()> {
    ensure!(
        (1..=MAX_FFT_LENGTH).contains(&length),
        "the transform has length {length}, supported: 1 to {MAX_FFT_LENGTH}"
    );
    Ok(())
}

/// The sizes of one attention call.
#[derive(Debug, Clone, Copy)]
pub struct AttentionSizes {
    pub queries: i64,
    pub keys: i64,
    /// Query heads for each key head.
    pub group: i64,
    pub head: i64,
    pub value_head: i64,
}

/// The head size that queries, keys and values must be zero-padded to for Metal to use a fused kernel.
/// With `None`, Metal builds the whole score matrix whatever we do.
pub fn metal_fused_head(sizes: AttentionSizes) -> Option<i64> {
    let heads: &[i64] = match sizes.queries {
        9.. => &[64, 72, 80, 96, 128],
        _ if sizes.queries <= sizes.keys && sizes.queries * sizes.group <= 32 => &[64, 96, 128, 256],
        _ => &[],
    };
    heads.iter().copied().find(|&head| head >= sizes.head.max(sizes.value_head))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mlx::{self, Array, Combine, Device};

    #[test]
    fn heads_pad_to_the_next_size_that_metal_fuses() {
        let rows = [
            (128, 128, 1, 32, Some(64)),
            (128, 128, 1, 80, Some(80)),
            (128, 128, 1, 160, None),
            (1, 128, 4, 80, Some(96)),
            (1, 128, 1, 160, Some(256)),
            (8, 128, 8, 64, None),
            (4, 2, 1, 64, None),
        ];
        for (queries, keys, group, head, wanted) in rows {
            let sizes = AttentionSizes { queries, keys, group, head, value_head: head };
            assert_eq!(metal_fused_head(sizes), wanted, "{sizes:?}");
        }
    }

    #[test]
    fn the_cpu_back_end_refuses_what_metal_refuses() {
        let refusal = |work: fn() -> Result<Array>| mlx::run(Device::Cpu, work).err().unwrap().to_string();
        let scatter = refusal(|| {
            let rows = Array::zeros(&[2, 1], I64)?;
            rows.scatter_rows(&Array::iota(2, DType::I32)?, &rows, Combine::Replace)
        });
        assert!(scatter.contains("Metal has no Scatter kernel for int64"), "{scatter}");
        assert!(refusal(|| Array::zeros(&[2], Bool)?.argsort(0)).contains("no Sort kernel for bool"));
        assert!(refusal(|| Array::zeros(&[1; 11], Bool)).contains("rank 11"));
        assert!(refusal(|| Array::zeros(&[1 << 16, 1 << 15], Bool)).contains("2147483648 elements"));
    }
}
