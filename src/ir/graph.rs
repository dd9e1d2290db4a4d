//! Graphs, nodes and values. Their serialized form is stored by users, in `context/format.rs`.

use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{DType, Tensor, TensorView};
use crate::error::Result;

/// An index into `Graph::values`.
pub type ValueId = usize;
/// Names a large constant, which stays in ONNX Runtime's memory until the plan loads it.
pub type WeightId = usize;

pub trait WeightSource {
    fn count(&self) -> usize;
    fn weight(&self, id: WeightId) -> Result<TensorView<'_>>;
    fn byte_size(&self, id: WeightId) -> Result<usize> {
        Ok(self.weight(id)?.bytes().len())
    }
    /// The file and the offset, for one that lies outside the model.
    fn place_on_disk(&self, _: WeightId) -> Result<Option<(PathBuf, u64)>> {
        Ok(None)
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Graph {
    pub values: Vec<ValueInfo>,
    /// In topological order.
    pub nodes: Vec<Node>,
    /// For a body: its own inputs, then its node's captures.
    pub inputs: Vec<ValueId>,
    pub outputs: Vec<ValueId>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ValueInfo {
    pub name: String,
    pub ty: ValueType,
    /// `None` for an unknown rank, and for each unknown dimension.
    pub shape: Option<Vec<Option<i64>>>,
    pub constant: Option<Constant>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ValueType {
    Tensor(DType),
    Sequence(DType),
    #[serde(skip)]
    Unsupported(Words),
}

/// What a decline calls a type.
type Words = &'static str;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Constant {
    Small(Tensor),
    Weight(WeightId),
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Domain {
    Onnx,
    Microsoft,
    /// `ort_mlx`, whose functions models carry.
    Own,
    /// Ops that only our own fusions make. No model can name it.
    Fused,
    Other(String),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub domain: Domain,
    pub op: String,
    /// The opset in which this form of the op first appeared.
    pub version: i32,
    /// `None` where an optional one is omitted.
    pub inputs: Vec<Option<ValueId>>,
    pub outputs: Vec<Option<ValueId>>,
    /// The outer values, other than constants, that the node's bodies read.
    pub captures: Vec<ValueId>,
    pub attributes: Vec<(String, Attribute)>,
    /// It works in float16 for speed alone, and in float32 when a run is repeated after an overflow.
    #[serde(skip)]
    pub provisional: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Attribute {
    Int(i64),
    Ints(Vec<i64>),
    Float(f32),
    Floats(Vec<f32>),
    String(String),
    Strings(Vec<String>),
    Tensor(Tensor),
    Graph(Arc<Graph>),
    Unsupported,
}

impl Graph {
    pub fn add_value(&mut self, info: ValueInfo) -> ValueId {
        self.values.push(info);
        self.values.len() - 1
    }

    pub fn add_constant(&mut self, tensor: Tensor) -> ValueId {
        let info = ValueInfo::tensor(String::new(), tensor.dtype());
        self.add_value(ValueInfo { constant: Some(Constant::Small(tensor)), ..info })
    }

    /// For each value, the index of the node that makes it.
    pub fn producers(&self) -> Vec<Option<usize>> {
        let mut producers = vec![None; self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.results().for_each(|value| producers[value] = Some(index));
        }
        producers
    }

    /// For each value, the indices of the nodes that read it.
    pub fn consumers(&self) -> Vec<Vec<usize>> {
        let mut consumers = vec![Vec::new(); self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            node.reads().for_each(|value| consumers[value].push(index));
        }
        consumers
    }

    /// How messages name a node.
    pub fn label(&self, node: &Node) -> String {
        match node.results().next() {
            Some(output) if node.name.is_empty() => {
                format!("{} (output \"{}\")", node.op, self.values[output].name)
            }
            _ => format!("{} \"{}\"", node.op, node.name),
        }
    }
}

impl ValueInfo {
    /// A tensor about which only the element type is known.
    pub fn tensor(name: String, dtype: DType) -> Self {
        Self { name, ty: ValueType::Tensor(dtype), shape: None, constant: None }
    }

    pub fn dtype(&self) -> Option<DType> {
        match self.ty {
            ValueType::Tensor(dtype) | ValueType::Sequence(dtype) => Some(dtype),
            ValueType::Unsupported(_) => None,
        }
    }

    pub fn rank(&self) -> Option<usize> {
        self.shape.as_ref().map(Vec::len)
    }

    /// The shape, if every dimension is known.
    pub fn fixed_shape(&self) -> Option<Vec<i64>> {
        self.shape.as_ref()?.iter().copied().collect()
    }

    pub fn small_constant(&self) -> Option<&Tensor> {
        match &self.constant {
            Some(Constant::Small(tensor)) => Some(tensor),
            _ => None,
        }
    }
}

impl Node {
    pub fn is(&self, op: &str) -> bool {
        self.op == op && matches!(self.domain, Domain::Onnx | Domain::Fused)
    }

    pub fn input(&self, index: usize) -> Option<ValueId> {
        self.inputs.get(index).copied().flatten()
    }

    pub fn output(&self, index: usize) -> Option<ValueId> {
        self.outputs.get(index).copied().flatten()
    }

    pub fn reads(&self) -> impl Iterator<Item = ValueId> {
        self.inputs.iter().flatten().chain(&self.captures).copied()
    }

    pub fn results(&self) -> impl Iterator<Item = ValueId> {
        self.outputs.iter().flatten().copied()
    }

    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn int(&self, name: &str) -> Option<i64> {
        match self.attribute(name)? {
            Attribute::Int(value) => Some(*value),
            _ => None,
        }
    }

    pub fn float(&self, name: &str) -> Option<f32> {
        match self.attribute(name)? {
            Attribute::Float(value) => Some(*value),
            _ => None,
        }
    }

    pub fn string(&self, name: &str) -> Option<&str> {
        match self.attribute(name)? {
            Attribute::String(value) => Some(value),
            _ => None,
        }
    }

    /// Equal for nodes that compute the same function of their inputs, bodies aside.
    pub fn recipe(&self) -> String {
        let mut attributes: Vec<_> =
            self.attributes.iter().filter(|it| !matches!(it.1, Attribute::Graph(_))).collect();
        attributes.sort_by_key(|attribute| &attribute.0);
        let present = |values: &[Option<ValueId>]| values.iter().map(Option::is_some).collect::<Vec<_>>();
        let Self { domain, op, version, inputs, outputs, .. } = self;
        format!("{domain:?} {op} {version} {attributes:?} {:?} {:?}", present(inputs), present(outputs))
    }

    pub fn bodies(&self) -> impl Iterator<Item = &Graph> {
        self.attributes.iter().filter_map(|(_, value)| match value {
            Attribute::Graph(body) => Some(&**body),
            _ => None,
        })
    }
}
