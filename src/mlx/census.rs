//! Counts evaluations and their primitives, which say what a run costs without timing it.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};

use serde_json::json;

use super::call::{ArrayList, check};
use super::sys;
use crate::error::Result;
use crate::report;

/// How often one evaluation runs each primitive.
type Census = BTreeMap<String, usize>;

unsafe extern "C" {
    fn ort_mlx_visit_primitives(
        outputs: *const c_void,
        visit: unsafe extern "C" fn(*mut c_void, *const c_char),
        payload: *mut c_void,
    ) -> c_int;
}

/// Reports an evaluation that has anything to do, and a wait.
pub(super) fn count(outputs: &ArrayList, waits: bool) -> Result<()> {
    unsafe extern "C" fn add(census: *mut c_void, name: *const c_char) {
        // SAFETY: these are the census below and a C string of a live primitive.
        let (census, name) = unsafe { (&mut *census.cast::<Census>(), CStr::from_ptr(name)) };
        *census.entry(name.to_string_lossy().into()).or_default() += 1;
    }
    if !report::read(|it| it.counts) {
        return Ok(());
    }
    let mut census = Census::new();
    // SAFETY: the list is live, and the census outlives the call.
    check(unsafe { ort_mlx_visit_primitives(outputs.context()?, add, (&raw mut census).cast()) })?;
    if !census.is_empty() {
        report::add(|| json!({ "event": "evaluation", "primitives": census }));
    }
    // SAFETY: the list is live.
    if waits && unsafe { sys::mlx_vector_array_size(outputs.0) } > 0 {
        report::add(|| json!({ "event": "wait" }));
    }
    Ok(())
}
