//! Cuts the steps into stages, each of which is one evaluation.

use super::{Slot, SlotInfo, Step};
use crate::ir::DType;
use crate::lowering::{Action, Usage};

/// Steps that make one lazy graph, or a single step that cannot be part of one.
#[derive(Default)]
pub struct Stage {
    pub steps: Vec<Step>,
    /// What it reads of the inputs, of earlier stages and of fresh values.
    pub live_in: Vec<Slot>,
    /// What later stages or the caller read of it.
    pub live_out: Vec<Slot>,
    /// What nothing reads after it.
    pub released: Vec<Slot>,
    /// Some of it runs on MLX's CPU stream.
    pub uses_float64: bool,
}

impl Stage {
    pub fn is_control(&self) -> bool {
        matches!(self.steps[0].lowering.action, Action::Control(_))
    }

    pub fn can_compile(&self) -> bool {
        !stands_alone(&self.steps[0])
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
        let open = stages.last().is_some_and(Stage::can_compile);
        if !open || stands_alone(&step) || step.operands.iter().any(waits_for_device) {
            stages.push(Stage::default());
        }
        let current = stages.len() - 1;
        step.results().for_each(|slot| made_in[slot] = Some((current, !step.must_fold)));
        stages[current].uses_float64 |=
            step.reads().chain(step.results()).any(|slot| slots[slot].dtype == Some(DType::F64));
        stages[current].steps.push(step);
    }

    let mut read_later = vec![false; slots.len()];
    outputs.iter().for_each(|&slot| read_later[slot] = true);
    for (index, stage) in stages.iter_mut().enumerate().rev() {
        stage.live_out =
            stage.steps.iter().flat_map(Step::results).filter(|&slot| read_later[slot]).collect();
        let from_outside =
            |&slot: &Slot| !slots[slot].is_constant && made_in[slot].is_none_or(|made| made.0 != index);
        stage.live_in = stage.steps.iter().flat_map(Step::reads).filter(from_outside).collect();
        stage.live_in.sort_unstable();
        stage.live_in.dedup();
        stage.released = stage.live_in.iter().copied().filter(|&slot| !read_later[slot]).collect();
        stage.live_in.iter().for_each(|&slot| read_later[slot] = true);
    }
    stages
}
