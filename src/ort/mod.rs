//! Safe access to what ONNX Runtime hands us.
//!
//! A process can hold two copies of ONNX Runtime, each with its own table of functions, so every wrapper
//! carries the [`Api`] that it came with.

mod api;
mod attribute;
mod context;
mod graph;
mod kernel;
mod logger;
mod nested;
mod stopping;
mod value;

#[allow(
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    dead_code,
    clippy::all,
    clippy::restriction
)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/ort_sys.rs"));
}

pub(crate) use api::call;
pub use api::{Api, Version, c_string};
pub use context::{ContextNode, Mapped, PAYLOAD};
pub use graph::{GraphCopy, GraphRef, NodeRef};
pub use kernel::KernelContext;
pub use logger::Logger;
pub use nested::Nested;
pub use stopping::{Runs, Watch};
