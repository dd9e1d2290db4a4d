//! A session of our own on the CPU provider, inside the user's.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;

use super::api::{c_string, call, get};
use super::{Api, KernelContext, Runs, sys, value};
use crate::error::Result;
use crate::ir::TensorView;
use crate::tensors::held::Foreign;

pub struct Nested {
    api: Api,
    environment: *mut sys::OrtEnv,
    options: *mut sys::OrtSessionOptions,
    pub(super) raw: *mut sys::OrtSession,
    /// Of the inputs and of the outputs.
    names: [Vec<CString>; 2],
}

// SAFETY: none of these objects belongs to a thread.
unsafe impl Send for Nested {}
// SAFETY: ONNX Runtime lets any number of threads run a session.
unsafe impl Sync for Nested {}

/// An output, which keeps its memory alive even after the session.
pub struct Computed {
    api: Api,
    value: *mut sys::OrtValue,
}

// SAFETY: it belongs to no thread.
unsafe impl Send for Computed {}

impl Nested {
    pub fn open(api: Api, model: &[u8], threads: usize, settings: &[(String, String)]) -> Result<Self> {
        let mut it = Self {
            api,
            environment: null_mut(),
            options: null_mut(),
            raw: null_mut(),
            names: Default::default(),
        };
        // SAFETY: each object is made before it is used, and `drop` releases those that were made.
        unsafe {
            // This is one more reference to the process's environment, whose settings stay as they are.
            it.environment = get!(api, CreateEnv(sys::ORT_LOGGING_LEVEL_FATAL, c"ort-mlx".as_ptr()))?;
            it.options = get!(api, CreateSessionOptions())?;
            call!(api, SetIntraOpNumThreads(it.options, threads as i32))?;
            for (key, value) in settings {
                call!(
                    api,
                    AddSessionConfigEntry(it.options, c_string(key).as_ptr(), c_string(value).as_ptr())
                )?;
            }
            call!(api, SetSessionLogSeverityLevel(it.options, sys::ORT_LOGGING_LEVEL_FATAL as i32))?;
            it.raw = get!(
                api,
                CreateSessionFromArray(it.environment, model.as_ptr().cast(), model.len(), it.options)
            )?;
        }
        Ok(it)
    }

    pub fn naming(mut self, inputs: &[String], outputs: &[String]) -> Self {
        self.names = [inputs, outputs].map(|names| names.iter().map(|it| c_string(it)).collect());
        self
    }

    /// On the inputs of the call in progress and under its run options, so that it stops when that is told to.
    pub fn run(&self, context: &KernelContext, runs: &Runs) -> Result<Vec<Computed>> {
        let [input_names, output_names]: [Vec<*const c_char>; 2] =
            self.names.each_ref().map(|names| names.iter().map(|it| it.as_ptr()).collect());
        let inputs =
            (0..input_names.len()).map(|index| context.raw_input(index)).collect::<Result<Vec<_>>>()?;
        let mut values = vec![null_mut(); output_names.len()];
        // SAFETY: the lists have these lengths, and the inputs and the options outlive the call in progress.
        unsafe {
            call!(
                self.api,
                Run(
                    self.raw,
                    runs.own_options(),
                    input_names.as_ptr(),
                    inputs.as_ptr(),
                    inputs.len(),
                    output_names.as_ptr(),
                    output_names.len(),
                    values.as_mut_ptr()
                )
            )
        }?;
        Ok(values.into_iter().map(|value| Computed { api: self.api, value }).collect())
    }
}

impl Drop for Nested {
    fn drop(&mut self) {
        let core = self.api.core;
        // SAFETY: each is ours or null, which these functions accept.
        unsafe {
            core.ReleaseSession.inspect(|release| release(self.raw));
            core.ReleaseSessionOptions.inspect(|release| release(self.options));
            core.ReleaseEnv.inspect(|release| release(self.environment));
        }
    }
}

impl Foreign for Computed {
    fn tensor(&self) -> Result<TensorView<'_>> {
        // SAFETY: it is a host tensor in memory of its own, since no output of a partition is an input.
        unsafe { value::view(self.api, self.value) }
    }
}

impl Drop for Computed {
    fn drop(&mut self) {
        // SAFETY: it is ours.
        self.api.core.ReleaseValue.inspect(|release| unsafe { release(self.value) });
    }
}
