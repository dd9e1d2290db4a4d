//! The inputs and outputs of one run of a partition.

use std::marker::PhantomData;
use std::ptr::NonNull;

use super::api::get;
use super::{Api, sys, value};
use crate::bulk;
use crate::error::{Error, Result};
use crate::exec::{CacheBuffers, Caller};
use crate::ir::{DType, TensorView, shape};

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
    fn output(&mut self, index: usize, dims: &[i64], bytes: usize) -> Result<NonNull<u8>> {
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
        unsafe { value::view(self.api, get!(self.api, KernelContext_GetInput(self.raw, index))?) }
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

    fn write_output(&mut self, index: usize, declared: DType, tensor: &TensorView) -> Result<&[u8]> {
        let packed = (declared.bits() == 4).then(|| value::pack(tensor.bytes()));
        let bytes = packed.as_deref().unwrap_or(tensor.bytes());
        let target = self.output(index, tensor.shape(), bytes.len())?.as_ptr();
        // SAFETY: the copy is as long as the output, and its source is our own memory.
        let target = unsafe { std::slice::from_raw_parts_mut(target, bytes.len()) };
        bulk::copy(target, bytes);
        Ok(target)
    }

    fn cache_buffers(&mut self, input: usize, output: usize, dims: &[i64]) -> Result<CacheBuffers<'_>> {
        // SAFETY: below, it is dropped or copied if it overlaps the output.
        let past = unsafe { self.input(input) }?;
        let length = shape::size(dims)? as usize * past.dtype().size();
        let present = self.output(output, dims, length)?.as_ptr();
        let (old, new) = (past.bytes().as_ptr_range(), present.cast_const()..present.wrapping_add(length));
        let past = match past.into_bytes() {
            _ if old == new => None,
            bytes if old.start < new.end && new.start < old.end => Some(bytes.into_owned().into()),
            bytes => Some(bytes),
        };
        // SAFETY: the output has this length, and `self` stays borrowed, so nothing else of ours points into it.
        Ok(CacheBuffers { past, present: unsafe { std::slice::from_raw_parts_mut(present, length) } })
    }
}
