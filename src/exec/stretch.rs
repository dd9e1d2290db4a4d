//! Adds one stretch to a stage's lazy graph: built directly at first, compiled once its signature repeats.

use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use lru::LruCache;

use super::repeats::{Call, Repeats};
use super::signature::{self, Outline, Signature};
use super::trace::trace_step;
use super::{Constants, Program, missing};
use crate::error::Result;
use crate::lowering::{Check, Checks, Direct, Value};
use crate::mlx::{Array, Tape};
use crate::options::Compile;
use crate::plan::{Slot, Step, Stretch};

/// A compiled graph holds no activations, but it does hold a node for each operation. So a plan keeps as many
/// signatures as make about this many steps.
const COMPILED_STEPS: usize = 1 << 17;
const FEWEST_SIGNATURES: usize = 32;
const MOST_SIGNATURES: usize = 1024;
/// Once this many signatures have come back after others, new ones are expected to.
const TELLING_RETURNS: usize = 8;

/// What tracing learns besides the arrays. It holds for every run with the same signature.
#[derive(Default)]
struct Traced {
    outputs: Vec<Outline>,
    checks: Vec<(Arc<str>, Check)>,
}

enum Entry {
    SeenOnce,
    Compiled(Tape, Traced),
    /// Its compiled graph failed where the plain one worked.
    NeverCompile,
}

/// A stretch's recent signatures, and the compiled graphs of those that repeated.
pub struct Signatures(Mutex<Known>);

struct Known {
    entries: LruCache<Signature, Entry>,
    /// How many came a second time with others in between.
    returns: usize,
}

impl Known {
    /// If so, building a new signature's graph directly would only add to the cost of compiling it.
    fn expects_repeats(&self) -> bool {
        self.returns >= TELLING_RETURNS && self.entries.len() < self.entries.cap().get()
    }
}

impl Signatures {
    /// For a stretch of a plan with that many steps.
    pub fn new(plan_steps: usize) -> Self {
        let capacity = (COMPILED_STEPS / plan_steps.max(1)).clamp(FEWEST_SIGNATURES, MOST_SIGNATURES);
        let mut entries = LruCache::unbounded();
        entries.resize(NonZeroUsize::new(capacity).expect("a positive capacity"));
        Self(Mutex::new(Known { entries, returns: 0 }))
    }

    /// Only the MLX thread locks, so this never waits.
    fn lock(&self) -> MutexGuard<'_, Known> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn clear(&self) {
        let mut known = self.lock();
        known.entries.clear();
        known.returns = 0;
    }

    pub fn never_compile_latest(&self) {
        if let Some((_, entry)) = self.lock().entries.iter_mut().next() {
            *entry = Entry::NeverCompile;
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Way {
    Built,
    Compiled,
    Replayed,
}

/// A lazy graph in the making.
pub struct Builder<'a> {
    program: &'a Program,
    constants: &'a Constants,
    /// `None` while MLX traces.
    direct: Option<&'a Direct<'a>>,
    /// By slot.
    values: Vec<Option<Value>>,
    repeats: Repeats<'a>,
    pub checks: Checks,
}

impl<'a> Builder<'a> {
    pub fn new(
        program: &'a Program,
        constants: &'a Constants,
        direct: Option<&'a Direct<'a>>,
        slots: &[Slot],
        values: Vec<Value>,
    ) -> Self {
        let mut builder = Self {
            program,
            constants,
            direct,
            values: vec![None; program.plan.slots.len()],
            repeats: Repeats::new(),
            checks: Checks::default(),
        };
        builder.store(slots, values);
        builder
    }

    fn store(&mut self, slots: &[Slot], values: Vec<Value>) {
        slots.iter().zip(values).for_each(|(&slot, value)| self.values[slot] = Some(value));
    }

    pub fn get(&self, slot: Slot) -> Result<&Value> {
        self.program
            .constant(self.constants, slot)
            .or(self.values[slot].as_ref())
            .ok_or_else(|| missing(slot))
    }

    fn split(&self, slots: &[Slot]) -> Result<(Vec<Outline>, Vec<Array>)> {
        let mut arrays = Vec::new();
        let outlines = slots.iter().map(|&slot| signature::split(self.get(slot)?, &mut arrays));
        Ok((outlines.collect::<Result<_>>()?, arrays))
    }

    pub fn add_step(&mut self, step: &'a Step) -> Result<()> {
        let operands = step.reads().map(|slot| self.get(slot).cloned()).collect::<Result<Vec<_>>>()?;
        let call = Call::of(step, &operands);
        let results = match call.as_ref().and_then(|call| self.repeats.get(call)) {
            Some(earlier) => earlier.clone(),
            None => trace_step(step, &self.program.plan.slots, operands, self.direct, &mut self.checks)?,
        };
        self.repeats.extend(call.map(|call| (call, results.clone())));
        for (slot, result) in step.outputs.iter().zip(results) {
            slot.inspect(|&slot| self.values[slot] = Some(result));
        }
        Ok(())
    }

    pub fn add_directly(&mut self, stretch: &'a Stretch) -> Result<()> {
        stretch.steps.iter().try_for_each(|step| self.add_step(step))
    }

    /// Sets `way` before it tries that way, so that the caller knows what a failure is to be blamed on.
    pub fn add(&mut self, stretch: &'a Stretch, signatures: &Signatures, way: &mut Way) -> Result<()> {
        let (signature, inputs) = self.split(&stretch.live_in)?;
        let mut known = signatures.lock();
        let (program, constants) = (self.program, self.constants);
        let fuse = program.settings.fuses() && !stretch.uses_float64;
        // A decoder's lengths come round again in its next generation, which is no reason to compile each.
        let just_seen = known.entries.iter().next().is_some_and(|latest| *latest.0 == signature);
        let waits = program.settings.compile == Compile::Auto && !just_seen;
        let expects_repeats = known.expects_repeats();
        match known.entries.get(&signature) {
            Some(Entry::Compiled(tape, traced)) => {
                *way = Way::Replayed;
                self.adopt(stretch, traced, tape.replay(&inputs)?)
            }
            Some(Entry::NeverCompile) => self.add_directly(stretch),
            Some(Entry::SeenOnce) if waits && stretch.in_decoder => self.add_directly(stretch),
            None if waits && !expects_repeats => {
                known.entries.put(signature, Entry::SeenOnce);
                self.add_directly(stretch)
            }
            Some(Entry::SeenOnce) | None => {
                *way = Way::Compiled;
                let is_back = known.entries.put(signature.clone(), Entry::SeenOnce).is_some() && waits;
                known.returns += usize::from(is_back);
                let mut traced = Traced::default();
                let tape = Tape::record(&inputs, fuse, &program.settings.precomputed, &mut |inputs| {
                    let arrays;
                    (traced, arrays) = trace(program, constants, stretch, &signature, inputs)?;
                    Ok(arrays)
                })?;
                self.adopt(stretch, &traced, tape.replay(&inputs)?)?;
                known.entries.put(signature, Entry::Compiled(tape, traced));
                Ok(())
            }
        }
    }

    fn adopt(&mut self, stretch: &Stretch, traced: &Traced, arrays: Vec<Array>) -> Result<()> {
        let mut arrays = arrays.into_iter();
        self.store(&stretch.live_out, signature::join(&traced.outputs, &mut arrays)?);
        self.checks.list.extend_from_slice(&traced.checks);
        self.checks.witnesses.extend(arrays);
        Ok(())
    }
}

/// The graph that MLX compiles. Its arrays are the live-out values' and then the witnesses.
fn trace(
    program: &Program,
    constants: &Constants,
    stretch: &Stretch,
    signature: &Signature,
    inputs: Vec<Array>,
) -> Result<(Traced, Vec<Array>)> {
    let mut builder = Builder::new(
        program,
        constants,
        None,
        &stretch.live_in,
        signature::join(signature, &mut inputs.into_iter())?,
    );
    builder.add_directly(stretch)?;
    let (outputs, mut arrays) = builder.split(&stretch.live_out)?;
    arrays.extend(builder.checks.witnesses);
    Ok((Traced { outputs, checks: builder.checks.list }, arrays))
}
