//! Adds one stretch to a stage's lazy graph: built directly at first, from a tape once its signature repeats.

use std::sync::Arc;

use super::call::Pass;
use super::head_start::HeadStart;
use super::trace::trace_step;
use super::{Program, missing, survey};
use crate::error::Result;
use crate::lowering::{Check, Checks, Direct, Value};
use crate::memory::lock;
use crate::mlx::{self, Array, Tape};
use crate::options::Compile;
use crate::plan::{Slot, Step, Stretch};
use crate::replay::signature::{self, Outline, Signature};
use crate::replay::{History, Traced, Way};

/// A lazy graph in the making.
pub struct Builder<'a> {
    program: &'a Program,
    pass: Pass<'a>,
    /// `None` while MLX traces.
    direct: Option<&'a Direct<'a>>,
    /// By slot.
    values: Vec<Option<Value>>,
    pub checks: Checks,
    /// How many of them `check_fed_indices` has seen.
    seen_checks: usize,
    pub head_start: HeadStart,
}

impl<'a> Builder<'a> {
    pub fn new(
        program: &'a Program,
        pass: Pass<'a>,
        direct: Option<&'a Direct<'a>>,
        slots: &[Slot],
        values: Vec<Value>,
    ) -> Self {
        let mut builder = Self {
            program,
            pass,
            direct,
            values: vec![None; program.plan.slots.len()],
            checks: Checks::default(),
            seen_checks: 0,
            head_start: HeadStart::default(),
        };
        builder.store(slots, values);
        builder
    }

    fn store(&mut self, slots: &[Slot], values: Vec<Value>) {
        slots.iter().zip(values).for_each(|(&slot, value)| self.values[slot] = Some(value));
    }

    pub fn get(&self, slot: Slot) -> Result<&Value> {
        self.program.constant(self.pass, slot).or(self.values[slot].as_ref()).ok_or_else(|| missing(slot))
    }

    fn split(&self, slots: &[Slot]) -> Result<(Vec<Outline>, Vec<Array>)> {
        let mut arrays = Vec::new();
        let outlines = slots.iter().map(|&slot| signature::split(self.get(slot)?, &mut arrays));
        Ok((outlines.collect::<Result<_>>()?, arrays))
    }

    pub fn add_step(&mut self, step: &'a Step) -> Result<()> {
        let operands = step.reads().map(|slot| self.get(slot).cloned()).collect::<Result<Vec<_>>>()?;
        let (slots, keeps_range) = (&self.program.plan.slots, self.pass.call.precautions.keeps_range);
        let mut trace =
            |operands| trace_step(step, slots, operands, keeps_range, self.direct, &mut self.checks);
        let results = match self.direct.filter(|_| step.may_repeat) {
            Some(direct) => direct.once(&step.recipe, operands.clone(), || trace(operands)),
            None => trace(operands),
        }?;
        if let Some(survey) = self.pass.call.survey {
            let operands = step.reads().map(|slot| self.get(slot).cloned()).collect::<Result<Vec<_>>>()?;
            lock(survey).work.elements += survey::elements_of(step, slots, &operands, &results);
        }
        for (slot, result) in step.outputs.iter().zip(results) {
            slot.inspect(|&slot| self.values[slot] = Some(result));
        }
        self.release_operands(step);
        if self.head_start.is_due_after(step) {
            mlx::start(&self.results_to_compute(step)?)?;
        }
        Ok(())
    }

    /// MLX frees or overwrites an intermediate only if we hold it no longer.
    fn release_operands(&mut self, step: &Step) {
        step.last_reads.iter().for_each(|&slot| self.values[slot] = None);
    }

    pub fn results_to_compute(&mut self, step: &Step) -> Result<Vec<Array>> {
        self.check_fed_indices()?;
        Ok(self.split(&step.results().collect::<Vec<_>>())?.1)
    }

    /// Must come before anything that was built is evaluated.
    pub fn check_fed_indices(&mut self) -> Result<()> {
        let seen = std::mem::replace(&mut self.seen_checks, self.checks.list.len());
        self.checks.list[seen..].iter().try_for_each(|(label, check)| match *check {
            Check::FedIndices { input, bounds } => self.pass.feed.check_indices(input, bounds, label),
            Check::Witness(_) => Ok(()),
        })
    }

    pub fn add_directly(&mut self, stretch: &'a Stretch) -> Result<()> {
        stretch.steps.iter().try_for_each(|step| self.add_step(step))
    }

    pub fn add(&mut self, stretch: &'a Stretch, history: &Arc<History>) -> Result<Way> {
        let (signature, inputs) = self.split(&stretch.live_in)?;
        let mut known = history.lock();
        let way =
            known.visit(&signature, self.program.settings.compile == Compile::Always, stretch.in_decoder);
        if way == Way::Built {
            drop(inputs);
            let before = mlx::operations_built();
            self.add_directly(stretch)?;
            known.note_size(mlx::operations_built() - before);
            return Ok(way);
        }
        lock(&self.pass.call.suspects).push(history.clone());
        if way != Way::Replayed {
            let (tape, traced) = self.make_tape(stretch, &signature, &inputs, way)?;
            known.keep(signature, way, tape, traced);
        }
        let (tape, traced) = known.latest_tape().expect("it was kept, now or earlier");
        self.adopt(stretch, traced, tape.replay(&inputs)?).map(|()| way)
    }

    fn make_tape(
        &self,
        stretch: &Stretch,
        signature: &Signature,
        like: &[Array],
        way: Way,
    ) -> Result<(Tape, Traced)> {
        let Self { program, pass, .. } = *self;
        let (fuse, group) =
            (program.settings.fuses() && !stretch.uses_float64, &program.settings.precomputed);
        let direct = (way == Way::Recorded).then(|| Direct::new(None, fuse));
        let mut traced = Traced::default();
        // The tape's arrays are the live-out values' and then the witnesses.
        let mut trace = |inputs: Vec<Array>| {
            let values = signature::join(signature, &mut inputs.into_iter())?;
            let mut builder = Builder::new(program, pass, direct.as_ref(), &stretch.live_in, values);
            builder.add_directly(stretch)?;
            let (outputs, mut arrays) = builder.split(&stretch.live_out)?;
            arrays.extend(builder.checks.witnesses);
            traced = Traced { outputs, checks: builder.checks.list };
            Ok(arrays)
        };
        let tape = match way {
            Way::Recorded => Tape::record(like, group, &mut trace),
            _ => Tape::compile(like, fuse, group, &mut trace),
        }?;
        Ok((tape, traced))
    }

    fn adopt(&mut self, stretch: &Stretch, traced: &Traced, arrays: Vec<Array>) -> Result<()> {
        let mut arrays = arrays.into_iter();
        self.store(&stretch.live_out, signature::join(&traced.outputs, &mut arrays)?);
        self.checks.list.extend_from_slice(&traced.checks);
        self.checks.witnesses.extend(arrays);
        stretch.steps.iter().for_each(|step| self.release_operands(step));
        self.head_start.skip(stretch.steps.len());
        Ok(())
    }
}
