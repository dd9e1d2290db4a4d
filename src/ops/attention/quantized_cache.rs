//! A `GroupQueryAttention` cache of 8-bit or 4-bit integers, which are multiples of a scale.

use crate::error::{Decline, Result, ensure};
use crate::ir::DType::{self, F32, I8, U8};
use crate::ir::{Types, shape};
use crate::lowering::{Context, In, Reader};
use crate::mlx::Array;
use crate::ops::quantized::{pack, unpack};

const SCALES: usize = 12;
/// 4-bit values are stored with this added, two to a byte.
const NIBBLE_ZERO: i64 = 8;

pub struct QuantizedCache {
    /// For the keys and the values: one, or one for each channel.
    scales: [In; 2],
    pub dtype: DType,
}

impl QuantizedCache {
    pub fn read(node: &mut Reader) -> Result<Option<Self>, Decline> {
        let kinds = [("NONE", false), ("PER_TENSOR", true), ("PER_CHANNEL", true)];
        let (keys, values) = (node.choice("k_quant_type", &kinds)?, node.choice("v_quant_type", &kinds)?);
        ensure!(
            keys == values,
            "only one of the keys and the values is quantized, supported: both or neither"
        );
        if !keys {
            return node.only("kv_cache_bit_width", 0).map(|()| None);
        }
        let bits: i64 = node.required("kv_cache_bit_width")?;
        ensure!(bits == 4 || bits == 8, "kv_cache_bit_width is {bits}, supported: 4, 8");
        let (dtype, present) = (if bits == 4 { U8 } else { I8 }, node.output_dtype(1)?);
        ensure!(present == dtype, "the cache of {bits} bits is {present}, expected {dtype}");
        let [keys, values] = [SCALES, SCALES + 1].map(|index| node.input(index, Types::of(&[F32])));
        Ok(Some(Self { scales: [keys?, values?], dtype }))
    }

    /// Each is `[heads, 1, D]`.
    fn scales(&self, cx: &Context, heads: i64, head: i64) -> Result<[Array; 2]> {
        let [keys, values] =
            [(self.scales[0], "k_scale"), (self.scales[1], "v_scale")].map(|(input, what)| {
                let scale = cx.array(input)?;
                ensure!(
                    [1, heads * head].contains(&scale.size()),
                    "{what} has shape {:?}, expected 1 or {} values",
                    scale.shape(),
                    heads * head
                );
                scale.flatten()?.broadcast_to(&[heads * head])?.reshape(&[heads, 1, head])
            });
        Ok([keys?, values?])
    }

    /// `rows` is `[2 B, heads, S, D]`, the keys first.
    pub fn encode(&self, cx: &Context, rows: &Array) -> Result<Array> {
        let [both, heads, _, head] = shape::dims(rows.shape(), "the new rows")?;
        let scales = Array::stack(&self.scales(cx, heads, head)?, 0)?.insert_axis(1)?;
        let steps =
            rows.widen()?.split_axis(0, &[2, both / 2])?.div(scales)?.round()?.reshape(rows.shape())?;
        match self.dtype {
            I8 => steps.clamp(-128, 127)?.cast(I8),
            _ => pack(&steps.add(NIBBLE_ZERO)?.clamp(0, 15)?, 4),
        }
    }

    /// The keys and the values as floats of the queries' type and head size.
    pub fn decode(&self, cx: &Context, cached: [Array; 2], queries: &Array) -> Result<[Array; 2]> {
        let head = queries.shape()[3];
        let scales = self.scales(cx, cached[0].shape()[1], head)?;
        let [keys, values] = [0, 1].map(|side| {
            let steps = match self.dtype {
                I8 => cached[side].cast(F32)?,
                _ => unpack(&cached[side], 4, U8)?.narrow(3, 0, head)?.cast(F32)?.sub(NIBBLE_ZERO)?,
            };
            steps.mul(&scales[side])?.cast(queries.dtype())
        });
        Ok([keys?, values?])
    }
}
