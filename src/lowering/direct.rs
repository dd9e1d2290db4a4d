//! What a step can use only while MLX is not compiling it.

use std::any::Any;
use std::cell::RefCell;

use super::{CallerCaches, Context};
use crate::error::Result;
use crate::mlx::Array;

pub struct Direct<'a> {
    /// `None` while a graph is recorded for later runs.
    pub caches: Option<&'a dyn CallerCaches>,
    /// Whether the session lets MLX compile kernels.
    pub fuses: bool,
    shared: RefCell<Vec<Shared>>,
}

struct Shared {
    arrays: Vec<Array>,
    numbers: Vec<i64>,
    result: Box<dyn Any>,
}

impl<'a> Direct<'a> {
    pub fn new(caches: Option<&'a dyn CallerCaches>, fuses: bool) -> Self {
        Self { caches, fuses, shared: RefCell::default() }
    }
}

impl Context<'_> {
    /// Whether a formula is worth a kernel of its own. In a compiled graph MLX fuses it anyway.
    pub fn fuses_formulas(&self) -> bool {
        self.direct.is_some_and(|direct| direct.fuses)
    }

    /// Makes a `T` once for all steps that give the same arrays and numbers, which must determine it.
    /// In a compiled graph MLX merges such repeats itself.
    pub fn once<T: Any + Clone>(
        &mut self,
        arrays: Vec<Array>,
        numbers: Vec<i64>,
        make: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<T> {
        let Some(direct) = self.direct else { return make(self) };
        let same_arrays = |it: &Shared| {
            it.arrays.len() == arrays.len() && it.arrays.iter().zip(&arrays).all(|(a, b)| a.is_same(b))
        };
        let earlier = |it: &Shared| {
            it.result.downcast_ref::<T>().filter(|_| it.numbers == numbers && same_arrays(it)).cloned()
        };
        if let Some(result) = direct.shared.borrow().iter().find_map(earlier) {
            return Ok(result);
        }
        let result = make(self)?;
        direct.shared.borrow_mut().push(Shared { arrays, numbers, result: Box::new(result.clone()) });
        Ok(result)
    }
}
