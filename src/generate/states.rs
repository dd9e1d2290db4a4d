//! A batch's recurrent states. Unlike caches they keep their size, and each step replaces them.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::caches::Move;
use crate::error::Result;
use crate::ir::{DType, shape};
use crate::lowering::Value;
use crate::mlx::Array;

pub struct StateLayout {
    pub input: usize,
    pub output: usize,
    pub form: StateForm,
}

#[derive(Clone, Deserialize)]
pub struct StateForm {
    #[serde(deserialize_with = "crate::requests::objects::dtype")]
    dtype: DType,
    /// For one sequence.
    dims: Vec<i64>,
}

impl StateForm {
    fn shape(&self, sequences: usize) -> Vec<i64> {
        [&[sequences as i64], &self.dims[..]].concat()
    }
}

/// By input.
#[derive(Clone, Default)]
pub struct States(BTreeMap<usize, Array>);

impl States {
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.0.values()
    }

    /// A step's input, for sequences that hold so many tokens.
    pub fn past(&mut self, StateLayout { input, form, .. }: &StateLayout, held: &[i64]) -> Result<Value> {
        let kept = self.0.remove(input).filter(|_| held.iter().any(|&tokens| tokens > 0));
        kept.map_or_else(|| Array::zeros(&form.shape(held.len()), form.dtype), Ok).map(Value::from)
    }

    /// Takes a step's output.
    pub fn keep(
        &mut self,
        layout: &StateLayout,
        sequences: usize,
        present: &Value,
        name: &str,
    ) -> Result<()> {
        shape::expect(&present.shape(), &layout.form.shape(sequences), &format!("the output \"{name}\""))?;
        self.0.insert(layout.input, present.to_array()?);
        Ok(())
    }

    pub fn joined(sources: &[(Self, Move)]) -> Result<Self> {
        let of_all = |&input: &usize| {
            let parts = sources.iter().map(|(states, it)| states.0[&input].narrow(0, it.sequence, 1));
            Ok((input, Array::concat(&parts.collect::<Result<Vec<_>>>()?, 0)?))
        };
        sources.iter().take(1).flat_map(|it| it.0.0.keys()).map(of_all).collect::<Result<_>>().map(Self)
    }
}
