//! Cuts the steps into stages, each of which is one evaluation, and each stage into stretches.

use std::collections::BTreeSet;

use super::{Slot, SlotInfo, Step};
use crate::ir::DType;
use crate::lowering::{Action, Usage};

/// Steps that make one lazy graph, or a single step that cannot be part of one.
#[derive(Default)]
pub struct Stage {
    pub stretches: Vec<Stretch>,
    /// What it reads of the inputs, of earlier stages and of fresh values.
    pub live_in: Vec<Slot>,
    /// What later stages or the caller read of it.
    pub live_out: Vec<Slot>,
    /// What nothing reads after it.
    pub released: Vec<Slot>,
}

/// Steps that are compiled together, or else built anew on each run. Outside decoders a stage has one.
#[derive(Default)]
pub struct Stretch {
    pub steps: Vec<Step>,
    pub can_compile: bool,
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
        matches!(self.first_step().lowering.action, Action::Control(_))
    }

    fn push(&mut self, step: Step, slots: &[SlotInfo]) {
        let can_compile = !step.direct && !stands_alone(&step);
        if self.stretches.last().is_none_or(|last| last.can_compile != can_compile) {
            self.stretches.push(Stretch { can_compile, ..Stretch::default() });
        }
        let stretch = self.stretches.last_mut().expect("just made");
        stretch.uses_float64 |=
            step.reads().chain(step.results()).any(|slot| slots[slot].dtype == Some(DType::F64));
        stretch.steps.push(step);
    }
}

fn stands_alone(step: &Step) -> bool {
    step.lowering.properties.reads_back || matches!(step.lowering.action, Action::Control(_))
}

pub fn cut(slots: &[SlotInfo], steps: Vec<Step>, outputs: &[Slot]) -> Vec<Stage> {
    let mut stages: Vec<Stage> = Vec::new();
    // The stage that makes each slot, and whether it does so on the device.
    let mut made_in: Vec<Option<(usize, bool)>> = vec![None; slots.len()];
    for step in steps {
        let waits_for_device = |&(slot, usage): &(Slot, Usage)| {
            let on_host = usage == Usage::Host || (step.must_fold && usage == Usage::Any);
            on_host && made_in[slot].is_some_and(|(stage, on_device)| on_device && stage + 1 == stages.len())
        };
        let open = stages.last().is_some_and(|stage| !stands_alone(stage.first_step()));
        if !open || stands_alone(&step) || step.operands.iter().any(waits_for_device) {
            stages.push(Stage::default());
        }
        let current = stages.len() - 1;
        step.results().for_each(|slot| made_in[slot] = Some((current, !step.must_fold)));
        stages[current].push(step, slots);
    }

    let mut read_later = vec![false; slots.len()];
    outputs.iter().for_each(|&slot| read_later[slot] = true);
    for stage in stages.iter_mut().rev() {
        (stage.live_in, stage.live_out) = interface(stage.steps(), slots, &read_later);
        stage.released = stage.live_in.iter().copied().filter(|&slot| !read_later[slot]).collect();
        for stretch in stage.stretches.iter_mut().rev() {
            (stretch.live_in, stretch.live_out) = interface(stretch.steps.iter(), slots, &read_later);
            stretch.live_in.iter().for_each(|&slot| read_later[slot] = true);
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
