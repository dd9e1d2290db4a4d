//! Sequences that are decoded together, one step after another.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use super::caches::{Caches, Extent, Layout, Move};
use super::inputs::{Given, Inputs};
use super::running::{Built, Ended, Failure, Running};
use super::sampling::{self, Choice, Token};
use super::states::{StateLayout, States};
use crate::error::Result;
use crate::exec::{Call, Ending, Pending, Precautions};
use crate::ir::{DType, Tensor};
use crate::lowering::Value;
use crate::memory::{Cache, lock};
use crate::mlx::{self, Array, Device};
use crate::report;
use crate::requests::loading::Model;

/// A model that continues a text.
pub struct Decoder {
    pub model: Arc<Model>,
    pub caches: Vec<Layout>,
    pub states: Vec<StateLayout>,
}

#[derive(Deserialize)]
pub struct Step {
    pub(super) inputs: Inputs,
    pub(super) extent: Extent,
    /// For each sequence, one for each of its last tokens that gets a successor.
    pub(super) choices: Vec<Choice>,
    pub(super) precautions: Precautions,
}

/// After a failure the batch is of no more use.
#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    /// Of the step that was running, if that went well.
    pub(super) tokens: Option<Vec<Token>>,
    pub(super) failure: Option<String>,
    /// With these, computing the sequences again would get round the failure.
    pub(super) remedy: Option<Precautions>,
}

pub struct Batch {
    pub(super) decoder: Arc<Decoder>,
    pub(super) device: Device,
    state: Mutex<State>,
    bytes: AtomicUsize,
}

#[derive(Default)]
struct State {
    caches: Caches,
    recurrent: States,
    /// Where each cache lay after the last step, which shows whether the next one copies it.
    buffers: Vec<usize>,
    running: Option<Running>,
    /// It is only kept in case a later prompt begins alike.
    is_spare: bool,
}

impl State {
    fn arrays(&self) -> Vec<Array> {
        self.caches.arrays().into_iter().chain(self.recurrent.arrays().cloned()).collect()
    }
}

impl Outcome {
    pub(super) fn fail(&mut self, (error, remedy): Failure) {
        (self.failure, self.remedy) = (Some(error.to_string()), remedy);
        // The process may be about to exit, which must not happen under a running kernel.
        drop(mlx::wait_for_device());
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
            let recurrent: Vec<_> =
                sources.iter().map(|it| (lock(&it.0.state).recurrent.clone(), it.1)).collect();
            let sources: Vec<_> = sources.iter().map(|it| (lock(&it.0.state).caches.share(), it.1)).collect();
            let state = &mut *lock(&batch.state);
            mlx::run(device, || {
                state.caches = Caches::joined(&sources)?;
                state.recurrent = States::joined(&recurrent)?;
                mlx::evaluate(&state.arrays())?;
                state.buffers =
                    state.caches.growing(&batch.decoder.caches).iter().map(Array::buffer_id).collect();
                batch.note_size(state);
                Ok(())
            })?;
        }
        Ok(batch)
    }

    /// Starts a step, and returns how the one before it ended.
    pub fn advance(&self, step: &Step, data: &[u8]) -> Result<Outcome> {
        let (partition, state) = (self.decoder.model.partition()?, &mut *lock(&self.state));
        partition.admitted(|| {
            mlx::run(self.device, || {
                let (call, mut outcome) =
                    (Call::new(&partition, step.precautions, &|| Ok(())), Outcome::default());
                if let Err(failure) = self.replace_running(&call, state, step, data, &mut outcome) {
                    outcome.fail(failure);
                }
                Ok(outcome)
            })
        })
    }

    fn replace_running(
        &self,
        call: &Call,
        state: &mut State,
        step: &Step,
        data: &[u8],
        outcome: &mut Outcome,
    ) -> Result<(), Failure> {
        let next = self.build(call, state, step, data);
        let ended = match (state.running.take(), &next) {
            (Some(earlier), Ok(next)) => Some(earlier.finish_before(next)?),
            (earlier, _) => earlier.map(Running::finish).transpose()?,
        };
        outcome.tokens = ended.map(|it| self.note_end(state, it));
        let next = next.map_err(|error| (error.clone(), call.remedy(&error)))?;
        state.running = Some(next.start(self.device));
        self.note_size(state);
        Ok(())
    }

    /// Waits for the step that is running.
    pub fn finish(&self) -> Result<Outcome> {
        let (state, mut outcome) = (&mut *lock(&self.state), Outcome::default());
        let Some(running) = state.running.take() else { return Ok(outcome) };
        mlx::run(self.device, || {
            match running.finish() {
                Ok(ended) => outcome.tokens = Some(self.note_end(state, ended)),
                Err(failure) => outcome.fail(failure),
            }
            Ok(outcome)
        })
    }

    /// Returns whether it still has its caches.
    pub fn set_spare(&self, is_spare: bool) -> bool {
        let mut state = lock(&self.state);
        state.is_spare = is_spare;
        !state.arrays().is_empty()
    }

    /// Chooses the tokens. The other outputs go, so that nothing else holds a cache.
    fn build(&self, call: &Call, state: &mut State, step: &Step, data: &[u8]) -> Result<Built> {
        // A cache that the call's inputs still hold would be copied, and a first step has none.
        let ending = if step.extent.longest() == 0 { Ending::Begun } else { Ending::Lazy };
        let (outputs, mut pending) = self.call(call, state, step, data, ending)?;
        let unlisted = state.running.as_ref().map(|it| &it.chosen().tokens);
        let chosen = sampling::choose(&outputs[0].to_array()?, &step.choices, unlisted, &mut pending)?;
        let (caches, used_tapes) = (state.caches.growing(&self.decoder.caches), call.used_tapes());
        Ok(Built { chosen, pending, caches, precautions: step.precautions, used_tapes })
    }

    /// As `call`, for a step that no other overlaps.
    pub(super) fn call_alone(&self, call: &Call, step: &Step, data: &[u8]) -> Result<(Vec<Value>, Pending)> {
        let state = &mut *lock(&self.state);
        self.call(call, state, step, data, Ending::Lazy).inspect(|_| self.note_size(state))
    }

    /// Keeps the caches, and returns all outputs.
    fn call(
        &self,
        call: &Call,
        state: &mut State,
        step: &Step,
        data: &[u8],
        ending: Ending,
    ) -> Result<(Vec<Value>, Pending)> {
        let Decoder { model, caches: layouts, states } = &*self.decoder;
        let chosen = state.running.as_ref().map(Running::chosen);
        let given = Given {
            names: &model.inputs,
            inputs: &step.inputs,
            data,
            chosen,
            caches: &state.caches,
            held: &step.extent.held,
        };
        let value = |position| {
            if let Some(layout) = layouts.iter().find(|it| it.input == position) {
                return state.caches.past(layout, &step.extent);
            }
            match states.iter().find(|it| it.input == position) {
                Some(layout) => state.recurrent.past(layout, &step.extent.held),
                None => given.input(position)?.value(data, chosen),
            }
        };
        let mut inputs = (0..model.inputs.len()).map(value).collect::<Result<Vec<_>>>()?;
        inputs.extend(model.takes_rows.then(|| Tensor::vector(DType::I64, [-step.wanted_rows()]).into()));
        let (outputs, mut pending) = call.make(inputs, &given, ending)?;
        for layout in layouts {
            state.caches.keep(
                layout,
                &step.extent,
                &outputs[layout.output],
                &model.outputs[layout.output],
            )?;
        }
        for layout in states {
            let (present, name) = (&outputs[layout.output], &model.outputs[layout.output]);
            state.recurrent.keep(layout, step.extent.held.len(), present, name)?;
        }
        state.arrays().iter().for_each(|buffer| pending.compute(buffer));
        Ok((outputs, pending))
    }

    fn note_size(&self, state: &State) {
        self.bytes.store(state.arrays().iter().map(Array::byte_size).sum(), Relaxed);
    }

    fn note_end(&self, state: &mut State, Ended { tokens, started }: Ended) -> Vec<Token> {
        let before = std::mem::replace(&mut state.buffers, started.buffers.iter().map(|it| it.0).collect());
        let moved = started.buffers.iter().zip(before).filter(|(now, was)| now.0 != *was);
        let (copied, peak) = (moved.map(|(now, _)| now.1).sum::<usize>(), started.peak);
        report::add(|| serde_json::json!({ "event": "cache", "copied": copied, "peak": peak }));
        if let Ok(partition) = self.decoder.model.partition() {
            partition.settings().account.note_working_memory(peak);
        }
        tokens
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
        drop(self.finish());
    }
}
