//! An ONNX Runtime plugin execution provider that runs models through MLX.
//!
//! `docs/architecture.md` describes the stages; `ep` calls them in order.

mod context;
#[allow(unsafe_code)]
mod ep;
mod error;
mod exec;
mod fuse;
mod generate;
mod gradient;
mod ir;
mod kernels;
mod log;
mod lowering;
mod memory;
#[allow(unsafe_code)]
mod mlx;
mod ops;
mod options;
#[allow(unsafe_code)]
mod ort;
mod partition;
mod plan;
mod ranks;
mod replay;
mod report;
mod requests;
mod small;
mod tensors;
mod timeline;
