//! The inputs and outputs of one run of a partition.

use std::marker::PhantomData;

use super::api::get;
use super::{Api, sys, value};
use crate::error::{Error, Result};
use crate::ir::{DType, TensorView};

pub struct KernelContext<'a> {
    api: Api,
    raw: *mut sys::OrtKernelContext,
    lifetime: PhantomData<&'a ()>,
}

impl<'a> KernelContext<'a> {
    /// # Safety
    /// `raw` must be the context of a `Compute` call that lasts for `'a`.
    pub unsafe fn new(api: Api, raw: *mut sys::OrtKernelContext) -> Self {
        Self { api, raw, lifetime: PhantomData }
    }

    pub fn inputs(&self) -> Result<Vec<TensorView<'_>>> {
        let api = self.api;
        // SAFETY: the inputs are host tensors that outlive the call, and `write_output` cannot run while
        // they are borrowed, which matters when the caller binds one buffer to an input and an output.
        unsafe {
            let count = get!(api, KernelContext_GetInputCount(self.raw))?;
            (0..count)
                .map(|index| value::view(api, get!(api, KernelContext_GetInput(self.raw, index))?))
                .collect()
        }
    }

    /// `declared` is the output's type in the model.
    pub fn write_output(&mut self, index: usize, declared: DType, tensor: &TensorView) -> Result<()> {
        let packed = (declared.bits() == 4).then(|| value::pack(tensor.bytes()));
        let (api, dims, bytes) = (self.api, tensor.shape(), packed.as_deref().unwrap_or(tensor.bytes()));
        // SAFETY: the copy is as long as the output, and its source is our own memory.
        unsafe {
            let output: *mut sys::OrtValue =
                get!(api, KernelContext_GetOutput(self.raw, index, dims.as_ptr(), dims.len()))?;
            let room: usize = if output.is_null() { 0 } else { get!(api, GetTensorSizeInBytes(output))? };
            if room != bytes.len() {
                return Err(Error::Internal(format!(
                    "output {index} has {} bytes, and room for {room}",
                    bytes.len()
                )));
            }
            if room > 0 {
                let data: *mut std::ffi::c_void = get!(api, GetTensorMutableData(output))?;
                std::ptr::copy_nonoverlapping(bytes.as_ptr(), data.cast(), room);
            }
        }
        Ok(())
    }
}
