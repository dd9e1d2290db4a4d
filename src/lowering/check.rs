//! Checks on data that a graph cannot make while it is built, since the data is not there yet.

use std::sync::Arc;

use crate::error::{Result, ensure};
use crate::ir::Tensor;
use crate::mlx::Array;

#[derive(Clone)]
pub enum Check {
    /// Made on the caller's own input before the graph runs, so the graph needs no clamp.
    FedIndices { input: usize, length: i64 },
    /// Made on a witness, a scalar that the graph computes along with its outputs.
    Witness(Arc<dyn Fn(i128) -> Result<()> + Send + Sync>),
}

#[derive(Default)]
pub struct Checks {
    /// Each with the label of its node.
    pub list: Vec<(Arc<str>, Check)>,
    /// One for each `Check::Witness`, in order.
    pub witnesses: Vec<Array>,
}

impl Check {
    pub fn index(index: i128, length: i64) -> Result<()> {
        let valid = (-i128::from(length)..length.into()).contains(&index);
        ensure!(
            valid,
            "index {index} is out of range for a dimension of {length}, expected {} to {}",
            -length,
            length - 1
        );
        Ok(())
    }

    pub fn indices(indices: &Tensor<impl AsRef<[u8]>>, length: i64) -> Result<()> {
        indices.numbers().try_for_each(|index| Self::index(index.int(), length))
    }
}
