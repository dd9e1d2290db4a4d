//! One session's use of the stages, in order: copy, partition, fuse, plan and load.
#![deny(unsafe_code)]

use std::sync::{Arc, Once, OnceLock};

use serde_json::json;

use crate::context::{self, Source};
use crate::error::{Decline, Result};
use crate::exec::{Partition, Settings};
use crate::log::{Level, Log};
use crate::memory::Account;
use crate::mlx::{self, Device, Wait};
use crate::options::Options;
use crate::ort::{Api, ContextNode, GraphCopy, GraphRef, NodeRef, Version};
use crate::partition::Partitioner;
use crate::plan::Plan;
use crate::ranks::OwnWeights;
use crate::requests::loading;
use crate::small::{self, SmallCalls};
use crate::tensors::Boundary;
use crate::{fuse, kernels, report, timeline};

const OPTION_PREFIX: &str = "ep.mlxexecutionprovider.";

pub struct Session {
    options: Options,
    device: Device,
    /// ONNX Runtime's configuration entries.
    settings: Vec<(String, String)>,
    context: context::Settings,
    wait: Wait,
    moves_small_calls: bool,
    log: Arc<dyn Log>,
    api: Api,
    /// Of the model, as far as ONNX Runtime tells it.
    name: OnceLock<String>,
    /// Opened with the first partition.
    account: OnceLock<Arc<Account>>,
}

pub struct Loaded {
    pub boundary: Arc<Boundary>,
    pub small: Option<Arc<SmallCalls>>,
    /// If the session saves an EP context model.
    pub saved: Option<ContextNode>,
}

impl Session {
    pub fn new(settings: Vec<(String, String)>, api: Api, log: Arc<dyn Log>) -> Result<Self> {
        let ours =
            |(key, value): &(String, String)| Some((key.strip_prefix(OPTION_PREFIX)?.into(), value.clone()));
        let options = Options::parse(&settings.iter().filter_map(ours).collect::<Vec<_>>())?;
        let is_set = |key: &str, value: &str| settings.iter().any(|it| it.0 == key && it.1 == value);
        let wait =
            if is_set("session.intra_op.allow_spinning", "0") { Wait::Asleep } else { Wait::AwakeIfShort };
        let device = options.device()?;
        if options.device.is_none() && device == Device::Cpu {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                log.write(
                    Level::Warning,
                    "MLX found no GPU, so it runs on the CPU, which is slow; set device=cpu to silence this",
                )
            });
        }
        let info = mlx::open(device)?;
        log.write(Level::Info, &format!("device: {}", info.description));
        if info.rounds_to_tf32 {
            log.write(Level::Warning, "float32 products are rounded to TF32 and differ from the CPU provider's; unset MLX_ENABLE_TF32 to avoid that");
        }
        // The CPU provider would know nothing of `precision` and `weights`.
        let is_plain =
            options.device.is_none() && options.precision.is_none() && options.weight_bits.is_none();
        let moves_small_calls = is_plain
            && !is_set("session.disable_cpu_ep_fallback", "1")
            && mlx::run(device, mlx::acts_as_gpu)?;
        Ok(Self {
            options,
            device,
            wait,
            moves_small_calls,
            context: context::Settings::new(&settings),
            settings,
            log,
            api,
            name: OnceLock::new(),
            account: OnceLock::new(),
        })
    }

    /// The nodes of each partition that we take. It is asked several times, and always answers alike.
    pub fn claim<'a>(&self, offered: GraphRef<'a>) -> Result<Vec<Vec<NodeRef<'a>>>> {
        let name = offered.model_name()?;
        self.name.get_or_init(|| name);
        let partitioner = Partitioner {
            options: &self.options,
            can_own_bodies: self.api.version >= Version::PASSES_CAPTURES,
            has_allocator: self.api.version >= Version::KEEPS_ALLOCATORS,
        };
        let parent = if partitioner.can_own_bodies { offered.copy_parent()? } else { None };
        // Bodies are offered before their node, and what we claim in them comes back opaque.
        // A function cannot be expanded then, and its bodies are offered again afterwards.
        if offered.is_in_a_function()? || parent.as_ref().is_some_and(|parent| partitioner.takes(parent, 0)) {
            return Ok(Vec::new());
        }
        // ONNX Runtime saves the main graph's partitions of one round. The rest is claimed when that model is loaded.
        if self.context.saves && (offered.is_a_body()? || self.account.get().is_some()) {
            return Ok(Vec::new());
        }
        let GraphCopy { graph, nodes, .. } = offered.copy()?;
        loading::survey(&graph);
        let taken = nodes.iter().map(|node| node.is_taken()).collect::<Result<Vec<_>>>()?;
        let placement = partitioner.place(&graph, &taken, parent.as_ref().map(|it| &it.nodes[0]));
        loading::note_declined(&graph, &placement.declined);
        let (claimed, open) =
            (placement.partitions.iter().flatten().count(), taken.iter().filter(|&taken| !taken).count());
        if open > 0 {
            self.info(&format!(
                "claimed {claimed} of {open} nodes in {} partitions",
                placement.partitions.len()
            ));
        }
        for (index, reason) in &placement.declined {
            self.info(&format!("declined {}: {reason}", graph.label(&graph.nodes[*index])));
        }
        report::add(|| {
            let scope: Vec<_> = graph.outputs.iter().map(|&value| &graph.values[value].name).collect();
            let entry = |(index, reason): &(usize, Decline)| {
                json!([report::node(&graph, &graph.nodes[*index]), reason.0])
            };
            json!({ "event": "claim", "scope": scope, "declined": placement.declined.iter().map(entry).collect::<Vec<_>>() })
        });
        Ok(placement
            .partitions
            .iter()
            .map(|partition| partition.iter().map(|&index| nodes[index]).collect())
            .collect())
    }

    pub fn load(&self, partition: GraphRef, fused: NodeRef) -> Result<Loaded> {
        let mut copy = partition.copy()?;
        copy.adopt_interface(fused)?;
        let path = partition.model_path()?;
        let load = |source: Source| {
            let saved = self.context.saves.then(|| self.context.save(&source, path.clone(), fused.name()?));
            let (saved, (boundary, small)) = (saved.transpose()?, self.load_from(source)?);
            Ok(Loaded { boundary, small, saved })
        };
        if context::is_ours(&copy.graph.nodes[0]) {
            return self.context.open(&copy.graph, copy.nodes[0], path.clone(), |source| {
                loading::survey(&source.graph);
                load(source)
            });
        }
        load(Source { graph: copy.graph, weights: &copy.weights, opsets: partition.opsets()? })
    }

    fn load_from(&self, mut source: Source) -> Result<(Arc<Boundary>, Option<Arc<SmallCalls>>)> {
        report::add(|| json!({ "event": "partition", "nodes": report::nodes(&source.graph) }));
        let mut model = loading::adapt(&mut source.graph)?;
        let as_model = match self.moves_small_calls && model.is_none() {
            true => small::Model::of(&source, &self.settings)?,
            false => None,
        };
        let (Source { mut graph, weights, .. }, mut fusions) = (source, fuse::Report::default());
        let parts = model.as_mut().map(|it| it.take_share(&mut graph)).transpose()?.flatten();
        let own = parts.map(|parts| OwnWeights { parts, source: weights });
        let weights = own.as_ref().map_or(weights, |it| it);
        timeline::timed("fuse", || fuse::optimize(&mut graph, weights, &self.options, &mut fusions))?;
        if !fusions.applied.is_empty() {
            let counts: Vec<_> =
                fusions.applied.iter().map(|(name, count)| format!("{count} {name}")).collect();
            self.info(&format!("fused: {}", counts.join(", ")));
        }
        report::add(|| json!({ "event": "fusions", "counts": fusions.applied }));
        fusions.near_misses.iter().for_each(|miss| self.log.write(Level::Verbose, miss));
        let name = self.name.get().cloned().unwrap_or_default();
        let account = self.account.get_or_init(|| Account::open(name)).clone();
        let Options { compile, kv_cache, .. } = self.options;
        let settings = Settings {
            device: self.device,
            wait: self.wait,
            compile,
            account,
            precomputed: Arc::default(),
            log: self.log.clone(),
        };
        let head = model.as_mut().and_then(|it| it.split_off_head(&mut graph));
        let head = head.map(|it| Plan::new(&it, false)).transpose()?;
        let plan = timeline::timed("plan", || Plan::new(&graph, model.is_none()))?;
        let as_model = as_model.filter(|_| !small::has_state(&plan));
        let loaded = timeline::timed("load weights", || {
            Partition::load([plan].into_iter().chain(head), &settings, weights)
        })?;
        for warning in mlx::run(self.device, || Ok(kernels::take_warnings()))? {
            self.log.write(Level::Warning, &warning);
        }
        self.info(&format!("loaded; MLX holds {} bytes for all sessions", mlx::active_memory()?));
        model.into_iter().for_each(|model| model.hand_over(&loaded));
        report::add(|| json!({ "event": "loaded", "small_calls": as_model.is_some() }));
        let boundary = Boundary::new(loaded, kv_cache)?;
        Ok((boundary.clone(), as_model.map(|it| SmallCalls::new(self.api, it, boundary))))
    }

    fn info(&self, message: &str) {
        self.log.write(Level::Info, message);
    }
}
