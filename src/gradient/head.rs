//! Cuts a language model's output layer off its graph, so that it can be called by itself.

use crate::ir::{Graph, ValueId};

/// The graph has two outputs: the states, and the logits of the input `rows`, which stands for some of those.
/// It keeps the first, and the result has the second, with `rows` as its first input. Both keep what they need of
/// the nodes that work on constants, so that loading shares a tied weight.
pub fn split_off(graph: &mut Graph, rows: ValueId) -> Graph {
    let (mut follows_rows, mut is_given) = (vec![false; graph.values.len()], vec![false; graph.values.len()]);
    follows_rows[rows] = true;
    graph.inputs.retain(|&it| it != rows);
    for node in &graph.nodes {
        let follows = node.reads().any(|it| follows_rows[it]);
        node.results().for_each(|it| follows_rows[it] = follows);
    }
    let mut head = graph.clone();
    head.outputs = graph.outputs.split_off(1);
    for (part, is_head) in [(&mut *graph, false), (&mut head, true)] {
        is_given.fill(false);
        part.outputs.iter().for_each(|&it| is_given[it] = true);
        part.nodes.reverse();
        part.nodes.retain(|node| {
            // A node without results watches for overflow.
            let watches = node.outputs.is_empty() && node.reads().any(|it| follows_rows[it]) == is_head;
            let is_needed = watches || node.results().any(|it| is_given[it]);
            node.reads().for_each(|it| is_given[it] |= is_needed);
            is_needed
        });
        part.nodes.reverse();
    }
    head.inputs.retain(|&it| is_given[it]);
    head.inputs.insert(0, rows);
    head
}
