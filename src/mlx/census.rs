//! Counts evaluations and their primitives, which say what a run costs without timing it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};

use super::call::{ArrayList, check};
use crate::error::Result;

/// How often one evaluation runs each primitive.
pub type Census = BTreeMap<String, usize>;

unsafe extern "C" {
    fn ort_mlx_visit_primitives(
        outputs: *const c_void,
        visit: unsafe extern "C" fn(*mut c_void, *const c_char),
        payload: *mut c_void,
    ) -> c_int;
}

thread_local! {
    static TAKEN: RefCell<Option<Vec<Census>>> = const { RefCell::new(None) };
}

/// Also returns a census of each evaluation in `work` that had anything to do.
pub(super) fn taking<T>(work: impl FnOnce() -> T) -> (T, Vec<Census>) {
    TAKEN.set(Some(Vec::new()));
    (work(), TAKEN.take().unwrap_or_default())
}

pub(super) fn count(outputs: &ArrayList) -> Result<()> {
    unsafe extern "C" fn add(census: *mut c_void, name: *const c_char) {
        // SAFETY: these are the census below and a C string of a live primitive.
        let (census, name) = unsafe { (&mut *census.cast::<Census>(), CStr::from_ptr(name)) };
        *census.entry(name.to_string_lossy().into()).or_default() += 1;
    }
    TAKEN.with_borrow_mut(|taken| {
        let Some(taken) = taken.as_mut() else { return Ok(()) };
        let mut census = Census::new();
        // SAFETY: the list is live, and the census outlives the call.
        check(unsafe { ort_mlx_visit_primitives(outputs.context()?, add, (&raw mut census).cast()) })?;
        taken.extend((!census.is_empty()).then_some(census));
        Ok(())
    })
}
