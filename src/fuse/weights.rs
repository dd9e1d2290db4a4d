//! Replaces float weight matrices, in products and in embedding tables, by quantized ones.

use std::collections::HashMap;

use super::Report;
use crate::ir::{Attribute, Constant, DType, Domain, Graph, Node, Types, ValueId, ValueInfo};

/// A table with rows this short holds positions or angles more often than embeddings, and a small one saves little.
const NARROWEST_TABLE: i64 = 257;
const SHORTEST_TABLE: i64 = 1024;

struct Quantizer<'a> {
    graph: &'a mut Graph,
    bits: (&'static str, Attribute),
    nodes: Vec<Node>,
    /// For each weight matrix, the one that it is the transpose of, if any.
    matrices: HashMap<ValueId, Option<ValueId>>,
    /// By matrix, and by whether it is transposed first.
    quantized: HashMap<(ValueId, bool), Vec<Option<ValueId>>>,
}

pub fn quantize(graph: &mut Graph, bits: i64, report: &mut Report) {
    let is_matrix = |info: &ValueInfo| {
        matches!(info.constant, Some(Constant::Weight(_)))
            && info.rank() == Some(2)
            && info.dtype().is_some_and(|it| Types::GPU_FLOAT.contains(it))
    };
    let matrices =
        (0..graph.values.len()).filter(|&it| is_matrix(&graph.values[it])).map(|it| (it, None)).collect();
    let nodes = std::mem::take(&mut graph.nodes);
    let mut quantizer = Quantizer {
        graph,
        bits: ("bits", Attribute::Int(bits)),
        nodes: Vec::new(),
        matrices,
        quantized: HashMap::new(),
    };
    for node in nodes {
        quantizer.follow_matrices(&node);
        let replacement = quantizer.product(&node).or_else(|| quantizer.lookup(&node));
        quantizer.nodes.push(replacement.unwrap_or(node));
    }
    if !quantizer.quantized.is_empty() {
        *report.applied.entry("quantized matrix").or_default() += quantizer.quantized.len();
    }
    graph.nodes = quantizer.nodes;
}

impl Quantizer<'_> {
    /// Merged, tied and narrowed matrices are matrices too.
    fn follow_matrices(&mut self, node: &Node) {
        let Some(result) = node.output(0).filter(|_| node.reads().all(|it| self.matrices.contains_key(&it)))
        else {
            return;
        };
        let stays_float = self.graph.values[result].dtype().is_some_and(|it| Types::GPU_FLOAT.contains(it));
        let swaps =
            node.attribute("perm").is_none_or(|it| matches!(it, Attribute::Ints(axes) if axes[..] == [1, 0]));
        if node.is("Transpose") && swaps {
            self.matrices.insert(result, node.input(0));
        } else if node.is("Concat") || (node.is("Cast") && stays_float) {
            self.matrices.insert(result, None);
        }
    }

    fn product(&mut self, node: &Node) -> Option<Node> {
        let is_one = |name| node.attribute(name).is_none_or(|it| matches!(it, Attribute::Float(1.0)));
        let plain_gemm =
            node.is("Gemm") && is_one("alpha") && is_one("beta") && node.int("transA").unwrap_or(0) == 0;
        let weights = node.input(1).filter(|_| node.is("MatMul") || node.is("Linear") || plain_gemm)?;
        let has_a_row_for_each_output = node.int("transB").unwrap_or(0) != 0;
        let mut inputs = self.operands(node, node.input(0), weights, !has_a_row_for_each_output)?;
        inputs.push(node.input(2));
        Some(self.replacement(node, "LoadedProduct", &inputs))
    }

    fn lookup(&mut self, node: &Node) -> Option<Node> {
        let table = node.input(0).filter(|_| node.is("Gather") && node.int("axis").unwrap_or(0) == 0)?;
        let [rows, width] = self.graph.values[table].fixed_shape()?[..] else { return None };
        let table = (rows >= SHORTEST_TABLE && width >= NARROWEST_TABLE).then_some(table)?;
        let inputs = self.operands(node, node.input(1), table, false)?;
        Some(self.replacement(node, "LoadedRows", &inputs))
    }

    fn replacement(&self, node: &Node, op: &str, inputs: &[Option<ValueId>]) -> Node {
        Node {
            outputs: node.outputs.clone(),
            provisional: node.provisional,
            ..Node::new(&node.name, Domain::Fused, op, inputs, std::slice::from_ref(&self.bits))
        }
    }

    /// `first`, and then the quantized matrix.
    fn operands(
        &mut self,
        node: &Node,
        first: Option<ValueId>,
        matrix: ValueId,
        transpose: bool,
    ) -> Option<Vec<Option<ValueId>>> {
        let key = self.matrices.get(&matrix)?.map_or((matrix, transpose), |original| (original, !transpose));
        if !self.quantized.contains_key(&key) {
            let (mut source, dtype) = (Some(key.0), self.graph.values[matrix].dtype()?);
            if key.1 {
                source =
                    self.add(Node::new(&node.name, Domain::Onnx, "Transpose", &[source], &[]), &[dtype])[0];
            }
            let quantize = Node::new(
                &node.name,
                Domain::Fused,
                "QuantizeMatrix",
                &[source],
                std::slice::from_ref(&self.bits),
            );
            let parts = self.add(quantize, &[DType::U32, dtype, dtype, dtype]);
            self.quantized.insert(key, parts);
        }
        Some([&[first], &self.quantized[&key][..]].concat())
    }

    fn add(&mut self, node: Node, dtypes: &[DType]) -> Vec<Option<ValueId>> {
        let outputs: Vec<_> = dtypes
            .iter()
            .map(|&it| Some(self.graph.add_value(ValueInfo::tensor(String::new(), it))))
            .collect();
        self.nodes.push(Node { outputs: outputs.clone(), ..node });
        outputs
    }
}
