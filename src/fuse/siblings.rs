//! Products of one input with several constant matrices become one product and a split.
//!
//! The matrices are joined by an ordinary `Concat`, which runs once while loading.

use std::collections::BTreeMap;

use super::Report;
use crate::ir::{Attribute, DType, Domain, Graph, Node, Tensor, ValueId, ValueInfo, shape};

const QUANTIZED: &str = "MatMulNBits";
const BLOCK_OF_COLUMN: usize = 4;

struct Sibling {
    node: Node,
    index: usize,
    columns: i64,
}

pub fn merge(graph: &mut Graph, report: &mut Report) {
    let consumers = graph.consumers();
    let mut families: BTreeMap<_, Vec<Sibling>> = BTreeMap::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        // A matrix that something else reads too would be held twice.
        if node.input(1).is_some_and(|weights| consumers[weights].len() == 1)
            && let Some((traits, columns)) =
                plain_traits(graph, node).or_else(|| quantized_traits(graph, node))
        {
            families.entry((node.input(0), traits)).or_default().push(Sibling {
                node: node.clone(),
                index,
                columns,
            });
        }
    }
    let mut nodes: Vec<_> = graph.nodes.iter().map(|node| vec![node.clone()]).collect();
    for family in families.into_values().filter(|family| family.len() > 1) {
        family.iter().for_each(|sibling| nodes[sibling.index].clear());
        nodes[family[0].index] = Merger { graph, family: &family, nodes: Vec::new() }.merged();
        *report.applied.entry("merged product").or_default() += 1;
    }
    graph.nodes = nodes.concat();
}

fn constant_shape(graph: &Graph, value: ValueId) -> Option<Vec<i64>> {
    graph.values[value].constant.as_ref().and(graph.values[value].fixed_shape())
}

/// What siblings must have in common, and this one's number of columns.
fn plain_traits(graph: &Graph, node: &Node) -> Option<(String, i64)> {
    let weights = node.input(1).filter(|_| node.is("MatMul") || node.is("Linear"))?;
    let [rows, columns] = constant_shape(graph, weights)?[..] else { return None };
    let fits = node.input(2).is_none_or(|bias| constant_shape(graph, bias) == Some(vec![columns]));
    fits.then(|| (format!("{rows} rows"), columns))
}

/// Each operand of this op holds the same number of elements for each column, column after column.
fn quantized_traits(graph: &Graph, node: &Node) -> Option<(String, i64)> {
    let plain = node.op == QUANTIZED && node.input(BLOCK_OF_COLUMN).is_none();
    let columns = node.int("N").filter(|&columns| plain && columns > 0)?;
    let mut traits = format!("{:?}", ["K", "bits", "block_size"].map(|name| node.int(name)));
    for (index, value) in
        node.inputs.iter().enumerate().skip(1).filter_map(|(index, it)| Some((index, (*it)?)))
    {
        let dims = constant_shape(graph, value)?;
        let size = shape::size(&dims).ok().filter(|size| size % columns == 0)?;
        traits += &format!("{:?}", (index, graph.values[value].ty, dims.get(1..)?, size / columns));
    }
    Some((traits, columns))
}

struct Merger<'a> {
    graph: &'a mut Graph,
    family: &'a [Sibling],
    nodes: Vec<Node>,
}

impl Merger<'_> {
    fn merged(mut self) -> Vec<Node> {
        let first = &self.family[0].node;
        let product = if first.op == QUANTIZED { self.quantized_product() } else { self.plain_product() };
        let product = self.add(product);
        let sizes =
            self.graph.add_constant(Tensor::vector(DType::I64, self.family.iter().map(|it| it.columns)));
        let split = Node::new(
            &first.name,
            Domain::Onnx,
            "Split",
            &[product, Some(sizes)],
            &[("axis", Attribute::Int(-1))],
        );
        self.nodes.push(Node { outputs: self.family.iter().map(|it| it.node.output(0)).collect(), ..split });
        self.nodes
    }

    fn plain_product(&mut self) -> Node {
        let Node { name, inputs, .. } = &self.family[0].node;
        let weights = self.joined(self.operands(1), -1);
        let mut biases = self.operands(2);
        let Some(dtype) = biases.iter().flatten().find_map(|&bias| self.graph.values[bias].dtype()) else {
            return Node::new(name, Domain::Onnx, "MatMul", &[inputs[0], weights], &[]);
        };
        for (bias, sibling) in biases.iter_mut().zip(self.family) {
            bias.get_or_insert_with(|| {
                self.graph.add_constant(Tensor::vector(dtype, (0..sibling.columns).map(|_| 0)))
            });
        }
        Node::new(name, Domain::Fused, "Linear", &[inputs[0], weights, self.joined(biases, 0)], &[])
    }

    fn quantized_product(&mut self) -> Node {
        let mut product = self.family[0].node.clone();
        for (index, input) in product.inputs.iter_mut().enumerate().skip(1).filter(|it| it.1.is_some()) {
            *input = self.joined(self.operands(index), 0);
        }
        product.attributes.retain(|attribute| attribute.0 != "N");
        product.attributes.push(("N".into(), Attribute::Int(self.family.iter().map(|it| it.columns).sum())));
        product
    }

    fn operands(&self, index: usize) -> Vec<Option<ValueId>> {
        self.family.iter().map(|sibling| sibling.node.input(index)).collect()
    }

    fn joined(&mut self, parts: Vec<Option<ValueId>>, axis: i64) -> Option<ValueId> {
        self.add(Node::new(
            &self.family[0].node.name,
            Domain::Onnx,
            "Concat",
            &parts,
            &[("axis", Attribute::Int(axis))],
        ))
    }

    /// The node's result has the type of its first input.
    fn add(&mut self, node: Node) -> Option<ValueId> {
        let info = ValueInfo { shape: None, constant: None, ..self.graph.values[node.input(0)?].clone() };
        let result = Some(self.graph.add_value(info));
        self.nodes.push(Node { outputs: vec![result], ..node });
        result
    }
}
