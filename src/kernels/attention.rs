//! The gradient of attention, in three tiled passes that keep no matrix of scores.

use std::ops::RangeInclusive;

use super::{kernel, parameters, trust};
use crate::error::Result;
use crate::ir::{DType, shape};
use crate::mlx::{Array, Kernel, Launch, Setting};

static STATISTICS: Kernel = kernel!("attention_statistics", ["attention.h"], strided: true);
static BY_QUERY: Kernel = kernel!("attention_query_gradient", ["attention.h"], strided: true);
static BY_KEY: Kernel = kernel!("attention_key_gradient", ["attention.h"], strided: true);

const HEAD_SIZES: RangeInclusive<i64> = 32..=128;
/// The rows that a threadgroup keeps in registers, and the statistics of a query, as `attention.h` has them.
const ROWS: i64 = 32;
const STATISTICS_OF_A_QUERY: i64 = 3;

/// All but the mask are `[B, heads, length, D]`, in one type.
pub struct AttentionGradient {
    pub query: Array,
    pub key: Array,
    pub value: Array,
    pub result: Array,
    /// The gradient by the result.
    pub slope: Array,
    /// Boolean or additive. It broadcasts to the scores.
    pub mask: Option<Array>,
    pub scale: f64,
    /// Query `i` sees keys 0 to `i`.
    pub causal: bool,
}

impl AttentionGradient {
    /// The gradients by the query, the key and the value.
    pub fn compute(&self) -> Result<[Array; 3]> {
        let sizes = Array::attention_sizes(&self.query, &self.key, &self.value, self.mask.as_ref())?;
        let result = shape::splice(self.query.shape(), 3, &[sizes.value_head]);
        shape::expect(self.result.shape(), &result, "Y")?;
        shape::expect(self.slope.shape(), &result, "dY")?;
        if self.result.is_empty() || self.value.is_empty() {
            let [q, k, v] =
                [&self.query, &self.key, &self.value].map(|it| Array::zeros(it.shape(), it.dtype()));
            return Ok([q?, k?, v?]);
        }
        let trial = || {
            let sample = self.sample()?;
            Ok(sample.launch()?.into_iter().zip(sample.compose()?).collect())
        };
        let tiled = HEAD_SIZES.contains(&sizes.head) && HEAD_SIZES.contains(&sizes.value_head);
        match tiled && trust::allows(&BY_QUERY, &self.settings(), trial)? {
            true => self.launch(),
            false => self.compose(),
        }
    }

    fn settings(&self) -> [(&'static str, Setting); 6] {
        let head = shape::ceil_div(self.key.shape()[3].max(self.value.shape()[3]), 8) * 8;
        let mask = self.mask.as_ref().map(Array::dtype);
        [
            ("T", Setting::Type(self.query.dtype())),
            ("M", Setting::Type(mask.unwrap_or(DType::Bool))),
            ("HEAD", Setting::Int(head as u16)),
            // Two tiles must fit 32 KiB.
            ("TILE", Setting::Int(if head <= 120 { 32 } else { 16 })),
            ("MASK", Setting::Int(mask.map_or(0, |dtype| if dtype == DType::Bool { 1 } else { 2 }))),
            ("CAUSAL", Setting::Bool(self.causal)),
        ]
    }

    fn scores_shape(&self) -> Vec<i64> {
        shape::splice(self.query.shape(), 3, &self.key.shape()[2..3])
    }

    /// A small case with the same settings, whose lengths fill no tile.
    fn sample(&self) -> Result<Self> {
        let (queries, keys) = (35, 41);
        let like = |it: &Array, heads, length, seed| {
            trust::sample(&[1, heads, length, it.shape()[3]], it.dtype(), seed)
        };
        Ok(Self {
            query: like(&self.query, 2, queries, 0)?,
            key: like(&self.key, 1, keys, 1)?,
            value: like(&self.value, 1, keys, 2)?,
            result: like(&self.result, 2, queries, 3)?,
            slope: like(&self.slope, 2, queries, 4)?,
            mask: self
                .mask
                .as_ref()
                .map(|mask| trust::sample(&[queries, keys], mask.dtype(), 5))
                .transpose()?,
            scale: 0.3,
            causal: self.causal,
        })
    }

    fn launch(&self) -> Result<[Array; 3]> {
        let Self { query, key, value, result, slope, .. } = self;
        let mask =
            self.mask.clone().map_or_else(|| parameters::<bool>(DType::Bool, &[]), Ok)?.with_rank(4)?;
        let (scale, settings, dtype) =
            (parameters(DType::F32, &[self.scale])?, &self.settings(), query.dtype());
        let threadgroups = |it: &Array| it.shape()[0] * it.shape()[1] * shape::ceil_div(it.shape()[2], ROWS);
        let shared = [("query", query), ("key", key), ("slope", slope), ("mask", &mask), ("scale", &scale)];

        let [statistics] = STATISTICS.launch(&Launch {
            settings,
            inputs: &[&shared[..], &[("result", result)]].concat(),
            outputs: &[("statistics", &[threadgroups(query), ROWS, STATISTICS_OF_A_QUERY], DType::F32)],
            threadgroups: threadgroups(query),
        })?;
        let inputs = &[&shared[..], &[("value", value), ("statistics", &statistics)]].concat();
        let outputs = &[("by_query", query.shape(), dtype)];
        let [by_query] =
            BY_QUERY.launch(&Launch { settings, inputs, outputs, threadgroups: threadgroups(query) })?;
        let outputs = &[("by_key", key.shape(), dtype), ("by_value", value.shape(), dtype)];
        let [by_key, by_value] =
            BY_KEY.launch(&Launch { settings, inputs, outputs, threadgroups: threadgroups(key) })?;
        Ok([by_query, by_key, by_value])
    }

    pub fn compose(&self) -> Result<[Array; 3]> {
        let [batch, heads, queries, keys] = shape::dims(&self.scores_shape(), "the scores")?;
        let key_heads = self.key.shape()[1];
        // The queries that share a key head become rows of one product.
        let grouped =
            |it: &Array| it.widen()?.reshape(&[batch, key_heads, heads / key_heads * queries, it.shape()[3]]);
        let (query, slope, key) = (grouped(&self.query)?, grouped(&self.slope)?, self.key.widen()?);

        let mut scores = query.matmul(&key.transposed()?)?.mul(self.scale)?.reshape(&self.scores_shape())?;
        match &self.mask {
            Some(mask) if mask.dtype() == DType::Bool => scores = scores.or_else(mask, f64::NEG_INFINITY)?,
            Some(mask) => scores = scores.add(mask.widen()?)?,
            None => {}
        }
        if self.causal {
            let visible =
                Array::iota(keys, DType::I32)?.le(Array::iota(queries, DType::I32)?.insert_axis(1)?)?;
            scores = scores.or_else(&visible, f64::NEG_INFINITY)?;
        }
        let scores = grouped(&scores)?;
        let has_no_key = scores.max(&[3])?.eq(f64::NEG_INFINITY)?;
        let weights = scores.softmax(3)?.replace(&has_no_key, 0)?;
        let delta = slope.mul(grouped(&self.result)?)?.sum(&[3])?.replace(&has_no_key, 0)?;
        let by_score =
            slope.matmul(&self.value.widen()?.transposed()?)?.sub(delta)?.mul(&weights)?.mul(self.scale)?;

        let dtype = self.query.dtype();
        Ok([
            by_score.matmul(&key)?.reshape(self.query.shape())?.cast(dtype)?,
            by_score.transposed()?.matmul(&query)?.cast(dtype)?,
            weights.transposed()?.matmul(&slope)?.cast(dtype)?,
        ])
    }
}
