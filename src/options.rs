//! The provider options that a user can set.

use std::cell::RefCell;
use std::collections::HashSet;

use crate::error::{Result, bail};
use crate::ir::{DType, Graph, Node};
use crate::mlx::{self, Device};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Compile {
    /// Compile a signature once it repeats, or is likely to.
    #[default]
    Auto,
    Always,
    Never,
}

/// Where the valid rows of a decoder's cache come from.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum KvCache {
    /// The caller's buffer, on each run.
    #[default]
    Host,
    /// A mirror on the device. The caller promises that only we write to a shared buffer.
    Device,
}

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// `None` takes the GPU if MLX has one.
    pub device: Option<Device>,
    /// The type that float32 weights and their products are narrowed to.
    pub precision: Option<DType>,
    /// The bits that float matrix weights are quantized to.
    pub weight_bits: Option<i64>,
    pub kv_cache: KvCache,
    pub compile: Compile,
    /// In lower case.
    cpu_nodes: HashSet<String>,
}

const DEVICES: &[(&str, Option<Device>)] =
    &[("auto", None), ("gpu", Some(Device::Gpu)), ("cpu", Some(Device::Cpu))];
const PRECISIONS: &[(&str, Option<DType>)] =
    &[("model", None), ("fp16", Some(DType::F16)), ("bf16", Some(DType::BF16))];
const WEIGHTS: &[(&str, Option<i64>)] = &[("model", None), ("int8", Some(8)), ("int4", Some(4))];
const KV_CACHES: &[(&str, KvCache)] = &[("host", KvCache::Host), ("device", KvCache::Device)];
const COMPILE_MODES: &[(&str, Compile)] =
    &[("auto", Compile::Auto), ("always", Compile::Always), ("never", Compile::Never)];

thread_local! {
    /// What the Python package gives to the sessions that this thread creates.
    pub static PASSED: RefCell<Vec<(String, String)>> = RefCell::default();
}

impl Options {
    /// `entries` are from the session options, and yield to `PASSED`.
    pub fn parse(entries: &[(String, String)]) -> Result<Self> {
        let mut options = Self::default();
        for (key, value) in entries.iter().chain(&PASSED.with_borrow(Vec::clone)) {
            match key.as_str() {
                "device" => options.device = choose(key, value, DEVICES)?,
                "precision" => options.precision = choose(key, value, PRECISIONS)?,
                "weights" => options.weight_bits = choose(key, value, WEIGHTS)?,
                "kv_cache" => options.kv_cache = choose(key, value, KV_CACHES)?,
                "compile" => options.compile = choose(key, value, COMPILE_MODES)?,
                "cpu_nodes" => options.cpu_nodes = names(value),
                _ => bail!(
                    "unknown provider option \"{key}\", valid options: device, precision, weights, kv_cache, compile, cpu_nodes"
                ),
            }
        }
        Ok(options)
    }

    pub fn device(&self) -> Result<Device> {
        self.device.map_or_else(|| Ok(if mlx::has_gpu()? { Device::Gpu } else { Device::Cpu }), Ok)
    }

    /// A node without a name goes by its first output's, as in messages.
    pub fn leaves_on_cpu(&self, graph: &Graph, node: &Node) -> bool {
        let name = node
            .results()
            .next()
            .filter(|_| node.name.is_empty())
            .map_or(&node.name, |it| &graph.values[it].name);
        [name, &node.op].iter().any(|it| self.cpu_nodes.contains(&it.to_ascii_lowercase()))
            || node.bodies().any(|body| body.nodes.iter().any(|it| self.leaves_on_cpu(body, it)))
    }
}

fn names(list: &str) -> HashSet<String> {
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::to_ascii_lowercase).collect()
}

fn choose<T: Copy>(key: &str, value: &str, choices: &[(&str, T)]) -> Result<T> {
    match choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value.trim())) {
        Some(&(_, choice)) => Ok(choice),
        None => {
            let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
            bail!("provider option {key} is \"{value}\", valid values: {}", names.join(", "))
        }
    }
}
