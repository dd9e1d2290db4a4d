//! Adds one stage to a call's lazy graph.

use std::sync::Arc;
use std::time::Instant;

use super::Program;
use super::call::{Ending, Feed, Pass};
use super::stretch::Builder;
use crate::error::Result;
use crate::log::Level;
use crate::lowering::{Check, Direct, Value};
use crate::memory::lock;
use crate::mlx;
use crate::options::Compile;
use crate::plan::{Stage, Stretch};
use crate::replay::signature::{self, Outline};
use crate::replay::{History, Way};
use crate::{kernels, report};

/// One run of one stage, on the MLX thread.
struct GraphRun<'a> {
    program: &'a Program,
    pass: Pass<'a>,
    index: usize,
    stage: &'a Stage,
    /// By stretch.
    histories: &'a [Arc<History>],
    /// By stretch.
    ways: Vec<Way>,
    /// Logged afterwards, since only the caller's thread calls ONNX Runtime.
    notes: Vec<(Level, String)>,
    /// Each step and its seconds, if the run is profiled.
    times: Option<Vec<(Arc<str>, f64)>>,
}

impl Program {
    pub(super) fn run_graph(
        &self,
        pass: Pass,
        index: usize,
        inputs: Vec<Value>,
        ending: Ending,
    ) -> Result<Vec<Value>> {
        let stage = &self.plan.stages[index];
        let mut run = GraphRun {
            program: self,
            pass,
            index,
            stage,
            histories: &self.histories[usize::from(pass.call.precautions.keeps_range)][index],
            ways: Vec::new(),
            notes: Vec::new(),
            times: report::read(|it| it.profiles).then(Vec::new),
        };
        // A generation would keep the core busy throughout, and showed no gain from it.
        let wait = if stage.stretches[0].in_decoder { mlx::Wait::Asleep } else { self.settings.wait };
        let input_bytes: usize = inputs.iter().map(Value::device_bytes).sum();
        let results = mlx::run_waiting(self.settings.device, wait, || {
            let results = mlx::with_peak(|| {
                let outputs = run.build(inputs.clone())?;
                if ending == Ending::Finished {
                    pass.call.finish_pending()?;
                }
                Ok(outputs)
            });
            run.notes.extend(kernels::take_warnings().into_iter().map(|warning| (Level::Warning, warning)));
            results
        });
        run.notes.iter().for_each(|(level, note)| self.settings.log.write(*level, note));
        for (step, seconds) in run.times.iter().flatten() {
            report::add(|| serde_json::json!({ "event": "step", "label": **step, "seconds": seconds }));
        }
        let (results, peak) = results?;
        self.settings.account.note_working_memory(peak + input_bytes);
        Ok(results)
    }
}

impl GraphRun<'_> {
    /// The result holds no intermediate, so MLX frees each at its last use.
    fn build(&mut self, inputs: Vec<Value>) -> Result<Vec<Value>> {
        let (Program { plan, settings, .. }, Pass { call, feed }) = (self.program, self.pass);
        let may_compile =
            settings.compile != Compile::Never && self.times.is_none() && !call.precautions.avoids_tapes;
        let direct = Direct::new(Some(feed), may_compile && settings.fuses());
        let mut builder = Builder::new(self.program, self.pass, Some(&direct), &self.stage.live_in, inputs);
        mlx::take_attention_counts();
        mlx::replace_launch_count(0);
        for (stretch, history) in self.stage.stretches.iter().zip(self.histories) {
            let way = match &mut self.times {
                Some(times) => add_and_time(&mut builder, stretch, feed, times).map(|()| Way::Built),
                None if may_compile && stretch.can_compile => builder.add(stretch, history),
                None => builder.add_directly(stretch).map(|()| Way::Built),
            };
            self.ways.push(way?);
        }
        self.note();
        check_fed_indices(&builder.checks.list, feed)?;

        let (mut outputs, mut arrays, mut pending) = (Vec::new(), Vec::new(), lock(&call.pending));
        for &slot in &self.stage.live_out {
            let first = arrays.len();
            let outline = signature::split(builder.get(slot)?, &mut arrays)?;
            let for_host = plan.slots[slot].on_host || plan.slots[slot].for_caller;
            if for_host && matches!(outline, Outline::Device(..)) {
                arrays[first] = arrays[first].contiguous()?;
                pending.show(&arrays[first]);
            } else {
                arrays[first..].iter().for_each(|array| pending.compute(array));
            }
            outputs.push(outline);
        }
        pending.add_checks(builder.checks)?;
        feed.end_stage(&mut pending)?;
        signature::join(&outputs, &mut arrays.into_iter())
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

fn check_fed_indices(checks: &[(Arc<str>, Check)], feed: &dyn Feed) -> Result<()> {
    checks.iter().try_for_each(|(label, check)| match *check {
        Check::FedIndices { input, bounds } => feed.check_indices(input, bounds, label),
        Check::Witness(_) => Ok(()),
    })
}

fn add_and_time<'a>(
    builder: &mut Builder<'a>,
    stretch: &'a Stretch,
    feed: &dyn Feed,
    times: &mut Vec<(Arc<str>, f64)>,
) -> Result<()> {
    for step in &stretch.steps {
        let (start, earlier_checks) = (Instant::now(), builder.checks.list.len());
        builder.add_step(step)?;
        check_fed_indices(&builder.checks.list[earlier_checks..], feed)?;
        let mut arrays = Vec::new();
        step.results().try_for_each(|slot| signature::split(builder.get(slot)?, &mut arrays).map(drop))?;
        mlx::evaluate(&arrays)?;
        times.push((step.label.clone(), start.elapsed().as_secs_f64()));
    }
    Ok(())
}
