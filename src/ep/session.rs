//! One session's use of the stages, in order: copy, partition, fuse, plan and load.
#![deny(unsafe_code)]

use std::sync::{Arc, Once};

use crate::error::Result;
use crate::exec::{Program, Settings};
use crate::log::{Level, Log};
use crate::mlx::{self, Device};
use crate::options::Options;
use crate::ort::{GraphCopy, GraphRef, NodeRef, Version};
use crate::partition::Partitioner;
use crate::plan::Plan;
use crate::{fuse, kernels};

pub struct Session {
    options: Options,
    settings: Settings,
    runtime: Version,
}

impl Session {
    pub fn new(entries: &[(String, String)], runtime: Version, log: Arc<dyn Log>) -> Result<Self> {
        let options = Options::parse(entries)?;
        let device = match options.device {
            Some(device) => device,
            None if mlx::has_gpu()? => Device::Gpu,
            None => {
                static WARNED: Once = Once::new();
                WARNED.call_once(|| log.write(Level::Warning, "MLX found no GPU, so it runs on the CPU, which is slow; set device=cpu to silence this"));
                Device::Cpu
            }
        };
        let info = mlx::open(device)?;
        log.write(Level::Info, &format!("device: {}", info.description));
        if info.rounds_to_tf32 {
            log.write(Level::Warning, "float32 products are rounded to TF32 and differ from the CPU provider's; unset MLX_ENABLE_TF32 to avoid that");
        }
        let Options { compile, kv_cache, .. } = options;
        let settings = Settings { device, compile, kv_cache, mirror_budget: info.largest_buffer / 4, log };
        Ok(Self { settings, options, runtime })
    }

    /// The nodes of each partition that we take. It is asked several times, so it changes nothing.
    pub fn claim<'a>(&self, offered: GraphRef<'a>) -> Result<Vec<Vec<NodeRef<'a>>>> {
        let partitioner =
            Partitioner { options: &self.options, can_own_bodies: self.runtime >= Version::PASSES_CAPTURES };
        // Bodies are offered before their node, and what we claim in them comes back opaque.
        if partitioner.can_own_bodies
            && offered.copy_parent()?.is_some_and(|parent| partitioner.takes(&parent, 0))
        {
            return Ok(Vec::new());
        }
        let GraphCopy { graph, nodes, .. } = offered.copy()?;
        let taken = nodes.iter().map(|node| node.is_taken()).collect::<Result<Vec<_>>>()?;
        let placement = partitioner.place(&graph, &taken);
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
        Ok(placement
            .partitions
            .iter()
            .map(|partition| partition.iter().map(|&index| nodes[index]).collect())
            .collect())
    }

    pub fn load(&self, partition: GraphRef, fused: NodeRef) -> Result<Program> {
        let mut copy = partition.copy()?;
        copy.adopt_interface(fused)?;
        let mut report = fuse::Report::default();
        fuse::optimize(&mut copy.graph, &copy.weights, &self.options, &mut report)?;
        if !report.applied.is_empty() {
            let counts: Vec<_> =
                report.applied.iter().map(|(name, count)| format!("{count} {name}")).collect();
            self.info(&format!("fused: {}", counts.join(", ")));
        }
        report.near_misses.iter().for_each(|miss| self.settings.log.write(Level::Verbose, miss));
        let program = Program::load(Plan::new(&copy.graph)?, &self.settings, &copy.weights)?;
        for warning in mlx::run(self.settings.device, || Ok(kernels::take_warnings()))? {
            self.settings.log.write(Level::Warning, &warning);
        }
        self.info(&format!("loaded; MLX holds {} bytes for all sessions", mlx::release_spare_memory()?));
        Ok(program)
    }

    fn info(&self, message: &str) {
        self.settings.log.write(Level::Info, message);
    }
}
