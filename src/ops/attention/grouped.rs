//! `com.microsoft`'s `GroupQueryAttention`: causal attention with a cache, and a length for each row.

use super::core::{Attention, merge_heads, split_heads};
use super::standard::as_past;
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Bounds, Context, HostIn, In, Lowering, Reader};
use crate::mlx::Array;
use crate::ops::movement::cut;
use crate::ops::rotary::rotate;

struct Grouped {
    query: In,
    /// Without them, the query holds all three.
    key_and_value: Option<(In, In)>,
    past: Option<(In, In)>,
    /// For each row, the position of its last token.
    last_positions: In,
    total: HostIn,
    rotary: Option<Rotary>,
    bias: Option<In>,
    sinks: Option<In>,
    smooth: bool,
    heads: i64,
    key_heads: i64,
    scale: Option<f64>,
    softcap: f64,
    /// How many keys a query sees, its own included.
    window: Option<i64>,
}

struct Rotary {
    cos: In,
    sin: In,
    positions: Option<In>,
    interleaved: bool,
}

/// The sizes of one step.
struct Step {
    new: i64,
    total: i64,
    /// For each row, how many tokens came before, as int32 `[B, 1]`. `None` for a first prompt.
    earlier: Option<Array>,
}

fn both(node: &mut Reader, first: usize, like: In) -> Result<Option<(In, In)>, Decline> {
    ensure!(
        node.has_input(first) == node.has_input(first + 1),
        "inputs {first} and {} must be given together",
        first + 1
    );
    Ok(node.optional_like(first, like)?.zip(node.optional_like(first + 1, like)?))
}

pub fn attention(node: &mut Reader) -> Result<Lowering, Decline> {
    for (name, supported) in
        [("sliding_window_cache", 0), ("causal", 1), ("qk_output", 0), ("kv_cache_bit_width", 0)]
    {
        node.only(name, supported)?;
    }
    for name in ["k_quant_type", "v_quant_type"] {
        node.choice(name, &[("NONE", ())])?;
    }
    node.ignore("qk_norm_epsilon", "the norm weights are declined");
    let (query, interleaved) = (node.input(0, Types::GPU_FLOAT)?, node.attr_or("rotary_interleaved", false)?);
    let rotary = if node.attr_or("do_rotary", false)? {
        Some(Rotary {
            cos: node.input_like(7, query)?,
            sin: node.input_like(8, query)?,
            positions: node.optional_input(9, Types::INDEX)?,
            interleaved,
        })
    } else {
        (7..=9).for_each(|index| node.ignore_input(index, "there is no rotation"));
        None
    };
    let grouped = Grouped {
        query,
        key_and_value: both(node, 1, query)?,
        past: both(node, 3, query)?,
        last_positions: node.input(5, Types::INDEX)?,
        total: node.host_input(6)?,
        rotary,
        bias: node.optional_like(10, query)?,
        sinks: node.optional_like(11, query)?,
        smooth: node.attr_or("smooth_softmax", -1i64)? == 1,
        heads: node.positive("num_heads")?,
        key_heads: node.positive("kv_num_heads")?,
        scale: node.attr("scale")?.filter(|&scale| scale != 0.0),
        softcap: node.attr_or("softcap", 0.0)?,
        window: node.attr("local_window_size")?.filter(|&window| window >= 0),
    };
    node.makes_outputs(3);
    Ok(Lowering::many(move |cx| grouped.run(cx)).heavy())
}

impl Grouped {
    fn run(&self, cx: &mut Context) -> Result<[Array; 3]> {
        let [mut queries, mut keys, values] = self.new_heads(cx)?;
        let step = self.step(cx, &queries)?;
        if let Some(rotary) = &self.rotary {
            let (cos, sin) = rotary.tables(cx, &step)?;
            (queries, keys) = (
                rotate(&queries, &cos, &sin, rotary.interleaved)?,
                rotate(&keys, &cos, &sin, rotary.interleaved)?,
            );
        }
        let past = self
            .past
            .map(|(keys, values)| Ok::<_, crate::error::Error>((as_past(cx, keys)?, as_past(cx, values)?)))
            .transpose()?;
        let (past_keys, past_values) = past.unzip();
        let (keys, values) = (step.present(past_keys, &keys)?, step.present(past_values, &values)?);

        let mut attention =
            Attention::new(queries, keys.narrow(2, 0, step.total)?, values.narrow(2, 0, step.total)?);
        (attention.scale, attention.softcap, attention.causal) =
            (self.scale, self.softcap, step.earlier.is_none());
        attention.sinks = cx
            .optional(self.sinks)?
            .map(Ok)
            .or(self.smooth.then(|| Array::zeros(&[self.heads], self.query.dtype)))
            .transpose()?;
        if let Some(bias) = cx.optional(self.bias)? {
            shape::dims::<4>(bias.shape(), "attention_bias")?;
            attention.add_bias(bias.narrow(3, 0, step.total)?)?;
        }
        // How far each key lies ahead of each query.
        let ahead = step
            .earlier
            .as_ref()
            .map_or(attention.distances(), |earlier| attention.distances()?.sub(earlier.along(0, 4)?))?;
        if step.earlier.is_some() {
            attention.restrict_to_some(&ahead.le(0)?)?;
        }
        if let Some(window) = self.window.filter(|&window| window < step.total) {
            attention.restrict_to_some(&ahead.gt(-window)?)?;
            attention.may_hide_every_key |= window == 0;
        }
        Ok([merge_heads(&attention.run()?)?, keys, values])
    }

    fn new_heads(&self, cx: &Context) -> Result<[Array; 3]> {
        let Some((key, value)) = self.key_and_value else {
            let packed =
                split_heads(&cx.array(self.query)?, self.heads + 2 * self.key_heads, "the packed query")?;
            let parts = cut(&packed.into(), 1, &[self.heads, self.key_heads, self.key_heads])?;
            return Ok([parts[0].to_array()?, parts[1].to_array()?, parts[2].to_array()?]);
        };
        let queries = split_heads(&cx.array(self.query)?, self.heads, "the query")?;
        let shared = |input, what| {
            let heads = split_heads(&cx.array(input)?, self.key_heads, what)?;
            shape::expect(heads.shape(), &shape::splice(queries.shape(), 1, &[self.key_heads]), what)
                .map(|()| heads)
        };
        Ok([queries.clone(), shared(key, "the key, in heads,")?, shared(value, "the value, in heads,")?])
    }

    fn step(&self, cx: &mut Context, queries: &Array) -> Result<Step> {
        let ([batch, _, new, _], total) = (shape::dims(queries.shape(), "the query")?, cx.int(self.total)?);
        ensure!(
            new > 0 && total >= new,
            "total_sequence_length is {total} with {new} new tokens, expected at least as many, and 1 or more"
        );
        let cached = self.past.and_then(|past| cx.shape(past.0).get(2).copied()).unwrap_or(0);
        ensure!(
            total <= cached + new,
            "total_sequence_length is {total}, and the past holds {cached} before the {new} new tokens"
        );
        ensure!(
            shape::size(&cx.shape(self.last_positions))? == batch,
            "seqlens_k has shape {:?}, expected [{batch}]",
            cx.shape(self.last_positions)
        );
        let first_prompt = new == total;
        let bounds =
            Bounds { least: if first_prompt { 0 } else { new - 1 }, greatest: total - 1, what: "seqlens_k" };
        let last = cx.bounded(self.last_positions, bounds)?.cast(DType::I32)?.reshape(&[batch, 1])?;
        Ok(Step { new, total, earlier: (!first_prompt).then(|| last.sub(new - 1)).transpose()? })
    }
}

impl Step {
    /// Each row's earlier tokens, then the new ones, then zeros.
    fn present(&self, past: Option<Array>, new: &Array) -> Result<Array> {
        let length = past.as_ref().map_or(0, |past| past.shape()[2]).max(self.total);
        if let Some(past) = &past {
            shape::expect(past.shape(), &shape::splice(new.shape(), 2, &past.shape()[2..3]), "the past")?;
        }
        let Some((past, earlier)) = past.zip(self.earlier.as_ref()) else {
            return new.pad_axis(2, (0, length - self.new), 0);
        };
        let offsets = Array::iota(length, DType::I32)?.along(2, 4)?.sub(earlier.along(0, 4)?)?;
        let placed =
            if self.new == 1 { new.clone() } else { new.take_along(&offsets.clamp(0, self.new - 1)?, 2)? };
        past.pad_axis(2, (0, length - past.shape()[2]), 0)?
            .or_else(&offsets.lt(0)?, placed.or_else(&offsets.lt(self.new)?, 0)?)
    }
}

impl Rotary {
    /// The cosines and sines of the new tokens, `[B or 1, S, pairs]`.
    fn tables(&self, cx: &mut Context, step: &Step) -> Result<(Array, Array)> {
        let (cos, sin, steps) =
            (cx.array(self.cos)?, cx.array(self.sin)?, Array::iota(step.new, DType::I64)?.with_rank(2)?);
        let [rows, _] = shape::dims(cos.shape(), "cos_cache")?;
        shape::expect(sin.shape(), cos.shape(), "sin_cache")?;
        let positions = match (cx.optional(self.positions)?, &step.earlier) {
            (None, earlier) => {
                ensure!(
                    step.total <= rows,
                    "total_sequence_length is {}, and cos_cache has {rows} rows",
                    step.total
                );
                earlier.as_ref().map_or(Ok(steps.clone()), |earlier| steps.add(earlier.cast(DType::I64)?))?
            }
            (Some(given), earlier) => {
                // On a first prompt, only the first position counts, as the start of every row.
                let given = if earlier.is_some() {
                    given
                } else {
                    steps.add(given.flatten()?.narrow(0, 0, 1)?.cast(DType::I64)?)?
                };
                cx.clamped(&given, Bounds { least: 0, greatest: rows - 1, what: "position" })?
            }
        };
        Ok((cos.take(&positions, 0)?, sin.take(&positions, 0)?))
    }
}
