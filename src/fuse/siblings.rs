//! Products of one input with several constant matrices become one product and a split.
//!
//! The matrices are joined by an ordinary `Concat`, which runs once while loading.

use std::collections::BTreeMap;

use super::Report;
use crate::ir::{Attribute, Constant, DType, Domain, Graph, Node, Tensor, ValueId, ValueInfo};

struct Sibling {
    node: usize,
    weights: ValueId,
    bias: Option<ValueId>,
    columns: i64,
}

pub fn merge(graph: &mut Graph, report: &mut Report) {
    let consumers = graph.consumers();
    let mut families: BTreeMap<_, Vec<Sibling>> = BTreeMap::new();
    for index in 0..graph.nodes.len() {
        if let Some((family, sibling)) = as_sibling(graph, &consumers, index) {
            families.entry(family).or_default().push(sibling);
        }
    }
    let mut nodes: Vec<_> = graph.nodes.iter().map(|node| vec![node.clone()]).collect();
    for ((x, _), family) in families.into_iter().filter(|(_, family)| family.len() > 1) {
        family.iter().for_each(|sibling| nodes[sibling.node].clear());
        nodes[family[0].node] = merged(graph, x, &family);
        *report.applied.entry("merged product").or_default() += 1;
    }
    graph.nodes = nodes.concat();
}

/// Siblings share their input and their number of rows.
fn as_sibling(graph: &Graph, consumers: &[Vec<usize>], index: usize) -> Option<((ValueId, i64), Sibling)> {
    let node = Some(&graph.nodes[index]).filter(|node| node.is("MatMul") || node.is("Linear"))?;
    let (weights, bias) = (node.input(1)?, node.input(2));
    let constant_shape =
        |value: ValueId| graph.values[value].constant.as_ref().and(graph.values[value].fixed_shape());
    let [rows, columns] = constant_shape(weights)?[..] else { return None };
    // A matrix that something else reads too would be held twice.
    let fits =
        consumers[weights].len() == 1 && bias.is_none_or(|bias| constant_shape(bias) == Some(vec![columns]));
    fits.then_some(((node.input(0)?, rows), Sibling { node: index, weights, bias, columns }))
}

fn merged(graph: &mut Graph, x: ValueId, family: &[Sibling]) -> Vec<Node> {
    let name = graph.nodes[family[0].node].name.clone();
    let dtype = graph.values[x].dtype().unwrap_or(DType::F32);
    let mut nodes = Vec::new();
    let mut add = |graph: &mut Graph, domain, op, inputs: &[Option<ValueId>], attributes: &[_]| {
        let result =
            Some(graph.add_value(ValueInfo::tensor(graph.values[family[0].weights].name.clone(), dtype)));
        nodes.push(Node { outputs: vec![result], ..Node::new(&name, domain, op, inputs, attributes) });
        result
    };
    let last_axis = [("axis", Attribute::Int(-1))];
    let weights: Vec<_> = family.iter().map(|sibling| Some(sibling.weights)).collect();
    let weights = add(graph, Domain::Onnx, "Concat", &weights, &last_axis);
    let product = if family.iter().any(|sibling| sibling.bias.is_some()) {
        let zeros = |count: i64| Tensor::vector(dtype, (0..count).map(|_| 0));
        let biases: Vec<_> = family
            .iter()
            .map(|it| it.bias.or_else(|| Some(add_constant(graph, zeros(it.columns)))))
            .collect();
        let bias = add(graph, Domain::Onnx, "Concat", &biases, &last_axis);
        add(graph, Domain::Fused, "Linear", &[Some(x), weights, bias], &[])
    } else {
        add(graph, Domain::Onnx, "MatMul", &[Some(x), weights], &[])
    };
    let sizes = add_constant(graph, Tensor::vector(DType::I64, family.iter().map(|sibling| sibling.columns)));
    let outputs = family.iter().map(|sibling| graph.nodes[sibling.node].output(0)).collect();
    nodes.push(Node {
        outputs,
        ..Node::new(&name, Domain::Onnx, "Split", &[product, Some(sizes)], &last_axis)
    });
    nodes
}

fn add_constant(graph: &mut Graph, tensor: Tensor) -> ValueId {
    let info = ValueInfo::tensor(String::new(), tensor.dtype());
    graph.add_value(ValueInfo { constant: Some(Constant::Small(tensor)), ..info })
}
