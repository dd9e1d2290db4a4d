//! `com.microsoft`'s `GroupQueryAttention`: causal attention with a cache, and a length for each row.

use super::core::{Attention, merge_heads};
use super::quantized_cache::QuantizedCache;
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::kernels::{NewTokens, Tables};
use crate::lowering::{Bounds, Context, Growth, HostIn, In, Lowering, Reader, Value};
use crate::mlx::Array;

struct Grouped {
    query: In,
    /// Without them, the query holds all three.
    key_and_value: Option<[In; 2]>,
    past: Option<[In; 2]>,
    /// For each row, the position of its last token.
    last_positions: HostIn,
    total: HostIn,
    quantized: Option<QuantizedCache>,
    /// Of an RMS norm over each head of the queries and of the keys, which comes before the rotation.
    gains: Option<[In; 2]>,
    norm_epsilon: f64,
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
    /// The cache holds only the newest tokens.
    sliding: bool,
}

struct Rotary {
    cos: In,
    sin: In,
    positions: Option<In>,
    interleaved: bool,
}

struct Step {
    /// For each row, how many tokens came before.
    earlier: Vec<i64>,
    first_prompt: bool,
    growth: Growth,
}

/// Which keys each query sees. Layers with the same window share it.
#[derive(Clone)]
struct Visible(Array);

fn has_both(node: &Reader, first: usize) -> Result<bool, Decline> {
    ensure!(
        node.has_input(first) == node.has_input(first + 1),
        "inputs {first} and {} must be given together",
        first + 1
    );
    Ok(node.has_input(first))
}

pub fn attention(node: &mut Reader) -> Result<Lowering, Decline> {
    node.only("causal", 1)?;
    node.only("qk_output", 0)?;
    let quantized = QuantizedCache::read(node)?;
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
    let cached = quantized.as_ref().map_or(query.dtype, |it| it.dtype);
    let grouped = Grouped {
        query,
        key_and_value: if has_both(node, 1)? {
            Some([node.input_like(1, query)?, node.input_like(2, query)?])
        } else {
            None
        },
        past: if has_both(node, 3)? {
            Some([node.past(3, 1, cached)?, node.past(4, 2, cached)?])
        } else {
            None
        },
        last_positions: node.host_input(5)?,
        total: node.host_input(6)?,
        quantized,
        gains: if has_both(node, 14)? {
            Some([node.input_like(14, query)?, node.input_like(15, query)?])
        } else {
            None
        },
        norm_epsilon: node.attr_or("qk_norm_epsilon", 1e-6)?,
        rotary,
        bias: node.optional_like(10, query)?,
        sinks: node.optional_like(11, query)?,
        smooth: node.attr_or("smooth_softmax", -1i64)? == 1,
        heads: node.positive("num_heads")?,
        key_heads: node.positive("kv_num_heads")?,
        scale: node.attr("scale")?.filter(|&scale| scale != 0.0),
        softcap: node.attr_or("softcap", 0.0)?,
        window: node.attr("local_window_size")?.filter(|&window| window >= 0),
        sliding: node.attr_or("sliding_window_cache", false)?,
    };
    if grouped.sliding {
        ensure!(
            grouped.window > Some(0) && grouped.past.is_some(),
            "sliding_window_cache needs a past and a local_window_size above 0"
        );
        ensure!(grouped.bias.is_none(), "attention_bias with sliding_window_cache is not supported");
    }
    node.makes_outputs(3);
    Ok(Lowering::many(move |cx| grouped.run(cx)).heavy().varies())
}

impl Grouped {
    fn run(&self, cx: &mut Context) -> Result<[Value; 3]> {
        let mut tokens = NewTokens {
            query: cx.array(self.query)?,
            key_and_value: match self.key_and_value {
                Some([key, value]) => Some([cx.array(key)?, cx.array(value)?]),
                None => None,
            },
            heads: self.heads,
            key_heads: self.key_heads,
            tables: None,
        };
        let step = self.step(cx, tokens.query_shape()?)?;
        if let Some([query_gain, key_gain]) = self.gains {
            tokens.normalize_heads([cx.array(query_gain)?, cx.array(key_gain)?], self.norm_epsilon)?;
        }
        tokens.tables = self.rotary.as_ref().map(|rotary| rotary.for_step(cx, &step)).transpose()?;
        let [mut queries, mut rows] = tokens.lay_out()?;
        let head = queries.shape()[3];
        if let Some(quantized) = &self.quantized {
            rows = quantized.encode(cx, &rows)?;
        } else if self.holder_makes_room(cx) {
            // Attention would otherwise pad all of the cache for each token.
            let padding = (0, queries.padded_head_for_a_token(self.key_heads)? - head);
            (queries, rows) = (queries.pad_axis(3, padding, 0)?, rows.pad_axis(3, padding, 0)?);
        }
        let scale = self.scale.unwrap_or((head as f64).sqrt().recip());
        let (mut cached, [present_keys, present_values]) = cx.extend_cache(self.past, &rows, &step.growth)?;
        if let Some(quantized) = &self.quantized {
            cached = quantized.decode(cx, cached, &queries)?;
        }
        // Metal keeps partial sums over many keys in float16, so they may be what overflowed.
        let y = match cx.is_repeat {
            true => queries.widened(|q| {
                self.attend(cx, &step.growth, scale, q.clone(), [cached[0].widen()?, cached[1].widen()?])
            }),
            false => self.attend(cx, &step.growth, scale, queries, cached),
        }?;
        Ok([merge_heads(&y.narrow(3, 0, head)?)?.into(), present_keys, present_values])
    }

    fn holder_makes_room(&self, cx: &Context) -> bool {
        matches!(self.past.map(|it| cx.value(it[0])), Some(Value::Caller(cache)) if cache.makes_room)
    }

    fn attend(
        &self,
        cx: &mut Context,
        growth: &Growth,
        scale: f64,
        queries: Array,
        cached: [Array; 2],
    ) -> Result<Array> {
        // Keys that have left every query's window are not read.
        let least_held = growth.held.iter().copied().min().unwrap_or(0);
        let first = self.window.map_or(0, |window| (least_held + 1 - window.max(1)).max(0));
        let seen = growth.end() - first;
        let [keys, values] = cached.map(|rows| rows.narrow(2, first, seen));
        let mut attention = Attention {
            scale: Some(scale),
            softcap: self.softcap,
            causal: !growth.is_ragged(),
            ..Attention::new(queries, keys?, values?)
        };
        attention.sinks = match self.sinks {
            None if self.smooth => Some(Array::zeros(&[self.heads], self.query.dtype)?),
            sinks => cx.optional(sinks)?,
        };
        if let Some(bias) = cx.optional(self.bias)? {
            shape::dims::<4>(bias.shape(), "attention_bias")?;
            attention.add_bias(bias.narrow(3, first, seen)?)?;
        }
        let window = self.window.filter(|&window| window < seen);
        if growth.is_ragged() || window.is_some() {
            let numbers = [&[first, growth.added, window.unwrap_or(seen)], &growth.held[..]].concat();
            let Visible(keys) = cx.once(Vec::new(), numbers, |_| {
                // How far each key lies ahead of each query.
                let first_queries = Array::vector(DType::I32, growth.held.iter().map(|held| held - first))?;
                let ahead = attention.distances()?.sub(first_queries.along(0, 4)?)?;
                ahead.le(0)?.and(ahead.gt(-window.unwrap_or(seen))?).map(Visible)
            })?;
            attention.causal = false;
            attention.restrict_to_some(&keys)?;
            attention.may_hide_every_key |= window == Some(0);
        }
        attention.run()
    }

    fn step(&self, cx: &Context, [batch, _, added, _]: [i64; 4]) -> Result<Step> {
        let total = cx.int(self.total)?;
        ensure!(
            added > 0 && total >= added,
            "total_sequence_length is {total} with {added} new tokens, expected at least as many, and 1 or more"
        );
        let last = cx.host(self.last_positions)?;
        ensure!(last.size() == batch, "seqlens_k has shape {:?}, expected [{batch}]", last.shape());
        let first_prompt = added == total;
        // Padding would push a shorter row's tokens out of a sliding cache.
        Bounds {
            least: if first_prompt && !self.sliding { 0 } else { added - 1 },
            greatest: total - 1,
            what: "seqlens_k",
        }
        .check_all(last)?;
        let earlier: Vec<_> =
            last.ints().iter().map(|last| if first_prompt { 0 } else { last + 1 - added }).collect();

        let cached = self.past.and_then(|past| cx.shape(past[0]).get(2).copied()).unwrap_or(0);
        let growth = match self.window.filter(|_| self.sliding && !self.holder_makes_room(cx)) {
            Some(window) => {
                ensure!(
                    cached >= window,
                    "the past holds {cached} tokens, expected at least the window of {window}"
                );
                // A full buffer is cut back to the window, and then fills up again.
                let held = |tokens: i64| {
                    if tokens <= cached {
                        tokens
                    } else {
                        window + (tokens - cached - 1) % (cached - window + 1)
                    }
                };
                let dropped =
                    earlier.iter().map(|&tokens| held(tokens) + added - held(tokens + added)).collect();
                Growth {
                    held: earlier.iter().map(|&tokens| held(tokens)).collect(),
                    added,
                    dropped,
                    capacity: cached,
                }
            }
            None => {
                ensure!(
                    total <= cached + added,
                    "total_sequence_length is {total}, and the past holds {cached} before the {added} new tokens"
                );
                Growth {
                    held: earlier.clone(),
                    added,
                    dropped: vec![0; earlier.len()],
                    capacity: cached.max(total),
                }
            }
        };
        Ok(Step { earlier, first_prompt, growth })
    }
}

impl Rotary {
    /// Every layer of a model has the same ones.
    fn for_step(&self, cx: &mut Context, step: &Step) -> Result<Tables> {
        let (cos, sin, given) = (cx.array(self.cos)?, cx.array(self.sin)?, cx.optional(self.positions)?);
        let arrays = [cos.clone(), sin.clone()].into_iter().chain(given.clone()).collect();
        let numbers =
            [&[self.interleaved.into(), step.first_prompt.into(), step.growth.added], &step.earlier[..]]
                .concat();
        cx.once(arrays, numbers, |cx| {
            let ([rows, _], added) = (shape::dims(cos.shape(), "cos_cache")?, step.growth.added);
            shape::expect(sin.shape(), cos.shape(), "sin_cache")?;
            let bounds = Bounds { least: 0, greatest: rows - 1, what: "position" };
            let positions = match given {
                // On a first prompt, only the first position counts, as the start of every row.
                Some(given) if step.first_prompt => {
                    let start = given.flatten()?.narrow(0, 0, 1)?.cast(DType::I64)?;
                    cx.clamped(&Array::iota(added, DType::I64)?.with_rank(2)?.add(start)?, bounds)?
                }
                Some(given) => cx.clamped(&given, bounds)?,
                None => {
                    step.earlier.iter().try_for_each(|&start| bounds.check((start + added - 1).into()))?;
                    if let [start, others @ ..] = &step.earlier[..]
                        && others.iter().all(|other| other == start)
                    {
                        let [cos, sin] = [cos, sin].map(|table| table.narrow(0, *start, added)?.with_rank(3));
                        return Ok(Tables { cos: cos?, sin: sin?, interleaved: self.interleaved });
                    }
                    let positions = step.earlier.iter().flat_map(|&start| start..start + added);
                    Array::vector(DType::I64, positions)?.reshape(&[step.earlier.len() as i64, added])?
                }
            };
            Ok(Tables {
                cos: cos.take(&positions, 0)?,
                sin: sin.take(&positions, 0)?,
                interleaved: self.interleaved,
            })
        })
    }
}
