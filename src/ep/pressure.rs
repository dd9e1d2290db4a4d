//! Gives memory back when macOS says that it is short of it.

use std::ffi::c_void;
use std::sync::Once;

use crate::error::catch_panic;
use crate::memory::{self, Step};

const WARNING: usize = 2;
const CRITICAL: usize = 4;

type Source = *mut c_void;

unsafe extern "C" {
    static _dispatch_source_type_memorypressure: c_void;
    fn dispatch_source_create(kind: *const c_void, handle: usize, mask: usize, queue: *mut c_void) -> Source;
    fn dispatch_source_set_event_handler_f(source: Source, handler: extern "C" fn(Source));
    fn dispatch_source_get_data(source: Source) -> usize;
    fn dispatch_set_context(source: Source, context: *mut c_void);
    fn dispatch_resume(source: Source);
}

pub fn watch() {
    static STARTED: Once = Once::new();
    // SAFETY: a null queue is the default one. The source is never released, and the library never unloaded.
    STARTED.call_once(|| unsafe {
        let kind = &raw const _dispatch_source_type_memorypressure;
        let source = dispatch_source_create(kind, 0, WARNING | CRITICAL, std::ptr::null_mut());
        if !source.is_null() {
            dispatch_set_context(source, source);
            dispatch_source_set_event_handler_f(source, give_back);
            dispatch_resume(source);
        }
    });
}

extern "C" fn give_back(source: Source) {
    // SAFETY: the context is the source itself.
    let is_critical = unsafe { dispatch_source_get_data(source) } & CRITICAL != 0;
    // There is nobody to report a failure to, and it loses nothing.
    let _ = catch_panic(|| memory::release(if is_critical { Step::Weights } else { Step::Caches }));
}
