//! Removes nodes that are repeated, are unused or change nothing.

use std::collections::HashMap;
use std::sync::Arc;

use crate::ir::{Attribute, Graph, Node, ValueId};
use crate::ops;

pub fn simplify(graph: &mut Graph) {
    merge_repeats(graph);
    remove_unused(graph);
}

/// Makes every reader of a repeated computation, or of a repeated small constant, read the first.
fn merge_repeats(graph: &mut Graph) {
    let mut first_constant = HashMap::new();
    let canonical = |(value, info): (ValueId, &crate::ir::ValueInfo)| match info.small_constant() {
        Some(tensor) => *first_constant.entry((tensor.clone(), info.dtype())).or_insert(value),
        None => value,
    };
    let mut first: Vec<_> = graph.values.iter().enumerate().map(canonical).collect();
    let mut seen: HashMap<_, usize> = HashMap::new();
    for index in 0..graph.nodes.len() {
        let Node { inputs, captures, .. } = &mut graph.nodes[index];
        inputs.iter_mut().flatten().chain(captures).for_each(|value| *value = first[*value]);
        let node = &graph.nodes[index];
        if let Some((result, same)) = node.output(0).zip(unchanged_input(graph, node)) {
            first[result] = if graph.outputs.contains(&result) { result } else { same };
            continue;
        }
        let earlier = *seen.entry((node.recipe(), node.inputs.clone())).or_insert(index);
        if earlier != index && ops::is_pure(graph, node) {
            node.results()
                .zip(graph.nodes[earlier].results())
                .for_each(|(repeat, original)| first[repeat] = original);
        }
    }
    graph.outputs.iter_mut().for_each(|value| *value = first[*value]);
}

/// Of a product with a scalar 1 or a quotient by it, which exporters write for a setting that is off.
fn unchanged_input(graph: &Graph, node: &Node) -> Option<ValueId> {
    let factor = graph.values[node.input(1)?].small_constant()?;
    let is_one = factor.shape().is_empty() && factor.dtype().is_float() && factor.get(0).float() == 1.0;
    node.input(0).filter(|_| is_one && (node.is("Mul") || node.is("Div")))
}

/// Takes the outputs that nothing reads out of each `If` and its branches.
pub fn remove_unused_branch_outputs(graph: &mut Graph) {
    let consumers = graph.consumers();
    let is_used = |value: &Option<ValueId>| {
        value.is_some_and(|it| graph.outputs.contains(&it) || !consumers[it].is_empty())
    };
    for node in graph.nodes.iter_mut().filter(|node| node.is("If")) {
        let used: Vec<_> = node.outputs.iter().map(is_used).collect();
        node.outputs.retain(is_used);
        for (_, attribute) in &mut node.attributes {
            if let Attribute::Graph(branch) = attribute {
                let outputs = &mut Arc::make_mut(branch).outputs;
                *outputs = outputs.iter().zip(&used).filter(|it| *it.1).map(|it| *it.0).collect();
            }
        }
    }
}

pub fn remove_unused(graph: &mut Graph) {
    let mut used = vec![false; graph.values.len()];
    graph.outputs.iter().for_each(|&value| used[value] = true);
    graph.nodes.reverse();
    graph.nodes.retain(|node| {
        let keep = node.results().any(|value| used[value]);
        node.reads().for_each(|value| used[value] |= keep);
        keep
    });
    graph.nodes.reverse();
}
