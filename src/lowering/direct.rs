//! What a step can use only while MLX is not compiling it.

use std::any::{Any, TypeId};
use std::cell::RefCell;
use std::collections::HashMap;

use super::{CallerCaches, Context, Value};
use crate::error::Result;
use crate::ir::{DType, Tensor};
use crate::mlx::Array;

pub struct Direct<'a> {
    /// `None` while a graph is recorded for later runs.
    pub caches: Option<&'a dyn CallerCaches>,
    /// Whether the session lets MLX compile kernels.
    pub fuses: bool,
    made: RefCell<HashMap<Work, Made>>,
}

/// The type of the result, a name for the work, and its operands.
type Work = (TypeId, String, Vec<Identity>);
/// The operands are kept, so that no address comes twice.
type Made = (Box<dyn Any>, Vec<Value>);

#[derive(PartialEq, Eq, Hash)]
enum Identity {
    Host(Tensor),
    Device(usize),
}

impl<'a> Direct<'a> {
    pub fn new(caches: Option<&'a dyn CallerCaches>, fuses: bool) -> Self {
        Self { caches, fuses, made: RefCell::default() }
    }

    /// Makes a `T` once for all steps that give the same name and operands, which must determine it. Each layer
    /// of a decoder works on the mask and the positions by itself, and only a run shows that work to be the same.
    pub fn once<T: Any + Clone>(
        &self,
        name: &str,
        operands: Vec<Value>,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let identity = |operand: &Value| match operand {
            Value::Host(tensor) | Value::Both(tensor, _) => Some(Identity::Host(tensor.clone())),
            Value::Device(array) => Some(Identity::Device(array.address())),
            _ => None,
        };
        let Some(identities) = operands.iter().map(identity).collect() else { return make() };
        let work = (TypeId::of::<T>(), name.into(), identities);
        if let Some(earlier) = self.made.borrow().get(&work).and_then(|made| made.0.downcast_ref::<T>()) {
            return Ok(earlier.clone());
        }
        let result = make()?;
        self.made.borrow_mut().insert(work, (Box::new(result.clone()), operands));
        Ok(result)
    }
}

impl Context<'_> {
    /// Whether a formula is worth a kernel of its own. In a compiled graph MLX fuses it anyway.
    pub fn fuses_formulas(&self) -> bool {
        self.direct.is_some_and(|direct| direct.fuses)
    }

    /// As `Direct::once`, where the type names the work. In a compiled graph MLX merges such repeats itself.
    pub fn once<T: Any + Clone>(
        &mut self,
        arrays: Vec<Array>,
        numbers: Vec<i64>,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Some(direct) = self.direct else { return make(self) };
        let operands =
            arrays.into_iter().map(Value::from).chain([Tensor::vector(DType::I64, numbers).into()]);
        direct.once("", operands.collect(), || make(self))
    }
}
