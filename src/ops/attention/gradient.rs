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
    let (result, composes) = (q.attend(k, v, scale, mask, None)?, gradient::composes_attention());
    result.clone().with_gradient(&[q, k, v], move |slope| {
        let by = AttentionGradient {
            query: whole.queries.clone(),
            key: whole.keys.clone(),
            value: whole.values.clone(),
            result: result.clone(),
            slope: slope.clone(),
            mask: whole.bias.clone(),
            scale,
            causal: whole.causal,
        };
        if composes { by.compose() } else { by.compute() }.map(Vec::from)
    })
}
