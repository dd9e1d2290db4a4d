//! Attention in its several spellings, all on one core.

mod core;
mod spelled;
mod standard;

use super::math::NO_FLOAT64;
use super::{Op, fused, onnx};

pub const OPS: &[Op] = &[
    onnx("Attention", 23..=25, standard::attention).limits(NO_FLOAT64),
    fused("SpelledAttention", spelled::attention),
];
