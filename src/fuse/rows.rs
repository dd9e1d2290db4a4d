//! When only the first or last row of a result is gathered, the row-wise nodes that lead up to it compute only
//! that row. A classifier thus runs its last block's products on one token.

use std::collections::{BTreeSet, HashMap};

use super::Report;
use crate::ir::{Attribute, Domain, Graph, Node, ValueId, ValueInfo};

const ELEMENTWISE: [&str; 8] = ["Add", "Sub", "Mul", "Div", "Relu", "Gelu", "Tanh", "Sigmoid"];

/// One row, on the axis that has `trailing` others after it.
#[derive(Clone, Copy)]
struct Row {
    trailing: usize,
    last: bool,
}

pub fn narrow(graph: &mut Graph, report: &mut Report) {
    let (producers, consumers) = (graph.producers(), graph.consumers());
    let mut nodes: Vec<_> = graph.nodes.iter().map(|node| vec![node.clone()]).collect();
    for gather in 0..graph.nodes.len() {
        let Some(row) = gathered_row(graph, &graph.nodes[gather]) else { continue };
        // From the end, so that all of a node's readers are settled before it is.
        let (mut inside, mut open) = (BTreeSet::from([gather]), BTreeSet::new());
        open.extend(graph.nodes[gather].input(0).and_then(|value| producers[value]));
        while let Some(index) = open.pop_last() {
            let node = &graph.nodes[index];
            let stays_inside = |value| {
                !graph.outputs.contains(&value) && consumers[value].iter().all(|it| inside.contains(it))
            };
            if let Some(count) = row_inputs(graph, node).filter(|_| node.results().all(stays_inside)) {
                inside.insert(index);
                open.extend((0..count).filter_map(|at| producers[node.input(at)?]));
            }
        }
        inside.remove(&gather);
        if inside.iter().any(|&index| is_product(&graph.nodes[index])) {
            let moved = inside.iter().map(|&index| nodes[index].remove(0)).collect();
            let narrowed = on_one_row(graph, moved, row, graph.nodes[gather].name.clone());
            nodes[gather].splice(0..0, narrowed);
            *report.applied.entry("single row").or_default() += 1;
        }
    }
    graph.nodes = nodes.concat();
}

fn gathered_row(graph: &Graph, node: &Node) -> Option<Row> {
    let index = graph.values[node.input(1).filter(|_| node.is("Gather"))?].small_constant()?.ints();
    let (rank, axis) = (graph.values[node.input(0)?].rank()? as i64, node.int("axis").unwrap_or(0));
    let trailing = if axis < 0 { -1 - axis } else { rank - 1 - axis };
    (matches!(index[..], [0 | -1]) && (1..rank).contains(&trailing))
        .then(|| Row { trailing: trailing as usize, last: index[0] < 0 })
}

fn is_product(node: &Node) -> bool {
    node.is("MatMul") || node.is("Linear")
}

/// For a node that computes each row from the same row of its leading inputs alone, how many those are.
fn row_inputs(graph: &Graph, node: &Node) -> Option<usize> {
    let is_stored = |at: usize, ranks: &[usize]| {
        let info = node.input(at).map(|value| &graph.values[value]);
        info.is_none_or(|it| it.constant.is_some() && it.rank().is_some_and(|rank| ranks.contains(&rank)))
    };
    let last_axis_only = match node.attribute("axes") {
        Some(Attribute::Ints(axes)) => node.is("SpelledNorm") && axes == &[-1],
        _ => {
            (node.is("LayerNormalization") || node.is("RMSNormalization"))
                && node.int("axis").unwrap_or(-1) == -1
        }
    };
    let weights_fit = is_stored(1, if is_product(node) { &[2] } else { &[0, 1] }) && is_stored(2, &[0, 1]);
    match node.results().count() {
        1 if ELEMENTWISE.iter().any(|op| node.is(op)) => Some(node.inputs.len()),
        1 if (is_product(node) || last_axis_only) && weights_fit => Some(1),
        _ => None,
    }
}

/// Puts a node before `nodes` that takes the row out of all they read from outside.
fn on_one_row(graph: &mut Graph, mut nodes: Vec<Node>, row: Row, name: String) -> Vec<Node> {
    let attributes =
        [("trailing", Attribute::Int(row.trailing as i64)), ("last", Attribute::Int(row.last.into()))];
    let mut taker = Node::new(&name, Domain::Fused, "Rows", &[], &attributes);
    let mut rows: HashMap<ValueId, ValueId> = HashMap::new();
    for node in &mut nodes {
        let count = row_inputs(graph, node).unwrap_or(0);
        for value in node.inputs[..count].iter_mut().flatten() {
            if graph.values[*value].rank().is_none_or(|rank| rank > row.trailing) {
                *value = *rows.entry(*value).or_insert_with(|| {
                    let info = ValueInfo { shape: None, constant: None, ..graph.values[*value].clone() };
                    let taken = graph.add_value(info);
                    taker.inputs.push(Some(*value));
                    taker.outputs.push(Some(taken));
                    taken
                });
            }
        }
        for result in node.results() {
            graph.values[result].shape = None;
            rows.insert(result, result);
        }
    }
    [vec![taker], nodes].concat()
}
