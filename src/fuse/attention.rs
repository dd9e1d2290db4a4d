//! Attention, spelled as `softmax(scale * q @ k + mask) @ v`.

use super::driver::{Fusion, Miss, Rewrite, require};
use super::pattern::{Pattern, any, host_known, number, one_of, op, scalar};
use crate::ir::{Attribute, DType, Domain, Node, Types, ValueId};

/// Adding a value this low to a score gives the value itself, so filling with it is the same as adding it.
const ABSORBS_ANY_SCORE: f64 = -1e30;

fn masked(scores: Pattern) -> Pattern {
    let (condition, fill) = (any("condition"), scalar("fill"));
    // Older exports give the scores an axis of heads only while the mask is added.
    let in_heads = op("Reshape", [&scores, &any("in heads")]).named("unfolded");
    let folded =
        op("Reshape", [&op("Add", [&in_heads, &any("first bias")]), &any("in rows")]).named("folded");
    let plain = scores
        .maybe(|it| op("Add", [it, &any("first bias")]))
        .maybe(|it| {
            one_of([op("Where", [&condition, it, &fill]).named("kept"), op("Where", [&condition, &fill, it])])
        })
        .maybe(|it| op("Add", [it, &any("second bias")]));
    one_of([folded, plain])
}

pub fn fusion() -> Fusion {
    let queries = any("queries").maybe(|it| op("Mul", [it, &host_known("query factor")]));
    let keys = any("keys").maybe(|it| op("Mul", [it, &host_known("key factor")]));
    let scores = op("MatMul", [&queries, &keys])
        .maybe(|it| op("Mul", [it, &host_known("score factor")]))
        .maybe(|it| op("Div", [it, &host_known("divisor")]));
    let scores = masked(scores);
    let widened = op("Softmax", [&op("Cast", [&scores]).named("widened")]).named("softmax");
    let weights = one_of([op("Cast", [&widened]), op("Softmax", [&scores]).named("softmax")]);
    let weights =
        weights.maybe(|it| op("Where", [&op("IsNaN", [&any("softmax")]), &number(0.0), it]).named("guarded"));
    // An export that could return the maps reshapes them there and back.
    let shown = |it: &Pattern| op("Reshape", [it, &any("as maps")]).named("maps");
    let weights = weights.maybe(|it| op("Reshape", [&shown(it), &any("as weights")]).named("weights"));
    Fusion { name: "attention", pattern: op("MatMul", [&weights, &any("values")]), least_rank: 1, replace }
}

/// Some exports scale the queries before splitting them into heads. Next to their product, attention absorbs that.
pub fn early_scale() -> Fusion {
    let scaled = op("Mul", [&any("unscaled"), &scalar("factor")]);
    let heads = op("Transpose", [&op("Reshape", [&scaled]).named("split")]).named("heads");
    let pattern = op("MatMul", [&heads.maybe(|it| op("Reshape", [it]).named("rows")), &any("keys")]);
    Fusion { name: "moved scale", pattern, least_rank: 0, replace: scale_last }
}

fn scale_last(rewrite: &mut Rewrite) -> Result<Node, Miss> {
    let (unscaled, factor) = rewrite.get("unscaled").zip(rewrite.get("factor")).ok_or("there is no scale")?;
    let queries = ["split", "heads", "rows"].iter().fold(unscaled, |it, name| rewrite.repeat_on(name, it));
    let inputs = [Some(rewrite.add_node("Mul", &[queries, factor])), rewrite.get("keys")];
    Ok(rewrite.replacement(Domain::Onnx, "MatMul", &inputs, &[]))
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

/// For heads `[B, H, L, D]` that repeat fewer ones: those, and their expansion to `[B, H / n, n, L, D]`.
fn shared_heads(rewrite: &Rewrite, repeated: ValueId) -> Option<[ValueId; 2]> {
    let made_by = |value: ValueId, op: &str| rewrite.producer(value).filter(|node| node.is(op));
    let expanded = made_by(repeated, "Reshape")?.input(0)?;
    let unsqueeze = made_by(made_by(expanded, "Expand")?.input(0)?, "Unsqueeze")?;
    (rewrite.axes(unsqueeze)? == [2]).then_some([unsqueeze.input(0)?, expanded])
}

fn shared_keys_and_values(rewrite: &Rewrite) -> Option<Vec<ValueId>> {
    let turn = rewrite.node("keys").filter(|node| node.is("Transpose"))?;
    let swaps_last = matches!(turn.attribute("perm"), Some(Attribute::Ints(order)) if order == &[0, 1, 3, 2]);
    let keys = shared_heads(rewrite, turn.input(0).filter(|_| swaps_last)?)?;
    Some([keys, shared_heads(rewrite, rewrite.get("values")?)?].concat())
}

fn replace(rewrite: &mut Rewrite) -> Result<Node, Miss> {
    require(Types::GPU_FLOAT.contains(rewrite.dtype()), "the GPU lacks the type")?;
    let dtype = |name| rewrite.get(name).and_then(|value| rewrite.info(value).dtype());
    let only_widens =
        dtype("widened").is_none_or(|wide| wide == DType::F32) && dtype("queries") == Some(rewrite.dtype());
    require(only_widens, "the softmax is not in float32")?;
    let copies_zeros =
        |name| rewrite.node(name).is_none_or(|reshape| reshape.int("allowzero").unwrap_or(0) == 0);
    require(
        ["unfolded", "folded", "maps", "weights"].into_iter().all(copies_zeros),
        "a reshape has allowzero",
    )?;
    let softmax = rewrite.node("softmax").ok_or("there is no softmax")?;
    let mut attributes = vec![
        ("softmax_version", Attribute::Int(softmax.version.into())),
        ("zero_dead_rows", Attribute::Int(rewrite.get("guarded").is_some().into())),
    ];
    attributes.extend(softmax.attribute("axis").map(|axis| ("axis", axis.clone())));
    let mask = mask(rewrite)?;
    let mut inputs = ["queries", "keys", "values"].map(|name| rewrite.get(name)).to_vec();
    inputs.push(mask);
    inputs.extend(["query factor", "key factor", "score factor", "divisor"].map(|name| rewrite.get(name)));
    inputs.extend(["in heads", "in rows", "as maps", "as weights"].map(|name| rewrite.get(name)));
    inputs.extend(shared_keys_and_values(rewrite).into_iter().flatten().map(Some));
    Ok(rewrite.replacement(Domain::Fused, "SpelledAttention", &inputs, &attributes))
}
