//! Rotary position embeddings, from tables of cosines and sines.

use super::attention::{merge_heads, split_heads};
use super::{Op, microsoft, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Bounds, Context, In, Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] =
    &[onnx("RotaryEmbedding", 23..=23, standard), microsoft("RotaryEmbedding", contributed)];

/// Rotates the leading pairs of each head of `[B, H, S, D]`. The tables are `[B or 1, S, pairs]`.
pub fn rotate(x: &Array, cos: &Array, sin: &Array, interleaved: bool) -> Result<Array> {
    let ([batch, _, length, head], [_, _, pairs]) =
        (shape::dims(x.shape(), "the input")?, shape::dims(cos.shape(), "the cosines")?);
    let fits = cos.shape() == sin.shape()
        && 2 * pairs <= head
        && shape::broadcasts_to(cos.shape(), &[batch, length, pairs]);
    ensure!(
        fits,
        "tables of shapes {:?} and {:?} do not fit heads of shape {:?}",
        cos.shape(),
        sin.shape(),
        x.shape()
    );
    // Each element is multiplied by a cosine and its partner by a signed sine, which fuses into one kernel.
    let (axis, dims) = if interleaved { (4, [pairs, 2]) } else { (3, [2, pairs]) };
    let paired = x.narrow(3, 0, 2 * pairs)?.split_axis(3, &dims)?;
    let partners = Array::concat(&[paired.narrow(axis, 1, 1)?, paired.narrow(axis, 0, 1)?], axis)?;
    let table = |table: &Array| table.insert_axis(1)?.insert_axis(axis)?.widen();
    let signed = table(sin)?.mul(Array::vector(x.dtype().widened(), [-1, 1])?.along(axis, 5)?)?;
    let rotated = paired.widened(|paired| paired.mul(table(cos)?)?.add(partners.widen()?.mul(signed)?))?;
    Array::concat(
        &[
            rotated.reshape(&shape::splice(x.shape(), 3, &[2 * pairs]))?,
            x.narrow(3, 2 * pairs, head - 2 * pairs)?,
        ],
        3,
    )
}

#[derive(Clone, Copy)]
struct Rotary {
    x: In,
    cos: In,
    sin: In,
    interleaved: bool,
    /// 0 if not given.
    heads: i64,
    rotated: i64,
}

impl Rotary {
    fn read(node: &mut Reader, cos: usize) -> Result<Self, Decline> {
        let x = node.input(0, Types::FLOAT)?;
        let (heads, rotated) = (node.attr_or("num_heads", 0)?, node.attr_or("rotary_embedding_dim", 0)?);
        Ok(Self {
            x,
            cos: node.input_like(cos, x)?,
            sin: node.input_like(cos + 1, x)?,
            interleaved: node.attr_or("interleaved", false)?,
            heads,
            rotated,
        })
    }

    /// `positions` is `[B or 1, S]`. Without it, the tables already have a row for each token.
    fn apply(&self, cx: &mut Context, positions: Option<Array>) -> Result<Array> {
        let (x, mut cos, mut sin) = (cx.array(self.x)?, cx.array(self.cos)?, cx.array(self.sin)?);
        if let Some(positions) = positions {
            let [rows, _] = shape::dims(cos.shape(), "the cosines")?;
            shape::expect(sin.shape(), cos.shape(), "the sines")?;
            let positions =
                cx.clamped(&positions, Bounds { least: 0, greatest: rows - 1, what: "position" })?;
            (cos, sin) = (cos.take(&positions, 0)?, sin.take(&positions, 0)?);
        }
        let [_, _, mut pairs] = shape::dims(cos.shape(), "the cosines of the tokens")?;
        if self.rotated > 0 {
            pairs = self.rotated / 2;
            (cos, sin) = (cos.narrow(2, 0, pairs)?, sin.narrow(2, 0, pairs)?);
        }
        match *x.shape() {
            [_, _, width] => {
                let heads = if self.heads > 0 { self.heads } else { width / (2 * pairs).max(1) };
                merge_heads(&rotate(&split_heads(&x, heads, "the input")?, &cos, &sin, self.interleaved)?)
            }
            _ => rotate(&x, &cos, &sin, self.interleaved),
        }
    }
}

fn standard(node: &mut Reader) -> Result<Lowering, Decline> {
    let (rotary, positions) = (Rotary::read(node, 1)?, node.optional_input(3, Types::INDEX)?);
    Ok(Lowering::new(move |cx| rotary.apply(cx, cx.optional(positions)?)))
}

fn contributed(node: &mut Reader) -> Result<Lowering, Decline> {
    node.ignore("scale", "ONNX Runtime ignores it");
    node.only("is_packed_batching", 0)?;
    let (rotary, positions) = (Rotary::read(node, 2)?, node.input(1, Types::INDEX)?);
    Ok(Lowering::new(move |cx| {
        let (mut positions, dims) = (cx.array(positions)?.cast(DType::I64)?, cx.shape(rotary.x));
        ensure!(dims.len() >= 3, "the input has shape {dims:?}, expected rank 3 or 4");
        if positions.rank() < 2 {
            positions = Array::iota(dims[dims.len() - 2], DType::I64)?.add(positions.reshape(&[1, 1])?)?;
        }
        rotary.apply(cx, Some(positions))
    }))
}
