//! PyTorch's `atan2`, which it exports as `atan(y / x)` and a choice of half-plane.
//!
//! That spelling is NaN at the origin, where `atan2` is 0. Models take the phase of a spectrum with it, and
//! work on the CPU provider only because its transforms leave noise where MLX's give an exact 0.

use std::f64::consts::PI;

use super::driver::Fusion;
use super::pattern::{any, number, op};
use crate::ir::Domain;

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
            Ok(rewrite.replacement(Domain::Fused, "Angle", &[rewrite.get("y"), rewrite.get("x")], &[]))
        },
    }
}
