//! The one thread that builds and submits MLX graphs for every session.
//!
//! MLX's streams and compile cache belong to the thread that made them, and each such thread leaves a
//! worker behind, so no caller's thread may become one.

use std::cell::Cell;
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, Sender, channel, sync_channel};

use super::device::{self, Device};
use super::wait::Wait;
use crate::error::{Error, Result, bail, catch_panic};
use crate::report;

/// MLX walks graphs recursively when it compiles them. Untouched stack costs no memory.
const STACK_BYTES: usize = 1 << 30;

type Job = Box<dyn FnOnce() + Send>;

struct Queue {
    jobs: Sender<Job>,
    process: u32,
}

thread_local! {
    static IS_MLX_THREAD: Cell<bool> = const { Cell::new(false) };
}

fn queue() -> Result<&'static Queue> {
    static QUEUE: OnceLock<Result<Queue>> = OnceLock::new();
    let queue = QUEUE.get_or_init(|| {
        let (jobs, incoming) = channel::<Job>();
        let thread = std::thread::Builder::new().name("ort-mlx".into()).stack_size(STACK_BYTES);
        let started = thread.spawn(move || {
            IS_MLX_THREAD.set(true);
            incoming.iter().for_each(|job| job());
        });
        started.map_err(|error| Error::Mlx(format!("could not start its thread: {error}")))?;
        Ok(Queue { jobs, process: std::process::id() })
    });
    let queue = queue.as_ref().map_err(Error::clone)?;
    if queue.process != std::process::id() {
        bail!("MLX cannot run in a process that was forked after its first use; spawn the process instead");
    }
    Ok(queue)
}

fn stopped() -> Error {
    Error::Internal("the MLX thread has stopped".into())
}

pub fn require_own_process() -> Result<()> {
    queue().map(drop)
}

/// Runs `work` on the MLX thread and waits for it.
pub(super) fn on_thread<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    hand_over(Wait::Asleep, work)
}

fn hand_over<T: Send>(wait: Wait, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    if IS_MLX_THREAD.get() {
        return work();
    }
    let (reply, answer) = sync_channel(1);
    let job: Box<dyn FnOnce() + Send + '_> = Box::new(move || drop(reply.send(catch_panic(work))));
    // SAFETY: only the lifetime changes. We wait below until the job has replied or was dropped, and
    // it replies only after `work`, which holds all its borrows, is consumed.
    let job: Job = unsafe { std::mem::transmute(job) };
    queue()?.jobs.send(job).map_err(|_| stopped())?;
    wait.receive(&answer).ok_or_else(stopped)?
}

/// Runs `work` on the MLX thread, with its operations going to `device`, and waits for it.
pub fn run<T: Send>(device: Device, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    run_waiting(device, Wait::Asleep, work)
}

pub fn run_waiting<T: Send>(
    device: Device,
    wait: Wait,
    work: impl FnOnce() -> Result<T> + Send,
) -> Result<T> {
    let work = move || device::select(device).and_then(|()| work());
    let Some(open) = report::replace(None) else { return hand_over(wait, work) };
    // The caller's report goes with the work.
    let (result, open) = hand_over(wait, || {
        report::replace(Some(open));
        Ok((catch_panic(work), report::replace(None)))
    })?;
    report::replace(open);
    result
}

/// The result of work that nobody waited for.
pub struct Promise<T> {
    answer: Receiver<Result<T>>,
    known: Option<Result<T>>,
}

impl<T: Clone> Promise<T> {
    /// On the MLX thread, only in work that was handed over later.
    pub fn result(&mut self) -> Result<T> {
        self.known.get_or_insert_with(|| self.answer.try_recv().unwrap_or_else(|_| Err(stopped()))).clone()
    }
}

/// For the MLX thread: runs `work` after what it is doing now, for which the caller then need not wait.
pub fn run_next<T: Send + 'static>(
    device: Device,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Promise<T> {
    let (reply, answer) = sync_channel(1);
    let job = move || drop(reply.send(catch_panic(|| device::select(device).and_then(|()| work()))));
    match queue() {
        // What is counted must happen while the report is here.
        Ok(queue) if !report::read(|it| it.counts) => drop(queue.jobs.send(Box::new(job))),
        _ => job(),
    }
    Promise { answer, known: None }
}
