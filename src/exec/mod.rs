//! Loads a plan's constants, and calls it: values in, lazy values and their checks out.
//!
//! A call goes stage by stage on the caller's thread, which hands the MLX thread one at a time, so that
//! sessions take turns.

mod call;
mod constants;
mod control;
mod head_start;
mod load;
mod partition;
mod pending;
mod stage;
mod stretch;
mod survey;
mod trace;
mod whole;

use std::sync::Arc;

pub use call::{Call, Ending, Feed, MayGoOn, Precautions, make_readable};
pub use partition::Partition;
pub use pending::Pending;
pub use survey::Survey;
pub use whole::Caller;

use crate::error::Error;
use crate::log::Log;
use crate::memory::Account;
use crate::mlx::{self, Device, Precomputed};
use crate::options::Compile;
use crate::plan::{Plan, Slot};
use crate::replay::History;

#[derive(Clone)]
pub struct Settings {
    pub device: Device,
    pub wait: mlx::Wait,
    pub compile: Compile,
    pub account: Arc<Account>,
    pub precomputed: Arc<Precomputed>,
    pub log: Arc<dyn Log>,
}

impl Settings {
    /// MLX's CPU fusion starts a C++ compiler for each kernel, so the CPU fuses only when asked to.
    fn fuses(&self) -> bool {
        self.device == Device::Gpu || self.compile == Compile::Always
    }
}

/// The plan of a partition or of a body, ready to be called.
struct Program {
    plan: Plan,
    settings: Settings,
    /// Where its slots begin among the partition's constants.
    first_constant: usize,
    /// By stage and stretch, for each value of `Precautions::keeps_range`.
    histories: [Vec<Vec<Arc<History>>>; 2],
    /// By stage: the bodies of its control-flow step.
    bodies: Vec<Vec<Program>>,
}

fn missing(slot: Slot) -> Error {
    Error::Internal(format!("value {slot} is read before it is made"))
}
