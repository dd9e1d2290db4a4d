//! Computes one plan's constants from its weights, and shares equal ones with the other plans of a partition.

use std::collections::HashMap;

use super::trace::trace_step;
use super::{Pending, missing};
use crate::error::Result;
use crate::ir::{Constant, SMALL_TENSOR, Tensor};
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

/// The device constants of all of a partition's plans.
#[derive(Default)]
pub struct Shared {
    origins: HashMap<Origin, OriginId>,
    loaded: HashMap<OriginId, WeakArray>,
}

impl Shared {
    fn identify(&mut self, origin: Origin) -> OriginId {
        let next = self.origins.len();
        *self.origins.entry(origin).or_insert(next)
    }

    fn find(&self, origin: OriginId) -> Option<Value> {
        self.loaded.get(&origin)?.upgrade().map(Value::from)
    }

    fn add(&mut self, origin: OriginId, value: Value) -> Value {
        if let Value::Device(array) = &value {
            self.loaded.insert(origin, array.downgrade());
        }
        value
    }
}

pub enum Task<'a> {
    Compute(&'a Step),
    /// Puts a constant where runs read it.
    Keep(Slot),
}

impl Task<'_> {
    pub fn reads(&self) -> Vec<Slot> {
        match self {
            Self::Compute(step) => step.reads().collect(),
            Self::Keep(slot) => vec![*slot],
        }
    }
}

pub struct Batch<'a> {
    pub tasks: &'a [Task<'a>],
    /// Those that the table lacks.
    pub weights: Vec<(Slot, Array)>,
    /// More bytes of results than this are evaluated before the batch ends.
    pub most_lazy_bytes: usize,
}

/// By slot.
pub struct Table<'a> {
    plan: &'a Plan,
    values: Vec<Option<Value>>,
    origins: Vec<OriginId>,
    reads_left: Vec<usize>,
    /// Not yet evaluated. One that is dropped before that was only an intermediate.
    lazy: Vec<WeakArray>,
    lazy_bytes: usize,
    /// Held until their resident copies are evaluated.
    uploads: Vec<Array>,
}

impl<'a> Table<'a> {
    /// Starts with what needs no work, and returns the tasks that give the rest.
    pub fn new(plan: &'a Plan, shared: &mut Shared) -> (Self, Vec<Task<'a>>) {
        let slots = plan.slots.len();
        let mut table = Self {
            plan,
            values: vec![None; slots],
            origins: origins(plan, shared),
            reads_left: vec![0; slots],
            lazy: Vec::new(),
            lazy_bytes: 0,
            uploads: Vec::new(),
        };
        let mut tasks = Vec::new();
        let run_reads = plan.stages.iter().flat_map(Stage::steps).flat_map(Step::reads);
        for slot in run_reads.chain(plan.outputs.iter().copied()) {
            if plan.slots[slot].is_constant && table.reads_left[slot] == 0 {
                table.expect_read(slot, shared);
                tasks.push(Task::Keep(slot));
            }
        }
        for step in plan.constant_steps.iter().rev() {
            if step.results().any(|slot| table.wants(slot)) {
                step.reads().for_each(|slot| table.expect_read(slot, shared));
                tasks.push(Task::Compute(step));
            }
        }
        tasks.reverse();
        (table, tasks)
    }

    fn expect_read(&mut self, slot: Slot, shared: &Shared) {
        self.reads_left[slot] += 1;
        self.values[slot] = match &self.plan.slots[slot].stored {
            Some(Constant::Small(tensor)) => Some(tensor.clone().into()),
            _ => shared.find(self.origins[slot]),
        };
    }

    pub fn has(&self, slot: Slot) -> bool {
        self.values[slot].is_some()
    }

    fn wants(&self, slot: Slot) -> bool {
        self.reads_left[slot] > 0 && !self.has(slot)
    }

    pub fn into_values(self) -> Vec<Option<Value>> {
        self.values
    }

    /// Only on the MLX thread.
    pub fn work_through(&mut self, batch: Batch, shared: &mut Shared) -> Result<()> {
        for (slot, upload) in batch.weights {
            let resident = self.take_in(upload)?;
            self.values[slot] = Some(shared.add(self.origins[slot], resident.into()));
        }
        for task in batch.tasks {
            match *task {
                Task::Compute(step) => self.compute(step, shared)?,
                Task::Keep(slot) => self.keep(slot)?,
            }
            if self.lazy_bytes > batch.most_lazy_bytes {
                self.evaluate()?;
            }
        }
        self.evaluate()
    }

    fn take_in(&mut self, upload: Array) -> Result<Array> {
        let resident = upload.resident()?;
        self.lazy.push(resident.downgrade());
        self.uploads.push(upload);
        Ok(resident)
    }

    fn defer(&mut self, array: Array) -> Value {
        array.forget_origin();
        self.lazy.push(array.downgrade());
        self.lazy_bytes += array.byte_size();
        array.into()
    }

    fn evaluate(&mut self) -> Result<()> {
        self.lazy_bytes = 0;
        mlx::evaluate(&self.lazy.drain(..).filter_map(|it| it.upgrade()).collect::<Vec<_>>())?;
        self.uploads.clear();
        Ok(())
    }

    fn get(&self, slot: Slot, on_host: bool) -> Result<Value> {
        match self.values[slot].as_ref().ok_or_else(|| missing(slot))? {
            value if on_host && value.host().is_none() => Ok(value.to_array()?.to_host()?.into()),
            value => Ok(value.clone()),
        }
    }

    fn keep(&mut self, slot: Slot) -> Result<()> {
        self.values[slot] = Some(match self.get(slot, self.plan.slots[slot].on_host)? {
            // One element goes through `Array::from_host` instead, and an empty tensor never goes to MLX.
            Value::Host(tensor) if tensor.size() > 1 => {
                let array = self.take_in(Array::upload(&tensor)?)?;
                Value::Both(tensor, array)
            }
            other => other,
        });
        Ok(())
    }

    fn compute(&mut self, step: &Step, shared: &mut Shared) -> Result<()> {
        for slot in step.results() {
            if self.wants(slot) {
                self.values[slot] = shared.find(self.origins[slot]);
            }
        }
        if step.results().any(|slot| self.wants(slot)) {
            for (slot, result) in step.outputs.iter().zip(self.trace(step)?) {
                if let Some(slot) = slot.filter(|&slot| self.wants(slot)) {
                    let result = self.settle(&result).map_err(|error| error.at(&step.label))?;
                    self.values[slot] = Some(shared.add(self.origins[slot], result));
                }
            }
        }
        for slot in step.reads() {
            self.reads_left[slot] -= 1;
            if self.reads_left[slot] == 0 {
                self.values[slot] = None;
            }
        }
        Ok(())
    }

    fn trace(&self, step: &Step) -> Result<Vec<Value>> {
        let operands = step.operands.iter().map(|&(slot, usage)| self.get(slot, usage == Usage::Host));
        let mut checks = Checks::default();
        let results =
            trace_step(step, &self.plan.slots, operands.collect::<Result<_>>()?, false, None, &mut checks)?;
        if !checks.list.is_empty() {
            let mut pending = Pending::default();
            pending.add_checks(checks).and_then(|()| pending.finish())?;
        }
        Ok(results)
    }

    /// A small result moves to the host, where shape arithmetic can use it.
    fn settle(&mut self, value: &Value) -> Result<Value> {
        match value {
            Value::Host(_) | Value::Both(..) | Value::Caller(_) => Ok(value.clone()),
            Value::Sequence(items) => {
                Ok(items.iter().map(|it| self.settle(it)).collect::<Result<Vec<_>>>()?.into())
            }
            Value::Device(_) | Value::ChannelsLast(_) => match value.to_array()? {
                small if small.size() <= SMALL_TENSOR => small.to_host().map(Tensor::into),
                large => Ok(self.defer(large)),
            },
        }
    }
}

/// By slot. Only those of constants mean anything.
fn origins(plan: &Plan, shared: &mut Shared) -> Vec<OriginId> {
    let stored = plan.slots.iter().map(|slot| slot.stored.clone().map(Origin::Stored));
    let mut origins: Vec<_> = stored.map(|origin| origin.map_or(0, |it| shared.identify(it))).collect();
    for step in &plan.constant_steps {
        let operands: Vec<_> = step.reads().map(|slot| origins[slot]).collect();
        for (output, slot) in
            step.outputs.iter().enumerate().filter_map(|(output, it)| Some((output, (*it)?)))
        {
            let (recipe, operands) = (step.recipe.clone(), operands.clone());
            origins[slot] = shared.identify(Origin::Made { recipe, operands, output });
        }
    }
    origins
}
