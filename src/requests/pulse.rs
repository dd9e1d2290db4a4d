//! A rank's sign of life for the command that supervises it. Python's threads stand still while a model loads.

use std::io::Write;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};
use crate::memory::lock;

const INTERVAL: Duration = Duration::from_millis(500);
/// MLX waits for ever on a link that is cut, and no step of a prompt takes this long.
const LONGEST_STEP: Duration = Duration::from_secs(600);

static BUSY_SINCE: Mutex<Option<Instant>> = Mutex::new(None);

/// For the length of a step.
pub struct Busy(());

impl Busy {
    pub fn begin() -> Self {
        *lock(&BUSY_SINCE) = Some(Instant::now());
        Self(())
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        *lock(&BUSY_SINCE) = None;
    }
}

/// Writes empty lines to that descriptor for as long as the process works, and ends it once nobody reads them.
#[allow(unsafe_code)]
pub fn start(descriptor: i32) -> Result<()> {
    // SAFETY: the caller hands over a descriptor of its own.
    let mut line: std::fs::File = unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor) };
    let beat = move || {
        loop {
            let is_stuck = lock(&BUSY_SINCE).is_some_and(|it| it.elapsed() > LONGEST_STEP);
            if !is_stuck && line.write_all(b"\n").is_err() {
                // SAFETY: it has no preconditions. Running exit handlers would wait for MLX.
                unsafe { libc::_exit(1) };
            }
            std::thread::sleep(INTERVAL);
        }
    };
    std::thread::Builder::new().spawn(beat).map(drop).map_err(|error| Error::Internal(error.to_string()))
}
