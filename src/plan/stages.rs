//! Cuts the steps into stages, at control flow and wherever the host needs a result, and each stage into stretches.

use std::collections::{BTreeSet, HashMap};

use super::{Slot, SlotInfo, Step};
use crate::ir::DType;
use crate::lowering::{Action, Usage};

/// Steps that make one lazy graph, or a single control-flow step.
#[derive(Default)]
pub struct Stage {
    pub stretches: Vec<Stretch>,
    /// What it reads of the inputs, of earlier stages and of fresh values.
    pub live_in: Vec<Slot>,
    /// What later stages or the caller read of it.
    pub live_out: Vec<Slot>,
    /// What nothing reads after it.
    pub released: Vec<Slot>,
    /// The stages before it must be evaluated. Otherwise it joins their lazy graph.
    pub needs_results: bool,
}

/// Steps that are compiled together, or else built anew on each run.
#[derive(Default)]
pub struct Stretch {
    pub steps: Vec<Step>,
    pub can_compile: bool,
    pub in_decoder: bool,
    /// What it reads from before it, constants aside.
    pub live_in: Vec<Slot>,
    /// What is read of it afterwards.
    pub live_out: Vec<Slot>,
    /// Some of it runs on MLX's CPU stream.
    pub uses_float64: bool,
}

impl Stage {
    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.stretches.iter().flat_map(|stretch| &stretch.steps)
    }

    pub fn first_step(&self) -> &Step {
        &self.stretches[0].steps[0]
    }

    pub fn is_control(&self) -> bool {
        is_control(self.first_step())
    }

    /// Each step goes into the earliest stretch of its kind that its operands allow, which makes the fewest.
    fn new(steps: Vec<Step>, slots: &[SlotInfo]) -> Self {
        let (mut stretches, mut made_in) = (Vec::<Stretch>::new(), HashMap::new());
        for step in steps {
            let can_compile = !step.direct && !begins_a_stage(&step);
            let earliest: usize =
                step.reads().filter_map(|slot| made_in.get(&slot).copied()).max().unwrap_or(0);
            let index = earliest + usize::from((earliest % 2 == 1) != can_compile);
            while stretches.len() <= index {
                stretches.push(Stretch { can_compile: stretches.len() % 2 == 1, ..Stretch::default() });
            }
            made_in.extend(step.results().map(|slot| (slot, index)));
            stretches[index].uses_float64 |=
                step.reads().chain(step.results()).any(|slot| slots[slot].dtype == Some(DType::F64));
            stretches[index].steps.push(step);
        }
        stretches.retain(|stretch| !stretch.steps.is_empty());
        let in_decoder = stretches.iter().flat_map(|stretch| &stretch.steps).any(|step| step.direct);
        stretches.iter_mut().for_each(|stretch| stretch.in_decoder = in_decoder);
        Self { stretches, ..Self::default() }
    }
}

fn is_control(step: &Step) -> bool {
    matches!(step.lowering.action, Action::Control(_))
}

/// What reads back evaluates its operands, which must not happen while a graph's intermediates are held.
fn begins_a_stage(step: &Step) -> bool {
    step.lowering.properties.reads_back || is_control(step)
}

pub fn cut(slots: &[SlotInfo], steps: Vec<Step>, outputs: &[Slot]) -> Vec<Stage> {
    let mut stages: Vec<Vec<Step>> = Vec::new();
    // The stage that makes each slot, and whether it does so on the device.
    let mut made_in: Vec<Option<(usize, bool)>> = vec![None; slots.len()];
    for step in steps {
        let waits_for_device = |&(slot, usage): &(Slot, Usage)| {
            let on_host = usage == Usage::Host || (step.must_fold && usage == Usage::Any);
            on_host && made_in[slot].is_some_and(|(stage, on_device)| on_device && stage + 1 == stages.len())
        };
        let open = stages.last().is_some_and(|stage| !is_control(&stage[0]));
        if !open || begins_a_stage(&step) || step.operands.iter().any(waits_for_device) {
            stages.push(Vec::new());
        }
        let current = stages.len() - 1;
        step.results().for_each(|slot| made_in[slot] = Some((current, !step.must_fold)));
        stages[current].push(step);
    }
    let mut stages: Vec<_> = stages.into_iter().map(|steps| Stage::new(steps, slots)).collect();

    let mut read_later = vec![false; slots.len()];
    outputs.iter().for_each(|&slot| read_later[slot] = true);
    for stage in stages.iter_mut().rev() {
        (stage.live_in, stage.live_out) = interface(stage.steps(), slots, &read_later);
        let (first, is_on_device) = (stage.first_step(), |slot: Slot| made_in[slot].is_some_and(|it| it.1));
        stage.needs_results = begins_a_stage(first) && !first.lowering.properties.forwards
            || stage.live_in.iter().any(|&slot| slots[slot].on_host && is_on_device(slot));
        stage.released = stage.live_in.iter().copied().filter(|&slot| !read_later[slot]).collect();
        for stretch in stage.stretches.iter_mut().rev() {
            (stretch.live_in, stretch.live_out) = interface(stretch.steps.iter(), slots, &read_later);
            for step in stretch.steps.iter_mut().rev() {
                step.last_reads =
                    step.reads().filter(|&slot| !std::mem::replace(&mut read_later[slot], true)).collect();
            }
        }
    }
    stages
}

/// What the steps read from outside, in order of slot, and what is read of them afterwards.
fn interface<'a>(
    steps: impl Iterator<Item = &'a Step>,
    slots: &[SlotInfo],
    read_later: &[bool],
) -> (Vec<Slot>, Vec<Slot>) {
    let (mut read, mut made) = (BTreeSet::new(), BTreeSet::new());
    for step in steps {
        read.extend(step.reads().filter(|&slot| !slots[slot].is_constant && !made.contains(&slot)));
        made.extend(step.results());
    }
    (read.into_iter().collect(), made.into_iter().filter(|&slot| read_later[slot]).collect())
}
