//! One ONNX Runtime's function table, and the conversions between its statuses and our results.

use std::ffi::{CStr, CString, c_char};
use std::fmt;

use super::sys;
use crate::error::{Error, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// Earlier 1.24 releases fail to create a session when both branches of an `If` are claimed.
    pub const OLDEST: Self = Self(1, 24, 4);
    /// From here on, a fused node gets the outer values that its bodies read.
    pub const PASSES_CAPTURES: Self = Self(1, 27, 0);
    /// Earlier releases read freed memory when a tensor from a provider's allocator outlives its session.
    pub const KEEPS_ALLOCATORS: Self = Self(1, 28, 0);

    fn parse(text: &str) -> Self {
        let mut numbers = text.split(|it: char| !it.is_ascii_digit()).map(|part| part.parse().unwrap_or(0));
        let mut next = || numbers.next().unwrap_or(0);
        Self(next(), next(), next())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// The tables of an older runtime end sooner than our headers say. Only its profiler's callbacks use a slot that
/// the oldest lacks.
#[derive(Clone, Copy)]
pub struct Api {
    pub core: &'static sys::OrtApi,
    pub ep: &'static sys::OrtEpApi,
    pub version: Version,
}

/// Calls a function of the core table, or with `ep.` of the provider table, that returns a status.
/// Needs an `unsafe` block.
macro_rules! call {
    ($api:expr, $table:ident.$function:ident($($argument:expr),* $(,)?)) => {
        match $api.$table.$function {
            Some(function) => $api.check(function($($argument),*)),
            None => Err($crate::error::Error::Ort(concat!(stringify!($function), " is missing").into())),
        }
    };
    ($api:expr, $function:ident($($argument:expr),* $(,)?)) => { $crate::ort::call!($api, core.$function($($argument),*)) };
}

/// As `call!`, for a function whose last parameter receives the result.
macro_rules! get {
    ($api:expr, $function:ident($($argument:expr),*)) => {{
        let mut result = Default::default();
        $crate::ort::call!($api, $function($($argument,)* &mut result)).map(|()| result)
    }};
}

/// As `call!`, for a pair of functions that count a list and fill it.
macro_rules! list {
    ($api:expr, $count:ident, $fill:ident, $of:expr) => {
        $crate::ort::api::get!($api, $count($of)).and_then(|count: usize| {
            let mut items = vec![std::ptr::null(); count];
            if count > 0 {
                $crate::ort::call!($api, $fill($of, items.as_mut_ptr(), count))?;
            }
            Ok(items)
        })
    };
}

pub(crate) use {call, get, list};

impl Api {
    /// The error is a status for ONNX Runtime, made with its oldest table since it may have no other.
    ///
    /// # Safety
    /// `base` must come from an ONNX Runtime that stays loaded.
    pub unsafe fn new(base: &sys::OrtApiBase) -> Result<Self, sys::OrtStatusPtr> {
        let (Some(get_api), Some(get_version)) = (base.GetApi, base.GetVersionString) else {
            return Err(std::ptr::null_mut());
        };
        // SAFETY: the tables and the version string are static, and only slots of the asked version are read.
        unsafe {
            let version = Version::parse(&text(get_version()));
            // Asking for a version that it lacks makes ONNX Runtime print a complaint.
            let known = sys::ORT_API_VERSION.min(version.1);
            let core = (version >= Version::OLDEST).then(|| get_api(known).as_ref()).flatten();
            if let Some((core, ep)) = core.and_then(|core| Some((core, core.GetEpApi?().as_ref()?))) {
                return Ok(Self { core, ep, version });
            }
            let message = c_string(&format!(
                "ort-mlx needs ONNX Runtime {} or later, and this is {version}",
                Version::OLDEST
            ));
            Err((*get_api(1))
                .CreateStatus
                .map_or(std::ptr::null_mut(), |create| create(sys::ORT_FAIL, message.as_ptr())))
        }
    }

    /// # Safety
    /// `status` must be null or a status of this runtime, which this call frees.
    pub unsafe fn check(&self, status: sys::OrtStatusPtr) -> Result<()> {
        if status.is_null() {
            return Ok(());
        }
        // SAFETY: the status is live until it is released, after its message was copied.
        unsafe {
            let message = self.core.GetErrorMessage.map(|get| text(get(status)));
            self.core.ReleaseStatus.inspect(|release| release(status));
            Err(Error::Ort(message.unwrap_or_default()))
        }
    }

    /// Never `ORT_EP_FAIL`, on which Python rebuilds the session on the CPU and hides the error.
    pub fn status(&self, result: Result<()>) -> sys::OrtStatusPtr {
        let (Err(error), Some(create)) = (result, self.core.CreateStatus) else {
            return std::ptr::null_mut();
        };
        // SAFETY: the message is a C string, which is copied.
        unsafe { create(sys::ORT_FAIL, c_string(&format!("ort-mlx: {error}")).as_ptr()) }
    }

    /// The session's configuration entries, sorted.
    ///
    /// # Safety
    /// `options` must be live.
    pub unsafe fn config_entries(
        &self,
        options: *const sys::OrtSessionOptions,
    ) -> Result<Vec<(String, String)>> {
        let (mut keys, mut values, mut count) = (std::ptr::null(), std::ptr::null(), 0);
        // SAFETY: both lists have `count` C strings, which are copied before the pairs are released.
        let mut entries: Vec<_> = unsafe {
            let pairs = get!(self, GetSessionOptionsConfigEntries(options))?;
            self.core.GetKeyValuePairs.inspect(|get| get(pairs, &mut keys, &mut values, &mut count));
            let entries =
                (0..count).map(|index| (text(*keys.add(index)), text(*values.add(index)))).collect();
            self.core.ReleaseKeyValuePairs.inspect(|release| release(pairs));
            entries
        };
        entries.sort();
        Ok(entries)
    }
}

/// # Safety
/// `pointer` must be null or a C string.
pub(super) unsafe fn text(pointer: *const c_char) -> String {
    if pointer.is_null() {
        return String::new();
    }
    // SAFETY: the caller vouches for it.
    let bytes = unsafe { CStr::from_ptr(pointer) }.to_bytes();
    // Names identify values, so two that are not UTF-8 must stay different.
    str::from_utf8(bytes).map_or_else(|_| bytes.escape_ascii().to_string(), String::from)
}

pub fn c_string(message: &str) -> CString {
    CString::new(message.replace('\0', " ")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::Version;

    #[test]
    fn versions_compare_by_number() {
        assert!(Version::parse("1.24.3") < Version::OLDEST);
        assert!(Version::parse("1.100.0") > Version::PASSES_CAPTURES);
        assert_eq!(Version::parse("1.27.0-dev2026"), Version::PASSES_CAPTURES);
    }
}
