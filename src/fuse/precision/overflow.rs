//! Lets a run notice that a provisional node overflowed float16, so that it can be repeated in float32.
//!
//! A check on each product would add two kernels to it. Instead an infinite result becomes NaN where it is
//! widened anyway. Most ops pass that on, so it is watched for only where it would leave the graph or get lost.

use std::collections::HashMap;

use super::kinds::{Kind, STATE, has_a_state, kind, moves};
use super::residual;
use crate::ir::{Attribute, DType, Domain, Graph, Node, ValueId, ValueType};
use crate::lowering::{Parsed, Source, Usage};
use crate::ops;

/// One of the ops in `ops/overflow.rs`.
pub(super) fn node(name: &str, op: &str, input: ValueId, output: Option<ValueId>) -> Node {
    let node = Node::new(name, Domain::Fused, op, &[Some(input)], &[]);
    Node { outputs: output.into_iter().map(Some).collect(), provisional: true, ..node }
}

/// Its cache keeps it from being provisional, but its result can overflow as if it were.
pub(super) fn is_grouped_in_float16(graph: &Graph, node: &Node) -> bool {
    node.op == "GroupQueryAttention"
        && node.input(0).is_some_and(|it| graph.values[it].dtype() == Some(DType::F16))
}

/// Must be the last rewrite, since nothing reads what it adds.
pub fn watch(graph: &mut Graph) {
    if !graph.nodes.iter().any(|node| node.provisional || is_grouped_in_float16(graph, node)) {
        return;
    }
    let (suspects, mut watched) = follow_suspects(graph);
    let (attended, caches) = find_attended(graph);
    // What attends to a cache shows its NaN, and no step may read one that stays in the caller's memory.
    graph.outputs.iter().for_each(|&output| watched[output] |= suspects[output] && !caches[output]);

    let mut normalizers = HashMap::new();
    for mut original in std::mem::take(&mut graph.nodes) {
        normalizers.extend(residual::narrowed_rows(&original));
        let bounds = bounding_constants(&original, &normalizers);
        let mut after = Vec::new();
        let is_source = original.provisional && !moves(&original);
        for result in original.outputs.iter_mut().flatten() {
            let value = *result;
            // A softmax would take a score of -inf for a hidden key.
            if is_source && attended[value] && graph.values[value].dtype() == Some(DType::F16) {
                *result = graph.add_value(graph.values[value].clone());
                let mut mark = node(&original.name, "MarkOverflow", *result, Some(value));
                mark.inputs.extend(bounds.into_iter().flatten().map(Some));
                after.push(mark);
            }
            if watched[value] {
                // An infinity that the model's own arithmetic gave is no sign of anything.
                let infinite = original.provisional || original.op == "GroupQueryAttention";
                let attributes = vec![("infinite".into(), Attribute::Int(infinite.into()))];
                after.push(Node { attributes, ..node(&original.name, "WatchOverflow", value, None) });
            }
        }
        graph.nodes.push(original);
        graph.nodes.extend(after);
    }
}

/// The weights, bias, gain and shift of a product of normalized rows. A factor stands in for an absent addend.
fn bounding_constants(product: &Node, normalizers: &HashMap<ValueId, [ValueId; 2]>) -> Option<[ValueId; 4]> {
    let &[gain, shift] = normalizers.get(&product.input(0)?)?;
    let weights = product.input(1).filter(|_| product.is("Linear") || product.is("MatMul"))?;
    Some([weights, product.input(2).unwrap_or(weights), gain, shift])
}

/// For each value: whether an overflow can show in it, and whether a node that reads it could hide that.
fn follow_suspects(graph: &Graph) -> (Vec<bool>, Vec<bool>) {
    let (mut suspects, mut hidden) = (vec![false; graph.values.len()], vec![false; graph.values.len()]);
    for node in &graph.nodes {
        let mut spreads = node.provisional || is_grouped_in_float16(graph, node);
        if node.reads().any(|it| suspects[it]) {
            let parsed = ops::parse(graph, node).ok();
            let passes = parsed.as_ref().is_some_and(|parsed| passes_nan_on(graph, node, parsed));
            for value in node.reads().filter(|&it| suspects[it]) {
                let usages = parsed.iter().flat_map(|it| &it.operands).filter_map(|operand| {
                    matches!(operand.source, Source::Value(it) if it == value).then_some(operand.usage)
                });
                match usages.collect::<Vec<_>>()[..] {
                    [Usage::ShapeOnly] => {}
                    ref usages if passes && !usages.contains(&Usage::Host) => spreads = true,
                    _ => hidden[value] = true,
                }
            }
        }
        node.results().for_each(|it| suspects[it] = spreads && is_float_tensor(graph, it));
    }
    (suspects, hidden)
}

fn is_float_tensor(graph: &Graph, value: ValueId) -> bool {
    matches!(graph.values[value].ty, ValueType::Tensor(dtype) if dtype.is_float())
}

/// Whether each element that depends on a NaN is NaN.
fn passes_nan_on(graph: &Graph, node: &Node, parsed: &Parsed) -> bool {
    let by_name = match &*node.op {
        "ThresholdedRelu" | "Shrink" | "BitCast" | "MaxRoiPool" => false,
        "Softmax"
        | "LogSoftmax"
        | "CumSum"
        | "Resize"
        | "GroupQueryAttention"
        | "LinearAttention"
        | "LinearAttentionGate"
        | "CausalConvWithState"
        | "GatedAdd"
        | "SumOfRanks"
        | "Dropout" => true,
        op if op.starts_with("Reduce") || op.ends_with("Pool") || op.contains("Norm") => true,
        _ => parsed.lowering.properties.elementwise || !matches!(kind(node), Kind::Typed | Kind::Other),
    };
    by_name && node.results().all(|it| is_float_tensor(graph, it))
}

/// For each value: whether it reaches attention unchanged, short of a cache, and whether it is such a cache or a
/// recurrent state.
fn find_attended(graph: &Graph) -> (Vec<bool>, Vec<bool>) {
    let (mut attended, mut caches) = (vec![false; graph.values.len()], vec![false; graph.values.len()]);
    let producers = graph.producers();
    for node in graph.nodes.iter().rev() {
        let attends = kind(node) == Kind::Attention;
        if attends || node.op == "GroupQueryAttention" || node.op == "Attention" {
            [1, 2].into_iter().filter_map(|it| node.output(it)).for_each(|present| caches[present] = true);
        }
        node.output(STATE.1).filter(|_| has_a_state(node)).inspect(|&state| caches[state] = true);
        let inputs = match attends {
            true => (0..3).filter_map(|it| node.input(it)).collect(),
            false if moves(node) && node.results().any(|it| attended[it]) => node.reads().collect(),
            false => Vec::new(),
        };
        for value in inputs {
            let is_joined = producers[value].is_some_and(|index| graph.nodes[index].is("Concat"));
            let is_cache = is_joined && graph.outputs.contains(&value);
            (if is_cache { &mut caches } else { &mut attended })[value] = true;
        }
    }
    (attended, caches)
}
