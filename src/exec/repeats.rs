//! Finds a decoder's steps that repeat an earlier one in the same run, as each layer's work on the mask does.
//!
//! The model's nodes differ, because each layer measures the cache for itself. Only a run shows them equal.

use std::collections::HashMap;

use crate::ir::Tensor;
use crate::lowering::Value;

use crate::plan::Step;

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Host(Tensor),
    /// The builder keeps every operand alive, so no address comes twice.
    Device(usize),
}

#[derive(PartialEq, Eq, Hash)]
pub struct Call<'a>(&'a str, Vec<Identity>);

/// The results of each call so far.
pub type Repeats<'a> = HashMap<Call<'a>, Vec<Value>>;

impl<'a> Call<'a> {
    /// `None` unless the step is likely to repeat.
    pub fn of(step: &'a Step, operands: &[Value]) -> Option<Self> {
        let identity = |operand: &Value| match operand {
            Value::Host(tensor) | Value::Both(tensor, _) => Some(Identity::Host(tensor.clone())),
            Value::Device(array) => Some(Identity::Device(array.address())),
            _ => None,
        };
        step.may_repeat
            .then(|| Some(Self(&step.recipe, operands.iter().map(identity).collect::<Option<_>>()?)))?
    }
}
