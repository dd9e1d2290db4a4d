//! One call of a partition and its bodies. It evaluates only where a step needs a result on the host.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::{Partition, Pending, Program, Survey, missing};
use crate::error::{Error, Result, ensure};
use crate::ir::Tensor;
use crate::lowering::{Bounds, CallerCaches, Value};
use crate::memory::lock;
use crate::mlx::{self, Array, Device};
use crate::plan::Slot;
use crate::replay::History;
use crate::timeline;

/// What the user of a call does for its inputs.
pub trait Feed: CallerCaches + Sync {
    /// The graph does not clamp this input, so its elements must be checked before it is evaluated.
    fn check_indices(&self, input: usize, bounds: Bounds, label: &Arc<str>) -> Result<()>;
    /// On the MLX thread, once a stage is built.
    fn end_stage(&self, _: &mut Pending) -> Result<()> {
        Ok(())
    }
}

/// Fails if the caller wants the call to stop.
pub type MayGoOn<'a> = &'a (dyn Fn() -> Result<()> + Sync);

/// What a call does differently when it repeats one that failed.
#[derive(Clone, Copy, Default, serde::Serialize, serde::Deserialize)]
pub struct Precautions {
    /// Provisional steps work in float32.
    pub keeps_range: bool,
    /// Metal refuses, for one, a fused kernel that needs too many buffers.
    pub avoids_tapes: bool,
}

impl Precautions {
    pub fn remedy(self, error: &Error, used_tapes: bool) -> Option<Self> {
        match error.cause() {
            Error::Overflow if !self.keeps_range => Some(Self { keeps_range: true, ..self }),
            Error::Mlx(_) if used_tapes => Some(Self { avoids_tapes: true, ..self }),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Lazy,
    /// As `Lazy`, but the device may begin while the graph is built.
    Begun,
    /// The device has all of the work, and nobody has waited for it.
    Started,
    /// The results are computed and checked.
    Finished,
}

pub struct Call<'a> {
    partition: &'a Partition,
    /// Those that calls read, of the whole partition.
    constants: Arc<[Option<Value>]>,
    pub(super) precautions: Precautions,
    pub(super) may_go_on: MayGoOn<'a>,
    pub(super) pending: Mutex<Pending>,
    /// Of the stretches that came from tapes since the last evaluation that worked.
    pub(super) suspects: Mutex<Vec<Arc<History>>>,
    pub(super) survey: Option<&'a Mutex<Survey>>,
}

/// A call with its inputs.
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub call: &'a Call<'a>,
    pub feed: &'a dyn Feed,
}

/// The values that are live between two stages.
type Frame = HashMap<Slot, Value>;

impl<'a> Call<'a> {
    /// The partition must be admitted for as long as the call lasts.
    pub fn new(partition: &'a Partition, precautions: Precautions, may_go_on: MayGoOn<'a>) -> Self {
        let (constants, (pending, suspects)) = (partition.shelf.constants(), Default::default());
        Self { partition, constants, precautions, may_go_on, pending, suspects, survey: None }
    }

    /// A call that builds each step, and counts it.
    pub fn surveying(partition: &'a Partition, survey: &'a Mutex<Survey>, may_go_on: MayGoOn<'a>) -> Self {
        let precautions = Precautions { avoids_tapes: true, ..Precautions::default() };
        Self { survey: Some(survey), ..Self::new(partition, precautions, may_go_on) }
    }

    /// Returns the outputs, and what remains to be done before they can be trusted.
    pub fn make(&self, inputs: Vec<Value>, feed: &dyn Feed, ending: Ending) -> Result<(Vec<Value>, Pending)> {
        self.make_part(0, inputs, feed, ending)
    }

    pub(super) fn make_part(
        &self,
        part: usize,
        inputs: Vec<Value>,
        feed: &dyn Feed,
        ending: Ending,
    ) -> Result<(Vec<Value>, Pending)> {
        let outputs = self.partition.programs[part].call(Pass { call: self, feed }, inputs, ending);
        // What a failed call has started may be reading the caller's memory.
        let device = self.partition.settings().device;
        let outputs = outputs.inspect_err(|_| drop(mlx::run(device, mlx::wait_for_device)))?;
        Ok((outputs, std::mem::take(&mut lock(&self.pending))))
    }

    /// The precautions with which a call that failed so is worth repeating.
    pub fn remedy(&self, error: &Error) -> Option<Precautions> {
        self.precautions.remedy(error, self.used_tapes())
    }

    pub fn used_tapes(&self) -> bool {
        !lock(&self.suspects).is_empty()
    }

    /// For when the call worked without tapes: those that it had used are not used again.
    pub fn give_up_tapes(&self) -> Result<()> {
        mlx::run(self.partition.settings().device, || {
            lock(&self.suspects).iter().for_each(|history| history.never_compile_latest());
            Ok(())
        })
    }

    /// Only on the MLX thread.
    pub(super) fn finish_pending(&self) -> Result<()> {
        self.survey.inspect(|survey| lock(survey).waits += 1);
        std::mem::take(&mut *lock(&self.pending)).finish()?;
        lock(&self.suspects).clear();
        Ok(())
    }

    fn catch_up(&self) -> Result<()> {
        let settings = self.partition.settings();
        if !lock(&self.pending).is_empty() {
            let finish = || mlx::run(settings.device, || mlx::with_peak(|| self.finish_pending()));
            let ((), peak) = timeline::timed("evaluate", finish)?;
            settings.account.note_working_memory(peak);
        }
        Ok(())
    }
}

impl Program {
    pub(super) fn constant<'a>(&self, pass: Pass<'a>, slot: Slot) -> Option<&'a Value> {
        pass.call.constants[self.first_constant + slot].as_ref()
    }

    pub(super) fn call(&self, pass: Pass, inputs: Vec<Value>, ending: Ending) -> Result<Vec<Value>> {
        // A token or a loop's counter that stayed on the host would give each call a signature of its own.
        let enter = |(input, &slot): (Value, &Slot)| match input {
            Value::Host(tensor) if !self.plan.slots[slot].on_host => {
                Ok((slot, Array::upload(&tensor)?.into()))
            }
            other => Ok((slot, other)),
        };
        let mut frame = inputs.into_iter().zip(&self.plan.inputs).map(enter).collect::<Result<Frame>>()?;
        for (index, stage) in self.plan.stages.iter().enumerate() {
            if stage.needs_results {
                pass.call.catch_up()?;
            }
            let inputs = stage.live_in.iter().map(|&slot| self.stage_input(pass, &mut frame, slot));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            stage.released.iter().for_each(|slot| drop(frame.remove(slot)));
            // Finishing with the stage saves a trip to the MLX thread.
            let ending = match self.plan.stages.get(index + 1) {
                Some(next) if next.needs_results => Ending::Finished,
                Some(_) => Ending::Lazy,
                None => ending,
            };
            let outputs = match stage.is_control() {
                true => self.run_control(pass, index, inputs, ending)?,
                false => self.run_graph(pass, index, inputs, ending)?,
            };
            frame.extend(stage.live_out.iter().copied().zip(outputs));
        }
        if ending == Ending::Finished {
            pass.call.catch_up()?;
        }
        let output = |&slot: &Slot| {
            self.constant(pass, slot).or(frame.get(&slot)).cloned().ok_or_else(|| missing(slot))
        };
        self.plan.outputs.iter().map(output).collect()
    }

    fn stage_input(&self, pass: Pass, frame: &mut Frame, slot: Slot) -> Result<Value> {
        let info = &self.plan.slots[slot];
        if let Some(make) = &info.fresh {
            return Ok(Array::upload(&make())?.into());
        }
        let value = frame.get_mut(&slot).ok_or_else(|| missing(slot))?;
        if info.on_host && value.host().is_none() {
            ensure!(
                !mlx::gradient::note(value.on_device())?,
                "a value that needs a gradient decides a shape"
            );
            pass.call.catch_up()?;
            *value = read(value, self.settings.device)?.into();
        }
        Ok(value.clone())
    }
}

/// In one evaluation. Values that a stage exposed need no trip to the MLX thread.
pub fn make_readable(values: &mut [Value], device: Device) -> Result<()> {
    let is_hidden = |value: &&mut Value| match value {
        Value::Device(array) => array.view().is_none(),
        Value::ChannelsLast(_) | Value::Sequence(_) => true,
        Value::Host(_) | Value::Both(..) | Value::Caller(_) => false,
    };
    let hidden: Vec<_> = values.iter_mut().filter(is_hidden).collect();
    if hidden.is_empty() {
        return Ok(());
    }
    mlx::run(device, || {
        let packed = hidden.iter().map(|value| value.to_array()?.contiguous()).collect::<Result<Vec<_>>>()?;
        mlx::evaluate(&packed)?;
        hidden
            .into_iter()
            .zip(packed)
            .try_for_each(|(value, array)| array.expose().map(|()| *value = array.into()))
    })
}

pub(super) fn read(value: &Value, device: Device) -> Result<Tensor> {
    let mut value = [value.clone()];
    make_readable(&mut value, device)?;
    match &value[0] {
        Value::Device(array) => array.view().map(|view| view.to_shared()),
        other => other.host().cloned(),
    }
    .ok_or_else(|| Error::Internal("a cache was read as a tensor".into()))
}
