//! Rewrites of rotary embeddings.

use super::driver::{Fusion, Miss, Rewrite, require};
use super::pattern::{any, op};
use crate::ir::{Attribute, Domain, Graph, Node, Types, ValueInfo};

/// `x * cos + concat(-high, low) * sin`, for the two halves of `x`.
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

/// Gives the table lookup of each `MRotaryEmbedding` a node of its own. Those of all layers are then merged.
pub fn split_off_angles(graph: &mut Graph) {
    for node in std::mem::take(&mut graph.nodes) {
        let is_multimodal = node.domain == Domain::Microsoft && node.op == "MRotaryEmbedding";
        let (true, &[x, positions, Some(cos), sin]) = (is_multimodal, &node.inputs[..]) else {
            graph.nodes.push(node);
            continue;
        };
        let tables = [(); 2].map(|()| {
            graph.values.push(ValueInfo { shape: None, constant: None, ..graph.values[cos].clone() });
            Some(graph.values.len() - 1)
        });
        let part = |domain, op, inputs: &[_], outputs: &[_], keys: &[&str]| {
            let kept = keys.iter().filter_map(|&key| Some((key, node.attribute(key)?.clone())));
            Node {
                outputs: outputs.into(),
                ..Node::new(&node.name, domain, op, inputs, &Vec::from_iter(kept))
            }
        };
        let (lookup, turn) = (
            ["rotary_embedding_dim", "mrope_section", "mrope_layout", "scale"],
            ["rotary_embedding_dim", "num_heads", "interleaved"],
        );
        graph.nodes.extend([
            part(Domain::Fused, "TokenAngles", &[Some(cos), positions, sin], &tables, &lookup),
            part(Domain::Onnx, "RotaryEmbedding", &[x, tables[0], tables[1]], &node.outputs, &turn),
        ]);
    }
}
