//! Checks on data that a graph cannot make while it is built, since the data is not there yet.

use std::sync::Arc;

use crate::error::{Result, ensure};
use crate::ir::{Number, Tensor};
use crate::mlx::Array;

#[derive(Clone)]
pub enum Check {
    /// Made on the caller's own input before the graph runs, so the graph needs no clamp.
    FedIndices { input: usize, bounds: Bounds },
    /// Made on a witness, a scalar that the graph computes along with its outputs.
    Witness(Judge),
}

pub type Judge = Arc<dyn Fn(Number) -> Result<()> + Send + Sync>;

#[derive(Default)]
pub struct Checks {
    /// Each with the label of its node.
    pub list: Vec<(Arc<str>, Check)>,
    /// One for each `Check::Witness`, in order.
    pub witnesses: Vec<Array>,
}

/// The indices that a dimension allows, both ends included.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub least: i64,
    pub greatest: i64,
    /// What the message calls the value.
    pub what: &'static str,
}

impl Bounds {
    /// Indices into a dimension of `length`, of which negative ones count from the end.
    pub fn indices(length: i64) -> Self {
        Self { least: -length, greatest: length - 1, what: "index" }
    }

    pub fn check(self, value: i128) -> Result<()> {
        let Self { least, greatest, what } = self;
        ensure!(
            (least.into()..=greatest.into()).contains(&value),
            "{what} {value} is out of range, expected {least} to {greatest}"
        );
        Ok(())
    }

    pub fn check_all(self, values: &Tensor<impl AsRef<[u8]>>) -> Result<()> {
        values.extremes().map_or(Ok(()), |(least, greatest)| self.check(greatest).and(self.check(least)))
    }
}
