//! Rotary position embeddings, from tables of cosines and sines.

use super::attention::{merge_heads, split_heads};
use super::{Op, fused, microsoft, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{DType, Types, shape};
use crate::kernels::{Rotation, TURN};
use crate::lowering::{Bounds, Context, In, Lowering, Reader};
use crate::mlx::{Array, guard};

pub const OPS: &[Op] = &[
    onnx("RotaryEmbedding", 23..=23, standard),
    microsoft("RotaryEmbedding", contributed),
    microsoft("MRotaryEmbedding", multimodal),
    fused("SpelledRotary", spelled),
    fused("TokenAngles", token_angles),
];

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
        let (cos, sin) = (cx.array(self.cos)?, cx.array(self.sin)?);
        let Some(positions) = positions else { return self.turn(cx, cos, sin) };
        let positions = rows_of_tables(cx, self.cos, self.sin, &positions)?;
        self.turn(cx, cos.take(&positions, 0)?, sin.take(&positions, 0)?)
    }

    /// With a row of each table for each token.
    fn turn(&self, cx: &Context, mut cos: Array, mut sin: Array) -> Result<Array> {
        let x = cx.array(self.x)?;
        let [_, _, mut pairs] = shape::dims(cos.shape(), "the cosines of the tokens")?;
        if self.rotated > 0 {
            pairs = self.rotated / 2;
            (cos, sin) = (cos.narrow(2, 0, pairs)?, sin.narrow(2, 0, pairs)?);
        }
        let rotation = Rotation::new(&cos, &sin, self.interleaved)?;
        match *x.shape() {
            [_, _, width] => {
                let heads = if self.heads > 0 { self.heads } else { width / (2 * pairs).max(1) };
                merge_heads(&rotation.apply(&split_heads(&x, heads, "the input")?)?)
            }
            _ => rotation.apply(&x),
        }
    }
}

fn rows_of_tables(cx: &mut Context, cos: In, sin: In, positions: &Array) -> Result<Array> {
    let [rows, _] = shape::dims(&cx.shape(cos), "the cosines")?;
    shape::expect(&cx.shape(sin), &cx.shape(cos), "the sines")?;
    cx.clamped(positions, Bounds { least: 0, greatest: rows - 1, what: "position" })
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

/// A token has a position in time, height and width, and each pair of a head follows one of the three.
struct Sections {
    positions: In,
    sizes: [i64; 3],
    alternate: bool,
    scale: f64,
    rotated: i64,
}

impl Sections {
    fn read(node: &mut Reader) -> Result<Self, Decline> {
        node.only("is_packed_batching", 0)?;
        let (sections, layout): (Vec<i64>, i64) =
            (node.required("mrope_section")?, node.attr_or("mrope_layout", 0)?);
        ensure!((0..=1).contains(&layout), "mrope_layout is {layout}, supported: 0 and 1");
        let sizes = <[i64; 3]>::try_from(&sections[..]).ok();
        let Some(sizes) = sizes.filter(|it| it.iter().all(|size| (0..1 << 20).contains(size))) else {
            bail!("mrope_section is {sections:?}, expected 3 counts of pairs")
        };
        Ok(Self {
            positions: node.input(1, Types::INDEX)?,
            sizes,
            alternate: layout == 1,
            scale: node.attr_or("scale", 1.0)?,
            rotated: node.attr_or("rotary_embedding_dim", 0)?,
        })
    }

    fn followed_by(&self, pair: i64) -> i64 {
        let [time, height, width] = self.sizes;
        match self.alternate {
            false => i64::from(pair >= time) + i64::from(pair >= time + height),
            true if pair / 3 < [0, height, width][pair as usize % 3] => pair % 3,
            true => 0,
        }
    }

    /// The cosines and the sines of each token.
    fn look_up(&self, cx: &mut Context, cos: In, sin: In) -> Result<[Array; 2]> {
        let (positions, pairs) = (cx.array(self.positions)?, self.sizes.iter().sum());
        let [_, batch, length] = shape::dims(positions.shape(), "position_ids")?;
        shape::expect(positions.shape(), &[3, batch, length], "position_ids")?;
        let rows = rows_of_tables(cx, cos, sin, &positions)?;
        let turned = if self.rotated > 0 { self.rotated / 2 } else { cx.shape(cos)[1] };
        ensure!(pairs == turned, "mrope_section is {:?}, expected a sum of {turned}", self.sizes);
        let followed = Array::vector(DType::I32, (0..pairs).map(|pair| self.followed_by(pair)))?;
        let rows = rows.as_matrix(1)?.transposed()?.take(&followed, 1)?;
        let [cos, sin] = [cos, sin].map(|table| {
            let table = cx.array(table)?.narrow(1, 0, pairs)?.take_along(&rows, 0)?;
            let table = table.reshape(&[batch, length, pairs])?;
            if self.scale == 1.0 { Ok(table) } else { table.mul(self.scale) }
        });
        Ok([cos?, sin?])
    }
}

fn multimodal(node: &mut Reader) -> Result<Lowering, Decline> {
    let (rotary, sections) = (Rotary::read(node, 2)?, Sections::read(node)?);
    Ok(Lowering::new(move |cx| {
        let [cos, sin] = sections.look_up(cx, rotary.cos, rotary.sin)?;
        rotary.turn(cx, cos, sin)
    }))
}

/// The part of `MRotaryEmbedding` that all layers have in common.
fn token_angles(node: &mut Reader) -> Result<Lowering, Decline> {
    let (cos, sections) = (node.input(0, Types::FLOAT)?, Sections::read(node)?);
    let sin = node.input_like(2, cos)?;
    node.makes_outputs(2);
    Ok(Lowering::many(move |cx| sections.look_up(cx, cos, sin)))
}

/// `x * cos + swapped * sin`, where `fuse` found `swapped` to join two slices of `x`, the first negated.
/// If they are its halves, `swapped` is never computed.
fn spelled(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::GPU_FLOAT)?;
    let (cos, sin, swapped) = (node.input_like(1, x)?, node.input_like(2, x)?, node.input_like(3, x)?);
    let (high, starts) = (node.shape_input(4)?, [node.host_input(5)?, node.host_input(6)?]);
    let axes: Vec<i64> = node.required("axes")?;
    let tables = [(1, Types::GPU_FLOAT), (2, Types::GPU_FLOAT)];
    let first = node.prepared("first rotary factor", &tables, |it| low_then_high(&it[0], &it[1]))?;
    let second = node.prepared("second rotary factor", &tables, |it| low_then_high(&it[1].neg()?, &it[0]))?;
    Ok(Lowering::new(move |cx| {
        let (x, table) = (cx.array(x)?, cx.shape(cos));
        let (last, half) = (x.rank().max(1) - 1, x.shape().last().map_or(0, |head| head / 2));
        let halves = axes.iter().all(|&axis| shape::axis(axis, x.rank()).is_ok_and(|axis| axis == last))
            && (cx.shape(swapped) == x.shape()
                && cx.shape(high)[last] == half
                && x.shape()[last] == 2 * half)
            && (cx.ints(starts[0])? == [half] && cx.ints(starts[1])? == [0]);
        let fits = table == cx.shape(sin)
            && table.last() == x.shape().last()
            && shape::broadcasts_to(&table, x.shape());
        if !(halves && fits && x.rank() < guard::MAX_RANK) {
            return x.mul(cx.array(cos)?)?.add(cx.array(swapped)?.mul(cx.array(sin)?)?);
        }
        let paired = |it: &Array| it.split_axis(it.rank() - 1, &[2, half]);
        let [a, b] = paired(&x)?.chunks(last)?;
        TURN.apply([a, b, paired(&cx.array(first)?)?, paired(&cx.array(second)?)?], cx.fuses_formulas())?
            .reshape(x.shape())
    }))
}

/// The first half of one table and the second of the other, widened. Unused unless their shapes agree.
fn low_then_high(low: &Array, high: &Array) -> Result<Array> {
    let Some(&length) = low.shape().last().filter(|_| low.shape() == high.shape()) else {
        return low.widen();
    };
    let (last, half) = (low.rank() - 1, length / 2);
    Array::concat(&[low.narrow(last, 0, half)?, high.narrow(last, half, length - half)?], last)?.widen()
}
