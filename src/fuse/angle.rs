//! The phase of a spectrum, which PyTorch exports as `atan(y / x)` and a choice of half-plane.
//!
//! That spelling is NaN at the origin and -π on the negative axis, where `atan2` is 0 and π. Models work on the CPU
//! provider only because its transforms leave noise where MLX's give an exact 0. Other values keep the spelling.

use std::f64::consts::PI;

use super::driver::{Fusion, Rewrite, require};
use super::pattern::{any, number, op};
use crate::ir::Domain;

const SELECTIONS: [&str; 9] =
    ["Cast", "Gather", "Neg", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"];

fn is_from_spectrum(rewrite: &Rewrite, name: &str) -> bool {
    std::iter::successors(rewrite.node(name), |node| rewrite.producer(node.input(0)?))
        .find(|node| !SELECTIONS.iter().any(|op| node.is(op)))
        .is_some_and(|source| source.is("STFT") || source.is("DFT"))
}

pub fn fusion() -> Fusion {
    let (y, x, zero, half_turn) = (any("y"), any("x"), number(0.0), number(PI));
    let angle = op("Atan", [&op("Div", [&y, &x])]).named("angle");
    let turned = op(
        "Where",
        [&op("Greater", [&y, &zero]), &op("Add", [&angle, &half_turn]), &op("Sub", [&angle, &half_turn])],
    );
    Fusion {
        name: "atan2",
        pattern: op("Where", [&op("Less", [&x, &zero]), &turned, &angle]),
        least_rank: 0,
        replace: |rewrite| {
            require(
                is_from_spectrum(rewrite, "y") && is_from_spectrum(rewrite, "x"),
                "it is not of a spectrum",
            )?;
            Ok(rewrite.replacement(Domain::Fused, "Angle", &[rewrite.get("y"), rewrite.get("x")], &[]))
        },
    }
}
