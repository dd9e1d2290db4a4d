//! Finds a decoder's caches, and the steps that follow their length, which changes with each token.

use super::{Slot, SlotInfo, Step};
use crate::ir::Graph;
use crate::lowering::Usage;

/// Marks the steps that are built anew on each run, so that the stretches between them can be compiled once.
pub fn mark_direct_steps(graph: &Graph, slots: &[SlotInfo], steps: &mut [Step]) {
    let slot_count = slots.len();
    let mut grows = vec![false; slot_count];
    let is_free_input =
        |slot: &Slot| graph.inputs.contains(slot) && graph.values[*slot].fixed_shape().is_none();
    for step in steps.iter_mut() {
        let presents: Vec<_> = step.results().filter(|slot| graph.outputs.contains(slot)).collect();
        if step.lowering.properties.lengthens && !presents.is_empty() {
            let pasts: Vec<_> = step
                .reads()
                .filter(is_free_input)
                .filter(|&slot| graph.values[slot].rank() >= Some(3))
                .collect();
            pasts
                .iter()
                .chain(presents.iter().filter(|_| !pasts.is_empty()))
                .for_each(|&slot| grows[slot] = true);
        }
        for &(slot, usage) in &step.operands {
            grows[slot] |= matches!(usage, Usage::Past { .. });
        }
    }

    // A product with a cache ends its reach. What the device makes of the cache's dimensions is followed
    // until it meets other data.
    let (mut is_dimension, mut is_sized) = (vec![false; slot_count], vec![false; slot_count]);
    for step in steps.iter_mut() {
        let reads = |shape_only: bool| {
            step.operands
                .iter()
                .any(|&(slot, usage)| grows[slot] && (usage == Usage::ShapeOnly) == shape_only)
        };
        let (carries, measures) =
            (reads(false), reads(true) || step.must_fold && step.reads().any(|slot| is_dimension[slot]));
        let properties = step.lowering.properties;
        let cuts_to_size =
            step.operands.iter().any(|&(slot, usage)| usage == Usage::Host && is_dimension[slot]);
        let only_sized = step.reads().any(|slot| is_sized[slot])
            && step.reads().all(|slot| is_sized[slot] || slots[slot].is_constant);
        let sized = (cuts_to_size || only_sized) && !(carries || step.must_fold || properties.heavy);
        step.direct = carries || measures || properties.varies || sized;
        step.may_repeat = sized;
        for slot in step.results() {
            grows[slot] |= carries && !step.lowering.properties.heavy;
            is_dimension[slot] = measures && step.must_fold;
            is_sized[slot] = sized;
        }
    }

    // The host arithmetic that feeds a varying step varies too.
    let mut varies = vec![false; slot_count];
    for step in steps.iter_mut().rev() {
        let feeds = step.must_fold && step.results().any(|slot| varies[slot]);
        step.direct |= feeds;
        for &(slot, usage) in &step.operands {
            varies[slot] |= (feeds && usage != Usage::ShapeOnly)
                || (step.lowering.properties.varies && usage == Usage::Host);
        }
    }
}

/// A step's caches stay in the caller's memory if no other step needs the elements of their pasts and presents.
pub fn mark_caller_caches(graph: &Graph, slots: &mut [SlotInfo], steps: &[Step]) {
    let (mut uses, mut measured) = (vec![0; slots.len()], vec![false; slots.len()]);
    graph.outputs.iter().for_each(|&slot| uses[slot] += 1);
    for &(slot, usage) in steps.iter().flat_map(|step| &step.operands) {
        match usage {
            Usage::ShapeOnly => measured[slot] = true,
            _ => uses[slot] += 1,
        }
    }
    for step in steps {
        let cache = |&(past, usage): &(Slot, Usage)| {
            let Usage::Past { present } = usage else { return None };
            let present = step.outputs.get(present).copied().flatten().filter(|&present| {
                graph.inputs.contains(&past)
                    && (uses[past], uses[present], measured[present]) == (1, 1, false)
            });
            Some(
                graph.outputs.iter().position(|&output| Some(output) == present).map(|output| (past, output)),
            )
        };
        for (past, output) in
            step.operands.iter().filter_map(cache).collect::<Option<Vec<_>>>().unwrap_or_default()
        {
            slots[past].present = Some(output);
        }
    }
}
