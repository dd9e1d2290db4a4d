//! Runs one stage as one MLX graph.

use std::sync::Arc;
use std::time::Instant;

use super::caches::{StageCaches, Update};
use super::history::{History, Way};
use super::signature::{self, Outline};
use super::stretch::Builder;
use super::{Fed, Pass, Program};
use crate::error::{Error, Result};
use crate::log::Level;
use crate::lowering::{Check, Checks, Direct, Judge, Value};
use crate::mlx::{self, Array};
use crate::options::Compile;
use crate::plan::{Stage, Stretch};
use crate::{kernels, report};

/// One run of one stage, on the MLX thread.
struct GraphRun<'a> {
    program: &'a Program,
    pass: Pass<'a>,
    index: usize,
    stage: &'a Stage,
    /// By stretch.
    histories: &'a [History],
    inputs: Vec<Value>,
    /// `None` in a body.
    fed: Option<&'a Fed<'a>>,
    /// By stretch.
    ways: Vec<Way>,
    /// Logged afterwards, since only the caller's thread calls ONNX Runtime.
    notes: Vec<(Level, String)>,
    /// Each step and its seconds, if the run is profiled.
    times: Option<Vec<(Arc<str>, f64)>>,
}

/// A stage's lazy graph. It holds no intermediate, so MLX frees each at its last use.
struct Lazy {
    outputs: Vec<Outline>,
    arrays: Vec<Array>,
    /// The positions of the arrays that the host will read.
    exposed: Vec<usize>,
    checks: Checks,
}

impl Program {
    pub(super) fn run_graph(
        &self,
        pass: Pass,
        index: usize,
        inputs: Vec<Value>,
        fed: Option<&Fed>,
    ) -> Result<(Vec<Value>, Vec<Update>)> {
        let stage = &self.plan.stages[index];
        let mut run = GraphRun {
            program: self,
            pass,
            index,
            stage,
            histories: &self.histories[usize::from(pass.keeps_range)][index],
            inputs,
            fed,
            ways: Vec::new(),
            notes: Vec::new(),
            times: report::read(|it| it.profiles).then(Vec::new),
        };
        // A generation would keep the core busy throughout, and showed no gain from it.
        let wait = if stage.stretches[0].in_decoder { mlx::Wait::Asleep } else { self.settings.wait };
        let results = mlx::run_waiting(self.settings.device, wait, || {
            let results = mlx::with_peak(|| run.run());
            run.notes.extend(kernels::take_warnings().into_iter().map(|warning| (Level::Warning, warning)));
            results
        });
        run.notes.iter().for_each(|(level, note)| self.settings.log.write(*level, note));
        for (step, seconds) in run.times.iter().flatten() {
            report::add(|| serde_json::json!({ "event": "step", "label": **step, "seconds": seconds }));
        }
        let (results, peak) = results?;
        self.settings
            .account
            .note_working_memory(peak + run.inputs.iter().map(Value::device_bytes).sum::<usize>());
        Ok(results)
    }
}

impl GraphRun<'_> {
    fn run(&mut self) -> Result<(Vec<Value>, Vec<Update>)> {
        let may_compile = self.program.settings.compile != Compile::Never && self.times.is_none();
        match self.attempt(may_compile) {
            // Metal refuses, for one, a fused kernel that needs too many buffers.
            Err(Error::Mlx(cause)) if self.ways.iter().any(|&way| way != Way::Built) => {
                let ways = self.ways.clone();
                let results = self.attempt(false)?;
                let suspects = self.histories.iter().zip(ways);
                suspects.filter(|it| it.1 != Way::Built).for_each(|it| it.0.never_compile_latest());
                self.notes.push((
                    Level::Warning,
                    format!("a compiled graph failed, so it runs uncompiled: {cause}"),
                ));
                Ok(results)
            }
            other => other,
        }
    }

    fn attempt(&mut self, may_compile: bool) -> Result<(Vec<Value>, Vec<Update>)> {
        let caches = StageCaches::new(self.fed);
        let Lazy { outputs, arrays, exposed, checks } = self.build(&caches, may_compile)?;
        check_fed_indices(&checks.list, self.fed)?;
        let witnesses = checks.witnesses.iter().map(Array::contiguous).collect::<Result<Vec<_>>>()?;
        let updates = caches.into_updates()?;
        mlx::evaluate(arrays.iter().chain(&witnesses).chain(updates.iter().flat_map(Update::arrays)))?;
        let for_host = exposed.iter().map(|&position| &arrays[position]).chain(&witnesses);
        for_host.chain(updates.iter().map(Update::parcel)).try_for_each(Array::expose)?;
        judge_witnesses(&checks.list, witnesses)?;
        Ok((signature::join(&outputs, &mut arrays.into_iter())?, updates))
    }

    fn build(&mut self, caches: &StageCaches, may_compile: bool) -> Result<Lazy> {
        let Program { plan, settings, .. } = self.program;
        let direct = Direct::new(Some(caches), may_compile && settings.fuses());
        let mut builder =
            Builder::new(self.program, self.pass, Some(&direct), &self.stage.live_in, self.inputs.clone());
        mlx::take_attention_counts();
        mlx::replace_launch_count(0);
        self.ways = vec![Way::Built; self.stage.stretches.len()];
        for ((stretch, history), way) in self.stage.stretches.iter().zip(self.histories).zip(&mut self.ways) {
            match &mut self.times {
                Some(times) => add_and_time(&mut builder, stretch, self.fed, times)?,
                None if may_compile && stretch.can_compile => builder.add(stretch, history, way)?,
                None => builder.add_directly(stretch)?,
            }
        }
        self.note();

        let (mut outputs, mut arrays, mut exposed) = (Vec::new(), Vec::new(), Vec::new());
        for &slot in &self.stage.live_out {
            let outline = signature::split(builder.get(slot)?, &mut arrays)?;
            let for_host = plan.slots[slot].on_host || plan.slots[slot].for_caller;
            if for_host && matches!(outline, Outline::Device(..)) {
                let last = arrays.len() - 1;
                arrays[last] = arrays[last].contiguous()?;
                exposed.push(last);
            }
            outputs.push(outline);
        }
        Ok(Lazy { outputs, arrays, exposed, checks: builder.checks })
    }

    /// Silent when all that can be compiled was replayed.
    fn note(&mut self) {
        let ways = || self.stage.stretches.iter().zip(&self.ways);
        let steps = |wanted| ways().filter(|it| *it.1 == wanted).map(|it| it.0.steps.len()).sum::<usize>();
        let (compiled, replayed) = (steps(Way::Compiled), steps(Way::Replayed));
        if replayed > 0 && ways().all(|(stretch, &way)| way == Way::Replayed || !stretch.can_compile) {
            return;
        }
        let (attention, launches) = (mlx::take_attention_counts(), mlx::replace_launch_count(0));
        let note = format!(
            "{} stage {} of {}: {} steps, {} attention calls that Metal fuses, {} that it does not, {} in half precision; {launches} launches of our own kernels; {replayed} steps were replayed",
            match (compiled, steps(Way::Recorded)) {
                (0, 0) => "built",
                (0, _) => "recorded",
                _ => "compiled",
            },
            self.index + 1,
            self.program.plan.stages.len(),
            self.stage.steps().count(),
            attention.fused_on_metal,
            attention.unfused_on_metal,
            attention.in_half_precision,
        );
        self.notes.push((Level::Verbose, note));
    }
}

/// Must come before the graph is evaluated, which does not clamp these indices.
fn check_fed_indices(checks: &[(Arc<str>, Check)], fed: Option<&Fed>) -> Result<()> {
    for (label, check) in checks {
        if let (&Check::FedIndices { input, bounds }, Some(fed)) = (check, fed) {
            bounds.check_all(&fed.inputs[input]).map_err(|error| error.at(label))?;
        }
    }
    Ok(())
}

fn add_and_time<'a>(
    builder: &mut Builder<'a>,
    stretch: &'a Stretch,
    fed: Option<&Fed>,
    times: &mut Vec<(Arc<str>, f64)>,
) -> Result<()> {
    for step in &stretch.steps {
        let (start, earlier_checks) = (Instant::now(), builder.checks.list.len());
        builder.add_step(step)?;
        check_fed_indices(&builder.checks.list[earlier_checks..], fed)?;
        let mut arrays = Vec::new();
        step.results().try_for_each(|slot| signature::split(builder.get(slot)?, &mut arrays).map(drop))?;
        mlx::evaluate(&arrays)?;
        times.push((step.label.clone(), start.elapsed().as_secs_f64()));
    }
    Ok(())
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
    let verdict = |((label, judge), witness): ((&Arc<str>, &Judge), Array)| {
        let value = witness.view().expect("a witness is readable").item();
        value.and_then(|value| judge(value)).map_err(|error| error.at(label)).err()
    };
    // An overflow may be the cause of the other failures.
    let failures = judges.zip(witnesses).filter_map(verdict);
    failures.min_by_key(|error| !matches!(error, Error::Overflow)).map_or(Ok(()), Err)
}
