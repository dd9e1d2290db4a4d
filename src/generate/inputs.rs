//! The inputs of one call, wherever each comes from.

use std::collections::HashMap;
use std::sync::Arc;

use serde::Deserialize;

use super::caches::Caches;
use super::sampling::Chosen;
use crate::error::{Error, Result, ensure};
use crate::exec::Feed;
use crate::ir::{DType, Tensor};
use crate::lowering::{Bounds, CallerCache, CallerCaches, Growth, Value};
use crate::mlx::Array;
use crate::requests::{Sent, objects};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    Tensor(Sent),
    Held(#[serde(deserialize_with = "objects::array")] Array),
    /// The tokens of the step that still runs, in this type.
    Chosen(#[serde(deserialize_with = "objects::dtype")] DType),
    /// From the rank before.
    #[serde(skip)]
    Received(Tensor),
}

pub type Inputs = HashMap<String, Input>;

impl Input {
    /// Only on the MLX thread.
    pub fn value(&self, data: &[u8], chosen: Option<&Chosen>) -> Result<Value> {
        match (self, chosen) {
            (Self::Tensor(sent), _) => sent.read(data).map(Value::from),
            (Self::Received(tensor), _) => Ok(tensor.clone().into()),
            (Self::Held(array), _) => Ok(array.clone().into()),
            (&Self::Chosen(dtype), Some(chosen)) => chosen.tokens.cast(dtype).map(Value::from),
            (Self::Chosen(_), None) => Err(Error::Internal("no step is running".into())),
        }
    }
}

pub struct Given<'a> {
    /// For each of the partition's inputs, its name.
    pub names: &'a [String],
    pub inputs: &'a Inputs,
    pub data: &'a [u8],
    pub chosen: Option<&'a Chosen>,
    pub caches: &'a Caches,
    /// The rows that each sequence has in them.
    pub held: &'a [i64],
}

impl Given<'_> {
    pub fn input(&self, position: usize) -> Result<&Input> {
        let name = &self.names[position];
        self.inputs.get(name).ok_or_else(|| Error::Internal(format!("the input \"{name}\" was not given")))
    }
}

impl Feed for Given<'_> {
    fn check_indices(&self, input: usize, bounds: Bounds, label: &Arc<str>) -> Result<()> {
        let input = self.input(input)?;
        // Reading such tokens would wait for their step.
        let all_fit = |chosen: &Chosen| bounds.least <= 0 && bounds.greatest >= chosen.vocabulary - 1;
        if matches!(input, Input::Chosen(_)) && self.chosen.is_some_and(all_fit) {
            return Ok(());
        }
        let value = input.value(self.data, self.chosen)?;
        let indices = value.host().cloned().map_or_else(|| value.to_array()?.to_host(), Ok)?;
        bounds.check_all(&indices).map_err(|error| error.at(label))
    }
}

impl CallerCaches for Given<'_> {
    fn extend(&self, pasts: [&CallerCache; 2], new: &Array, growth: &Growth) -> Result<Array> {
        // A model that wants its batch padded on the left counts the padding.
        let counted = &growth.held[..growth.held.len() / 2];
        ensure!(
            counted == self.held,
            "the model counts {counted:?} earlier tokens, expected {:?}",
            self.held
        );
        self.caches.extend(pasts[0], new, growth)
    }
}
