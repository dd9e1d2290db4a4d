//! What is added to a matrix product goes into it.

use super::driver::{Fusion, Miss, Rewrite, require};
use super::pattern::{any, constant, op};
use crate::ir::{Domain, Node};

pub fn with_bias() -> Fusion {
    let pattern = op("Add", [&op("MatMul", [&any("x"), &any("weights")]), &constant("addend")]);
    Fusion { name: "biased product", pattern, least_rank: 1, replace }
}

pub fn with_residual() -> Fusion {
    let pattern = op("Add", [&op("MatMul", [&any("x"), &constant("weights")]), &any("addend")]);
    Fusion { name: "residual product", pattern, least_rank: 1, replace }
}

fn replace(rewrite: &mut Rewrite) -> Result<Node, Miss> {
    require(rewrite.dtype().is_float(), "it is not in floats")?;
    let inputs = ["x", "weights", "addend"].map(|name| rewrite.get(name));
    Ok(rewrite.replacement(Domain::Fused, "Linear", &inputs, &[]))
}
