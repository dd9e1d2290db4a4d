//! GELU, spelled with `Erf` or with `Tanh`.

use std::f64::consts::{FRAC_1_SQRT_2, PI, SQRT_2};

use super::driver::{Fusion, Miss, Rewrite, require};
use super::pattern::{Pattern, any, number, one_of, op};
use crate::ir::{Attribute, Domain, Node, Types};

/// `0.5 * x * (1 + curve)`, in any grouping.
fn gated(x: &Pattern, curve: &Pattern) -> Pattern {
    let (half, gate) = (number(0.5), op("Add", [curve, &number(1.0)]));
    let product = |a: &Pattern, b: &Pattern, c: &Pattern| op("Mul", [&op("Mul", [a, b]), c]);
    one_of([product(x, &gate, &half), product(x, &half, &gate), product(&gate, &half, x)])
}

pub fn exact() -> Fusion {
    let x = any("x");
    let scaled = one_of([op("Div", [&x, &number(SQRT_2)]), op("Mul", [&x, &number(FRAC_1_SQRT_2)])]);
    Fusion {
        name: "GELU",
        pattern: gated(&x, &op("Erf", [&scaled])),
        least_rank: 0,
        replace: |it| gelu(it, "none"),
    }
}

pub fn with_tanh() -> Fusion {
    let (x, slope, bend) = (any("x"), number((2.0 / PI).sqrt()), number(0.044715));
    let cube = one_of([op("Pow", [&x, &number(3.0)]), op("Mul", [&op("Mul", [&x, &x]), &x])]);
    let summed = op("Mul", [&op("Add", [&x, &op("Mul", [&cube, &bend])]), &slope]);
    let growth = op("Add", [&op("Mul", [&op("Mul", [&x, &bend]), &x]), &number(1.0)]);
    let factored = op("Mul", [&op("Mul", [&x, &slope]), &growth]);
    Fusion {
        name: "GELU",
        pattern: gated(&x, &op("Tanh", [&one_of([summed, factored])])),
        least_rank: 0,
        replace: |it| gelu(it, "tanh"),
    }
}

fn gelu(rewrite: &mut Rewrite, form: &str) -> Result<Node, Miss> {
    require(Types::GPU_FLOAT.contains(rewrite.dtype()), "the GPU lacks the type")?;
    Ok(rewrite.replacement(
        Domain::Onnx,
        "Gelu",
        &[rewrite.get("x")],
        &[("approximate", Attribute::String(form.into()))],
    ))
}
