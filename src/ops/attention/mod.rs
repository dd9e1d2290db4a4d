//! Attention in its several spellings, all on one core.

mod core;
mod gradient;
mod grouped;
mod multi_head;
mod quantized_cache;
mod spelled;
mod standard;

use super::math::NO_FLOAT64;
use super::{Op, fused, microsoft, onnx};
pub use core::{head_size, merge_heads, split_heads};
pub use spelled::MASK_AND_FACTORS as SPELLED_MASK_AND_FACTORS;

pub const OPS: &[Op] = &[
    onnx("Attention", 23..=25, standard::attention).limits(NO_FLOAT64),
    microsoft("Attention", multi_head::with_projection).limits("No `do_rotary`, shared past buffer or mask of rank 4."),
    microsoft("MultiHeadAttention", multi_head::multi_head).limits("No packed inputs, shared past buffer or `qk` output. `unidirectional` needs as many new keys as queries."),
    microsoft("GroupQueryAttention", grouped::attention).limits("No float8 cache, `causal` of 0 or `qk` output, and no `attention_bias` with `sliding_window_cache`."),
    fused("SpelledAttention", spelled::attention),
];
