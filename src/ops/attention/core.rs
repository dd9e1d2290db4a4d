//! What every attention op comes down to: heads `[B, H, L, D]`, a scale and an additive bias.

use super::gradient::attend;
use crate::error::{Result, ensure};
use crate::ir::{DType, shape};
use crate::mlx::{Array, Mask};

/// Of a matrix of scores that is held in memory.
const MOST_SCORES: i64 = 1 << 24;
/// Fewer would make poor products.
const FEWEST_QUERIES: i64 = 64;

/// The D of `[B, L, heads * D]`.
pub fn head_size(x: &Array, heads: i64, what: &str) -> Result<i64> {
    let [_, _, width] = shape::dims(x.shape(), what)?;
    ensure!(
        heads > 0 && width % heads == 0,
        "{what} has shape {:?}, which does not split into {heads} heads",
        x.shape()
    );
    Ok(width / heads)
}

/// `[B, L, heads * D]` as `[B, heads, L, D]`.
pub fn split_heads(x: &Array, heads: i64, what: &str) -> Result<Array> {
    let (size, [batch, length, _]) = (head_size(x, heads, what)?, shape::dims(x.shape(), what)?);
    match length {
        1 => x.reshape(&[batch, heads, 1, size]),
        _ => x.split_axis(2, &[heads, size])?.transpose(&[0, 2, 1, 3]),
    }
}

pub fn merge_heads(x: &Array) -> Result<Array> {
    let [batch, heads, length, width] = shape::dims(x.shape(), "the result")?;
    if length == 1 { x.clone() } else { x.transpose(&[0, 2, 1, 3])? }.reshape(&[batch, length, heads * width])
}

/// 0 where `keep` is true, and `blocked` elsewhere.
pub fn bias_from(keep: &Array, blocked: f64, dtype: DType) -> Result<Array> {
    Array::scalar(0, dtype)?.or_else(keep, blocked)
}

/// Where a query has no key left, with the key axis kept.
pub fn dead_rows(bias: &Array) -> Result<Array> {
    bias.max(bias.rank().checked_sub(1).as_slice())?.eq(f64::NEG_INFINITY)
}

pub struct Attention {
    pub queries: Array,
    pub keys: Array,
    pub values: Array,
    /// `None` for one over the root of the head size.
    pub scale: Option<f64>,
    /// 0 for none.
    pub softcap: f64,
    /// Added to the scores. A query whose row is all -inf gives zeros.
    pub bias: Option<Array>,
    /// The last query sees every key, and each earlier one a key less.
    pub causal: bool,
    /// For each head, one more logit, which joins only the softmax's denominator.
    pub sinks: Option<Array>,
    /// Whether a row of the bias can be all -inf. Zeroing such rows costs a pass over the result.
    pub may_hide_every_key: bool,
}

/// The widened scores `[B, H, Lq, Lk]` after each step, and the result.
pub struct Steps {
    pub scaled: Array,
    pub capped: Array,
    pub biased: Array,
    pub weights: Array,
    pub result: Array,
}

impl Attention {
    pub fn new(queries: Array, keys: Array, values: Array) -> Self {
        Self {
            queries,
            keys,
            values,
            scale: None,
            softcap: 0.0,
            bias: None,
            causal: false,
            sinks: None,
            may_hide_every_key: false,
        }
    }

    pub fn add_bias(&mut self, bias: Array) -> Result<()> {
        self.may_hide_every_key = true;
        self.add_finite_bias(bias)
    }

    pub fn add_finite_bias(&mut self, bias: Array) -> Result<()> {
        self.bias = Some(match &self.bias {
            Some(earlier) => earlier.widen()?.add(bias.widen()?)?,
            None => bias,
        });
        Ok(())
    }

    /// Hides every key for which `keep` is false.
    pub fn restrict(&mut self, keep: &Array) -> Result<()> {
        self.may_hide_every_key = true;
        self.restrict_to_some(keep)
    }

    /// As `restrict`, where each query keeps at least one key.
    pub fn restrict_to_some(&mut self, keep: &Array) -> Result<()> {
        let open = self.bias.clone().map_or(Array::scalar(0, self.queries.dtype()), Ok)?;
        self.bias = Some(open.or_else(keep, f64::NEG_INFINITY)?);
        Ok(())
    }

    /// Each key's position minus each query's, where the first query is at 0. int32 `[Lq, Lk]`.
    pub fn distances(&self) -> Result<Array> {
        crate::ops::movement::diagonal_offsets(self.queries.shape()[2], self.keys.shape()[2])
    }

    fn scale(&self) -> f64 {
        self.scale.unwrap_or((self.queries.shape()[3] as f64).sqrt().recip())
    }

    pub fn move_causality_into_bias(&mut self) -> Result<()> {
        if std::mem::take(&mut self.causal) && self.queries.shape()[2] > 1 {
            let spare_keys = self.keys.shape()[2] - self.queries.shape()[2];
            self.may_hide_every_key |= spare_keys < 0;
            self.restrict_to_some(&self.distances()?.le(spare_keys)?)?;
        }
        Ok(())
    }

    /// The result, without the matrix of scores where MLX can avoid it, and else with a part of it at a time.
    pub fn run(mut self) -> Result<Array> {
        let sizes = Array::attention_sizes(&self.queries, &self.keys, &self.values, self.bias.as_ref())?;
        let scores_of_a_query = shape::size(&self.queries.shape()[..2])?.saturating_mul(sizes.keys);
        let at_once = (MOST_SCORES / scores_of_a_query.max(1)).max(FEWEST_QUERIES);
        if sizes.queries <= at_once || (self.softcap == 0.0 && !Array::attention_stores_scores(sizes)?) {
            return self.run_at_once();
        }
        if sizes.queries > sizes.keys {
            self.move_causality_into_bias()?;
        }
        let mut results = Vec::new();
        for first in (0..sizes.queries).step_by(at_once as usize) {
            let count = at_once.min(sizes.queries - first);
            let seen = if self.causal { sizes.keys - (sizes.queries - first - count) } else { sizes.keys };
            let of_part = |bias: &Array| {
                let bias = bias.with_rank(4)?;
                let cut = |it: Array, axis, from, to| {
                    if it.shape()[axis] == 1 { Ok(it) } else { it.narrow(axis, from, to) }
                };
                cut(cut(bias, 2, first, count)?, 3, 0, seen)
            };
            let part = Self {
                queries: self.queries.narrow(2, first, count)?.after(results.last())?,
                keys: self.keys.narrow(2, 0, seen)?,
                values: self.values.narrow(2, 0, seen)?,
                bias: self.bias.as_ref().map(of_part).transpose()?,
                sinks: self.sinks.clone(),
                ..self
            };
            results.push(part.run_at_once()?);
        }
        Array::concat(&results, 2)
    }

    fn run_at_once(mut self) -> Result<Array> {
        if self.softcap != 0.0 {
            return Ok(self.run_in_steps()?.result);
        }
        if self.bias.is_some() || self.queries.shape()[2] > self.keys.shape()[2] {
            self.move_causality_into_bias()?;
        }
        let mask = match &self.bias {
            Some(bias) => Mask::Additive(bias.to_attention_mask()?),
            None if self.causal && self.queries.shape()[2] > 1 => Mask::Causal,
            None => Mask::None,
        };
        let result =
            attend([&self.queries, &self.keys, &self.values], self.scale(), &mask, self.sinks.as_ref())?;
        self.bias
            .filter(|_| self.may_hide_every_key)
            .map_or(Ok(result.clone()), |bias| result.replace(&dead_rows(&bias)?, 0))
    }

    pub fn run_in_steps(mut self) -> Result<Steps> {
        self.move_causality_into_bias()?;
        let sizes = Array::attention_sizes(&self.queries, &self.keys, &self.values, self.bias.as_ref())?;
        let [batch, heads, queries, _] = shape::dims(self.queries.shape(), "the query")?;
        // The queries that share a key head become rows of one product.
        let grouped =
            |x: &Array| x.reshape(&[batch, heads / sizes.group, sizes.group * queries, x.shape()[3]]);
        let ungrouped = |x: Array| x.reshape(&[batch, heads, queries, x.shape()[3]]);

        let scaled = ungrouped(
            grouped(&self.queries.widen()?.mul(self.scale())?)?.matmul(&self.keys.widen()?.transposed()?)?,
        )?;
        let capped = if self.softcap == 0.0 {
            scaled.clone()
        } else {
            scaled.div(self.softcap)?.tanh()?.mul(self.softcap)?
        };
        let biased = self.bias.as_ref().map_or(Ok(capped.clone()), |bias| capped.add(bias.widen()?))?;
        let mut weights = match &self.sinks {
            None => biased.softmax(3)?,
            Some(sinks) => {
                let column =
                    sinks.widen()?.reshape(&[heads, 1, 1])?.broadcast_to(&[batch, heads, queries, 1])?;
                Array::concat(&[biased.clone(), column], 3)?.softmax(3)?.narrow(3, 0, sizes.keys)?
            }
        };
        if let Some(bias) = self.bias.as_ref().filter(|_| self.may_hide_every_key) {
            weights = weights.replace(&dead_rows(bias)?, 0)?;
        }
        let result =
            ungrouped(grouped(&weights)?.matmul(&self.values.widen()?)?)?.cast(self.queries.dtype())?;
        Ok(Steps { scaled, capped, biased, weights, result })
    }
}
