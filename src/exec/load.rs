//! Puts a plan's constants on the device, laid out as its steps want them.
//!
//! It works in batches, each of which is one evaluation. A weight is copied in for the first batch that needs it and
//! dropped once what was made from it is ready, so loading never holds much more than the result.

use std::sync::Arc;

use super::constants::{Batch, Shared, Table, Task};
use super::{Program, Settings};
use crate::error::Result;
use crate::ir::{Constant, WeightSource};
use crate::lowering::Value;
use crate::mlx::{self, Array};
use crate::plan::{Plan, Stage};
use crate::replay::History;

/// A batch copies in this many bytes, or one part in `LEAST_BATCHES` of a small model's weights.
const BATCH_BYTES: usize = 16 << 20;
const LEAST_BATCHES: usize = 16;
/// Steps can make many times what they read, as dequantizing does. This many times is evaluated at once.
const GROWTH: usize = 4;
/// Other sessions wait for a batch to end.
const BATCH_TASKS: usize = 256;

pub(super) struct Loader<'a> {
    settings: &'a Settings,
    weights: &'a dyn WeightSource,
    shared: Shared,
    /// By slot, one plan after another.
    constants: Vec<Option<Value>>,
    pub stored_bytes: usize,
}

impl<'a> Loader<'a> {
    pub fn new(settings: &'a Settings, weights: &'a dyn WeightSource) -> Result<Self> {
        let sizes = (0..weights.count()).map(|id| weights.byte_size(id));
        let stored_bytes = sizes.sum::<Result<_>>()?;
        Ok(Self { settings, weights, shared: Shared::default(), constants: Vec::new(), stored_bytes })
    }

    pub fn load_all(
        mut self,
        plans: impl IntoIterator<Item = Plan>,
    ) -> Result<(Vec<Program>, Vec<Option<Value>>)> {
        Ok((plans.into_iter().map(|it| self.load(it)).collect::<Result<_>>()?, self.constants))
    }

    fn load(&mut self, mut plan: Plan) -> Result<Program> {
        let (first_constant, constants) = (self.constants.len(), self.load_constants(&plan)?);
        self.constants.extend(constants);
        plan.constant_steps.clear();
        let mut bodies = Vec::new();
        for stage in &mut plan.stages {
            let plans = std::mem::take(&mut stage.stretches[0].steps[0].bodies);
            bodies.push(plans.into_iter().map(|body| self.load(body)).collect::<Result<_>>()?);
        }
        let steps = plan.stages.iter().flat_map(Stage::steps).count();
        let of_stage =
            |stage: &Stage| stage.stretches.iter().map(|_| Arc::new(History::new(steps))).collect();
        let histories = [(); 2].map(|()| plan.stages.iter().map(of_stage).collect());
        Ok(Program { plan, settings: self.settings.clone(), first_constant, histories, bodies })
    }

    fn load_constants(&mut self, plan: &Plan) -> Result<Vec<Option<Value>>> {
        let (mut table, tasks) = Table::new(plan, &mut self.shared);
        let mut tasks = &tasks[..];
        while !tasks.is_empty() {
            let batch = self.copy_in(plan, &table, tasks)?;
            tasks = &tasks[batch.tasks.len()..];
            let (shared, device) = (&mut self.shared, self.settings.device);
            mlx::run(device, || table.work_through(batch, shared))?;
        }
        Ok(table.into_values())
    }

    /// Takes the first tasks, and the weights that they read.
    fn copy_in<'t>(&self, plan: &Plan, table: &Table, tasks: &'t [Task]) -> Result<Batch<'t>> {
        let room = BATCH_BYTES.min(self.stored_bytes / LEAST_BATCHES);
        let mut batch = Batch { tasks: &[], weights: Vec::new(), most_lazy_bytes: GROWTH * room };
        let mut bytes = 0;
        for (index, task) in tasks.iter().enumerate().take(BATCH_TASKS) {
            for slot in task.reads() {
                if let Some(Constant::Weight(id)) = plan.slots[slot].stored
                    && !table.has(slot)
                    && batch.weights.iter().all(|it| it.0 != slot)
                {
                    let tensor = self.weights.weight(id)?;
                    self.settings.account.make_room_for_weights(tensor.bytes().len(), self.stored_bytes)?;
                    bytes += tensor.bytes().len();
                    batch.weights.push((slot, Array::upload(&tensor)?));
                }
            }
            batch.tasks = &tasks[..=index];
            if bytes > room {
                break;
            }
        }
        Ok(batch)
    }
}
