//! Narrows float32 weights, and the products that read them, to half precision.
//!
//! What lies between products stays in float32. So does a product of two computed values, which may be of
//! positions or angles that half precision would ruin, unless it is attention.

use std::collections::{HashMap, HashSet};

use super::Report;
use crate::error::Result;
use crate::ir::{
    Attribute, Constant, DType, Domain, Graph, Node, Tensor, ValueId, ValueInfo, ValueType, WeightSource,
};
use crate::ops;

/// Narrowed when they read a weight.
const WEIGHTED: &[&str] = &[
    "MatMul",
    "Linear",
    "Gemm",
    "FusedMatMul",
    "Einsum",
    "Conv",
    "ConvTranspose",
    "FusedConv",
    "Attention",
    "MoE",
    "QMoE",
    "MatMulNBits",
    "Gather",
    "GatherBlockQuantized",
    "EmbedLayerNormalization",
];
/// Narrowed when their values, input 2, already are. A cache of float32 is thus never converted.
const ATTENTION: &[&str] = &["Attention", "MultiHeadAttention", "SpelledAttention"];
/// Exact in any type, so they follow their first input.
const MOVES: &[&str] = &[
    "Reshape",
    "Transpose",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Split",
    "Slice",
    "Expand",
    "Relu",
    "MaxPool",
];

struct Narrowing<'a> {
    graph: &'a mut Graph,
    to: DType,
    nodes: Vec<Node>,
    /// Each float32 value's twin in half precision, where one exists.
    twins: HashMap<ValueId, ValueId>,
    /// The values that are exactly their twins.
    widened: HashSet<ValueId>,
    weights: HashSet<ValueId>,
    too_large: HashSet<ValueId>,
}

pub fn narrow(graph: &mut Graph, to: DType, source: &dyn WeightSource, report: &mut Report) -> Result<()> {
    let (mut weights, mut too_large) = (HashSet::new(), HashSet::new());
    for (value, info) in graph.values.iter().enumerate().filter(|it| it.1.dtype() == Some(DType::F32)) {
        match &info.constant {
            Some(Constant::Weight(id)) if fits(&source.weight(*id)?, to) => weights.insert(value),
            Some(Constant::Small(tensor)) if fits(tensor, to) => continue,
            Some(_) => too_large.insert(value),
            None => continue,
        };
    }
    let nodes = std::mem::take(&mut graph.nodes);
    let mut narrowing = Narrowing {
        graph,
        to,
        nodes: Vec::new(),
        twins: HashMap::new(),
        widened: HashSet::new(),
        weights,
        too_large,
    };
    for node in nodes {
        narrowing.follow_constants(&node);
        if !(narrowing.wants(&node) && narrowing.try_narrow(&node)) {
            narrowing.nodes.push(node);
        } else if !MOVES.contains(&&*node.op) {
            *report.applied.entry("narrowed node").or_default() += 1;
        }
    }
    graph.nodes = narrowing.nodes;
    Ok(())
}

/// Whether every finite element of a float32 tensor stays finite.
fn fits(tensor: &Tensor<impl AsRef<[u8]>>, to: DType) -> bool {
    let greatest = if to == DType::F16 { half::f16::MAX.to_f32() } else { half::bf16::MAX.to_f32() };
    let magnitudes = tensor.bytes().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).abs());
    magnitudes.fold(true, |fits, it| fits & (it <= greatest || !it.is_finite()))
}

impl Narrowing<'_> {
    fn is_wide(&self, value: ValueId) -> bool {
        self.graph.values[value].ty == ValueType::Tensor(DType::F32)
    }

    /// Merged and tied weights are weights too.
    fn follow_constants(&mut self, node: &Node) {
        if ["Concat", "Reshape", "Transpose"].iter().any(|op| node.is(op)) {
            let floats: Vec<_> = node.reads().filter(|&value| self.is_wide(value)).collect();
            if floats.iter().any(|value| self.too_large.contains(value)) {
                self.too_large.extend(node.results());
            } else if floats.iter().any(|value| self.weights.contains(value))
                && floats
                    .iter()
                    .all(|value| self.weights.contains(value) || self.graph.values[*value].constant.is_some())
            {
                self.weights.extend(node.results());
            }
        }
    }

    fn wants(&self, node: &Node) -> bool {
        let among = |ops: &[&str]| ops.contains(&&*node.op);
        let is_widened = |index| node.input(index).is_some_and(|value| self.widened.contains(&value));
        let is_weight = |value: ValueId| self.weights.contains(&value);
        let wanted = (among(WEIGHTED) && node.reads().any(is_weight))
            || (among(ATTENTION) && is_widened(2) && node.results().count() == 1)
            || (among(MOVES) && (is_widened(0) || node.results().any(is_weight)));
        wanted && !node.reads().any(|value| self.too_large.contains(&value))
    }

    /// Fails for an op that lacks the type. The casts that it leaves then are unused.
    fn try_narrow(&mut self, node: &Node) -> bool {
        let mut narrow = node.clone();
        for (index, input) in narrow.inputs.iter_mut().enumerate() {
            let stays = node.is("SpelledAttention") && ops::SPELLED_MASK_AND_FACTORS.contains(&index);
            if let Some(value) = input.as_mut().filter(|value| !stays && self.is_wide(**value)) {
                *value = self.narrowed(*value, &node.name);
            }
        }
        let wide_results: Vec<_> = node.results().filter(|&value| self.is_wide(value)).collect();
        let twins: Vec<_> = wide_results.iter().map(|&wide| (wide, self.add_twin(wide))).collect();
        for output in narrow.outputs.iter_mut().flatten() {
            *output = twins.iter().find(|it| it.0 == *output).map_or(*output, |it| it.1);
        }
        if ops::parse(self.graph, &narrow).is_err() {
            return false;
        }
        self.nodes.push(narrow);
        for (wide, twin) in twins {
            self.add_cast(twin, wide, &node.name);
            self.twins.insert(wide, twin);
            self.widened.insert(wide);
        }
        true
    }

    fn narrowed(&mut self, wide: ValueId, name: &str) -> ValueId {
        if !self.twins.contains_key(&wide) {
            let twin = self.add_twin(wide);
            self.add_cast(wide, twin, name);
            self.twins.insert(wide, twin);
        }
        self.twins[&wide]
    }

    fn add_twin(&mut self, wide: ValueId) -> ValueId {
        let info =
            ValueInfo { ty: ValueType::Tensor(self.to), constant: None, ..self.graph.values[wide].clone() };
        self.graph.add_value(info)
    }

    fn add_cast(&mut self, from: ValueId, to: ValueId, name: &str) {
        let code = self.graph.values[to].dtype().map_or(0, |dtype| dtype as i64);
        let cast = Node::new(name, Domain::Onnx, "Cast", &[Some(from)], &[("to", Attribute::Int(code))]);
        self.nodes.push(Node { outputs: vec![Some(to)], ..cast });
    }
}
