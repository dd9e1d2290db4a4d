//! Works out each value's class: constant, computed on the host, fed by the caller, or on the device.

use super::{SlotInfo, Step};
use crate::ir::{Constant, Graph, ValueInfo, ValueType};
use crate::lowering::{Action, Usage};

/// Splits the steps into those that run once while loading and those that run each time.
pub fn separate_constants(slots: &mut [SlotInfo], steps: Vec<Step>) -> (Vec<Step>, Vec<Step>) {
    steps.into_iter().partition(|step| {
        let once = matches!(step.lowering.action, Action::Trace(_)) && !step.lowering.properties.expands;
        let constant = once && step.reads().all(|slot| slots[slot].is_constant);
        step.results().for_each(|slot| slots[slot].is_constant = constant);
        constant
    })
}

/// Marks what steps need on the host. Where shape arithmetic can make such a value, it does, and its
/// operands are needed in turn. Anything else is read back from the device.
pub fn mark_host_values(graph: &Graph, slots: &mut [SlotInfo], steps: &mut [Step]) {
    for &(slot, usage) in steps.iter().flat_map(|step| &step.operands) {
        slots[slot].on_host |= usage == Usage::Host;
    }
    let cheap_constant =
        |slot: &SlotInfo| slot.is_constant && !matches!(slot.stored, Some(Constant::Weight(_)));
    let mut reachable: Vec<_> = slots.iter().map(|slot| slot.on_host || cheap_constant(slot)).collect();
    let mut only_condensed = vec![true; slots.len()];
    for step in steps.iter().filter(|step| !step.lowering.properties.condenses) {
        step.operands.iter().for_each(|&(slot, usage)| only_condensed[slot] &= usage == Usage::ShapeOnly);
    }
    for &input in &graph.inputs {
        reachable[input] |= only_condensed[input] || looks_like_a_parameter(&graph.values[input]);
    }
    let mut foldable = vec![false; steps.len()];
    for (index, step) in steps.iter().enumerate() {
        let has_operands =
            step.operands.iter().all(|&(slot, usage)| usage == Usage::ShapeOnly || reachable[slot]);
        foldable[index] = step.lowering.properties.folds && has_operands;
        step.results().for_each(|slot| reachable[slot] |= foldable[index]);
    }
    for (step, foldable) in steps.iter_mut().zip(foldable).rev() {
        step.must_fold = foldable && step.results().any(|slot| slots[slot].on_host);
        for &(slot, usage) in &step.operands {
            slots[slot].on_host |= step.must_fold && usage != Usage::ShapeOnly;
        }
    }
}

pub fn mark_provisional_values(graph: &Graph, slots: &mut [SlotInfo], steps: &[Step]) {
    for step in steps {
        step.results().for_each(|slot| slots[slot].is_provisional = step.provisional);
        for &(slot, usage) in &step.operands {
            slots[slot].is_provisional &= step.provisional || usage == Usage::ShapeOnly;
        }
    }
    graph.outputs.iter().for_each(|&slot| slots[slot].is_provisional = false);
}

/// Whether an input is likely small enough to compute on, and to key compiled graphs on.
fn looks_like_a_parameter(input: &ValueInfo) -> bool {
    match input.rank() {
        Some(rank) => rank <= 1,
        None => input.dtype().is_some_and(|dtype| !dtype.is_float()),
    }
}

/// Finds the operands that are just an input in another shape, so that they can be checked on the host.
pub fn trace_origins(graph: &Graph, slot_count: usize, steps: &mut [Step]) {
    let mut origins = vec![None; slot_count];
    for (index, &input) in graph.inputs.iter().enumerate() {
        origins[input] = Some(index);
    }
    // A step that reads back evaluates before the checks on inputs are made.
    for step in steps.iter_mut().filter(|step| !step.lowering.properties.reads_back) {
        step.origins = step.reads().map(|slot| origins[slot]).collect();
        if step.lowering.properties.rearranges {
            step.results().for_each(|slot| origins[slot] = step.origins[0]);
        }
    }
}

/// A sequence that enters or leaves a body may have another length each time, and a signature would list all its items.
pub fn mark_steps_on_given_sequences(graph: &Graph, slot_count: usize, steps: &mut [Step]) {
    let is_sequence =
        |slot: &usize| graph.values.get(*slot).is_some_and(|it| matches!(it.ty, ValueType::Sequence(_)));
    let mut is_given = vec![false; slot_count];
    graph.inputs.iter().copied().filter(is_sequence).for_each(|slot| is_given[slot] = true);
    for step in steps {
        let reads_one = step.reads().any(|slot| is_given[slot]);
        step.direct |= reads_one;
        if reads_one || !step.bodies.is_empty() {
            step.results().filter(is_sequence).for_each(|slot| is_given[slot] = true);
        }
    }
}
