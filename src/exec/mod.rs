//! Loads a plan's constants and runs it, stage by stage. This is on the caller's thread, which hands the
//! MLX thread one stage at a time, so that sessions take turns.

mod caches;
mod constants;
mod control;
mod history;
mod load;
mod mirrors;
mod outputs;
mod partition;
mod repeats;
mod signature;
mod stage;
mod steady;
mod stretch;
mod trace;

use std::collections::HashMap;
use std::sync::Arc;

pub use outputs::{Buffers, Output};
pub use partition::Partition;

use self::caches::Update;
use self::steady::SteadyInputs;
use crate::error::{Error, Result};
use crate::ir::{Tensor, TensorView};
use crate::log::{Level, Log};
use crate::lowering::{CallerCache, Value};
use crate::memory::Account;
use crate::mlx::{self, Array, Device, Loan, Precomputed};
use crate::options::{Compile, KvCache};
use crate::plan::{Plan, Slot};
use crate::report;

#[derive(Clone)]
pub struct Settings {
    pub device: Device,
    pub reads_in_place: bool,
    pub wait: mlx::Wait,
    pub compile: Compile,
    pub kv_cache: KvCache,
    pub account: Arc<Account>,
    pub precomputed: Arc<Precomputed>,
    pub log: Arc<dyn Log>,
}

impl Settings {
    /// MLX's CPU fusion starts a C++ compiler for each kernel, so the CPU fuses only when asked to.
    fn fuses(&self) -> bool {
        self.device == Device::Gpu || self.compile == Compile::Always
    }
}

/// The memory of one run's inputs and outputs.
pub trait Caller {
    fn inputs(&self) -> Result<Vec<TensorView<'_>>>;
    /// The memory of the first outputs, as many as overlap no other and at least one. They may be asked for again.
    fn outputs(&mut self, wanted: &[Output]) -> Result<Vec<Buffers<'_>>>;
}

/// Fails if the caller wants the run to stop.
type MayGoOn<'a> = &'a (dyn Fn() -> Result<()> + Sync);

/// What the caller gave to one run.
struct Fed<'a> {
    inputs: Vec<TensorView<'a>>,
    /// `None` if they are not to be used.
    mirrors: Option<&'a mirrors::Mirrors>,
}

/// The plan of a partition or of a body, ready to run.
struct Program {
    plan: Plan,
    settings: Settings,
    /// Where its slots begin among the partition's constants.
    first_constant: usize,
    /// By stage and stretch, for each value of `Pass::keeps_range`.
    histories: [Vec<Vec<history::History>>; 2],
    /// By stage: the bodies of its control-flow step.
    bodies: Vec<Vec<Program>>,
}

/// The values that are live between two stages.
type Frame = HashMap<Slot, Value>;

/// One pass through a partition and its bodies.
#[derive(Clone, Copy)]
struct Pass<'a> {
    /// Those that runs read, of the whole partition.
    constants: &'a [Option<Value>],
    /// Provisional steps work in float32.
    keeps_range: bool,
    may_go_on: MayGoOn<'a>,
}

impl Partition {
    fn run_admitted(&self, caller: &mut dyn Caller, may_go_on: MayGoOn) -> Result<()> {
        let constants = &self.shelf.constants();
        match self.run_pass(Pass { constants, keeps_range: false, may_go_on }, caller) {
            Err(Error::Overflow) => {
                let note = "float16 overflowed or met NaN, so the run is repeated in float32";
                self.program.settings.log.write(Level::Info, note);
                report::add(|| serde_json::json!({ "event": "overflow" }));
                self.run_pass(Pass { constants, keeps_range: true, may_go_on }, caller)
            }
            other => other,
        }
    }

    /// Writes nothing to the caller's memory unless all of it was computed.
    fn run_pass(&self, pass: Pass, caller: &mut dyn Caller) -> Result<()> {
        let Self { program, mirrors, steady, .. } = self;
        let trusted = (program.settings.kv_cache == KvCache::Device).then_some(mirrors);
        let (mut outputs, mut updates) = program.compute(pass, caller, trusted, steady.as_ref())?;
        if program.trusted_a_separate_buffer(caller, &updates)? {
            (outputs, updates) = program.compute(pass, caller, None, steady.as_ref())?;
        }
        program.deliver_caches(caller, updates, mirrors)?;
        program.deliver(caller, &outputs)
    }
}

impl Program {
    fn constant<'a>(&self, pass: Pass<'a>, slot: Slot) -> Option<&'a Value> {
        pass.constants[self.first_constant + slot].as_ref()
    }

    /// The results do not borrow from the caller's tensors.
    fn compute(
        &self,
        pass: Pass,
        caller: &dyn Caller,
        mirrors: Option<&mirrors::Mirrors>,
        steady: Option<&SteadyInputs>,
    ) -> Result<(Vec<Value>, Vec<Update>)> {
        let fed = Fed { inputs: caller.inputs()?, mirrors };
        // A mirror can be a view of an input, and outlives the run.
        let lends = self.plan.inputs.iter().all(|&slot| self.plan.slots[slot].present.is_none());
        let (mut frame, mut for_device) = (Frame::new(), Vec::new());
        for (input, (tensor, &slot)) in fed.inputs.iter().zip(&self.plan.inputs).enumerate() {
            let info = &self.plan.slots[slot];
            if info.present.is_some() {
                let cache = CallerCache { input, dtype: tensor.dtype(), shape: tensor.shape().to_vec() };
                frame.insert(slot, Value::Caller(cache.into()));
            } else if info.on_host {
                frame.insert(slot, tensor.to_shared().into());
            } else {
                for_device.push((slot, tensor));
            }
        }
        if let Some(steady) = steady {
            let mut copied = for_device.clone();
            copied.retain(|it| !(lends && self.settings.reads_in_place && Loan::suits(it.1)));
            let found = steady.find(&copied, self.settings.device)?;
            for_device.retain(|it| !found.contains_key(&it.0));
            frame.extend(found.into_iter().map(|(slot, array)| (slot, array.into())));
        }
        let (slots, tensors): (Vec<_>, Vec<_>) = for_device.into_iter().unzip();
        let mut loans = Array::borrow_all(&tensors, lends)?;
        frame.extend(slots.into_iter().zip(loans.iter().map(|loan| loan.array.clone().into())));
        loans.retain(Loan::is_in_place);
        let (outputs, updates) = self.run_stages(pass, frame, Some(&fed))?;
        Ok((self.detached(outputs, &loans)?, updates))
    }

    /// The values, readable, and outside the inputs' memory, which the caller may have bound to an output too.
    fn detached(&self, mut values: Vec<Value>, loans: &[Loan]) -> Result<Vec<Value>> {
        make_readable(&mut values, self.settings.device)?;
        for value in &mut values {
            if let Value::Device(array) = value
                && let Some(view) = array.view().filter(|view| loans.iter().any(|loan| loan.backs(view)))
            {
                *value = view.to_shared().into();
            }
        }
        Ok(values)
    }

    /// Runs as the body of a control-flow op.
    fn call(&self, pass: Pass, arguments: Vec<Value>) -> Result<Vec<Value>> {
        // A counter left on the host would give each turn of a loop a signature of its own.
        let enter = |(argument, &slot): (Value, &Slot)| -> Result<(Slot, Value)> {
            match argument {
                Value::Host(tensor) if !self.plan.slots[slot].on_host => {
                    Ok((slot, Array::upload(&tensor)?.into()))
                }
                other => Ok((slot, other)),
            }
        };
        let frame = arguments.into_iter().zip(&self.plan.inputs).map(enter).collect::<Result<_>>()?;
        Ok(self.run_stages(pass, frame, None)?.0)
    }

    fn run_stages(
        &self,
        pass: Pass,
        mut frame: Frame,
        fed: Option<&Fed>,
    ) -> Result<(Vec<Value>, Vec<Update>)> {
        let mut all_updates = Vec::new();
        for (index, stage) in self.plan.stages.iter().enumerate() {
            let inputs = stage
                .live_in
                .iter()
                .map(|&slot| self.stage_input(&mut frame, slot))
                .collect::<Result<Vec<_>>>()?;
            stage.released.iter().for_each(|slot| drop(frame.remove(slot)));
            let (outputs, updates) = match stage.is_control() {
                true => (self.run_control(pass, index, inputs)?, Vec::new()),
                false => self.run_graph(pass, index, inputs, fed)?,
            };
            all_updates.extend(updates);
            frame.extend(stage.live_out.iter().copied().zip(outputs));
        }
        let output = |&slot: &Slot| {
            self.constant(pass, slot).or(frame.get(&slot)).cloned().ok_or_else(|| missing(slot))
        };
        Ok((self.plan.outputs.iter().map(output).collect::<Result<_>>()?, all_updates))
    }

    fn stage_input(&self, frame: &mut Frame, slot: Slot) -> Result<Value> {
        let info = &self.plan.slots[slot];
        if let Some(make) = &info.fresh {
            return Ok(Array::upload(&make())?.into());
        }
        let value = frame.get_mut(&slot).ok_or_else(|| missing(slot))?;
        if info.on_host && value.host().is_none() {
            *value = read(value, self.settings.device)?.into();
        }
        Ok(value.clone())
    }
}

fn missing(slot: Slot) -> Error {
    Error::Internal(format!("value {slot} is read before it is made"))
}

/// In one evaluation. Values that a stage exposed need no trip to the MLX thread.
fn make_readable(values: &mut [Value], device: Device) -> Result<()> {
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

fn read(value: &Value, device: Device) -> Result<Tensor> {
    let mut value = [value.clone()];
    make_readable(&mut value, device)?;
    match &value[0] {
        Value::Device(array) => array.view().map(|view| view.to_shared()),
        other => other.host().cloned(),
    }
    .ok_or_else(|| Error::Internal("a cache was read as a tensor".into()))
}
