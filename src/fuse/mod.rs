//! Rewrites a partition into fewer, larger ops. Each rewrite holds for every shape, and none looks at a name.

mod angle;
mod attention;
mod cleanup;
mod dequantize;
mod driver;
mod gelu;
mod linear;
mod logit_rows;
mod norm;
mod pattern;
mod precision;
mod rotary;
mod rows;
mod siblings;
mod twins;
mod weights;

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

pub use cleanup::remove_unused;
pub use logit_rows::add_logit_rows;

use crate::error::Result;
use crate::ir::{Attribute, Graph, WeightSource};
use crate::options::Options;

/// What the rewrites did, for the log.
#[derive(Default)]
pub struct Report {
    pub applied: BTreeMap<&'static str, usize>,
    /// Patterns that matched but for one condition.
    pub near_misses: Vec<String>,
}

static FUSIONS: LazyLock<Vec<driver::Fusion>> = LazyLock::new(|| {
    vec![
        attention::fusion(),
        norm::layer_norm(),
        norm::rms_norm(),
        norm::group_norm(),
        gelu::exact(),
        gelu::with_tanh(),
        linear::with_bias(),
        rotary::fusion(),
        angle::fusion(),
    ]
});

pub fn optimize(
    graph: &mut Graph,
    source: &dyn WeightSource,
    options: &Options,
    report: &mut Report,
) -> Result<()> {
    cleanup::remove_unused(graph);
    cleanup::remove_unused_branch_outputs(graph);
    for node in &mut graph.nodes {
        for (_, attribute) in &mut node.attributes {
            if let Attribute::Graph(body) = attribute {
                optimize(Arc::make_mut(body), source, options, report)?;
            }
        }
    }
    rotary::split_off_angles(graph);
    cleanup::simplify(graph);
    driver::apply(graph, &[attention::early_scale()], report);
    cleanup::remove_unused(graph);
    driver::apply(graph, &FUSIONS, report);
    cleanup::simplify(graph);
    driver::apply(graph, &[dequantize::fusion()], report);
    cleanup::remove_unused(graph);
    rows::narrow(graph, report);
    siblings::merge(graph, report);
    twins::share(graph, source, report)?;
    precision::choose(graph, options.precision, source, report)?;
    if let Some(bits) = options.weight_bits {
        weights::quantize(graph, bits, report);
    }
    // After `precision`, which must not narrow a sum.
    cleanup::remove_unused(graph);
    driver::apply(graph, &[linear::with_residual()], report);
    cleanup::remove_unused(graph);
    precision::overflow::watch(graph);
    Ok(())
}
