//! Lets each call of a decoder say for how many of the last tokens it wants logits. A prompt then skips the
//! output layer for the others, and a model that was cut down to the last token can check several guesses.

use super::cleanup;
use crate::ir::{DType, Domain, Graph, Node, Tensor, ValueId, ValueInfo};

const TOKEN_AXIS: i64 = 1;

/// `logits` is `[batch, tokens, vocabulary]`. Returns whether the graph got a last input: a vector that holds
/// minus the number of tokens.
pub fn add_logit_rows(graph: &mut Graph, logits: ValueId) -> bool {
    cleanup::remove_unused(graph);
    let Some(chain) = output_layer(graph, logits) else { return false };
    let head = chain[chain.len() - 1];
    let given = graph.nodes[head].input(0).expect("a product has operands");
    let rows = before_last_row(graph, given).unwrap_or(given);

    let start = graph
        .add_value(ValueInfo { shape: Some(vec![Some(1)]), ..ValueInfo::tensor(String::new(), DType::I64) });
    let [end, axis] = [i64::MAX, TOKEN_AXIS].map(|it| graph.add_constant(Tensor::vector(DType::I64, [it])));
    let taken = graph.add_value(ValueInfo { constant: None, ..graph.values[given].clone() });
    for value in chain.iter().flat_map(|&index| graph.nodes[index].results()).chain([taken]) {
        graph.values[value].shape = Some(vec![None; 3]);
    }
    let slice =
        Node::new(&graph.nodes[head].name, Domain::Onnx, "Slice", &[rows, start, end, axis].map(Some), &[]);
    graph.nodes[head].inputs[0] = Some(taken);
    graph.nodes.insert(head, Node { outputs: vec![Some(taken)], ..slice });
    graph.inputs.push(start);
    true
}

/// The nodes from the logits back to their product, if each treats all tokens alike and feeds nothing else.
fn output_layer(graph: &Graph, logits: ValueId) -> Option<Vec<usize>> {
    let (producers, consumers) = (graph.producers(), graph.consumers());
    let (mut chain, mut value) = (Vec::new(), logits);
    graph.values[logits].rank().filter(|&rank| rank == 3)?;
    loop {
        let uses = consumers[value].len() + graph.outputs.iter().filter(|&&it| it == value).count();
        chain.push(producers[value].filter(|_| uses == 1)?);
        let node = &graph.nodes[producers[value]?];
        let rank = |at: usize| graph.values[node.input(at)?].rank();
        if node.is("MatMul") && rank(1) == Some(2)
            || node.domain == Domain::Microsoft && node.op == "MatMulNBits"
        {
            return Some(chain);
        }
        let is_plain = ["Cast", "Identity", "Tanh"].iter().any(|op| node.is(op));
        let has_vector =
            ["Add", "Mul", "Div"].iter().any(|op| node.is(op)) && rank(1).is_some_and(|it| it <= 1);
        value = node.input(0).filter(|_| is_plain || has_vector)?;
    }
}

/// The rows of which `value` is the last, as `[batch, 1, width]`.
fn before_last_row(graph: &Graph, value: ValueId) -> Option<ValueId> {
    let producers = graph.producers();
    let made_by = |value: ValueId, op| Some(&graph.nodes[producers[value]?]).filter(|node| node.is(op));
    let holds = |node: &Node, at, number: i64, rank| {
        let constant = node.input(at).and_then(|it| graph.values[it].small_constant());
        constant.is_some_and(|it| it.ints() == [number] && it.shape().len() == rank)
    };
    let (gathered, rank) = match made_by(value, "Unsqueeze") {
        Some(node) => (node.input(0).filter(|_| holds(node, 1, TOKEN_AXIS, 1))?, 0),
        None => (value, 1),
    };
    let gather = made_by(gathered, "Gather")?;
    gather.input(0).filter(|_| gather.int("axis") == Some(TOKEN_AXIS) && holds(gather, 1, -1, rank))
}
