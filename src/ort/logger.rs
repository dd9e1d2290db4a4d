//! Writes to a session's log.

use super::api::{c_string, call};
use super::{Api, sys};
use crate::log::{Level, Log};
use crate::report;

pub struct Logger {
    api: Api,
    raw: *const sys::OrtLogger,
}

// SAFETY: ONNX Runtime's loggers take messages from any thread.
unsafe impl Send for Logger {}
// SAFETY: as above.
unsafe impl Sync for Logger {}

impl Logger {
    /// # Safety
    /// `raw` must be live whenever a message is written. A session's logger is, during calls on the session.
    pub unsafe fn new(api: Api, raw: *const sys::OrtLogger) -> Self {
        Self { api, raw }
    }
}

impl Log for Logger {
    fn write(&self, level: Level, message: &str) {
        if matches!(level, Level::Warning) {
            report::add(|| serde_json::json!({ "event": "warning", "text": message }));
        }
        let level = match level {
            Level::Verbose => sys::ORT_LOGGING_LEVEL_VERBOSE,
            Level::Info => sys::ORT_LOGGING_LEVEL_INFO,
            Level::Warning => sys::ORT_LOGGING_LEVEL_WARNING,
        };
        let message = c_string(message);
        // SAFETY: the logger is live by the contract of `new`, and the strings outlive the call.
        let _ = unsafe {
            call!(
                self.api,
                Logger_LogMessage(
                    self.raw,
                    level,
                    message.as_ptr(),
                    c"ort-mlx".as_ptr(),
                    0,
                    c"MLXExecutionProvider".as_ptr()
                )
            )
        };
    }
}
