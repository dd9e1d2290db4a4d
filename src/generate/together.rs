//! A step of a decoder that is split among ranks.
//!
//! Whatever happens on one rank, each makes the same exchanges and returns the same outcome. So steps do not
//! overlap, and one that must be repeated is repeated by all.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};

use super::batch::{Batch, Outcome, Step};
use super::inputs::Input;
use super::running::Failure;
use super::sampling;
use crate::error::{Error, Result};
use crate::exec::Call;
use crate::ir::{DType, Tensor, shape};
use crate::mlx::{self, Group};
use crate::ranks::{Share, Way};
use crate::requests::pulse;

/// What a rank tells the others.
#[derive(Serialize, Deserialize)]
struct Told {
    /// Of the step that it was asked for.
    mark: u32,
    outcome: Outcome,
}

fn encoded(message: &impl Serialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    ciborium::into_writer(message, &mut bytes).expect("plain values");
    bytes
}

fn out_of_step(_: impl std::error::Error) -> Error {
    Error::Invalid("the ranks are out of step".into())
}

/// The first failure, or else the last rank's tokens. Its choice counts, since other chips may round differently.
fn agree(group: Group, mark: u32, outcome: Outcome) -> Result<Outcome> {
    let decoded = |it: &Vec<u8>| ciborium::from_reader::<Told, _>(&it[..]).map_err(out_of_step);
    let all =
        group.gather(&encoded(&Told { mark, outcome }))?.iter().map(decoded).collect::<Result<Vec<_>>>()?;
    if let Some(rank) = all.iter().position(|it| it.mark != all[0].mark) {
        let cause =
            format!("ranks 0 and {rank} were given different steps, expected the same calls on every rank");
        return Ok(Outcome { failure: Some(cause), ..Outcome::default() });
    }
    let rank = all.iter().position(|it| it.outcome.failure.is_some()).unwrap_or(all.len() - 1);
    let outcome = all.into_iter().nth(rank).expect("a rank").outcome;
    Ok(Outcome { failure: outcome.failure.map(|it| format!("rank {rank}: {it}")), ..outcome })
}

/// `None` says that this rank or an earlier one has failed.
fn send(group: Group, values: Option<&[Tensor]>) -> Result<()> {
    let outlines = values.map(|all| all.iter().map(|it| (it.dtype(), it.shape())).collect::<Vec<_>>());
    let mut message = encoded(&outlines);
    values.into_iter().flatten().for_each(|it| message.extend(it.bytes()));
    group.send(&message)
}

fn receive(group: Group) -> Result<Option<Vec<Tensor>>> {
    let message = group.receive()?;
    let mut rest = &message[..];
    let outlines: Option<Vec<(DType, Vec<i64>)>> = ciborium::from_reader(&mut rest).map_err(out_of_step)?;
    let value = |(dtype, dims): (DType, Vec<i64>)| {
        let bytes = rest.split_off(..shape::size(&dims)? as usize * dtype.size()).unwrap_or_default();
        Tensor::new(dtype, dims, bytes.into())
    };
    outlines.map(|all| all.into_iter().map(value).collect()).transpose()
}

/// What a rank's own part of a step has come to.
#[derive(Default)]
struct Progress {
    /// The ranks of a tensor split agree before any begins its sums.
    agreed: Option<Outcome>,
    outcome: Outcome,
    sent: Option<Vec<Tensor>>,
}

impl Batch {
    /// Takes a whole step. An error means that the ranks can no longer reach each other.
    pub fn step_together(&self, mut step: Step, data: &[u8]) -> Result<Outcome> {
        let share =
            self.decoder.model.share.as_ref().ok_or_else(|| Error::Internal("the model is whole".into()))?;
        let (_busy, mut hasher) = (pulse::Busy::begin(), DefaultHasher::new());
        (data, &step.extent.held, step.choices.len()).hash(&mut hasher);
        let (mark, is_pipeline) = (hasher.finish() as u32, share.way == Way::Pipeline);
        let received = mlx::run(self.device, || match Group::join()? {
            group if is_pipeline && group.rank > 0 => receive(group),
            _ => Ok(Some(Vec::new())),
        })?;
        let mut progress = Progress::default();
        if let Some(values) = received {
            step.inputs.extend(share.received.iter().cloned().zip(values.into_iter().map(Input::Received)));
            let attempt = self.decoder.model.partition().and_then(|partition| {
                let call = || Call::new(&partition, step.precautions, &|| Ok(()));
                let work = || Ok(self.own_part(&call(), share, (&step, data, mark), &mut progress));
                partition.admitted(|| mlx::run(self.device, work))
            });
            if let Err(failure) = attempt.unwrap_or_else(|error| Err((error, None))) {
                progress.sent = None;
                mlx::run(self.device, || {
                    progress.outcome.fail(failure);
                    Ok(())
                })?;
            }
        }
        mlx::run(self.device, || {
            let group = Group::join()?;
            if is_pipeline && group.rank + 1 < group.ranks {
                send(group, progress.sent.as_deref())?;
            }
            match progress.agreed.filter(|it| it.failure.is_some()) {
                Some(failed) => Ok(failed),
                None => agree(group, mark, progress.outcome),
            }
        })
    }

    /// A rank of a tensor split that fails before the agreement takes part in that with its last word.
    fn own_part(
        &self,
        call: &Call,
        share: &Share,
        (step, data, mark): (&Step, &[u8], u32),
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        let mut work = || {
            let (outputs, mut pending) = self.call_alone(call, step, data)?;
            let group = Group::join()?;
            let sent =
                outputs[outputs.len() - share.sent.len()..].iter().map(|it| it.to_array()?.contiguous());
            let sent = sent.collect::<Result<Vec<_>>>()?;
            sent.iter().for_each(|it| pending.show(it));
            let logits =
                (share.way == Way::Tensor || group.rank + 1 == group.ranks).then(|| outputs[0].to_array());
            let chosen =
                logits.map(|it| sampling::choose(&it?, &step.choices, None, &mut pending)).transpose()?;
            drop(outputs);
            if share.way == Way::Tensor
                && progress.agreed.insert(agree(group, mark, Outcome::default())?).failure.is_some()
            {
                return Ok(());
            }
            let ((), peak) = mlx::with_peak(|| pending.finish())?;
            self.decoder.model.partition()?.settings().account.note_working_memory(peak);
            progress.sent = Some(sent.iter().map(mlx::Array::to_host).collect::<Result<_>>()?);
            progress.outcome.tokens = chosen.filter(|_| group.rank + 1 == group.ranks).map(|it| it.read());
            Ok(())
        };
        work().map_err(|error: Error| (error.clone(), call.remedy(&error)))
    }
}
