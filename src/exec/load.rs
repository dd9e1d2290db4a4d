//! Puts a plan's constants on the device, laid out as its steps want them.
//!
//! A weight is copied in when it is first needed and dropped once what was made from it is ready, so
//! loading never holds much more than the result.

use std::collections::HashMap;

use super::stage::judge_witnesses;
use super::stretch::Signatures;
use super::trace::trace_step;
use super::{Program, Settings, missing, read};
use crate::error::Result;
use crate::ir::{Constant, SMALL_TENSOR, Tensor, WeightSource};
use crate::lowering::{Checks, Usage, Value};
use crate::mlx::{self, Array, WeakArray};
use crate::plan::{Plan, Slot, Stage, Step};

/// Says how a constant came about, so that bodies which make the same one share it.
#[derive(PartialEq, Eq, Hash)]
enum Origin {
    Stored(Constant),
    Made { recipe: String, operands: Vec<OriginId>, output: usize },
}

type OriginId = usize;

pub(super) struct Loader<'a> {
    settings: &'a Settings,
    weights: &'a dyn WeightSource,
    origins: HashMap<Origin, OriginId>,
    loaded: HashMap<OriginId, WeakArray>,
    /// By slot, one plan after another.
    constants: Vec<Option<Value>>,
    pub stored_bytes: usize,
}

/// The constants of the plan being loaded, by slot.
struct Table {
    values: Vec<Option<Value>>,
    origins: Vec<OriginId>,
}

impl<'a> Loader<'a> {
    pub fn new(settings: &'a Settings, weights: &'a dyn WeightSource) -> Result<Self> {
        let sizes = (0..weights.count()).map(|id| Ok(weights.weight(id)?.bytes().len()));
        let stored_bytes = sizes.sum::<Result<_>>()?;
        Ok(Self {
            settings,
            weights,
            origins: HashMap::new(),
            loaded: HashMap::new(),
            constants: Vec::new(),
            stored_bytes,
        })
    }

    pub fn load_all(mut self, plan: Plan) -> Result<(Program, Vec<Option<Value>>)> {
        Ok((self.load(plan)?, self.constants))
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
        let signatures = plan
            .stages
            .iter()
            .map(|stage| stage.stretches.iter().map(|_| Signatures::new(steps)).collect())
            .collect();
        Ok(Program { plan, settings: self.settings.clone(), first_constant, signatures, bodies })
    }

    fn load_constants(&mut self, plan: &Plan) -> Result<Vec<Option<Value>>> {
        let run_reads = plan.stages.iter().flat_map(Stage::steps).flat_map(Step::reads);
        let kept: Vec<_> = run_reads
            .chain(plan.outputs.iter().copied())
            .filter(|&slot| plan.slots[slot].is_constant)
            .collect();
        let mut reads_left = vec![0usize; plan.slots.len()];
        plan.constant_steps
            .iter()
            .flat_map(Step::reads)
            .chain(kept.iter().copied())
            .for_each(|slot| reads_left[slot] += 1);

        let mut table = Table { values: vec![None; plan.slots.len()], origins: vec![0; plan.slots.len()] };
        for step in &plan.constant_steps {
            self.run_step(plan, step, &mut table)?;
            for slot in step.reads() {
                reads_left[slot] -= 1;
                if reads_left[slot] == 0 {
                    table.values[slot] = None;
                }
            }
        }
        for slot in kept {
            table.values[slot] =
                Some(match self.fetch(plan, slot, plan.slots[slot].on_host, &mut table)? {
                    // One element goes through `Array::from_host` instead, and an empty tensor never goes to MLX.
                    Value::Host(tensor) if tensor.size() > 1 => {
                        Value::Both(tensor.clone(), self.upload(&tensor)?)
                    }
                    other => other,
                });
        }
        Ok(table.values)
    }

    fn fetch(&mut self, plan: &Plan, slot: Slot, on_host: bool, table: &mut Table) -> Result<Value> {
        if table.values[slot].is_none() {
            let stored = plan.slots[slot].stored.as_ref().ok_or_else(|| missing(slot))?;
            let origin = self.identify(Origin::Stored(stored.clone()));
            table.origins[slot] = origin;
            table.values[slot] = Some(match stored {
                Constant::Small(tensor) => tensor.clone().into(),
                Constant::Weight(id) => match self.shared(origin) {
                    Some(array) => array.into(),
                    None => self.share(origin, self.upload(&self.weights.weight(*id)?)?.into()),
                },
            });
        }
        match table.values[slot].as_ref().expect("just filled") {
            value if on_host && value.host().is_none() => Ok(read(value, self.settings.device)?.into()),
            value => Ok(value.clone()),
        }
    }

    fn run_step(&mut self, plan: &Plan, step: &Step, table: &mut Table) -> Result<()> {
        let operands =
            step.operands.iter().map(|&(slot, usage)| self.fetch(plan, slot, usage == Usage::Host, table));
        let operands = operands.collect::<Result<Vec<_>>>()?;
        let mut outputs = Vec::new();
        for (output, slot) in
            step.outputs.iter().enumerate().filter_map(|(output, slot)| Some((output, (*slot)?)))
        {
            let operands = step.reads().map(|slot| table.origins[slot]).collect();
            table.origins[slot] =
                self.identify(Origin::Made { recipe: step.recipe.clone(), operands, output });
            table.values[slot] = self.shared(table.origins[slot]).map(Value::from);
            outputs.push((output, slot));
        }
        outputs.retain(|&(_, slot)| table.values[slot].is_none());
        if outputs.is_empty() {
            return Ok(());
        }
        let results = mlx::run(self.settings.device, || {
            let mut checks = Checks::default();
            let results = trace_step(step, &plan.slots, operands, None, &mut checks)?;
            judge_witnesses(
                &checks.list,
                checks.witnesses.iter().map(Array::to_readable).collect::<Result<Vec<_>>>()?,
            )?;
            outputs
                .iter()
                .map(|&(output, _)| settle(&results[output]).map_err(|error| error.at(&step.label)))
                .collect::<Result<Vec<_>>>()
        })?;
        for ((_, slot), result) in outputs.into_iter().zip(results) {
            table.values[slot] = Some(self.share(table.origins[slot], result));
        }
        Ok(())
    }

    fn upload(&self, tensor: &Tensor<impl AsRef<[u8]>>) -> Result<Array> {
        self.settings.account.make_room_for_weights(tensor.bytes().len(), self.stored_bytes)?;
        let array = Array::upload(tensor)?;
        mlx::run(self.settings.device, || array.to_resident())
    }

    fn identify(&mut self, origin: Origin) -> OriginId {
        let next = self.origins.len();
        *self.origins.entry(origin).or_insert(next)
    }

    fn shared(&self, origin: OriginId) -> Option<Array> {
        self.loaded.get(&origin)?.upgrade()
    }

    fn share(&mut self, origin: OriginId, value: Value) -> Value {
        if let Value::Device(array) = &value {
            self.loaded.insert(origin, array.downgrade());
        }
        value
    }
}

/// Evaluates a constant. A small one moves to the host, where shape arithmetic can use it.
fn settle(value: &Value) -> Result<Value> {
    match value {
        Value::Host(_) | Value::Both(..) | Value::Caller(_) => Ok(value.clone()),
        Value::Sequence(items) => Ok(items.iter().map(settle).collect::<Result<Vec<_>>>()?.into()),
        Value::Device(_) | Value::ChannelsLast(_) => {
            let array = value.to_array()?;
            if array.size() <= SMALL_TENSOR {
                return array.to_host().map(Tensor::into);
            }
            mlx::evaluate([&array])?;
            Ok(array.into())
        }
    }
}
