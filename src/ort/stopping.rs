//! Finds out whether the caller has set `RunOptions.terminate`.
//!
//! The API has no function that reads the flag. But any run fails at once under options that have it set,
//! so a long run tries its options on a session of one node now and then.

use std::ptr::null_mut;
use std::sync::Mutex;
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use super::api::{call, get};
use super::{Api, sys};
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
    environment: *mut sys::OrtEnv,
    options: *mut sys::OrtSessionOptions,
    session: *mut sys::OrtSession,
    binding: *mut sys::OrtIoBinding,
}

// SAFETY: none of these objects belongs to a thread.
unsafe impl Send for Probe {}

impl Probe {
    fn new(api: Api) -> Result<Self> {
        let mut it = Self {
            api,
            environment: null_mut(),
            options: null_mut(),
            session: null_mut(),
            binding: null_mut(),
        };
        // SAFETY: each object is made before it is used, and `drop` releases those that were made.
        unsafe {
            // This is one more reference to the process's environment, whose settings stay as they are.
            it.environment = get!(api, CreateEnv(sys::ORT_LOGGING_LEVEL_FATAL, c"ort-mlx".as_ptr()))?;
            it.options = get!(api, CreateSessionOptions())?;
            call!(api, SetIntraOpNumThreads(it.options, 1))?;
            call!(api, SetSessionLogSeverityLevel(it.options, sys::ORT_LOGGING_LEVEL_FATAL as i32))?;
            it.session = get!(
                api,
                CreateSessionFromArray(it.environment, MODEL.as_ptr().cast(), MODEL.len(), it.options)
            )?;
            // A plain `Run` would take the options' adapters for inputs, and fail on those.
            it.binding = get!(api, CreateIoBinding(it.session))?;
            let allocator: *mut sys::OrtAllocator = get!(api, GetAllocatorWithDefaultOptions())?;
            let host: *const sys::OrtMemoryInfo = get!(api, AllocatorGetInfo(allocator))?;
            call!(api, BindOutputToDevice(it.binding, c"y".as_ptr(), host))?;
        }
        Ok(it)
    }

    /// Any other failure comes from settings that suit only the caller's session.
    fn is_stopped(&self, run: &Run) -> bool {
        // SAFETY: the session and its binding are live, and so are the options of a listed run.
        let result = unsafe { call!(self.api, RunWithBinding(self.session, run.options, self.binding)) };
        matches!(result, Err(Error::Ort(message)) if message.contains("terminate flag"))
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        let core = self.api.core;
        // SAFETY: each is ours or null, which these functions accept.
        unsafe {
            core.ReleaseIoBinding.inspect(|release| release(self.binding));
            core.ReleaseSession.inspect(|release| release(self.session));
            core.ReleaseSessionOptions.inspect(|release| release(self.options));
            core.ReleaseEnv.inspect(|release| release(self.environment));
        }
    }
}
