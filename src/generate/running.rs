//! Starts a batch's steps, and waits for them.
//!
//! A step is built while the one before it runs, and is started once that has ended. Starting it sooner would
//! make MLX copy each cache that the earlier step has yet to read. So a deep model's step goes in
//! parts, and its first layers start as soon as the earlier step is past its middle ones.

use super::sampling::{Chosen, Token};
use crate::error::{Error, Result};
use crate::exec::{Pending, Precautions};
use crate::mlx::{self, Array, Device, Promise};

/// With fewer, the extra starts cost the host more than the device gains.
const FEWEST_CACHES_FOR_PARTS: usize = 16;

/// A step's lazy graph.
pub struct Built {
    pub chosen: Chosen,
    pub pending: Pending,
    /// Those that grow, in the order of the layers.
    pub caches: Vec<Array>,
    pub precautions: Precautions,
    pub used_tapes: bool,
}

pub struct Running {
    step: Built,
    /// The caches of its middle layers, if it goes in parts.
    middle: Vec<Array>,
    start: Promise<Started>,
}

#[derive(Clone)]
pub struct Started {
    /// Where each cache lies, and its size.
    pub buffers: Vec<(usize, usize)>,
    pub peak: usize,
}

pub struct Ended {
    pub tokens: Vec<Token>,
    pub started: Started,
}

/// With the precautions that would get round it.
pub type Failure = (Error, Option<Precautions>);

impl Built {
    fn failure(&self, error: Error) -> Failure {
        let remedy = self.precautions.remedy(&error, self.used_tapes);
        (error, remedy)
    }

    /// How many of the caches are those of its first layers. Twice as many more are those of its middle ones.
    fn first_caches(&self) -> usize {
        if self.caches.len() < FEWEST_CACHES_FOR_PARTS { 0 } else { self.caches.len() / 4 }
    }

    /// The MLX thread starts it next, while the caller's thread is busy with the last tokens.
    pub fn start(mut self, device: Device) -> Running {
        let (first, caches) = (self.first_caches(), std::mem::take(&mut self.caches));
        let (middle, all) = (caches[first..3 * first].to_vec(), self.pending.wanted());
        let parts = [middle.clone(), all];
        let start = mlx::run_next(device, move || {
            let ((), peak) =
                mlx::with_peak(|| parts.iter().filter(|it| !it.is_empty()).try_for_each(mlx::start))?;
            Ok(Started { buffers: caches.iter().map(|it| (it.buffer_id(), it.byte_size())).collect(), peak })
        });
        Running { step: self, middle, start }
    }
}

/// Only on the MLX thread.
impl Running {
    pub fn chosen(&self) -> &Chosen {
        &self.step.chosen
    }

    pub fn finish(mut self) -> Result<Ended, Failure> {
        let pending = std::mem::take(&mut self.step.pending);
        let started = self.start.result().and_then(|started| pending.finish().map(|()| started));
        let started = started.map_err(|error| self.step.failure(error))?;
        Ok(Ended { tokens: self.step.chosen.read(), started })
    }

    /// As `finish`, and meanwhile starts the first layers of `next`.
    pub fn finish_before(mut self, next: &Built) -> Result<Ended, Failure> {
        if !self.middle.is_empty() && self.start.result().is_ok() {
            mlx::evaluate(&std::mem::take(&mut self.middle)).map_err(|error| self.step.failure(error))?;
            mlx::start(&next.caches[..next.first_caches()]).map_err(|error| next.failure(error))?;
        }
        self.finish()
    }
}
