//! Fused attention whose gradient comes from our own kernel.

use super::core::Attention;
use crate::error::Result;
use crate::kernels::AttentionGradient;
use crate::mlx::{Array, Mask, gradient};

/// As `Array::attend`.
pub fn attend([q, k, v]: [&Array; 3], scale: f64, mask: &Mask, sinks: Option<&Array>) -> Result<Array> {
    if !gradient::is_recording() {
        return q.attend(k, v, scale, mask, sinks);
    }
    let bias = if let Mask::Additive(bias) = mask { Some(bias.clone()) } else { None };
    let mut whole = Attention {
        scale: Some(scale),
        bias,
        causal: matches!(mask, Mask::Causal),
        sinks: sinks.cloned(),
        ..Attention::new(q.clone(), k.clone(), v.clone())
    };
    // The kernel has no sinks, and gives no gradient by a mask.
    if sinks.is_some() || gradient::note(&whole.bias)? {
        whole.may_hide_every_key = true;
        return Ok(whole.run_in_steps()?.result);
    }
    // Its first query sees one key, where MLX's last sees them all.
    if q.shape()[2] != k.shape()[2] {
        whole.move_causality_into_bias()?;
    }
    let (Attention { bias, causal, .. }, composes) = (whole, gradient::composes_attention());
    q.attend(k, v, scale, mask, None)?.with_gradient(&[q, k, v], move |heads, result, slope| {
        let [query, key, value, result, slope] =
            [&heads[0], &heads[1], &heads[2], result, slope].map(Array::clone);
        let by = AttentionGradient { query, key, value, result, slope, mask: bias.clone(), scale, causal };
        if composes { by.compose() } else { by.compute() }.map(Vec::from)
    })
}
