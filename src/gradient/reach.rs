//! Finds, before any work, the ops that have no gradient and the sources that a loss does not depend on.

use crate::error::{Error, Result, ensure};
use crate::ir::{DType, Graph, Node, ValueId};
use crate::lowering::{Source, Usage};
use crate::ops;

/// Their float results do not change when their inputs change a little.
const FLAT: [&str; 9] = [
    "Bernoulli",
    "Ceil",
    "EyeLike",
    "Floor",
    "Hardmax",
    "RandomNormalLike",
    "RandomUniformLike",
    "Round",
    "Sign",
];

/// Whether a gradient would be lost on its way to that input, and not merely be 0.
fn lacks_gradient(node: &Node, input: usize) -> bool {
    match &*node.op {
        "AttentionGrad"
        | "BitCast"
        | "BlockwiseQuantize"
        | "Det"
        | "DynamicQuantizeLinear"
        | "DynamicQuantizeMatMul"
        | "QuantizeLinear"
        | "QGemm"
        | "Unique" => true,
        "ScatterElements" | "ScatterND" => node.string("reduction") == Some("mul"),
        "MatMulNBits" => input == 2 || input == 3,
        "QMoE" => [3, 6, 9].contains(&input),
        op => op.starts_with("QLinear"),
    }
}

/// The values whose elements a node reads, each with whether it needs them on the host.
fn elements_read(graph: &Graph, node: &Node) -> Result<Vec<(ValueId, bool)>> {
    let parsed = ops::parse(graph, node).map_err(|reason| Error::Internal(reason.0))?;
    let read = parsed.operands.into_iter().filter(|it| it.usage != Usage::ShapeOnly).flat_map(|it| {
        let values = match it.source {
            Source::Value(value) => vec![value],
            Source::Prepared { inputs, .. } => inputs,
            Source::Literal(_) | Source::Fresh(_) => Vec::new(),
        };
        values.into_iter().map(move |value| (value, it.usage == Usage::Host))
    });
    Ok(read.chain(node.captures.iter().map(|&it| (it, false))).collect())
}

/// The loss depends on all of the graph's outputs. `relays` are inputs that stand for its first output.
pub fn check(graph: &Graph, sources: &[String], relays: &[ValueId]) -> Result<()> {
    let find = |name: &String| graph.inputs.iter().copied().find(|&it| graph.values[it].name == *name);
    let found: Vec<_> = sources.iter().filter_map(find).chain(relays.iter().copied()).collect();
    let reached = check_graph(graph, &found)?;
    for name in sources {
        ensure!(
            find(name).is_some_and(|it| reached[it]),
            "the loss does not depend on \"{name}\", so it has no gradient"
        );
    }
    Ok(())
}

/// Returns, for each value, whether the outputs' gradients reach it.
fn check_graph(graph: &Graph, sources: &[ValueId]) -> Result<Vec<bool>> {
    let is_float = |value: &ValueId| graph.values[*value].dtype().is_some_and(DType::is_float);
    let passes = |node: &Node| !FLAT.contains(&&*node.op);
    let reads = graph.nodes.iter().map(|node| elements_read(graph, node)).collect::<Result<Vec<_>>>()?;
    let [mut active, mut matters, mut reached] = [(); 3].map(|()| vec![false; graph.values.len()]);
    sources.iter().filter(|it| is_float(it)).for_each(|&it| active[it] = true);
    for (node, reads) in graph.nodes.iter().zip(&reads) {
        let follows = passes(node) && reads.iter().any(|it| active[it.0]);
        node.results().filter(is_float).for_each(|it| active[it] = follows);
    }
    graph.outputs.iter().for_each(|&it| (matters[it], reached[it]) = (true, is_float(&it)));
    for (node, reads) in graph.nodes.iter().zip(&reads).rev() {
        if !node.results().any(|it| matters[it]) {
            continue;
        }
        let is_reached = passes(node) && node.results().any(|it| reached[it]);
        for &(value, on_host) in reads {
            (matters[value], reached[value]) = (true, reached[value] || (is_reached && is_float(&value)));
            let mut places = (0..node.inputs.len()).filter(|&at| node.input(at) == Some(value));
            if active[value] && (on_host || places.any(|at| lacks_gradient(node, at))) {
                let cause = format!("it has no gradient by its input \"{}\"", graph.values[value].name);
                return Err(Error::Invalid(cause).at(&graph.label(node)));
            }
        }
        for body in node.bodies().filter(|_| reads.iter().any(|it| active[it.0])) {
            let (own, captures) = body.inputs.split_at(body.inputs.len() - node.captures.len());
            let captured = captures.iter().zip(&node.captures).filter(|it| active[*it.1]).map(|it| it.0);
            let sources: Vec<_> = own.iter().chain(captured).copied().collect();
            check_graph(body, &sources).map_err(|error| error.at(&graph.label(node)))?;
        }
    }
    Ok(reached)
}
