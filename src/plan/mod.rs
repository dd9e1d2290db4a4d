//! Turns a graph into steps, decides where each value lives, and cuts the steps at sync points.
//!
//! Nothing here touches MLX.

mod classes;
mod decoding;
mod stages;
mod steps;

use std::sync::Arc;

pub use stages::{Stage, Stretch};

use crate::error::Result;
use crate::ir::{Constant, DType, Graph, Tensor};
use crate::lowering::{Lowering, Usage};

/// Indexes `Plan::slots`: the graph's values, then those that steps add.
pub type Slot = usize;

pub struct Plan {
    pub slots: Vec<SlotInfo>,
    pub inputs: Vec<Slot>,
    pub outputs: Vec<Slot>,
    /// Run once, while loading.
    pub constant_steps: Vec<Step>,
    pub stages: Vec<Stage>,
}

#[derive(Default)]
pub struct SlotInfo {
    /// As the model declares it. `None` for sequences and for the slots that steps add.
    pub dtype: Option<DType>,
    pub stored: Option<Constant>,
    /// Stored, or made by a constant step.
    pub is_constant: bool,
    /// Some step needs its value on the host.
    pub on_host: bool,
    /// It is an output of the partition, so the stage that makes it shows it to the host.
    pub for_caller: bool,
    /// It is float16 between provisional steps only, so a repeated run holds it in float32.
    pub is_provisional: bool,
    /// For an input that is a cache in the caller's memory, the index of the output that continues it.
    pub present: Option<usize>,
    /// Makes its value for each run.
    pub fresh: Option<Box<dyn Fn() -> Tensor + Send + Sync>>,
}

pub struct Step {
    /// How errors name it.
    pub label: Arc<str>,
    /// Equal for steps that compute the same function.
    pub recipe: String,
    pub lowering: Lowering,
    /// The lowering's operands, then the captures of its bodies.
    pub operands: Vec<(Slot, Usage)>,
    pub captures: usize,
    /// The operands that nothing reads after it.
    pub last_reads: Vec<Slot>,
    pub outputs: Vec<Option<Slot>>,
    pub bodies: Vec<Plan>,
    /// For each operand, the partition's input whose elements it holds, if any.
    pub origins: Vec<Option<usize>>,
    /// Its results are needed on the host, and its operands will be there.
    pub must_fold: bool,
    /// It follows the length of a decoder's cache or of a loop's sequence, so it is built anew on each run.
    pub direct: bool,
    /// It works on something as long as that cache, such as a mask, which other layers may do alike.
    pub may_repeat: bool,
    /// As `Node::provisional`.
    pub provisional: bool,
}

impl Step {
    pub fn reads(&self) -> impl Iterator<Item = Slot> {
        self.operands.iter().map(|operand| operand.0)
    }

    pub fn results(&self) -> impl Iterator<Item = Slot> {
        self.outputs.iter().flatten().copied()
    }
}

impl Plan {
    /// For a partition. With `shows_outputs`, the host will read them.
    pub fn new(graph: &Graph, shows_outputs: bool) -> Result<Self> {
        let mut plan = Self::build(graph, true)?;
        if shows_outputs {
            plan.mark_for_caller(&graph.outputs);
        }
        Ok(plan)
    }

    fn mark_for_caller(&mut self, outputs: &[Slot]) {
        outputs.iter().for_each(|&slot| self.slots[slot].for_caller = true);
        for stage in &mut self.stages {
            let Step { lowering, outputs, bodies, .. } = &mut stage.stretches[0].steps[0];
            for body in bodies.iter_mut().filter(|_| lowering.properties.forwards) {
                let pairs = body.outputs.iter().zip(&*outputs);
                let shown = pairs.filter(|(_, outer)| outer.is_some_and(|slot| self.slots[slot].for_caller));
                body.mark_for_caller(&shown.map(|(&inner, _)| inner).collect::<Vec<_>>());
            }
        }
    }

    fn build(graph: &Graph, fed_by_caller: bool) -> Result<Self> {
        let (mut slots, steps) = steps::from_graph(graph)?;
        let (constant_steps, mut steps) = classes::separate_constants(&mut slots, steps);
        classes::mark_host_values(graph, &mut slots, &mut steps);
        classes::mark_provisional_values(graph, &mut slots, &steps);
        decoding::mark_direct_steps(graph, &slots, &mut steps);
        classes::mark_steps_on_given_sequences(graph, slots.len(), &mut steps);
        if fed_by_caller {
            decoding::mark_caller_caches(graph, &mut slots, &steps);
            classes::trace_origins(graph, slots.len(), &mut steps);
        }
        let stages = stages::cut(&slots, steps, &graph.outputs);
        Ok(Self {
            slots,
            inputs: graph.inputs.clone(),
            outputs: graph.outputs.clone(),
            constant_steps,
            stages,
        })
    }
}
