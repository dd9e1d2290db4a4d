//! Finds out whether the caller has set `RunOptions.terminate`.
//!
//! The API has no function that reads the flag. But any run fails at once under options that have it set,
//! so a long run tries its options on a session of one node now and then.

use std::ptr::null_mut;
use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::api::{call, get};
use super::{Api, Nested, sys};
use crate::error::{Error, Result};
use crate::memory::lock;

const INTERVAL: Duration = Duration::from_millis(100);
/// `g () => (float[1] y) { y = RandomUniform <shape = [1]> () }` at opset 15, which cannot be folded away.
const MODEL: &[u8] = b"\x08\x08:6\n \x12\x01y\"\rRandomUniform*\x0c\n\x05shape@\x01\xa0\x01\x07\x12\x01g\
    b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x02\x10\x0f";

struct Run {
    thread: ThreadId,
    options: *const sys::OrtRunOptions,
}

// SAFETY: ONNX Runtime lets any thread use run options.
unsafe impl Send for Run {}

/// A session's runs in progress.
#[derive(Default)]
pub struct Runs(Mutex<Vec<Run>>);

impl Runs {
    /// # Safety
    /// `options` must live until this thread calls `end`.
    pub unsafe fn begin(&self, options: *const sys::OrtRunOptions) {
        lock(&self.0).push(Run { thread: thread::current().id(), options });
    }

    /// Of this thread's run. Null on a worker thread of parallel execution mode.
    pub(super) fn own_options(&self) -> *const sys::OrtRunOptions {
        let own = thread::current().id();
        lock(&self.0).iter().find(|run| run.thread == own).map_or(std::ptr::null(), |run| run.options)
    }

    pub fn end(&self) {
        lock(&self.0).retain(|run| run.thread != thread::current().id());
    }
}

/// For one call of a partition.
pub struct Watch<'a> {
    api: Api,
    runs: &'a Runs,
    /// When the flag was last looked at, and what looked.
    state: Mutex<(Option<Instant>, Option<Probe>)>,
}

impl<'a> Watch<'a> {
    pub fn new(api: Api, runs: &'a Runs) -> Self {
        Self { api, runs, state: Mutex::default() }
    }

    /// Fails if the run is to stop. It costs nothing to speak of in a run's first `INTERVAL`.
    pub fn check(&self) -> Result<()> {
        let (looked, probe) = &mut *lock(&self.state);
        if looked.get_or_insert_with(Instant::now).elapsed() < INTERVAL {
            return Ok(());
        }
        let probe = match probe {
            Some(probe) => probe,
            None => probe.insert(Probe::new(self.api)?),
        };
        // The lock keeps the runs from ending, and so their options alive.
        let runs = lock(&self.runs.0);
        let is_stopped = match runs.iter().find(|run| run.thread == thread::current().id()) {
            Some(own) => probe.is_stopped(own),
            // In parallel execution mode this is a worker thread, whose run could be any of them.
            None => !runs.is_empty() && runs.iter().all(|run| probe.is_stopped(run)),
        };
        *looked = Some(Instant::now());
        if is_stopped { Err(Error::Terminated) } else { Ok(()) }
    }
}

struct Probe {
    api: Api,
    session: Nested,
    binding: *mut sys::OrtIoBinding,
}

// SAFETY: the binding belongs to no thread.
unsafe impl Send for Probe {}

impl Probe {
    fn new(api: Api) -> Result<Self> {
        let mut it = Self { api, session: Nested::open(api, MODEL, 1, &[])?, binding: null_mut() };
        // SAFETY: the session is live, and `drop` releases the binding.
        unsafe {
            // A plain `Run` would take the options' adapters for inputs, and fail on those.
            it.binding = get!(api, CreateIoBinding(it.session.raw))?;
            let allocator: *mut sys::OrtAllocator = get!(api, GetAllocatorWithDefaultOptions())?;
            let host: *const sys::OrtMemoryInfo = get!(api, AllocatorGetInfo(allocator))?;
            call!(api, BindOutputToDevice(it.binding, c"y".as_ptr(), host))?;
        }
        Ok(it)
    }

    /// Any other failure comes from settings that suit only the caller's session.
    fn is_stopped(&self, run: &Run) -> bool {
        // SAFETY: the session and its binding are live, and so are the options of a listed run.
        let result = unsafe { call!(self.api, RunWithBinding(self.session.raw, run.options, self.binding)) };
        matches!(result, Err(Error::Ort(message)) if message.contains("terminate flag"))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        // SAFETY: it is ours or null, which the function accepts.
        self.api.core.ReleaseIoBinding.inspect(|release| unsafe { release(self.binding) });
    }
}
