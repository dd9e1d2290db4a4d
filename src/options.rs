//! The provider options that a user can set.

use crate::error::{Result, bail};
use crate::ir::Node;
use crate::mlx::Device;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Compile {
    /// Compile a signature once it repeats.
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// `None` takes the GPU if MLX has one.
    pub device: Option<Device>,
    pub compile: Compile,
    pub cpu_nodes: Vec<String>,
}

const DEVICES: &[(&str, Option<Device>)] =
    &[("auto", None), ("gpu", Some(Device::Gpu)), ("cpu", Some(Device::Cpu))];
const COMPILE_MODES: &[(&str, Compile)] =
    &[("auto", Compile::Auto), ("always", Compile::Always), ("never", Compile::Never)];

impl Options {
    pub fn parse(entries: &[(String, String)]) -> Result<Self> {
        let mut options = Self::default();
        for (key, value) in entries {
            match key.as_str() {
                "device" => options.device = choose(key, value, DEVICES)?,
                "compile" => options.compile = choose(key, value, COMPILE_MODES)?,
                "cpu_nodes" => {
                    let names = value.split(',').map(str::trim).filter(|name| !name.is_empty());
                    options.cpu_nodes = names.map(String::from).collect();
                }
                _ => bail!("unknown provider option \"{key}\", valid options: device, compile, cpu_nodes"),
            }
        }
        Ok(options)
    }

    pub fn leaves_on_cpu(&self, node: &Node) -> bool {
        let named = |entry: &String| [&node.name, &node.op].iter().any(|it| it.eq_ignore_ascii_case(entry));
        self.cpu_nodes.iter().any(named)
            || node.bodies().flat_map(|body| &body.nodes).any(|it| self.leaves_on_cpu(it))
    }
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
