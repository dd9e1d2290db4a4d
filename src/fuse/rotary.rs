//! A rotary embedding, spelled as `x * cos + concat(-high, low) * sin` for the two halves of `x`.

use super::driver::{Fusion, Miss, Rewrite, require};
use super::pattern::{any, op};
use crate::ir::{Attribute, Domain, Node, Types};

pub fn fusion() -> Fusion {
    let x = any("x");
    let high = op("Slice", [&x, &any("high start")]).named("high");
    let low = op("Slice", [&x, &any("low start")]).named("low");
    let swapped = op("Concat", [&op("Neg", [&high]), &low]).named("swapped");
    let pattern = op("Add", [&op("Mul", [&x, &any("cos")]), &op("Mul", [&swapped, &any("sin")])]);
    Fusion { name: "rotary", pattern, least_rank: 1, replace }
}

/// The one axis of a slice with a step of 1.
fn axis(rewrite: &Rewrite, slice: &str) -> Option<i64> {
    let slice = rewrite.node(slice)?;
    let single = |value| Some(rewrite.info(value).small_constant()?.item().ok()?.int() as i64);
    single(slice.input(3)?).filter(|_| slice.input(4).is_none_or(|step| single(step) == Some(1)))
}

fn replace(rewrite: &mut Rewrite) -> Result<Node, Miss> {
    require(Types::GPU_FLOAT.contains(rewrite.dtype()), "the GPU lacks the type")?;
    let concat =
        rewrite.node("swapped").filter(|it| it.inputs.len() == 2).ok_or("there are more than two parts")?;
    let axes: Option<_> =
        [axis(rewrite, "high"), axis(rewrite, "low"), concat.int("axis")].into_iter().collect();
    let attributes = [("axes", Attribute::Ints(axes.ok_or("a half is no plain slice of one axis")?))];
    let inputs =
        ["x", "cos", "sin", "swapped", "high", "high start", "low start"].map(|name| rewrite.get(name));
    Ok(rewrite.replacement(Domain::Fused, "SpelledRotary", &inputs, &attributes))
}
