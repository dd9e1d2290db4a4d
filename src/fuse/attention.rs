//! Attention, spelled as `softmax(scale * q @ k + mask) @ v`.

use super::driver::{Fusion, Miss, Rewrite, require};
use super::pattern::{Pattern, any, host_known, number, one_of, op, scalar};
use crate::ir::{Attribute, Domain, Node, Types, ValueId};

/// Adding a value this low to a score gives the value itself, so filling with it is the same as adding it.
const ABSORBS_ANY_SCORE: f64 = -1e30;

fn masked(scores: Pattern) -> Pattern {
    let (condition, fill) = (any("condition"), scalar("fill"));
    scores
        .maybe(|it| op("Add", [it, &any("first bias")]))
        .maybe(|it| {
            one_of([op("Where", [&condition, it, &fill]).named("kept"), op("Where", [&condition, &fill, it])])
        })
        .maybe(|it| op("Add", [it, &any("second bias")]))
}

pub fn fusion() -> Fusion {
    let queries = any("queries").maybe(|it| op("Mul", [it, &host_known("query factor")]));
    let keys = any("keys").maybe(|it| op("Mul", [it, &host_known("key factor")]));
    let scores = op("MatMul", [&queries, &keys])
        .maybe(|it| op("Mul", [it, &host_known("score factor")]))
        .maybe(|it| op("Div", [it, &host_known("divisor")]));
    let weights = op("Softmax", [&masked(scores)]).named("softmax");
    let weights =
        weights.maybe(|it| op("Where", [&op("IsNaN", [&any("softmax")]), &number(0.0), it]).named("guarded"));
    Fusion { name: "attention", pattern: op("MatMul", [&weights, &any("values")]), least_rank: 1, replace }
}

/// All the masks as one that is added.
fn mask(rewrite: &mut Rewrite) -> Result<Option<ValueId>, Miss> {
    let mut mask = rewrite.get("first bias");
    if let (Some(condition), Some(fill)) = (rewrite.get("condition"), rewrite.get("fill")) {
        require(
            rewrite.number("fill").is_some_and(|fill| fill <= ABSORBS_ANY_SCORE),
            "the mask's fill value is not low enough",
        )?;
        let open = mask.unwrap_or_else(|| rewrite.add_scalar(0.0));
        let choices =
            if rewrite.get("kept").is_some() { [condition, open, fill] } else { [condition, fill, open] };
        mask = Some(rewrite.add_node("Where", &choices));
    }
    Ok(match (mask, rewrite.get("second bias")) {
        (Some(first), Some(second)) => Some(rewrite.add_node("Add", &[first, second])),
        (first, second) => first.or(second),
    })
}

fn replace(rewrite: &mut Rewrite) -> Result<Node, Miss> {
    require(Types::GPU_FLOAT.contains(rewrite.dtype()), "the GPU lacks the type")?;
    let softmax = rewrite.node("softmax").ok_or("there is no softmax")?;
    let mut attributes = vec![
        ("softmax_version", Attribute::Int(softmax.version.into())),
        ("zero_dead_rows", Attribute::Int(rewrite.get("guarded").is_some().into())),
    ];
    attributes.extend(softmax.attribute("axis").map(|axis| ("axis", axis.clone())));
    let mask = mask(rewrite)?;
    let [heads, factors] =
        [&["queries", "keys", "values"][..], &["query factor", "key factor", "score factor", "divisor"]]
            .map(|names| names.iter().map(|name| rewrite.get(name)).collect::<Vec<_>>());
    Ok(rewrite.replacement(
        Domain::Fused,
        "SpelledAttention",
        &[heads, vec![mask], factors].concat(),
        &attributes,
    ))
}
