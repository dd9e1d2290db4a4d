//! Runs a call on the CPU provider if it has less work than it takes to start the GPU and wait for it.
//!
//! Claiming is final and comes before shapes are known, so such a partition keeps itself as a model too.

mod estimate;
mod model;
mod verdicts;

use std::sync::{Arc, Mutex};

use serde_json::json;

use self::estimate::Estimate;
use self::verdicts::{Extent, Verdicts};
use crate::context::Source;
use crate::error::{Error, Result};
use crate::exec::MayGoOn;
use crate::log::Level;
use crate::memory::{Cache, lock};
use crate::ort::{Api, KernelContext, Nested, Runs};
use crate::plan::Plan;
use crate::tensors::{Boundary, Caller};
use crate::{mlx, report, timeline};

/// The CPU provider needs copies of its own.
const MOST_WEIGHT_BYTES: usize = 32 << 20;
/// The API does not tell how many the user's session has. Every Apple chip has four fast cores or more.
const MOST_THREADS: usize = 4;
/// The user's settings that decide how the CPU provider computes and waits begin so.
const INHERITED: [&str; 8] = [
    "mlas.",
    "optimization.",
    "session.disable_quant_qdq",
    "session.force_spinning_stop",
    "session.intra_op.",
    "session.qdq",
    "session.set_denormal_as_zero",
    "session.x64quantprecision",
];
/// Those kernels have given wrong convolutions on the M4.
const NO_KLEIDI: &str = "mlas.disable_kleidiai";

/// A partition as an ONNX model.
pub struct Model {
    bytes: Vec<u8>,
    inputs: Vec<String>,
    outputs: Vec<String>,
    settings: Vec<(String, String)>,
}

impl Model {
    /// `None` if it is too large, or is not for the CPU provider.
    pub fn of(source: &Source, settings: &[(String, String)]) -> Result<Option<Self>> {
        let Source { graph, weights, opsets } = source;
        let mut room = MOST_WEIGHT_BYTES;
        for id in 0..weights.count() {
            let Some(left) = room.checked_sub(weights.weight(id)?.bytes().len()) else { return Ok(None) };
            room = left;
        }
        let names = |ids: &[usize]| ids.iter().map(|&id| graph.values[id].name.clone()).collect();
        let mut settings = settings.to_vec();
        settings.retain(|(key, _)| INHERITED.iter().any(|it| key.starts_with(it)) && key != NO_KLEIDI);
        settings.push((NO_KLEIDI.into(), "1".into()));
        let model =
            |bytes| Self { bytes, inputs: names(&graph.inputs), outputs: names(&graph.outputs), settings };
        Ok(model::write(graph, *weights, opsets.clone()).ok().map(model))
    }
}

pub struct SmallCalls {
    api: Api,
    model: Model,
    boundary: Arc<Boundary>,
    verdicts: Mutex<Verdicts>,
    /// Without threads and with them, each made when it is first needed.
    sessions: Mutex<[Option<Result<Arc<Nested>>>; 2]>,
}

/// A decoder's cache and a seed's stream of numbers continue from run to run, so they stay in one place.
pub fn has_state(plan: &Plan) -> bool {
    let mut bodies = plan.stages.iter().flat_map(|stage| stage.steps()).flat_map(|step| &step.bodies);
    plan.slots.iter().any(|it| it.present.is_some() || it.fresh.is_some()) || bodies.any(has_state)
}

impl SmallCalls {
    pub fn new(api: Api, model: Model, boundary: Arc<Boundary>) -> Arc<Self> {
        let small =
            Arc::new(Self { api, model, boundary, verdicts: Mutex::default(), sessions: Mutex::default() });
        small.boundary.partition().settings().account.add_cache(Arc::<Self>::downgrade(&small));
        small
    }

    /// Returns whether it made the call. Whatever the CPU provider fails on is left to MLX, for its messages.
    pub fn run(&self, context: &mut KernelContext, runs: &Runs, may_go_on: MayGoOn) -> Result<bool> {
        mlx::require_own_process()?;
        let Some(estimate) = self.estimate(context, may_go_on)?.filter(|it| it.is_small()) else {
            return Ok(false);
        };
        let Ok(session) = self.session(estimate.wants_threads) else { return Ok(false) };
        let results = timeline::timed("small call on the CPU provider", || session.run(context, runs));
        let Ok(results) = results.inspect_err(|error| self.log(Level::Verbose, &error.to_string())) else {
            return Ok(false);
        };
        report::add(|| json!({ "event": "small call", "estimate": estimate }));
        self.boundary.deliver_foreign(context, results).map(|()| true)
    }

    fn estimate(&self, caller: &dyn Caller, may_go_on: MayGoOn) -> Result<Option<Estimate>> {
        let (inputs, plan) = (caller.inputs()?, self.boundary.partition().plan());
        let extent = Extent::of(inputs.iter().zip(plan.inputs.iter().map(|&slot| plan.slots[slot].on_host)));
        let verdicts = lock(&self.verdicts);
        let known = verdicts.find(&extent);
        if known.is_some() || verdicts.is_full() {
            return Ok(known);
        }
        drop(verdicts);
        let shares_memory = !mlx::run(self.boundary.partition().settings().device, mlx::has_own_memory)?;
        let estimate =
            match self.boundary.survey(caller, may_go_on, &|it| Estimate::of(it, shares_memory).is_clear()) {
                Ok(survey) => Estimate::of(survey, shares_memory),
                Err(error) if matches!(error.cause(), Error::Terminated) => return Err(error),
                Err(_) => return Ok(None),
            };
        lock(&self.verdicts).add(extent, estimate);
        let (shapes, Estimate { gpu, cpu, .. }) =
            (inputs.iter().map(|it| it.shape()).collect::<Vec<_>>(), estimate);
        let work = format!(
            "inputs of shapes {shapes:?} imply about {cpu:.0} microseconds on the CPU and {gpu:.0} on the GPU"
        );
        match estimate.is_small() {
            true => self.log(
                Level::Info,
                &format!("{work}, so such calls run on the CPU provider; device=gpu keeps them on MLX"),
            ),
            false => self.log(Level::Verbose, &work),
        }
        Ok(Some(estimate))
    }

    fn session(&self, wants_threads: bool) -> Result<Arc<Nested>> {
        let open = || {
            let cores = std::thread::available_parallelism().map_or(1, usize::from);
            let threads = if wants_threads { cores.min(MOST_THREADS) } else { 1 };
            let Model { bytes, inputs, outputs, settings } = &self.model;
            let session = Nested::open(self.api, bytes, threads, settings)
                .map(|it| Arc::new(it.naming(inputs, outputs)));
            session.inspect_err(|error| {
                self.log(
                    Level::Info,
                    &format!("small calls stay on MLX, since the CPU provider refuses them: {error}"),
                )
            })
        };
        lock(&self.sessions)[usize::from(wants_threads)].get_or_insert_with(open).clone()
    }

    fn log(&self, level: Level, message: &str) {
        self.boundary.partition().settings().log.write(level, message);
    }
}

impl Cache for SmallCalls {
    /// A session is taken to hold the weights once.
    fn bytes(&self) -> usize {
        self.model.bytes.len() * (1 + lock(&self.sessions).iter().flatten().flatten().count())
    }

    fn give_back(&self) {
        lock(&self.sessions).iter_mut().for_each(|it| drop(it.take_if(|it| it.is_ok())));
    }
}
