//! Sequences that are decoded together, one step after another.
//!
//! A step is built while the one before it runs, and is started once that has ended. Starting it sooner would
//! make MLX copy each cache that the earlier step has yet to read.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::caches::{Caches, Extent, Layout, Move};
use super::inputs::{Given, Inputs};
use super::loading::Model;
use super::sampling::{self, Choice, Chosen, Token};
use crate::error::Result;
use crate::exec::{Call, Ending, Pending, Precautions};
use crate::ir::{DType, Tensor};
use crate::lowering::Value;
use crate::memory::{Cache, lock};
use crate::mlx::{self, Array, Device};
use crate::report;

/// A model that continues a text.
pub struct Decoder {
    pub model: Arc<Model>,
    pub caches: Vec<Layout>,
}

#[derive(Deserialize)]
pub struct Step {
    inputs: Inputs,
    extent: Extent,
    /// For each sequence, one for each of its last tokens that gets a successor.
    choices: Vec<Choice>,
    precautions: Precautions,
}

/// After a failure the batch is of no more use.
#[derive(Default, Serialize)]
pub struct Outcome {
    /// Of the step that was running, if that went well.
    tokens: Option<Vec<Token>>,
    failure: Option<String>,
    /// With these, computing the sequences again would get round the failure.
    remedy: Option<Precautions>,
}

pub struct Batch {
    decoder: Arc<Decoder>,
    device: Device,
    state: Mutex<State>,
    bytes: AtomicUsize,
}

#[derive(Default)]
struct State {
    caches: Caches,
    /// Where each cache lay after the last step, which shows whether the next one copies it.
    buffers: Vec<usize>,
    running: Option<Running>,
    /// It is only kept in case a later prompt begins alike.
    is_spare: bool,
}

struct Running {
    chosen: Chosen,
    pending: Pending,
    precautions: Precautions,
}

impl Running {
    fn finish(self) -> Result<Vec<Token>> {
        self.pending.finish().map(|()| self.chosen.read())
    }
}

impl Batch {
    /// With the rows of the sequences that come from other batches, in which no step may be running.
    pub fn new(decoder: Arc<Decoder>, sources: &[(Arc<Self>, Move)]) -> Result<Arc<Self>> {
        let partition = decoder.model.partition()?;
        let device = partition.settings().device;
        let batch = Arc::new(Self { decoder, device, state: Mutex::default(), bytes: 0.into() });
        partition.settings().account.add_cache(Arc::<Self>::downgrade(&batch));
        if !sources.is_empty() {
            let sources: Vec<_> = sources.iter().map(|it| (lock(&it.0.state).caches.share(), it.1)).collect();
            let state = &mut *lock(&batch.state);
            mlx::run(device, || {
                state.caches = Caches::joined(&sources)?;
                mlx::evaluate(&state.caches.arrays())?;
                batch.note_buffers(state);
                Ok(())
            })?;
        }
        Ok(batch)
    }

    /// Starts a step, and returns how the one before it ended.
    pub fn advance(&self, step: &Step, data: &[u8]) -> Result<Outcome> {
        let (partition, state) = (self.decoder.model.partition()?, &mut *lock(&self.state));
        partition.admitted(|| {
            let (call, mut outcome) =
                (Call::new(&partition, step.precautions, &|| Ok(())), Outcome::default());
            let built = self.call(&call, state, step, data);
            let work = || {
                let next = built.and_then(|(outputs, pending)| self.conclude(state, step, outputs, pending));
                outcome.tokens = state.running.take().map(Running::finish).transpose()?;
                state.running.insert(next?).pending.start()?;
                Ok(self.note_buffers(state))
            };
            match mlx::run(self.device, || mlx::with_peak(work)) {
                Ok((copied, peak)) => {
                    partition.settings().account.note_working_memory(peak);
                    report::add(|| serde_json::json!({ "event": "cache", "copied": copied, "peak": peak }));
                }
                Err(error) => {
                    (outcome.failure, outcome.remedy) = (Some(error.to_string()), call.remedy(&error));
                    state.running = None;
                }
            }
            Ok(outcome)
        })
    }

    /// Waits for the step that is running.
    pub fn finish(&self) -> Outcome {
        let Some(running) = lock(&self.state).running.take() else { return Outcome::default() };
        let precautions = running.precautions;
        match mlx::run(self.device, || running.finish()) {
            Ok(tokens) => Outcome { tokens: Some(tokens), ..Outcome::default() },
            Err(error) => Outcome {
                tokens: None,
                failure: Some(error.to_string()),
                remedy: precautions.remedy(&error, false),
            },
        }
    }

    /// Returns whether it still has its caches.
    pub fn set_spare(&self, is_spare: bool) -> bool {
        let mut state = lock(&self.state);
        state.is_spare = is_spare;
        !state.buffers.is_empty()
    }

    fn call(&self, call: &Call, state: &State, step: &Step, data: &[u8]) -> Result<(Vec<Value>, Pending)> {
        let Decoder { model, caches: layouts } = &*self.decoder;
        let chosen = state.running.as_ref().map(|it| &it.chosen);
        let given = Given {
            names: &model.inputs,
            inputs: &step.inputs,
            data,
            chosen,
            caches: &state.caches,
            held: &step.extent.held,
        };
        let mut inputs = mlx::run(self.device, || {
            let value = |position| match layouts.iter().find(|it| it.input == position) {
                Some(layout) => state.caches.past(layout, &step.extent),
                None => given.input(position)?.value(data, chosen),
            };
            (0..model.inputs.len()).map(value).collect::<Result<Vec<_>>>()
        })?;
        inputs.extend(model.takes_rows.then(|| Tensor::vector(DType::I64, [-step.wanted_rows()]).into()));
        call.make(inputs, &given, Ending::Lazy)
    }

    /// Keeps the caches and chooses the tokens. The other outputs go, so that nothing else holds a cache.
    fn conclude(
        &self,
        state: &State,
        step: &Step,
        outputs: Vec<Value>,
        mut pending: Pending,
    ) -> Result<Running> {
        let Decoder { model, caches: layouts } = &*self.decoder;
        for layout in layouts {
            state.caches.keep(
                layout,
                &step.extent,
                &outputs[layout.output],
                &model.outputs[layout.output],
            )?;
        }
        state.caches.arrays().iter().for_each(|buffer| pending.compute(buffer));
        let unlisted = state.running.as_ref().map(|it| &it.chosen.tokens);
        let chosen = sampling::choose(&outputs[0].to_array()?, &step.choices, unlisted, &mut pending)?;
        Ok(Running { chosen, pending, precautions: step.precautions })
    }

    /// Returns the bytes of the caches that have moved. They must have been started.
    fn note_buffers(&self, state: &mut State) -> usize {
        let arrays = state.caches.arrays();
        let before = std::mem::replace(&mut state.buffers, arrays.iter().map(Array::buffer_id).collect());
        self.bytes.store(arrays.iter().map(Array::byte_size).sum(), Relaxed);
        arrays
            .iter()
            .zip(before)
            .filter(|(now, was)| now.buffer_id() != *was)
            .map(|it| it.0.byte_size())
            .sum()
    }
}

impl Step {
    fn wanted_rows(&self) -> i64 {
        self.choices.len() as i64 / self.extent.held.len() as i64
    }
}

impl Cache for Batch {
    fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    fn give_back(&self) {
        if let Some(mut state) = self.state.try_lock().ok().filter(|it| it.is_spare) {
            *state = State::default();
            self.bytes.store(0, Relaxed);
        }
    }
}

impl Drop for Batch {
    /// The process may be about to exit, which must not happen under a running kernel.
    fn drop(&mut self) {
        self.finish();
    }
}
