//! Has MLX trace a graph, simplify it and fuse its elementwise operations.

use std::ffi::{c_int, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::call::{ArrayList, check};
use super::thread::on_thread;
use super::{Array, device, sys};
use crate::error::{Error, Result, catch_panic};
use crate::ir::DType;

/// One entry in MLX's compile cache, which never evicts anything by itself.
pub(super) struct Compiled {
    id: usize,
    /// One graph serves all shapes of the same ranks.
    shapeless: bool,
}

/// Elementwise operations as one kernel, for steps that are outside any compiled graph.
pub struct Formula<const N: usize> {
    formula: fn(&[Array; N]) -> Result<Array>,
    compiled: LazyLock<Compiled>,
}

impl<const N: usize> Formula<N> {
    /// `formula` must not read a shape. A number that `Array::scalar` does not paste must be an operand, since
    /// MLX cannot trace a bit cast without shapes.
    pub const fn new(formula: fn(&[Array; N]) -> Result<Array>) -> Self {
        Self { formula, compiled: LazyLock::new(|| Compiled { id: next_id(), shapeless: true }) }
    }

    pub fn apply(&self, inputs: [Array; N], fuse: bool) -> Result<Array> {
        if !fuse || inputs.iter().any(|input| input.is_empty() || input.dtype() == DType::F64) {
            return (self.formula)(&inputs);
        }
        let mut trace =
            |inputs: Vec<Array>| Ok(vec![(self.formula)(&std::array::from_fn(|at| inputs[at].clone()))?]);
        Ok(self.compiled.call(&ArrayList::new(&inputs), true, &mut trace)?.to_vec()?.remove(0))
    }
}

fn next_id() -> usize {
    static NEXT_ID: AtomicUsize = AtomicUsize::new(1);
    NEXT_ID.fetch_add(1, Ordering::Relaxed)
}

/// What the C callback needs, for the length of one call.
struct Tracer<'a> {
    trace: &'a mut dyn FnMut(Vec<Array>) -> Result<Vec<Array>>,
    error: Option<Error>,
}

struct Closure(sys::mlx_closure);

impl Compiled {
    pub fn new() -> Self {
        Self { id: next_id(), shapeless: false }
    }

    /// Returns the lazy outputs for `inputs`. The first call gets the graph from `trace`, which must not
    /// evaluate anything; later ones replay it.
    pub fn call(
        &self,
        inputs: &ArrayList,
        fuse: bool,
        trace: &mut dyn FnMut(Vec<Array>) -> Result<Vec<Array>>,
    ) -> Result<ArrayList> {
        device::selected()?;
        let mode = if fuse { sys::MLX_COMPILE_MODE_ENABLED } else { sys::MLX_COMPILE_MODE_NO_FUSE };
        let mut tracer = Tracer { trace, error: None };
        let mut outputs = ArrayList::unset();
        // SAFETY: both closures are freed at the end of this block, while `tracer` lives. MLX's cache keeps
        // the traced graph under the id, and not the function.
        let status = unsafe {
            check(sys::mlx_set_compile_mode(mode))?;
            let plain =
                Closure(sys::mlx_closure_new_func_payload(Some(call_tracer), (&raw mut tracer).cast(), None));
            let mut compiled = Closure(sys::mlx_closure::default());
            check(sys::mlx_detail_compile(
                &mut compiled.0,
                plain.0,
                self.id,
                self.shapeless,
                std::ptr::null(),
                0,
            ))?;
            sys::mlx_closure_apply(&mut outputs.0, compiled.0, inputs.0)
        };
        tracer.error.map_or(check(status), Err)?;
        Ok(outputs)
    }
}

unsafe extern "C" fn call_tracer(
    outputs: *mut sys::mlx_vector_array,
    inputs: sys::mlx_vector_array,
    payload: *mut c_void,
) -> c_int {
    // SAFETY: the payload is the tracer of the `call` that is running further up this stack.
    let tracer = unsafe { &mut *payload.cast::<Tracer>() };
    // SAFETY: mlx-c passes a live input list and a live output handle.
    let result = catch_panic(|| unsafe {
        let list = ArrayList::new(&(tracer.trace)(ArrayList::read(inputs)?)?);
        check(sys::mlx_vector_array_set(outputs, list.0))
    });
    tracer.error = result.err();
    tracer.error.is_some().into()
}

impl Drop for Closure {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner, and freeing an unset handle does nothing.
        unsafe { sys::mlx_closure_free(self.0) };
    }
}

impl Drop for Compiled {
    fn drop(&mut self) {
        let id = self.id;
        // A failure only leaves the entry in the cache.
        let _ = on_thread(move || {
            let mut cache = sys::mlx_compile_cache::default();
            // SAFETY: mlx-c fills the unset handle, which is freed once.
            unsafe {
                check(sys::mlx_detail_compile_cache(&mut cache))?;
                let status = sys::mlx_detail_compile_erase(cache, id);
                sys::mlx_compile_cache_free(cache);
                check(status)
            }
        });
    }
}
