//! Adds one stage to a call's lazy graph.

use std::sync::Arc;
use std::time::Instant;

use super::Program;
use super::call::{Ending, Pass};
use super::head_start::HeadStart;
use super::stretch::Builder;
use crate::error::Result;
use crate::log::Level;
use crate::lowering::{Direct, Value};
use crate::memory::lock;
use crate::mlx;
use crate::options::Compile;
use crate::plan::{Slot, Stage, Stretch};
use crate::replay::signature;
use crate::replay::{History, Way};
use crate::{kernels, report, timeline};

/// One run of one stage, on the MLX thread.
struct GraphRun<'a> {
    program: &'a Program,
    pass: Pass<'a>,
    index: usize,
    stage: &'a Stage,
    /// By stretch.
    histories: &'a [Arc<History>],
    /// Logged afterwards, so that a slow log holds up no other session's run.
    made: Option<Made>,
    warnings: Vec<String>,
    /// Each step and its seconds, if the run is profiled.
    times: Option<Vec<(Arc<str>, f64)>>,
}

/// How a graph came about, unless all of it that can be was replayed.
#[derive(serde::Serialize)]
#[serde(tag = "event", rename = "graph")]
struct Made {
    way: &'static str,
    /// From 1.
    stage: usize,
    stages: usize,
    steps: usize,
    replayed_steps: usize,
    #[serde(flatten)]
    tally: mlx::Tally,
}

impl std::fmt::Display for Made {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { way, stage, stages, steps, replayed_steps, tally } = self;
        write!(
            f,
            "{way} stage {stage} of {stages}: {steps} steps, {} attention calls that Metal fuses, {} that it does not, {} in half precision; {} launches of our own kernels; {replayed_steps} steps were replayed",
            tally.attention_fused_on_metal,
            tally.attention_unfused_on_metal,
            tally.attention_in_half_precision,
            tally.launches,
        )
    }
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
            made: None,
            warnings: Vec::new(),
            times: (report::read(|it| it.profiles) && pass.call.survey.is_none()).then(Vec::new),
        };
        // A generation would keep the core busy throughout, and showed no gain from it.
        let wait = if stage.stretches[0].in_decoder { mlx::Wait::Asleep } else { self.settings.wait };
        let input_bytes: usize = inputs.iter().map(Value::device_bytes).sum();
        let (start, mut built) = (Instant::now(), None);
        let results = mlx::run_waiting(self.settings.device, wait, || {
            let results = mlx::with_peak(|| {
                let outputs = run.build(inputs.clone(), ending)?;
                built = Some(Instant::now());
                match ending {
                    Ending::Lazy | Ending::Begun => {}
                    Ending::Started => mlx::start(&lock(&pass.call.pending).wanted())?,
                    Ending::Finished => pass.call.finish_pending()?,
                }
                Ok(outputs)
            });
            run.warnings = kernels::take_warnings();
            results
        });
        built.inspect(|&built| run.add_to_timeline(start, built, ending));
        if let Some(made) = &run.made {
            self.settings.log.write(Level::Verbose, &made.to_string());
            report::add(|| serde_json::json!(made));
        }
        run.warnings.iter().for_each(|warning| self.settings.log.write(Level::Warning, warning));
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
    fn build(&mut self, inputs: Vec<Value>, ending: Ending) -> Result<Vec<Value>> {
        let (Program { plan, settings, .. }, Pass { call, feed }) = (self.program, self.pass);
        let may_compile =
            settings.compile != Compile::Never && self.times.is_none() && !call.precautions.avoids_tapes;
        let direct = Direct::new(Some(feed), may_compile && settings.fuses());
        let mut builder = Builder::new(self.program, self.pass, Some(&direct), &self.stage.live_in, inputs);
        if ending != Ending::Lazy && self.times.is_none() {
            builder.head_start = HeadStart::new(self.stage.stretches.iter().map(|it| it.steps.len()).sum());
        }
        let add = |(stretch, history)| match &mut self.times {
            Some(times) => add_and_time(&mut builder, stretch, times).map(|()| Way::Built),
            None if may_compile && stretch.can_compile => builder.add(stretch, history),
            None => builder.add_directly(stretch).map(|()| Way::Built),
        };
        let stretches = self.stage.stretches.iter().zip(self.histories);
        let (ways, tally) = mlx::tallied(|| stretches.map(add).collect::<Result<Vec<_>>>());
        if let Some(mut survey) = call.survey.map(lock) {
            survey.steps += self.stage.steps().count() as i64;
            survey.operations += tally.operations as i64;
            survey.work += tally.work;
        }
        self.made = self.describe(&ways?, tally).filter(|_| call.survey.is_none());
        builder.check_fed_indices()?;

        let mut pending = lock(&call.pending);
        let mut hand_on = |&slot: &Slot| {
            if let sequence @ Value::Sequence(items) = builder.get(slot)? {
                items.unstarted().into_iter().for_each(|array| pending.compute(array));
                return Ok(sequence.clone());
            }
            let mut arrays = Vec::new();
            let outline = signature::split(builder.get(slot)?, &mut arrays)?;
            for array in &mut arrays {
                if plan.slots[slot].on_host || plan.slots[slot].for_caller {
                    *array = array.contiguous()?;
                    pending.show(array);
                } else {
                    pending.compute(array);
                }
            }
            Ok(signature::join(&[outline], &mut arrays.into_iter())?.remove(0))
        };
        let outputs = self.stage.live_out.iter().map(&mut hand_on).collect::<Result<_>>()?;
        pending.add_checks(builder.checks)?;
        feed.end_stage(&mut pending).map(|()| outputs)
    }

    fn add_to_timeline(&self, start: Instant, built: Instant, ending: Ending) {
        let details = || {
            let way = self.made.as_ref().map_or("replayed", |it| it.way);
            serde_json::json!({
                "graph": if self.pass.call.survey.is_some() { "estimated" } else { way },
                "stage": self.index + 1,
                "steps": self.stage.steps().count(),
                "first_node": self.stage.steps().next().map(|it| &*it.label),
                "last_node": self.stage.steps().last().map(|it| &*it.label),
            })
        };
        timeline::add("build", start, built, details);
        if ending == Ending::Finished {
            timeline::add("evaluate", built, Instant::now(), details);
        }
    }

    /// `ways` is by stretch.
    fn describe(&self, ways: &[Way], tally: mlx::Tally) -> Option<Made> {
        let ways = || self.stage.stretches.iter().zip(ways);
        let steps = |wanted| ways().filter(|it| *it.1 == wanted).map(|it| it.0.steps.len()).sum::<usize>();
        let replayed_steps = steps(Way::Replayed);
        let is_routine = ways().all(|(stretch, &way)| way == Way::Replayed || !stretch.can_compile);
        (replayed_steps == 0 || !is_routine).then(|| Made {
            way: match (steps(Way::Compiled), steps(Way::Recorded)) {
                (0, 0) => "built",
                (0, _) => "recorded",
                _ => "compiled",
            },
            stage: self.index + 1,
            stages: self.program.plan.stages.len(),
            steps: self.stage.steps().count(),
            replayed_steps,
            tally,
        })
    }
}

fn add_and_time<'a>(
    builder: &mut Builder<'a>,
    stretch: &'a Stretch,
    times: &mut Vec<(Arc<str>, f64)>,
) -> Result<()> {
    for step in &stretch.steps {
        let start = Instant::now();
        builder.add_step(step)?;
        mlx::evaluate(&builder.results_to_compute(step)?)?;
        times.push((step.label.clone(), start.elapsed().as_secs_f64()));
    }
    Ok(())
}
