//! The C function through which the Python package generates and trains. It is no public interface.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char};

use serde_json::json;

use crate::error::catch_panic;
use crate::requests;

/// Returns a JSON object with a `result` or an `error`, valid until the thread's next call.
///
/// # Safety
/// `request` must be a C string, and `data` must point to `length` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ort_mlx_private_request(
    request: *const c_char,
    data: *const u8,
    length: usize,
) -> *const c_char {
    thread_local! {
        static TEXT: RefCell<CString> = RefCell::default();
    }
    // SAFETY: the caller vouches for both.
    let (request, data) = unsafe { (CStr::from_ptr(request), std::slice::from_raw_parts(data, length)) };
    let answer = match catch_panic(|| requests::serve(request.to_bytes(), data)) {
        Ok(result) => json!({ "result": result }),
        Err(error) => json!({ "error": error.to_string() }),
    };
    let keep = |text: &RefCell<CString>| {
        text.replace(CString::new(answer.to_string()).unwrap_or_default());
        text.borrow().as_ptr()
    };
    TEXT.try_with(keep).unwrap_or(cr#"{"error": "the thread is exiting"}"#.as_ptr())
}
