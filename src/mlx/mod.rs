//! Safe MLX, with Metal's limits enforced on every back end.
//!
//! Operations build a lazy graph and work only inside [`run`], on the one MLX thread. They never promote
//! types, and they accept empty arrays, which never reach MLX's kernels.

mod array;
mod call;
mod census;
mod compile;
mod custom;
mod device;
pub mod gradient;
mod group;
pub mod guard;
#[cfg(debug_assertions)]
mod host_run;
mod lending;
mod memory;
mod ops;
mod sharing;
mod tally;
mod tape;
mod thread;
mod wait;

#[allow(
    non_camel_case_types,
    non_snake_case,
    non_upper_case_globals,
    dead_code,
    clippy::all,
    clippy::restriction
)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/mlx_sys.rs"));
}

pub use array::{Array, WeakArray, evaluate, start};
pub use compile::Formula;
pub use custom::{Kernel, Launch, Setting, THREADS, acts_as_gpu};
pub use device::{Device, has_gpu, has_own_memory, open, recommended_memory};
pub use group::Group;
pub use lending::{Lender, Loan};
pub use memory::{
    Layout, active_memory, limit_spare_memory, limit_wired_memory, release_spare_memory, spare_memory,
    wait_for_device, with_peak,
};
pub use ops::{Chosen, Combine, Convolution, Mask, Operand, QuantizedMatrix};
pub use tally::{Tally, Work, count_elements, count_work, operations_built, tallied};
pub use tape::{Precomputed, Tape, graph_memory};
pub use thread::{Promise, require_own_process, run, run_next, run_waiting};
pub use wait::Wait;
