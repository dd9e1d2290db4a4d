//! The callbacks that run a partition.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use super::guard;
use crate::ort::{Api, KernelContext, Runs, Watch, sys};
use crate::small::SmallCalls;
use crate::tensors::Boundary;

#[repr(C)]
pub struct Kernel {
    table: sys::OrtNodeComputeInfo,
    api: Api,
    boundary: Arc<Boundary>,
    small: Option<Arc<SmallCalls>>,
    runs: Arc<Runs>,
}

impl Kernel {
    pub fn new(api: Api, boundary: Arc<Boundary>, small: Option<Arc<SmallCalls>>, runs: Arc<Runs>) -> Self {
        let table = sys::OrtNodeComputeInfo {
            ort_version_supported: sys::ORT_API_VERSION,
            CreateState: Some(create_state),
            Compute: Some(compute),
            ReleaseState: Some(release_state),
        };
        Self { table, api, boundary, small, runs }
    }
}

/// The kernel is its own state.
unsafe extern "C" fn create_state(
    this: *mut sys::OrtNodeComputeInfo,
    _: *mut sys::OrtNodeComputeContext,
    state: *mut *mut c_void,
) -> sys::OrtStatusPtr {
    // SAFETY: it is writable.
    unsafe { *state = this.cast() };
    null_mut()
}

extern "C" fn release_state(_: *mut sys::OrtNodeComputeInfo, _: *mut c_void) {}

unsafe extern "C" fn compute(
    this: *mut sys::OrtNodeComputeInfo,
    _: *mut c_void,
    context: *mut sys::OrtKernelContext,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our kernel, which concurrent runs only read.
    let Kernel { api, boundary, small, runs, .. } = unsafe { &*this.cast::<Kernel>() };
    guard(*api, || {
        // SAFETY: it is this call's context.
        let mut context = unsafe { KernelContext::new(*api, context) };
        let watch = Watch::new(*api, runs);
        let may_go_on = || watch.check();
        match small.as_ref().map_or(Ok(false), |it| it.run(&mut context, runs, &may_go_on))? {
            true => Ok(()),
            false => boundary.run(&mut context, &may_go_on),
        }
    })
}
