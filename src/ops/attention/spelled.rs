//! Attention that a model spelled out as products and a softmax, once `fuse` has found it.
//!
//! The pattern cannot know the shapes. Those that the fused kernel does not take are computed as spelled.

use super::core::dead_rows;
use crate::error::{Decline, Result};
use crate::ir::{Types, shape};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::{Array, Mask};
use crate::ops::softmax::SoftmaxAxis;

const MASK: usize = 3;

#[derive(Clone, Copy)]
struct Spelled {
    queries: In,
    turned_keys: In,
    values: In,
    /// As the model has it, and as the fused kernel wants it.
    mask: Option<(In, In)>,
    /// What multiplies the queries, the keys and the scores, and what divides the scores.
    factors: [Option<In>; 4],
    softmax: SoftmaxAxis,
    /// The model replaces NaN weights, which a row of -inf gives, by 0.
    zero_dead_rows: bool,
}

pub fn attention(node: &mut Reader) -> Result<Lowering, Decline> {
    let queries = node.input(0, Types::GPU_FLOAT)?;
    let (turned_keys, values) = (node.input_like(1, queries)?, node.input_like(2, queries)?);
    let mask = match node.optional_like(MASK, queries)? {
        Some(mask) => Some((
            mask,
            node.prepared("attention mask", &[(MASK, Types::GPU_FLOAT)], |it| it[0].to_attention_mask())?,
        )),
        None => None,
    };
    let mut factors = [None; 4];
    for (index, factor) in factors.iter_mut().enumerate() {
        *factor = node.optional_like(MASK + 1 + index, queries)?;
    }
    let version = node.required("softmax_version")?;
    let (softmax, zero_dead_rows) = (SoftmaxAxis::read(node, version)?, node.required("zero_dead_rows")?);
    let spelled = Spelled { queries, turned_keys, values, mask, factors, softmax, zero_dead_rows };
    Ok(Lowering::new(move |cx| spelled.fused(cx)?.map_or_else(|| spelled.as_written(cx), Ok)).heavy())
}

impl Spelled {
    /// All the factors as one number, if each is a single one that the host knows.
    fn scale(&self, cx: &Context, rank: usize) -> Option<f64> {
        let number = |factor: Option<In>| match factor {
            Some(factor) => {
                Some(cx.value(factor).host().filter(|it| it.shape().len() <= rank)?.item().ok()?.float())
            }
            None => Some(1.0),
        };
        let [queries, keys, scores, divisor] = self.factors.map(number);
        Some(queries? * keys? * scores? / divisor?)
    }

    fn fused(&self, cx: &Context) -> Result<Option<Array>> {
        let [q, k, v] = [self.queries, self.turned_keys, self.values].map(|input| cx.array(input));
        let (q, k, v, mask) = (q?, k?, v?, cx.optional(self.mask.map(|mask| mask.1))?);
        let rank = q.rank();
        let plain = (2..=4).contains(&rank) && [&k, &v].iter().all(|it| it.rank() == rank) && !k.is_empty();
        let mask_fits = mask.as_ref().is_none_or(|mask| mask.rank() <= rank);
        let Some(scale) =
            self.scale(cx, rank).filter(|_| plain && mask_fits && self.softmax.is_last_of(rank))
        else {
            return Ok(None);
        };
        let (q, k, v) = (q.with_rank(4)?, k.with_rank(4)?.transposed()?, v.with_rank(4)?);
        // A product broadcasts only a single key head.
        let broadcasts = k.shape()[1] == 1 || k.shape()[1] == q.shape()[1];
        if !broadcasts || Array::attention_sizes(&q, &k, &v, mask.as_ref()).is_err() {
            return Ok(None);
        }
        let mut y = q.attend(&k, &v, scale, &mask.clone().map_or(Mask::None, Mask::Additive), None)?;
        if let Some(mask) = mask.filter(|_| self.zero_dead_rows) {
            y = y.replace(&dead_rows(&mask)?, 0)?;
        }
        y.reshape(&y.shape()[4 - rank..]).map(Some)
    }

    fn as_written(&self, cx: &Context) -> Result<Array> {
        let [query_factor, key_factor, score_factor, divisor] = self.factors;
        let times = |x: Array, factor| cx.optional(factor)?.map_or(Ok(x.clone()), |factor| x.mul(factor));
        let product = times(cx.array(self.queries)?, query_factor)?
            .matmul(&times(cx.array(self.turned_keys)?, key_factor)?)?;
        let mut scores = times(product, score_factor)?;
        if let Some(divisor) = cx.optional(divisor)? {
            scores = scores.div(divisor)?;
        }
        if let Some((mask, _)) = self.mask {
            let (mask_shape, wanted) = (cx.shape(mask), scores.shape());
            crate::error::ensure!(
                shape::broadcast(&mask_shape, wanted).is_ok(),
                "the mask has shape {mask_shape:?}, which does not broadcast to the scores' {wanted:?}"
            );
            scores = scores.add(cx.array(mask)?)?;
        }
        let weights = self.softmax.apply(&scores, Array::softmax)?;
        if self.zero_dead_rows { weights.replace(&weights.is_nan()?, 0)? } else { weights }
            .matmul(&cx.array(self.values)?)
    }
}
