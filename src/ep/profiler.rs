//! The callbacks of `enable_profiling`, from ONNX Runtime 1.25 on.

use std::ffi::{CString, c_char};
use std::ptr::null_mut;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{guard, release};
use crate::error::Result;
use crate::memory::lock;
use crate::ort::{Api, c_string, call, sys};
use crate::timeline::{self, Span, Spans};

#[repr(C)]
pub struct Profiler {
    table: sys::OrtEpProfilerImpl,
    api: Api,
    recording: Mutex<Option<Recording>>,
}

struct Recording {
    spans: Arc<Spans>,
    /// The profile's time 0.
    origin: Instant,
}

impl Profiler {
    pub fn new(api: Api) -> Self {
        let table = sys::OrtEpProfilerImpl {
            ort_version_supported: sys::ORT_API_VERSION,
            Release: Some(release_profiler),
            StartProfiling: Some(start),
            StartEvent: Some(enter),
            StopEvent: Some(leave),
            EndProfiling: Some(end),
        };
        Self { table, api, recording: Mutex::default() }
    }
}

/// # Safety
/// `this` must be a live profiler of ours.
unsafe fn with(
    this: *mut sys::OrtEpProfilerImpl,
    work: impl FnOnce(Api, &mut Option<Recording>) -> Result<()>,
) -> sys::OrtStatusPtr {
    // SAFETY: the caller vouches for it.
    let Profiler { api, recording, .. } = unsafe { &*this.cast::<Profiler>() };
    guard(*api, || work(*api, &mut lock(recording)))
}

unsafe extern "C" fn release_profiler(this: *mut sys::OrtEpProfilerImpl) {
    // SAFETY: it came from `Box::into_raw`.
    unsafe { release::<Profiler, _>(this) };
}

unsafe extern "C" fn start(
    this: *mut sys::OrtEpProfilerImpl,
    nanoseconds_since_origin: i64,
) -> sys::OrtStatusPtr {
    let begin = |_, recording: &mut Option<Recording>| {
        let origin = Instant::now() - Duration::from_nanos(nanoseconds_since_origin.max(0) as u64);
        *recording = Some(Recording { spans: Arc::default(), origin });
        Ok(())
    };
    // SAFETY: `this` is our profiler.
    unsafe { with(this, begin) }
}

unsafe extern "C" fn enter(this: *mut sys::OrtEpProfilerImpl, event: u64) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our profiler.
    unsafe { mark(this, event, timeline::enter) }
}

unsafe extern "C" fn leave(
    this: *mut sys::OrtEpProfilerImpl,
    event: u64,
    _: *const sys::OrtProfilingEvent,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our profiler.
    unsafe { mark(this, event, timeline::leave) }
}

/// # Safety
/// As for `with`.
unsafe fn mark(
    this: *mut sys::OrtEpProfilerImpl,
    event: u64,
    how: fn(u64, &Arc<Spans>),
) -> sys::OrtStatusPtr {
    let mark = |_, recording: &mut Option<Recording>| {
        recording.iter().for_each(|it| how(event, &it.spans));
        Ok(())
    };
    // SAFETY: the caller vouches for it.
    unsafe { with(this, mark) }
}

unsafe extern "C" fn end(
    this: *mut sys::OrtEpProfilerImpl,
    profile: *mut sys::OrtProfilingEventsContainer,
) -> sys::OrtStatusPtr {
    // SAFETY: `this` is our profiler, and the profile lives through the call.
    unsafe {
        with(this, |api, recording| {
            let Some(Recording { spans, origin }) = recording.take() else { return Ok(()) };
            lock(&spans).iter().try_for_each(|span| write(api, span, origin, profile))
        })
    }
}

/// # Safety
/// `profile` must be live.
unsafe fn write(
    api: Api,
    span: &Span,
    origin: Instant,
    profile: *mut sys::OrtProfilingEventsContainer,
) -> Result<()> {
    // Only later releases escape a text when they write it into their JSON.
    let plain = |value: &serde_json::Value| {
        let text = value.as_str().map_or_else(|| value.to_string(), String::from);
        c_string(&text.replace('"', "'").replace(|it: char| it == '\\' || it.is_control(), "?"))
    };
    let details = span.details.as_object().into_iter().flatten().map(|(key, it)| (c_string(key), plain(it)));
    let pairs: Vec<(CString, CString)> = details.collect();
    let (keys, values): (Vec<*const c_char>, Vec<*const c_char>) =
        pairs.iter().map(|(key, value)| (key.as_ptr(), value.as_ptr())).unzip();
    let [from, to] = [span.start, span.end].map(|it| (it - origin).as_micros() as i64);
    let (name, mut event) = (c_string(&format!("MLX {}", span.name)), null_mut());
    // SAFETY: both lists have that many C strings, and the profile copies the event before it is released.
    unsafe {
        call!(
            api,
            ep.CreateProfilingEvent(
                sys::OrtProfilingEventCategory_KERNEL,
                std::process::id() as i32,
                -1,
                name.as_ptr(),
                from,
                to - from,
                keys.as_ptr(),
                values.as_ptr(),
                keys.len(),
                &mut event
            )
        )?;
        let added = call!(api, ep.ProfilingEventsContainer_AddEvents(profile, &event.cast_const(), 1));
        api.ep.ReleaseProfilingEvent.inspect(|release| release(event));
        added
    }
}
