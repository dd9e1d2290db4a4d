//! The inputs and outputs of one run of a partition.

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::api::get;
use super::{Api, sys, value};
use crate::error::{Error, Result};
use crate::ir::TensorView;
use crate::tensors::{Buffers, Caller, Output};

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

    /// The output's memory. Empty outputs have none.
    fn output_memory(&mut self, index: usize, dims: &[i64], bytes: usize) -> Result<NonNull<u8>> {
        let api = self.api;
        // SAFETY: `dims` is as long as we say, and the output outlives the call.
        unsafe {
            let output: *mut sys::OrtValue =
                get!(api, KernelContext_GetOutput(self.raw, index, dims.as_ptr(), dims.len()))?;
            let room: usize = if output.is_null() { 0 } else { get!(api, GetTensorSizeInBytes(output))? };
            if room != bytes {
                return Err(Error::Internal(format!(
                    "output {index} has {bytes} bytes, and room for {room}"
                )));
            }
            if room == 0 {
                return Ok(NonNull::dangling());
            }
            let data: *mut std::ffi::c_void = get!(api, GetTensorMutableData(output))?;
            NonNull::new(data.cast()).ok_or_else(|| Error::Ort(format!("output {index} has no memory")))
        }
    }

    /// # Safety
    /// The result must not be used while an output is written, since the caller may bind one buffer to both.
    unsafe fn input<'b>(&self, index: usize) -> Result<TensorView<'b>> {
        // SAFETY: the inputs are host tensors that outlive the call.
        unsafe { value::view(self.api, self.raw_input(index)?) }
    }

    pub(super) fn raw_input(&self, index: usize) -> Result<*const sys::OrtValue> {
        // SAFETY: the context is live.
        unsafe { get!(self.api, KernelContext_GetInput(self.raw, index)) }
    }
}

impl Caller for KernelContext<'_> {
    fn inputs(&self) -> Result<Vec<TensorView<'_>>> {
        // SAFETY: no output can be written while `self` is borrowed.
        unsafe {
            (0..get!(self.api, KernelContext_GetInputCount(self.raw))?)
                .map(|index| self.input(index))
                .collect()
        }
    }

    fn output(&mut self, wanted: &Output) -> Result<Buffers<'_>> {
        let memory = self.output_memory(wanted.index, &wanted.shape, wanted.bytes)?.as_ptr();
        let written = memory.cast_const()..memory.wrapping_add(wanted.bytes);
        // SAFETY: below, it is dropped or copied if it overlaps the output.
        let past = wanted.past.map(|input| unsafe { self.input(input) }).transpose()?;
        let past = past.filter(|past| past.bytes().as_ptr_range() != written).map(|past| {
            let read = past.bytes().as_ptr_range();
            match read.start < written.end && written.start < read.end {
                true => past.into_bytes().into_owned().into(),
                false => past.into_bytes(),
            }
        });
        // SAFETY: the output has this length, and `self` stays borrowed, so nothing else of ours points into it.
        Ok(Buffers { past, memory: unsafe { std::slice::from_raw_parts_mut(memory, wanted.bytes) } })
    }
}
