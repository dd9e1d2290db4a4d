//! Runs one stage as one MLX graph: built directly the first time, compiled once its signature repeats.

use std::sync::Arc;

use super::cache::Entry;
use super::signature::{self, Outline, Signature};
use super::trace::trace_step;
use super::{Program, missing};
use crate::error::{Error, Result};
use crate::ir::TensorView;
use crate::log::Level;
use crate::lowering::{Check, Checks, Value};
use crate::mlx::{self, Array, Compiled, Device};
use crate::options::Compile;
use crate::plan::{Slot, Stage};

/// What tracing learns besides the arrays. It holds for every run with the same signature.
#[derive(Default)]
pub struct Traced {
    outputs: Vec<Outline>,
    /// The positions of the arrays that the host will read.
    exposed: Vec<usize>,
    checks: Vec<(Arc<str>, Check)>,
}

/// One run of one stage, on the MLX thread.
struct GraphRun<'a> {
    program: &'a Program,
    index: usize,
    stage: &'a Stage,
    signature: Signature,
    arrays: Vec<Array>,
    /// The caller's own tensors, unless this is a body.
    fed: Option<&'a [TensorView<'a>]>,
    /// Logged afterwards, since only the caller's thread calls ONNX Runtime.
    notes: &'a mut Vec<(Level, String)>,
}

impl Program {
    pub(super) fn run_graph(
        &self,
        index: usize,
        inputs: Vec<Value>,
        fed: Option<&[TensorView]>,
    ) -> Result<Vec<Value>> {
        let mut notes = Vec::new();
        let outputs = mlx::run(self.settings.device, || {
            let mut arrays = Vec::new();
            let signature = inputs
                .into_iter()
                .map(|input| signature::split(&input, &mut arrays))
                .collect::<Result<_>>()?;
            GraphRun {
                program: self,
                index,
                stage: &self.plan.stages[index],
                signature,
                arrays,
                fed,
                notes: &mut notes,
            }
            .run()
        });
        notes.iter().for_each(|(level, note)| self.settings.log.write(*level, note));
        outputs
    }
}

impl GraphRun<'_> {
    fn run(&mut self) -> Result<Vec<Value>> {
        let compile = self.program.settings.compile;
        if compile == Compile::Never || !self.stage.can_compile() {
            return self.run_directly();
        }
        let mut cache = self.program.caches[self.index].lock();
        let compiled = match cache.get(&self.signature) {
            Some(Entry::Compiled(graph, traced)) => self.replay(graph, traced),
            Some(Entry::NeverCompile) => return self.run_directly(),
            None if compile == Compile::Auto => {
                cache.put(self.signature.clone(), Entry::SeenOnce);
                return self.run_directly();
            }
            Some(Entry::SeenOnce) | None => self.compile().and_then(|(graph, traced, arrays)| {
                let outputs = self.finish(&traced, arrays);
                cache.put(self.signature.clone(), Entry::Compiled(graph, traced));
                outputs
            }),
        };
        match compiled {
            // Metal refuses, for one, a fused kernel that needs too many buffers.
            Err(Error::Mlx(cause)) => {
                let outputs = self.run_directly()?;
                cache.put(self.signature.clone(), Entry::NeverCompile);
                self.notes.push((
                    Level::Warning,
                    format!("a compiled graph failed, so it runs uncompiled: {cause}"),
                ));
                Ok(outputs)
            }
            other => other,
        }
    }

    fn run_directly(&mut self) -> Result<Vec<Value>> {
        let (traced, arrays) = self.trace(self.arrays.clone())?;
        self.note("built");
        self.finish(&traced, arrays)
    }

    /// MLX's CPU fusion starts a C++ compiler for each kernel, so the CPU fuses only when asked to.
    fn fuses(&self) -> bool {
        let settings = &self.program.settings;
        !self.stage.uses_float64 && (settings.device == Device::Gpu || settings.compile == Compile::Always)
    }

    fn compile(&mut self) -> Result<(Compiled, Traced, Vec<Array>)> {
        let (graph, mut learnt) = (Compiled::new(), Traced::default());
        let arrays = graph.call(&self.arrays, self.fuses(), &mut |inputs| {
            let arrays;
            (learnt, arrays) = self.trace(inputs)?;
            Ok(arrays)
        })?;
        self.note("compiled");
        Ok((graph, learnt, arrays))
    }

    fn replay(&self, graph: &Compiled, traced: &Traced) -> Result<Vec<Value>> {
        // MLX traces again only when the user has switched compiling off through its environment variable.
        let arrays = graph.call(&self.arrays, self.fuses(), &mut |inputs| Ok(self.trace(inputs)?.1))?;
        self.finish(traced, arrays)
    }

    fn note(&mut self, how: &str) {
        let (attention, stages) = (mlx::take_attention_counts(), self.program.plan.stages.len());
        let note = format!(
            "{how} stage {} of {stages}: {} steps, {} attention calls that Metal fuses, {} that it does not",
            self.index + 1,
            self.stage.steps.len(),
            attention.fused_on_metal,
            attention.unfused_on_metal,
        );
        self.notes.push((Level::Verbose, note));
    }

    /// Builds the lazy graph. Its arrays are the live-out values' and then the witnesses. No handle to an
    /// intermediate outlives this call, so MLX frees each at its last use.
    fn trace(&self, inputs: Vec<Array>) -> Result<(Traced, Vec<Array>)> {
        let Program { plan, constants, .. } = self.program;
        mlx::take_attention_counts();
        let mut values: Vec<Option<Value>> = vec![None; plan.slots.len()];
        for (&slot, value) in
            self.stage.live_in.iter().zip(signature::join(&self.signature, &mut inputs.into_iter())?)
        {
            values[slot] = Some(value);
        }
        let mut checks = Checks::default();
        for step in &self.stage.steps {
            let operand = |slot: Slot| {
                constants[slot].as_ref().or(values[slot].as_ref()).cloned().ok_or_else(|| missing(slot))
            };
            let results = trace_step(
                step,
                &plan.slots,
                step.reads().map(operand).collect::<Result<_>>()?,
                &mut checks,
            )?;
            for (slot, result) in step.outputs.iter().zip(results) {
                slot.inspect(|&slot| values[slot] = Some(result));
            }
        }

        let (mut traced, mut arrays) = (Traced { checks: checks.list, ..Traced::default() }, Vec::new());
        for &slot in &self.stage.live_out {
            let outline = signature::split(values[slot].as_ref().ok_or_else(|| missing(slot))?, &mut arrays)?;
            let for_host = plan.slots[slot].on_host || (self.fed.is_some() && plan.outputs.contains(&slot));
            if for_host && matches!(outline, Outline::Device(..)) {
                traced.exposed.push(arrays.len() - 1);
            }
            traced.outputs.push(outline);
        }
        traced.exposed.extend(arrays.len()..arrays.len() + checks.witnesses.len());
        arrays.extend(checks.witnesses);
        for &position in &traced.exposed {
            arrays[position] = arrays[position].contiguous()?;
        }
        Ok((traced, arrays))
    }

    fn finish(&self, traced: &Traced, arrays: Vec<Array>) -> Result<Vec<Value>> {
        for (label, check) in &traced.checks {
            if let (&Check::FedIndices { input, bounds }, Some(fed)) = (check, self.fed) {
                bounds.check_all(&fed[input]).map_err(|error| error.at(label))?;
            }
        }
        mlx::evaluate(&arrays)?;
        traced.exposed.iter().try_for_each(|&position| arrays[position].expose())?;
        let mut arrays = arrays.into_iter();
        let outputs = signature::join(&traced.outputs, &mut arrays)?;
        judge_witnesses(&traced.checks, arrays)?;
        Ok(outputs)
    }
}

/// `witnesses` must be readable.
pub(super) fn judge_witnesses(
    checks: &[(Arc<str>, Check)],
    witnesses: impl IntoIterator<Item = Array>,
) -> Result<()> {
    let judges =
        checks.iter().filter_map(
            |(label, check)| if let Check::Witness(judge) = check { Some((label, judge)) } else { None },
        );
    for ((label, judge), witness) in judges.zip(witnesses) {
        let value = witness.view().expect("a witness is readable").item()?;
        judge(value.int()).map_err(|error| error.at(label))?;
    }
    Ok(())
}
