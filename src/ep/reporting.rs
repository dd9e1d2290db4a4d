//! The two C functions through which the Python package collects a report. They are no public interface.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};

use crate::error::catch_panic;
use crate::report::{self, Report};

/// # Safety
/// `cpu_nodes` must be a C string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ort_mlx_private_open_report(profiles: bool, counts: bool, cpu_nodes: *const c_char) {
    // SAFETY: the caller vouches for it.
    let cpu_nodes = unsafe { CStr::from_ptr(cpu_nodes) }.to_string_lossy().into_owned();
    let _ =
        catch_panic(|| Ok(report::replace(Some(Report { profiles, counts, cpu_nodes, events: Vec::new() }))));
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
