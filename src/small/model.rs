//! Writes a partition as an ONNX model again. The messages are those parts of `onnx.proto` that it needs.

use prost::Message;

use crate::error::{Result, bail};
use crate::ir::{
    Attribute, Constant, DType, Domain, Graph, Node, Tensor, ValueId, ValueInfo, ValueType, WeightSource,
};

const IR_VERSION: i64 = 10;

#[derive(Message)]
struct ModelProto {
    #[prost(int64, tag = "1")]
    ir_version: i64,
    #[prost(message, optional, tag = "7")]
    graph: Option<GraphProto>,
    #[prost(message, repeated, tag = "8")]
    opsets: Vec<OpsetProto>,
}

#[derive(Message)]
struct OpsetProto {
    #[prost(string, tag = "1")]
    domain: String,
    #[prost(int64, tag = "2")]
    version: i64,
}

#[derive(Message)]
struct GraphProto {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<NodeProto>,
    #[prost(string, tag = "2")]
    name: String,
    #[prost(message, repeated, tag = "5")]
    initializers: Vec<TensorProto>,
    #[prost(message, repeated, tag = "11")]
    inputs: Vec<ValueProto>,
    #[prost(message, repeated, tag = "12")]
    outputs: Vec<ValueProto>,
}

#[derive(Message)]
struct NodeProto {
    #[prost(string, repeated, tag = "1")]
    inputs: Vec<String>,
    #[prost(string, repeated, tag = "2")]
    outputs: Vec<String>,
    #[prost(string, tag = "4")]
    op: String,
    #[prost(message, repeated, tag = "5")]
    attributes: Vec<AttributeProto>,
    #[prost(string, tag = "7")]
    domain: String,
}

#[derive(Message)]
struct AttributeProto {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(float, optional, tag = "2")]
    float: Option<f32>,
    #[prost(int64, optional, tag = "3")]
    int: Option<i64>,
    #[prost(string, optional, tag = "4")]
    string: Option<String>,
    #[prost(message, optional, tag = "5")]
    tensor: Option<TensorProto>,
    #[prost(message, optional, tag = "6")]
    graph: Option<GraphProto>,
    #[prost(float, repeated, tag = "7")]
    floats: Vec<f32>,
    #[prost(int64, repeated, tag = "8")]
    ints: Vec<i64>,
    #[prost(string, repeated, tag = "9")]
    strings: Vec<String>,
    #[prost(int32, tag = "20")]
    kind: i32,
}

#[derive(Message)]
struct TensorProto {
    #[prost(int64, repeated, tag = "1")]
    dims: Vec<i64>,
    #[prost(int32, tag = "2")]
    dtype: i32,
    #[prost(string, tag = "8")]
    name: String,
    #[prost(bytes, optional, tag = "9")]
    bytes: Option<Vec<u8>>,
}

#[derive(Message)]
struct ValueProto {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, optional, tag = "2")]
    ty: Option<TypeProto>,
}

#[derive(Message)]
struct TypeProto {
    #[prost(message, optional, tag = "1")]
    tensor: Option<TensorTypeProto>,
    #[prost(message, optional, boxed, tag = "4")]
    sequence: Option<Box<SequenceTypeProto>>,
}

#[derive(Message)]
struct SequenceTypeProto {
    #[prost(message, optional, tag = "1")]
    element: Option<TypeProto>,
}

#[derive(Message)]
struct TensorTypeProto {
    #[prost(int32, tag = "1")]
    dtype: i32,
    #[prost(message, optional, tag = "2")]
    shape: Option<ShapeProto>,
}

#[derive(Message)]
struct ShapeProto {
    #[prost(message, repeated, tag = "1")]
    dims: Vec<DimensionProto>,
}

#[derive(Message)]
struct DimensionProto {
    #[prost(int64, optional, tag = "1")]
    size: Option<i64>,
}

/// The graph must be as ONNX Runtime gave it, before any fusion.
pub fn write(graph: &Graph, weights: &dyn WeightSource, opsets: Vec<(String, i64)>) -> Result<Vec<u8>> {
    let graph = Some(graph_of(graph, &Graph::default(), 0, weights)?);
    let opsets = opsets.into_iter().map(|(domain, version)| OpsetProto { domain, version }).collect();
    Ok(ModelProto { ir_version: IR_VERSION, graph, opsets }.encode_to_vec())
}

/// A body has its node's captures as its last inputs, and copies of the outer constants that it reads.
fn graph_of(graph: &Graph, outer: &Graph, captures: usize, weights: &dyn WeightSource) -> Result<GraphProto> {
    let is_outer = |it: &ValueInfo| {
        outer.values.iter().any(|there| there.name == it.name && there.constant == it.constant)
    };
    let initializer = |info: &ValueInfo| match info.constant.as_ref().filter(|_| !is_outer(info))? {
        Constant::Small(tensor) => Some(Ok(tensor_of(&info.name, info.dtype()?, tensor))),
        Constant::Weight(id) => {
            info.dtype().map(|dtype| Ok(tensor_of(&info.name, dtype, &weights.weight(*id)?)))
        }
    };
    let values = |ids: &[ValueId]| ids.iter().map(|&id| value_of(&graph.values[id])).collect();
    Ok(GraphProto {
        nodes: graph.nodes.iter().map(|node| node_of(node, graph, weights)).collect::<Result<_>>()?,
        name: "partition".into(),
        initializers: graph.values.iter().filter_map(initializer).collect::<Result<_>>()?,
        inputs: values(&graph.inputs[..graph.inputs.len() - captures]),
        outputs: values(&graph.outputs),
    })
}

fn node_of(node: &Node, graph: &Graph, weights: &dyn WeightSource) -> Result<NodeProto> {
    let names = |ids: &[Option<ValueId>]| {
        ids.iter().map(|id| id.map_or(String::new(), |id| graph.values[id].name.clone())).collect()
    };
    let attribute = |(name, value): &(String, Attribute)| {
        let of_kind = |kind| AttributeProto { name: name.clone(), kind, ..Default::default() };
        Ok(match value.clone() {
            Attribute::Float(it) => AttributeProto { float: Some(it), ..of_kind(1) },
            Attribute::Int(it) => AttributeProto { int: Some(it), ..of_kind(2) },
            Attribute::String(it) => AttributeProto { string: Some(it), ..of_kind(3) },
            Attribute::Tensor(it) => {
                AttributeProto { tensor: Some(tensor_of("", it.dtype(), &it)), ..of_kind(4) }
            }
            Attribute::Graph(body) => AttributeProto {
                graph: Some(graph_of(&body, graph, node.captures.len(), weights)?),
                ..of_kind(5)
            },
            Attribute::Floats(floats) => AttributeProto { floats, ..of_kind(6) },
            Attribute::Ints(ints) => AttributeProto { ints, ..of_kind(7) },
            Attribute::Strings(strings) => AttributeProto { strings, ..of_kind(8) },
            Attribute::Unsupported => bail!("the attribute {name} cannot be copied"),
        })
    };
    let domain = match node.domain {
        Domain::Onnx => "",
        Domain::Microsoft => "com.microsoft",
        _ => bail!("the CPU provider has no kernel for {}", node.op),
    };
    Ok(NodeProto {
        inputs: names(&node.inputs),
        outputs: names(&node.outputs),
        op: node.op.clone(),
        attributes: node.attributes.iter().map(attribute).collect::<Result<_>>()?,
        domain: domain.into(),
    })
}

/// `dtype` is the declared type, since a tensor has 4-bit elements as bytes.
fn tensor_of(name: &str, dtype: DType, tensor: &Tensor<impl AsRef<[u8]>>) -> TensorProto {
    let bytes = tensor.bytes();
    let bytes = if dtype.bits() == 4 { crate::ir::pack_nibbles(bytes) } else { bytes.into() };
    TensorProto { dims: tensor.shape().into(), dtype: dtype as i32, name: name.into(), bytes: Some(bytes) }
}

fn value_of(info: &ValueInfo) -> ValueProto {
    let dims =
        |dims: &Vec<_>| ShapeProto { dims: dims.iter().map(|&size| DimensionProto { size }).collect() };
    let tensor = |dtype| TypeProto {
        tensor: Some(TensorTypeProto { dtype: dtype as i32, shape: info.shape.as_ref().map(dims) }),
        sequence: None,
    };
    let ty = match info.ty {
        ValueType::Tensor(dtype) => Some(tensor(dtype)),
        ValueType::Sequence(dtype) => Some(TypeProto {
            tensor: None,
            sequence: Some(SequenceTypeProto { element: Some(tensor(dtype)) }.into()),
        }),
        ValueType::Unsupported(_) => None,
    };
    ValueProto { name: info.name.clone(), ty }
}
