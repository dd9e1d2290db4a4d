//! Runs Metal text of our own: on Metal, and behind a header on CUDA.

use std::cell::RefCell;
use std::ffi::CString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::num::NonZeroUsize;
use std::sync::Arc;

use lru::LruCache;

use super::call::{ArrayList, check, int, ints, mlx_dtype};
use super::device::{self, Backend};
use super::{Array, Tape, guard, sys, tally};
use crate::error::{Error, Result};
use crate::ir::DType;

/// The threads in each threadgroup, as `kernels/metal/common.h` has it, unless the setting `GROUP` gives more.
pub const THREADS: i64 = 128;
/// MLX puts an input with fewer elements in another address space, and so compiles the kernel again.
const FEWEST_ELEMENTS: i64 = 8;

pub struct Kernel {
    pub name: &'static str,
    pub header: &'static str,
    pub body: &'static str,
    /// It reads its inputs' strides. Otherwise they are packed, and short ones padded.
    pub strided: bool,
}

/// A template argument. Each new set of them is compiled anew, so lengths do not belong here.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Setting {
    Type(DType),
    Int(u16),
    Bool(bool),
}

pub struct Launch<'a> {
    pub settings: &'a [(&'static str, Setting)],
    /// None may be empty or have rank 0.
    pub inputs: &'a [(&'static str, &'a Array)],
    pub outputs: &'a [(&'static str, &'a [i64], DType)],
    pub threadgroups: i64,
}

impl Launch<'_> {
    pub(super) fn threads(&self) -> i64 {
        match self.settings.iter().find(|it| it.0 == "GROUP") {
            Some(&(_, Setting::Int(threads))) => threads.into(),
            _ => THREADS,
        }
    }
}

/// All that decides a launch's primitive: the kernel, its settings, the types and shapes, and the grid.
type Signature = (&'static str, Vec<Setting>, Vec<(DType, Vec<i64>)>, i64);

const KEPT_LAUNCHES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

thread_local! {
    /// MLX writes a kernel's source anew for each call, which takes longer than a small kernel runs.
    static RECENT: RefCell<LruCache<Signature, Tape>> = RefCell::new(LruCache::new(KEPT_LAUNCHES));
}

/// In a debug build, tests can make the CPU do so.
pub fn acts_as_gpu() -> Result<bool> {
    #[cfg(debug_assertions)]
    if super::host_run::is_installed() {
        return Ok(true);
    }
    Ok(device::selected()?.backend != Backend::Cpu)
}

impl Kernel {
    pub fn launch<const N: usize>(&self, launch: &Launch) -> Result<[Array; N]> {
        launch.outputs.iter().try_for_each(|&(_, dims, dtype)| guard::tensor(dims, dtype))?;
        let padded = |&(_, input): &(&str, &Array)| match input.size() {
            size if self.strided || size >= FEWEST_ELEMENTS => Ok(input.clone()),
            size => input.flatten()?.pad_axis(0, (0, FEWEST_ELEMENTS - size), 0),
        };
        let inputs = launch.inputs.iter().map(padded).collect::<Result<Vec<_>>>()?;
        let outputs = match device::selected()?.backend {
            Backend::Metal => {
                self.recorded(launch, &inputs, |it| on_metal(self, launch, it, "#include <metal_stdlib>\n"))
            }
            Backend::Cuda => self.recorded(launch, &inputs, |it| {
                on_cuda(self, launch, it, include_str!("../../kernels/cuda/metal.h"))
            }),
            #[cfg(debug_assertions)]
            Backend::Cpu => super::host_run::launch(self, launch, &inputs),
            #[cfg(not(debug_assertions))]
            Backend::Cpu => Err(Error::Internal("the CPU runs no custom kernel".into())),
        }?;
        tally::count(|it| it.launches += 1);
        outputs.try_into().map_err(|_| Error::Internal(format!("{} made other than {N} outputs", self.name)))
    }

    fn recorded(
        &self,
        launch: &Launch,
        inputs: &[Array],
        build: impl FnOnce(&ArrayList) -> Result<ArrayList>,
    ) -> Result<Vec<Array>> {
        let outputs = launch.outputs.iter().map(|&(_, dims, dtype)| (dtype, dims.to_vec()));
        let arrays = inputs.iter().map(|it| (it.dtype(), it.shape().to_vec())).chain(outputs).collect();
        let signature =
            (self.name, launch.settings.iter().map(|it| it.1).collect(), arrays, launch.threadgroups);
        RECENT.with_borrow_mut(|recent| {
            recent.try_get_or_insert(signature, || Tape::of(inputs, &Arc::default(), build))?.replay(inputs)
        })
    }
}

fn text(text: &str) -> CString {
    CString::new(text).expect("our own text has no NUL")
}

struct Names(sys::mlx_vector_string);

impl Names {
    fn new<'a>(names: impl Iterator<Item = &'a str>) -> Self {
        let names: Vec<_> = names.map(text).collect();
        let mut pointers: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: mlx-c copies the strings. Later calls report a failure here.
        Self(unsafe { sys::mlx_vector_string_new_data(pointers.as_mut_ptr(), pointers.len()) })
    }
}

impl Drop for Names {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        unsafe { sys::mlx_vector_string_free(self.0) };
    }
}

/// mlx-c has the same calls twice. They differ in the last argument of `new`: atomic outputs or shared memory.
macro_rules! launcher {
    ($name:ident, $new:ident($last:expr), $apply:ident, $free:ident, $config:ident, $free_config:ident,
     $output:ident, $grid:ident, $group:ident, $dtype:ident, $int:ident, $bool:ident) => {
        fn $name(kernel: &Kernel, launch: &Launch, inputs: &ArrayList, prelude: &str) -> Result<ArrayList> {
            // CUDA finds compiled kernels on disk by name alone.
            let mut version = DefaultHasher::new();
            (prelude, kernel.header, kernel.body).hash(&mut version);
            let name = text(&format!("ort_mlx_{}_{:x}", kernel.name, version.finish()));
            let (header, body) = (text(&[prelude, kernel.header].concat()), text(kernel.body));
            let (input_names, output_names) = (
                Names::new(launch.inputs.iter().map(|it| it.0)),
                Names::new(launch.outputs.iter().map(|it| it.0)),
            );
            let (mut outputs, stream) = (ArrayList::unset(), device::selected()?.stream);
            // SAFETY: every argument outlives its call, mlx-c copies what it keeps and reports unset handles,
            // and the two handles made here are freed once, whatever the result.
            unsafe {
                let function = sys::$new(
                    name.as_ptr(),
                    input_names.0,
                    output_names.0,
                    body.as_ptr(),
                    header.as_ptr(),
                    !kernel.strided,
                    $last,
                );
                let config = sys::$config();
                let mut apply = || {
                    for &(_, dims, dtype) in launch.outputs {
                        check(sys::$output(config, ints(dims)?.as_ptr(), dims.len(), mlx_dtype(dtype)))?;
                    }
                    for &(name, setting) in launch.settings {
                        let name = text(name);
                        check(match setting {
                            Setting::Type(dtype) => sys::$dtype(config, name.as_ptr(), mlx_dtype(dtype)),
                            Setting::Int(value) => sys::$int(config, name.as_ptr(), value.into()),
                            Setting::Bool(value) => sys::$bool(config, name.as_ptr(), value),
                        })?;
                    }
                    check(sys::$grid(config, int(launch.threadgroups * launch.threads())?, 1, 1))?;
                    check(sys::$group(config, int(launch.threads())?, 1, 1))?;
                    check(sys::$apply(&mut outputs.0, function, inputs.0, config, stream))
                };
                let result = apply();
                sys::$free_config(config);
                sys::$free(function);
                result?;
            }
            Ok(outputs)
        }
    };
}

launcher!(
    on_metal,
    mlx_fast_metal_kernel_new(false),
    mlx_fast_metal_kernel_apply,
    mlx_fast_metal_kernel_free,
    mlx_fast_metal_kernel_config_new,
    mlx_fast_metal_kernel_config_free,
    mlx_fast_metal_kernel_config_add_output_arg,
    mlx_fast_metal_kernel_config_set_grid,
    mlx_fast_metal_kernel_config_set_thread_group,
    mlx_fast_metal_kernel_config_add_template_arg_dtype,
    mlx_fast_metal_kernel_config_add_template_arg_int,
    mlx_fast_metal_kernel_config_add_template_arg_bool
);

launcher!(
    on_cuda,
    mlx_fast_cuda_kernel_new(0),
    mlx_fast_cuda_kernel_apply,
    mlx_fast_cuda_kernel_free,
    mlx_fast_cuda_kernel_config_new,
    mlx_fast_cuda_kernel_config_free,
    mlx_fast_cuda_kernel_config_add_output_arg,
    mlx_fast_cuda_kernel_config_set_grid,
    mlx_fast_cuda_kernel_config_set_thread_group,
    mlx_fast_cuda_kernel_config_add_template_arg_dtype,
    mlx_fast_cuda_kernel_config_add_template_arg_int,
    mlx_fast_cuda_kernel_config_add_template_arg_bool
);
