//! The device's side of `ort_mlx.generate`: caches, steps and sampling, on the lazy call.
//!
//! The Python package decides which tokens each step gets, and asks for it through [`Request`].

mod batch;
mod caches;
mod inputs;
mod running;
mod sampling;
mod states;
mod together;

use std::sync::Arc;

use serde::Deserialize;
use serde_json::json;

use self::batch::{Batch, Decoder, Step};
use self::caches::{Caches, Form, Layout, Move};
use self::inputs::{Given, Inputs};
use self::sampling::Choice;
use self::states::{StateForm, StateLayout};
use crate::error::{Error, Result};
use crate::exec::{Call, Ending, Pending, Precautions};
use crate::mlx::{self, Array};
use crate::options::Options;
use crate::requests::loading::Model;
use crate::requests::objects::{self, Named};
use crate::requests::{Sent, hold};

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// Each cache and state with the names of its past and present.
    Decoder {
        model: Named<Model>,
        caches: Vec<(String, String, Form)>,
        states: Vec<(String, String, StateForm)>,
    },
    /// Calls a model without caches, and holds its results.
    Call {
        model: Named<Model>,
        inputs: Inputs,
    },
    Batch {
        decoder: Named<Decoder>,
        sources: Vec<(Named<Batch>, Move)>,
    },
    Advance {
        batch: Named<Batch>,
        step: Step,
    },
    StepTogether {
        batch: Named<Batch>,
        step: Step,
    },
    Finish {
        batch: Named<Batch>,
    },
    SetSpare {
        batch: Named<Batch>,
        is_spare: bool,
    },
    /// For logits that came from `Run`.
    Choose {
        logits: Sent,
        choices: Vec<Choice>,
        device: String,
    },
}

/// `data` has the elements of its tensors.
pub fn serve(request: Request, data: &[u8]) -> Result<serde_json::Value> {
    Ok(match request {
        Request::Decoder { model, caches, states } => {
            let caches = caches.iter().map(|(past, present, form)| layout(&model.0, past, present, *form));
            let state = |(past, present, form): (String, String, _)| {
                places(&model.0, &past, &present).map(|(input, output)| StateLayout { input, output, form })
            };
            let (caches, states) =
                (caches.collect::<Result<_>>()?, states.into_iter().map(state).collect::<Result<_>>()?);
            let decoder = Decoder { caches, states, model: model.0 };
            let are_paired = decoder.caches.iter().all(|it| it.is_paired);
            json!({ "are_paired": are_paired, "id": objects::add(Arc::new(decoder)) })
        }
        Request::Call { model, inputs } => {
            json!(hold(call(&model.0, &inputs, data, Precautions::default())?))
        }
        Request::Batch { decoder, sources } => {
            let sources: Vec<_> = sources.into_iter().map(|(batch, rows)| (batch.0, rows)).collect();
            json!(objects::add(Batch::new(decoder.0, &sources)?))
        }
        Request::Advance { batch, step } => json!(batch.0.advance(&step, data)?),
        Request::StepTogether { batch, step } => json!(batch.0.step_together(step, data)?),
        Request::Finish { batch } => json!(batch.0.finish()?),
        Request::SetSpare { batch, is_spare } => json!(batch.0.set_spare(is_spare)),
        Request::Choose { logits, choices, device } => {
            let device = Options::parse(&[("device".into(), device)])?.device()?;
            json!(mlx::run(device, || {
                let (logits, mut pending) = (Array::upload(&logits.read(data)?)?, Pending::default());
                let chosen = sampling::choose(&logits, &choices, None, &mut pending)?;
                pending.finish().map(|()| chosen.read())
            })?)
        }
    })
}

/// Among the inputs, and among the outputs.
fn places(model: &Model, past: &str, present: &str) -> Result<(usize, usize)> {
    let find = |names: &[String], name: &str| {
        let position = names.iter().position(|it| it == name);
        position.ok_or_else(|| Error::Internal(format!("the partition has no \"{name}\"")))
    };
    Ok((find(&model.inputs, past)?, find(&model.outputs, present)?))
}

fn layout(model: &Model, past: &str, present: &str, form: Form) -> Result<Layout> {
    let ((input, output), partition) = (places(model, past, present)?, model.partition()?);
    let plan = partition.plan();
    Ok(Layout { input, output, form, is_paired: plan.slots[plan.inputs[input]].present.is_some() })
}

fn call(model: &Model, inputs: &Inputs, data: &[u8], precautions: Precautions) -> Result<Vec<Array>> {
    let partition = model.partition()?;
    let (device, caches) = (partition.settings().device, &Caches::default());
    let given = Given { names: &model.inputs, inputs, data, chosen: None, caches, held: &[] };
    let values =
        mlx::run(device, || (0..model.inputs.len()).map(|at| given.input(at)?.value(data, None)).collect())?;
    let attempt = partition.admitted(|| {
        let call = Call::new(&partition, precautions, &|| Ok(()));
        let results = call.make(values, &given, Ending::Lazy).and_then(|(outputs, mut pending)| {
            mlx::run(device, || {
                // Every step reads them, so they are packed once.
                let packed =
                    outputs.into_iter().map(|it| it.to_array()?.contiguous()).collect::<Result<Vec<_>>>()?;
                packed.iter().for_each(|array| pending.compute(array));
                let ((), peak) = mlx::with_peak(|| pending.finish())?;
                partition.settings().account.note_working_memory(peak);
                Ok(packed)
            })
        });
        Ok(results.map_err(|error| (call.remedy(&error), error)))
    });
    attempt?.or_else(|(remedy, error)| call(model, inputs, data, remedy.ok_or(error)?))
}
