//! A constant bias goes into its matrix product.

use super::driver::{Fusion, require};
use super::pattern::{any, constant, op};
use crate::ir::Domain;

pub fn fusion() -> Fusion {
    Fusion {
        name: "biased product",
        pattern: op("Add", [&op("MatMul", [&any("x"), &any("weights")]), &constant("bias")]),
        least_rank: 1,
        replace: |rewrite| {
            require(rewrite.dtype().is_float(), "it is not in floats")?;
            Ok(rewrite.replacement(
                Domain::Fused,
                "Linear",
                &["x", "weights", "bias"].map(|name| rewrite.get(name)),
                &[],
            ))
        },
    }
}
