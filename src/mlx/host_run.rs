//! In debug builds, lets the tests run custom kernels' text on the host in place of a GPU.
//!
//! The inputs are evaluated at once, so it cannot be part of a compiled graph.

use std::ffi::{CString, c_char, c_int};
use std::sync::OnceLock;

use super::custom::{Kernel, Launch, Setting};
use super::{Array, evaluate, sys};
use crate::error::{Error, Result};
use crate::ir::{Tensor, shape};

/// Gets the launch as a Python literal, fills the outputs, and returns 0.
type Runner = unsafe extern "C" fn(launch: *const c_char) -> c_int;

static RUNNER: OnceLock<Runner> = OnceLock::new();

#[unsafe(no_mangle)]
extern "C" fn ort_mlx_install_kernel_runner(runner: Runner) {
    RUNNER.get_or_init(|| runner);
}

pub fn is_installed() -> bool {
    RUNNER.get().is_some()
}

pub fn launch(kernel: &Kernel, launch: &Launch, inputs: &[Array]) -> Result<Vec<Array>> {
    let runner = RUNNER.get().ok_or_else(|| Error::Internal("the CPU runs no custom kernel".into()))?;
    let laid_out = |input: &Array| if kernel.strided { Ok(input.clone()) } else { input.contiguous() };
    let inputs = inputs.iter().map(laid_out).collect::<Result<Vec<_>>>()?;
    evaluate(&inputs)?;
    let described = |(&(name, _), input): (&(&'static str, _), &Array)| {
        // SAFETY: the array is evaluated, and has a stride for each axis.
        let (strides, data) = unsafe {
            let strides = sys::mlx_array_strides(input.raw()).cast::<i64>();
            (std::slice::from_raw_parts(strides, input.rank()), sys::mlx_array_data_uint8(input.raw()))
        };
        format!("{:?}", (name, input.dtype().to_string(), input.shape(), strides, data.addr()))
    };
    let sources: Vec<_> = launch.inputs.iter().zip(&inputs).map(described).collect();
    let (mut memory, mut targets) = (Vec::new(), Vec::new());
    for &(name, dims, dtype) in launch.outputs {
        let mut bytes = vec![0u8; shape::size(dims)? as usize * dtype.size()];
        targets.push((
            name,
            dtype.to_string(),
            dims,
            shape::strides(dims),
            bytes.as_mut_ptr().expose_provenance(),
        ));
        memory.push(bytes);
    }
    let setting = |&(name, setting): &(&str, Setting)| match setting {
        Setting::Type(dtype) => format!("{name:?}: \"{dtype}\""),
        Setting::Int(value) => format!("{name:?}: {value}"),
        Setting::Bool(value) => format!("{name:?}: {}", if value { "True" } else { "False" }),
    };
    let settings: Vec<_> = launch.settings.iter().map(setting).collect();
    let literal = format!(
        "({:?}, {{{}}}, [{}], {targets:?}, {}, {})",
        (kernel.name, kernel.header, kernel.body),
        settings.join(", "),
        sources.join(", "),
        launch.threadgroups,
        launch.threads(),
    );
    let literal = CString::new(literal).expect("our own text has no NUL");
    // SAFETY: the memory that the literal points to outlives the call.
    if unsafe { runner(literal.as_ptr()) } != 0 {
        return Err(Error::Mlx(format!("the host run of {} failed", kernel.name)));
    }
    let outputs = launch.outputs.iter().zip(memory);
    outputs
        .map(|(&(_, dims, dtype), bytes)| Array::upload(&Tensor::new(dtype, dims.to_vec(), bytes)?))
        .collect()
}
