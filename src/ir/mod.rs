//! Our own copy of a graph, in plain Rust values.

mod dtype;
mod graph;
pub mod shape;
mod tensor;

pub use dtype::{DType, Types};
pub use graph::{
    Attribute, Constant, Domain, Graph, Node, ValueId, ValueInfo, ValueType, WeightId, WeightSource,
};
pub use tensor::{Number, SMALL_TENSOR, Tensor, TensorView, pack_nibbles};
