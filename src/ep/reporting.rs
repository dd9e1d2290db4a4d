//! The C functions through which the Python package passes options and collects a report. They are no public
//! interface.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char};

use crate::error::catch_panic;
use crate::options::PASSED;
use crate::report::{self, Report};

/// # Safety
/// `options` must be a C string with a JSON object of strings.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ort_mlx_private_pass_options(options: *const c_char) {
    // SAFETY: the caller vouches for it.
    let text = unsafe { CStr::from_ptr(options) }.to_bytes();
    let options: BTreeMap<String, String> = serde_json::from_slice(text).unwrap_or_default();
    let _ = PASSED.try_with(|passed| passed.replace(options.into_iter().collect()));
}

#[unsafe(no_mangle)]
pub extern "C" fn ort_mlx_private_open_report(profiles: bool, counts: bool) {
    let _ = catch_panic(|| Ok(report::replace(Some(Report { profiles, counts, events: Vec::new() }))));
}

/// A JSON list, valid until the thread's next call.
#[unsafe(no_mangle)]
pub extern "C" fn ort_mlx_private_close_report() -> *const c_char {
    thread_local! {
        static TEXT: RefCell<CString> = RefCell::default();
    }
    let close = || {
        let events = serde_json::Value::from(report::replace(None).unwrap_or_default().events);
        TEXT.set(CString::new(events.to_string()).expect("JSON escapes NUL"));
        Ok(TEXT.with_borrow(|text| text.as_ptr()))
    };
    catch_panic(close).unwrap_or(c"[]".as_ptr())
}
