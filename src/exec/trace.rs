//! Runs one step's lowering, which adds it to the lazy graph or folds it on the host.

use crate::error::{Error, Result, catch_panic};
use crate::ir::DType;
use crate::lowering::{Action, Checks, Context, Direct, Usage, Value};
use crate::mlx::gradient;
use crate::plan::{SlotInfo, Step};

/// Returns a value for each of the step's outputs, omitted ones included. With `keeps_range`, it works in
/// float32 where it would in float16.
pub fn trace_step(
    step: &Step,
    slots: &[SlotInfo],
    mut operands: Vec<Value>,
    is_repeat: bool,
    direct: Option<&Direct>,
    checks: &mut Checks,
) -> Result<Vec<Value>> {
    let keeps_range = is_repeat && step.provisional;
    let traced = catch_panic(|| {
        let Action::Trace(trace) = &step.lowering.action else {
            unreachable!("control steps are not traced")
        };
        for (operand, &(_, usage)) in operands.iter_mut().zip(&step.operands).filter(|_| keeps_range) {
            if usage == Usage::Any && operand.dtype() == Some(DType::F16) {
                *operand = operand.cast(DType::F32)?;
            }
        }
        let rank = channels_last_rank(&operands).filter(|_| step.lowering.properties.elementwise);
        let operands = match rank {
            Some(rank) => {
                operands.iter().map(|operand| to_channels_last(operand, rank)).collect::<Result<_>>()?
            }
            None => operands,
        };
        let mut context = Context {
            label: &step.label,
            operands: &operands,
            origins: &step.origins,
            must_fold: step.must_fold,
            keeps_range,
            is_repeat,
            direct,
            checks,
        };
        gradient::begin_node(&step.label);
        let mut results = trace(&mut context)?;
        gradient::note(results.iter().filter_map(Value::on_device))?;
        if rank.is_some() {
            results = results
                .iter()
                .map(|result| result.to_array().map(Value::ChannelsLast))
                .collect::<Result<_>>()?;
        }
        match keeps_range {
            true => round_what_leaves(step, slots, results),
            false => check_results(step, slots, &results).map(|()| results),
        }
    });
    traced.map_err(|error| error.at(&step.label))
}

/// Gives the results that other than provisional steps read their declared type.
fn round_what_leaves(step: &Step, slots: &[SlotInfo], mut results: Vec<Value>) -> Result<Vec<Value>> {
    for (result, slot) in results.iter_mut().zip(&step.outputs) {
        if slot.is_some_and(|slot| slots[slot].dtype == Some(DType::F16) && !slots[slot].is_provisional) {
            *result = result.cast(DType::F16)?;
        }
    }
    Ok(results)
}

/// The rank of the operands, if one that has the full rank is channels-last.
fn channels_last_rank(operands: &[Value]) -> Option<usize> {
    let rank = operands
        .iter()
        .find_map(|it| if let Value::ChannelsLast(array) = it { Some(array.rank()) } else { None })?;
    operands.iter().all(|operand| operand.shape().len() <= rank).then_some(rank)
}

fn to_channels_last(operand: &Value, rank: usize) -> Result<Value> {
    match operand.shape().iter().all(|&dim| dim == 1) && operand.host().is_some() {
        true => Ok(operand.clone()),
        false => Ok(operand.to_channels_last(rank)?.into()),
    }
}

pub fn check_results(step: &Step, slots: &[SlotInfo], results: &[Value]) -> Result<()> {
    for (index, slot) in step.outputs.iter().enumerate().filter_map(|(index, slot)| Some((index, (*slot)?))) {
        let Some(result) = results.get(index) else {
            return Err(Error::Internal(format!("output {index} was not made")));
        };
        if let (Some(found), Some(declared)) = (result.dtype(), slots[slot].dtype)
            && found != declared.storage()
        {
            return Err(Error::Internal(format!(
                "output {index} is {found}, and the model declares {declared}"
            )));
        }
    }
    Ok(())
}
