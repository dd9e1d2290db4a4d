//! The inputs and outputs of one run of a partition.

use std::marker::PhantomData;
use std::ops::Range;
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

    fn outputs(&mut self, wanted: &[Output]) -> Result<Vec<Buffers<'_>>> {
        /// Each is compared with all before it.
        const MOST: usize = 256;
        let overlap = |a: &Range<*const u8>, b: &Range<*const u8>| a.start < b.end && b.start < a.end;
        let (mut found, mut taken) = (Vec::new(), Vec::new());
        for output in wanted.iter().take(MOST) {
            let memory = self.output(output.index, &output.shape, output.bytes)?.as_ptr();
            // SAFETY: below, it is dropped or copied if it overlaps an output that we hand out.
            let past = output.past.map(|input| unsafe { self.input(input) }).transpose()?;
            let written = memory.cast_const()..memory.wrapping_add(output.bytes);
            let read = past.as_ref().map_or(written.clone(), |past| past.bytes().as_ptr_range());
            if taken.iter().any(|(earlier_read, earlier_written)| {
                overlap(&written, earlier_written)
                    || overlap(&written, earlier_read)
                    || overlap(&read, earlier_written)
            }) {
                break;
            }
            let past = past.filter(|_| read != written).map(|past| match overlap(&read, &written) {
                true => past.into_bytes().into_owned().into(),
                false => past.into_bytes(),
            });
            taken.push((read, written));
            // SAFETY: the output has this length, and `self` stays borrowed, so nothing else of ours points into it.
            let memory = unsafe { std::slice::from_raw_parts_mut(memory, output.bytes) };
            found.push(Buffers { past, memory });
        }
        Ok(found)
    }
}
