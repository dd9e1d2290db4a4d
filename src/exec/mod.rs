//! Loads a plan's constants and runs it, stage by stage. This is on the caller's thread, which hands the
//! MLX thread one stage at a time, so that sessions take turns.

mod cache;
mod control;
mod load;
mod signature;
mod stage;
mod trace;

use std::collections::HashMap;
use std::sync::Arc;

pub use load::WeightSource;

use crate::error::{Error, Result};
use crate::ir::{DType, Tensor, TensorView};
use crate::log::Log;
use crate::lowering::Value;
use crate::mlx::{self, Array, Device};
use crate::options::Compile;
use crate::plan::{Plan, Slot};

#[derive(Clone)]
pub struct Settings {
    pub device: Device,
    pub compile: Compile,
    pub log: Arc<dyn Log>,
}

/// A plan that is ready to run, from any number of threads at once.
pub struct Program {
    plan: Plan,
    settings: Settings,
    /// By slot: the constants that runs read.
    constants: Vec<Option<Value>>,
    /// By stage.
    caches: Vec<cache::StageCache>,
    /// By stage: the bodies of its control-flow step.
    bodies: Vec<Vec<Program>>,
}

/// The values that are live between two stages.
type Frame = HashMap<Slot, Value>;

impl Program {
    pub fn load(plan: Plan, settings: &Settings, weights: &dyn WeightSource) -> Result<Self> {
        load::Loader::new(settings, weights).load(plan)
    }

    /// Runs on the caller's tensors. The outputs do not borrow from them.
    pub fn run(&self, inputs: &[TensorView]) -> Result<Vec<Value>> {
        let enter = |(input, &slot): (&TensorView, &Slot)| -> Result<(Slot, Value)> {
            let on_host = self.plan.slots[slot].on_host;
            Ok((slot, if on_host { input.to_shared().into() } else { Array::upload(input)?.into() }))
        };
        self.run_stages(inputs.iter().zip(&self.plan.inputs).map(enter).collect::<Result<_>>()?, Some(inputs))
    }

    /// Gives `write` the index, declared type and elements of each output of a run.
    pub fn deliver(
        &self,
        outputs: &[Value],
        mut write: impl FnMut(usize, DType, TensorView) -> Result<()>,
    ) -> Result<()> {
        for (index, (output, &slot)) in outputs.iter().zip(&self.plan.outputs).enumerate() {
            with_view(output, self.settings.device, |view| {
                write(index, self.plan.slots[slot].dtype.unwrap_or(view.dtype()), view)
            })?;
        }
        Ok(())
    }

    /// Runs as the body of a control-flow op.
    fn call(&self, arguments: Vec<Value>) -> Result<Vec<Value>> {
        // A counter left on the host would give each turn of a loop a signature of its own.
        let enter = |(argument, &slot): (Value, &Slot)| -> Result<(Slot, Value)> {
            match argument {
                Value::Host(tensor) if !self.plan.slots[slot].on_host => {
                    Ok((slot, Array::upload(&tensor)?.into()))
                }
                other => Ok((slot, other)),
            }
        };
        self.run_stages(arguments.into_iter().zip(&self.plan.inputs).map(enter).collect::<Result<_>>()?, None)
    }

    fn run_stages(&self, mut frame: Frame, fed: Option<&[TensorView]>) -> Result<Vec<Value>> {
        for (index, stage) in self.plan.stages.iter().enumerate() {
            let inputs = stage
                .live_in
                .iter()
                .map(|&slot| self.stage_input(&mut frame, slot))
                .collect::<Result<Vec<_>>>()?;
            stage.released.iter().for_each(|slot| drop(frame.remove(slot)));
            let outputs = match stage.is_control() {
                true => self.run_control(index, inputs)?,
                false => self.run_graph(index, inputs, fed)?,
            };
            frame.extend(stage.live_out.iter().copied().zip(outputs));
        }
        let output = |&slot: &Slot| {
            self.constants[slot].as_ref().or(frame.get(&slot)).cloned().ok_or_else(|| missing(slot))
        };
        self.plan.outputs.iter().map(output).collect()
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

/// Gives `look` an evaluated value's elements. Values that a stage exposed need no trip to the MLX thread.
fn with_view<T>(value: &Value, device: Device, look: impl FnOnce(TensorView) -> Result<T>) -> Result<T> {
    if let Some(tensor) = value.host() {
        return look(Tensor::new(tensor.dtype(), tensor.shape().to_vec(), tensor.bytes().into())?);
    }
    let readable = match value {
        Value::Device(array) if array.view().is_some() => array.clone(),
        _ => mlx::run(device, || value.to_array()?.to_readable())?,
    };
    look(readable.view().expect("a readable array has a view"))
}

fn read(value: &Value, device: Device) -> Result<Tensor> {
    with_view(value, device, |view| Ok(view.to_shared()))
}
