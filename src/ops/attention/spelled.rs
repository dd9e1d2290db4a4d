//! Attention that a model spelled out as products and a softmax, once `fuse` has found it.
//!
//! The pattern cannot know the shapes. Those that the fused kernel does not take are computed as spelled.

use std::ops::Range;

use super::core::dead_rows;
use super::gradient::attend;
use crate::error::{Decline, Result};
use crate::ir::{Types, shape};
use crate::lowering::{Context, HostIn, In, Lowering, Reader};
use crate::mlx::{Array, Mask};
use crate::ops::reshape::reshaped;
use crate::ops::softmax::SoftmaxAxis;

const MASK: usize = 3;
/// The inputs that may be wider than the heads.
pub const MASK_AND_FACTORS: Range<usize> = MASK..8;
const MASK_SHAPES: usize = 8;
const MAP_SHAPES: usize = 10;
const SHARED_HEADS: usize = 12;

#[derive(Clone, Copy)]
struct Spelled {
    queries: In,
    turned_keys: In,
    values: In,
    /// As the model has it, and as the fused kernel wants it.
    mask: Option<(In, In)>,
    /// What multiplies the queries, the keys and the scores, and what divides the scores.
    factors: [Option<In>; 4],
    /// What the scores are reshaped to before the mask is added, and after.
    mask_shapes: Option<(HostIn, HostIn)>,
    /// The same for the weights, between the softmax and the second product.
    map_shapes: Option<(HostIn, HostIn)>,
    /// For the keys and the values: the heads that they repeat, and the expansion that repeats them.
    shared_heads: Option<[(In, In); 2]>,
    softmax: SoftmaxAxis,
    /// The model replaces NaN weights, which a row of -inf gives, by 0.
    zero_dead_rows: bool,
}

#[derive(Clone)]
struct DeadRows(Array);

pub fn attention(node: &mut Reader) -> Result<Lowering, Decline> {
    let queries = node.input(0, Types::GPU_FLOAT)?;
    let (turned_keys, values) = (node.input_like(1, queries)?, node.input_like(2, queries)?);
    let zero_dead_rows: bool = node.required("zero_dead_rows")?;
    let mask = match node.optional_input(MASK, Types::GPU_FLOAT)? {
        Some(mask) => {
            let (recipe, inputs) = (format!("attention mask {zero_dead_rows}"), [(MASK, Types::GPU_FLOAT)]);
            Some((mask, node.prepared(recipe, &inputs, move |it| for_kernel(&it[0], zero_dead_rows))?))
        }
        None => None,
    };
    let mut factors = [None; 4];
    for (index, factor) in factors.iter_mut().enumerate() {
        *factor = node.optional_input(MASK + 1 + index, Types::GPU_FLOAT)?;
    }
    let mut shapes =
        |first| Ok::<_, Decline>(node.optional_host_input(first)?.zip(node.optional_host_input(first + 1)?));
    let (mask_shapes, map_shapes) = (shapes(MASK_SHAPES)?, shapes(MAP_SHAPES)?);
    let shares = node.has_input(SHARED_HEADS);
    let mut shared =
        |first| Ok::<_, Decline>((node.input_like(first, queries)?, node.shape_input(first + 1)?));
    let shared_heads = if shares { Some([shared(SHARED_HEADS)?, shared(SHARED_HEADS + 2)?]) } else { None };
    let version = node.required("softmax_version")?;
    let softmax = SoftmaxAxis::read(node, version)?;
    let spelled = Spelled {
        queries,
        turned_keys,
        values,
        mask,
        factors,
        mask_shapes,
        map_shapes,
        shared_heads,
        softmax,
        zero_dead_rows,
    };
    Ok(Lowering::new(move |cx| spelled.fused(cx)?.map_or_else(|| spelled.as_written(cx), Ok)).heavy())
}

/// As spelled, a row of -inf gives NaN, where some kernels give 0. A row of +inf gives NaN in all of them.
fn for_kernel(mask: &Array, zero_dead_rows: bool) -> Result<Array> {
    let mask = mask.to_attention_mask()?;
    if zero_dead_rows { Ok(mask) } else { mask.replace(&dead_rows(&mask)?, f64::INFINITY) }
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

    /// The leading two of the four axes that the scores have when the mask is added, if the reshapes
    /// change nothing else.
    fn batch_and_heads(&self, cx: &Context, q: &Array, keys: i64) -> Option<[i64; 2]> {
        let scores = shape::splice(q.shape(), q.rank() - 1, &[keys]);
        // The shape on the way, if the second reshape undoes the first.
        let there_and_back = |(there, back): (HostIn, HostIn)| {
            let between = reshaped(&scores, &cx.ints(there).ok()?, true).ok()?;
            (reshaped(&between, &cx.ints(back).ok()?, true).ok()? == scores).then_some(between)
        };
        if let Some(shapes) = self.map_shapes {
            there_and_back(shapes)?;
        }
        let Some(shapes) = self.mask_shapes else {
            return shape::with_rank(q.shape(), 4)[..2].try_into().ok();
        };
        let [batch, heads, queries, keys] = there_and_back(shapes)?[..] else { return None };
        (scores == [batch.checked_mul(heads)?, queries, keys]).then_some([batch, heads])
    }

    /// The keys and values before their heads were repeated. The repeats are lazy, so they are never made.
    fn unrepeated(&self, cx: &Context, k: &Array, v: &Array) -> Option<[Array; 2]> {
        let original = |(shared, expanded): (In, In), repeated: &Array| {
            let (shared, expanded) = (cx.array(shared).ok()?, cx.shape(expanded));
            let [batch, heads, repeats, length, head] = expanded[..] else { return None };
            (shared.shape() == [batch, heads, length, head]
                && repeated.shape() == [batch, heads * repeats, length, head])
            .then_some(shared)
        };
        let [keys, values] = self.shared_heads?;
        Some([original(keys, k)?, original(values, v)?]).filter(|[k, v]| k.shape()[1] == v.shape()[1])
    }

    fn fused(&self, cx: &mut Context) -> Result<Option<Array>> {
        let [q, k, v] = [self.queries, self.turned_keys, self.values].map(|input| cx.array(input));
        let (q, k, v, mask) = (q?, k?, v?, cx.optional(self.mask.map(|mask| mask.1))?);
        let rank = q.rank();
        let plain = (2..=4).contains(&rank) && [&k, &v].iter().all(|it| it.rank() == rank) && !k.is_empty();
        let mask_fits =
            mask.as_ref().is_none_or(|mask| mask.rank() <= if self.mask_shapes.is_some() { 4 } else { rank });
        let scale = self.scale(cx, rank).filter(|_| plain && mask_fits && self.softmax.is_last_of(rank));
        let Some((scale, leading)) =
            scale.and_then(|it| Some((it, self.batch_and_heads(cx, &q, k.shape()[rank - 1])?)))
        else {
            return Ok(None);
        };
        let result = shape::splice(q.shape(), rank - 1, &v.shape()[rank - 1..]);
        let in_heads = |x: &Array| match self.mask_shapes {
            Some(_) if x.shape()[0] == q.shape()[0] => x.split_axis(0, &leading),
            _ => x.with_rank(4),
        };
        let (q, k, v) = (in_heads(&q)?, in_heads(&k.transposed()?)?, in_heads(&v)?);
        // A product broadcasts only a single key head.
        let broadcasts = k.shape()[1] == 1 || k.shape()[1] == q.shape()[1];
        let same_rows = self.mask_shapes.is_none() || [&k, &v].iter().all(|it| it.shape()[..2] == leading);
        if !broadcasts || !same_rows || Array::attention_sizes(&q, &k, &v, mask.as_ref()).is_err() {
            return Ok(None);
        }
        let [k, v] = self.unrepeated(cx, &k, &v).unwrap_or([k, v]);
        let in_type = |mask: &Array| {
            cx.once(vec![mask.clone()], vec![q.dtype() as i64], |_| {
                mask.to_mask_in(q.dtype()).map(Mask::Additive)
            })
        };
        let mut y = attend([&q, &k, &v], scale, &mask.as_ref().map_or(Ok(Mask::None), in_type)?, None)?;
        if let Some(mask) = mask.filter(|_| self.zero_dead_rows) {
            y = y.replace(
                &cx.once(vec![mask.clone()], Vec::new(), |_| dead_rows(&mask).map(DeadRows))?.0,
                0,
            )?;
        }
        y.reshape(&result).map(Some)
    }

    fn as_written(&self, cx: &Context) -> Result<Array> {
        let [query_factor, key_factor, score_factor, divisor] = self.factors;
        let (in_heads, in_rows) = self.mask_shapes.unzip();
        let times =
            |x: Array, factor| cx.optional(factor)?.map_or(Ok(x.clone()), |it| x.mul(it.cast(x.dtype())?));
        let reshape = |x: Array, to| {
            cx.optional_ints(to)?.map_or(Ok(x.clone()), |to| x.reshape(&reshaped(x.shape(), &to, true)?))
        };
        let product = times(cx.array(self.queries)?.widen()?, query_factor)?
            .matmul(&times(cx.array(self.turned_keys)?.widen()?, key_factor)?)?;
        let mut scores = times(product, score_factor)?;
        if let Some(divisor) = cx.optional(divisor)? {
            scores = scores.div(divisor.cast(scores.dtype())?)?;
        }
        if let Some((mask, _)) = self.mask {
            scores = reshape(scores, in_heads)?;
            let (mask_shape, wanted) = (cx.shape(mask), scores.shape());
            crate::error::ensure!(
                shape::broadcast(&mask_shape, wanted).is_ok(),
                "the mask has shape {mask_shape:?}, which does not broadcast to the scores' {wanted:?}"
            );
            scores = reshape(scores.add(cx.array(mask)?.widen()?)?, in_rows)?;
        }
        let weights = self.softmax.apply(&scores, Array::softmax)?.cast(cx.provisional(self.values.dtype))?;
        let weights = if self.zero_dead_rows { weights.replace(&weights.is_nan()?, 0)? } else { weights };
        let (as_maps, as_weights) = self.map_shapes.unzip();
        reshape(reshape(weights, as_maps)?, as_weights)?.matmul(&cx.array(self.values)?)
    }
}
