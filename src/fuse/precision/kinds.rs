//! Sorts ops by what half precision does to them.

use crate::ir::{Domain, Node};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Sums in float32 whatever its type, and gains by reading half as many bytes.
    Product,
    /// The same, with queries, keys and values as its first inputs.
    Attention,
    /// One kernel that computes in float32 inside.
    RowWise,
    /// Reads rows of a table.
    Lookup,
    /// Exact in any type.
    Move,
    /// Reads only a shape.
    Measure,
    /// Its types are part of its meaning, or of a cache in the caller's memory.
    Typed,
    Other,
}

pub fn kind(node: &Node) -> Kind {
    match &*node.op {
        "Attention" if node.domain == Domain::Microsoft => Kind::Product,
        "MatMul" | "Linear" | "Gemm" | "FusedMatMul" | "FusedGemm" | "Einsum" | "Conv" | "ConvTranspose"
        | "FusedConv" | "MoE" | "QMoE" | "MatMulNBits" | "MatMulBnb4" | "QuantizedLinear"
        | "LoadedProduct" => Kind::Product,
        "Attention" | "MultiHeadAttention" | "SpelledAttention" => Kind::Attention,
        "LayerNormalization"
        | "RMSNormalization"
        | "SimplifiedLayerNormalization"
        | "SpelledNorm"
        | "RotaryEmbedding"
        | "SpelledRotary" => Kind::RowWise,
        "Gather" | "GatherBlockQuantized" | "EmbedLayerNormalization" => Kind::Lookup,
        "Reshape" | "Transpose" | "Flatten" | "Squeeze" | "Unsqueeze" | "Identity" | "Split" | "Slice"
        | "Expand" | "Tile" | "Concat" | "Pad" | "Rows" | "GatherElements" | "GatherND" | "DepthToSpace"
        | "SpaceToDepth" | "TensorScatter" => Kind::Move,
        "ScatterND" | "ScatterElements" if only_replaces(node) => Kind::Move,
        "Shape" | "Size" => Kind::Measure,
        "GroupQueryAttention" | "BitCast" | "IsInf" => Kind::Typed,
        _ if node.domain == Domain::Own || node.bodies().next().is_some() => Kind::Typed,
        _ => Kind::Other,
    }
}

fn only_replaces(scatter: &Node) -> bool {
    scatter.string("reduction").is_none_or(|it| it == "none")
}

/// Whether its results hold elements of its inputs, unchanged.
pub fn moves(node: &Node) -> bool {
    kind(node) == Kind::Move || node.is("Gather")
}

/// Its place among the inputs and among the outputs.
pub const STATE: (usize, usize) = (3, 1);

/// Such an op converts its state as it reads and writes it, so that keeps its type.
pub fn has_a_state(node: &Node) -> bool {
    matches!(&*node.op, "LinearAttention" | "CausalConvWithState")
}
