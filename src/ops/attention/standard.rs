//! The standard's `Attention`.

use super::core::{Attention, merge_heads, split_heads};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::Array;

#[derive(Clone, Copy)]
struct Masking {
    mask: Option<In>,
    valid_lengths: Option<In>,
    causal: bool,
    /// How far a query sees to each side, or -1 for no limit.
    left: i64,
    right: i64,
}

pub fn attention(node: &mut Reader) -> Result<Lowering, Decline> {
    let q = node.input(0, Types::GPU_FLOAT)?;
    let (k, v, past_k, past_v) = (
        node.input_like(1, q)?,
        node.input_like(2, q)?,
        node.optional_like(4, q)?,
        node.optional_like(5, q)?,
    );
    let masking = Masking {
        mask: node.optional_input(3, Types::of(&[DType::Bool, q.dtype]))?,
        valid_lengths: node.optional_input(6, Types::INDEX)?,
        causal: node.attr_or("is_causal", false)?,
        left: node.attr_or("left_window_size", -1)?,
        right: node.attr_or("right_window_size", -1)?,
    };
    ensure!(past_k.is_some() == past_v.is_some(), "past_key and past_value must be given together");
    ensure!(
        past_k.is_none() || masking.valid_lengths.is_none(),
        "nonpad_kv_seqlen cannot be given with a past"
    );
    let (heads, key_heads) = (node.attr_or("q_num_heads", 0)?, node.attr_or("kv_num_heads", 0)?);
    let (scale, softcap) = (node.attr("scale")?, node.attr_or("softcap", 0.0)?);
    let shown_step = node.attr_or("qk_matmul_output_mode", 0i64)?;
    ensure!((0..=3).contains(&shown_step), "qk_matmul_output_mode is {shown_step}, supported: 0 to 3");
    let shown_step = node.has_output(3).then_some(shown_step as usize);
    node.ignore("softmax_precision", "the softmax is always in float32");
    node.makes_outputs(4);

    let lowering = Lowering::many(move |cx| {
        let packed = cx.rank(q) == 3;
        let as_heads = |input, heads, what| {
            let x = if packed { split_heads(&cx.array(input)?, heads, what)? } else { cx.array(input)? };
            shape::dims::<4>(x.shape(), what).map(|_| x)
        };
        let after = |past: Option<In>, new: Array| {
            past.map_or(Ok(new.clone()), |past| Array::concat(&[as_past(cx, past)?, new], 2))
        };
        let (new_keys, queries) = (as_heads(k, key_heads, "K")?, as_heads(q, heads, "Q")?);
        let (keys, values) = (after(past_k, new_keys.clone())?, after(past_v, as_heads(v, key_heads, "V")?)?);
        let mut attention =
            Attention { scale, softcap, ..Attention::new(queries, keys.clone(), values.clone()) };
        masking.apply(cx, &mut attention, keys.shape()[2] - new_keys.shape()[2])?;
        let (y, shown) = match shown_step {
            None => (attention.run()?, None),
            Some(step) => {
                let steps = attention.run_in_steps()?;
                (
                    steps.result,
                    Some(
                        [steps.scaled, steps.capped, steps.biased, steps.weights][step]
                            .cast(cx.provisional(q.dtype))?,
                    ),
                )
            }
        };
        Ok([if packed { merge_heads(&y)? } else { y }, keys, values].into_iter().chain(shown))
    });
    Ok(lowering.heavy().lengthens())
}

pub fn as_past(cx: &Context, past: In) -> Result<Array> {
    shape::dims::<4>(&cx.shape(past), "the past")?;
    cx.array(past)
}

impl Masking {
    fn apply(&self, cx: &mut Context, attention: &mut Attention, past_length: i64) -> Result<()> {
        let (batch, queries, keys) =
            (attention.queries.shape()[0], attention.queries.shape()[2], attention.keys.shape()[2]);
        if let Some(mask) = cx.optional(self.mask)? {
            // A mask that is too short hides the remaining keys.
            let mask = mask.with_rank(1)?;
            let (last, missing) = (mask.rank() - 1, (0, (keys - mask.shape()[mask.rank() - 1]).max(0)));
            match mask.dtype() {
                DType::Bool => attention.restrict(&mask.pad_axis(last, missing, false)?)?,
                _ => attention.add_bias(mask.pad_axis(last, missing, f64::NEG_INFINITY)?)?,
            }
        }
        let mut first_query = Array::scalar(past_length, DType::I32)?;
        if let Some(lengths) = self.valid_lengths {
            shape::expect(&cx.shape(lengths), &[batch], "nonpad_kv_seqlen")?;
            let lengths = cx.up_to(lengths, "nonpad_kv_seqlen", keys)?.along(0, 4)?;
            attention.restrict(&Array::iota(keys, DType::I32)?.lt(&lengths)?)?;
            first_query = lengths.sub(queries)?;
        }
        attention.causal = self.causal && self.valid_lengths.is_none() && past_length + queries == keys;
        let farthest = queries + keys;
        let ahead =
            if self.causal && !attention.causal { Some(0) } else { (self.right >= 0).then_some(self.right) };
        if let Some(ahead) = ahead {
            attention.restrict(&attention.distances()?.sub(&first_query)?.le(ahead.min(farthest))?)?;
        }
        if self.left >= 0 {
            attention.restrict(&attention.distances()?.sub(&first_query)?.ge(-self.left.min(farthest))?)?;
        }
        Ok(())
    }
}
