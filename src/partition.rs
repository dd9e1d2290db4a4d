//! Decides which nodes we take, and groups them into as few partitions as possible.

use std::collections::HashMap;

use crate::error::Decline;
use crate::ir::{DType, Graph, Node, ValueType};
use crate::options::Options;
use crate::{context, ops};

/// Without a heavy op, a partition needs this many nodes to pay for crossing to the device and back.
const WORTHWHILE_NODES: usize = 8;

pub struct Placement {
    /// Node indices. No path leaves a partition and enters it again, and they form no cycle.
    pub partitions: Vec<Vec<usize>>,
    pub declined: Vec<(usize, Decline)>,
}

enum Verdict {
    Claimed {
        heavy: bool,
    },
    Declined(Decline),
    LeftByUser,
    /// It stands for a partition that was saved, and is one again.
    Saved,
    /// An earlier round gave it to a provider.
    Taken,
}

pub struct Partitioner<'a> {
    pub options: &'a Options,
    /// Whether ONNX Runtime passes a fused control-flow node the outer values that its bodies read.
    pub can_own_bodies: bool,
    /// Whether our nodes' outputs come from our own allocator.
    pub has_allocator: bool,
}

impl Partitioner<'_> {
    /// For a body, `parent` is the node that ONNX Runtime runs it for.
    pub fn place(&self, graph: &Graph, taken: &[bool], parent: Option<&Node>) -> Placement {
        let mut verdicts: Vec<_> = (0..graph.nodes.len())
            .map(|at| if taken[at] { Verdict::Taken } else { self.judge(graph, at) })
            .collect();
        if let Some(parent) = parent.filter(|_| self.has_allocator) {
            decline_lost_outputs(graph, parent, &mut verdicts);
        }
        let mut partitions = group(graph, &verdicts);
        while decline_crossing_sequences(graph, &partitions, &mut verdicts) {
            partitions = group(graph, &verdicts);
        }
        if verdicts.iter().any(|verdict| matches!(verdict, Verdict::Declined(_))) {
            partitions.retain(|nodes| keep_or_decline_island(graph, nodes, &mut verdicts));
        }
        partitions.extend(
            (0..verdicts.len()).filter(|&at| matches!(verdicts[at], Verdict::Saved)).map(|at| vec![at]),
        );
        let reason = |(index, verdict)| match verdict {
            Verdict::Declined(reason) => Some((index, reason)),
            Verdict::LeftByUser => Some((index, Decline("the option cpu_nodes names it".into()))),
            Verdict::Claimed { .. } | Verdict::Saved | Verdict::Taken => None,
        };
        Placement { partitions, declined: verdicts.into_iter().enumerate().filter_map(reason).collect() }
    }

    /// Whether we would run a node, judged by itself.
    pub fn takes(&self, graph: &Graph, index: usize) -> bool {
        matches!(self.judge(graph, index), Verdict::Claimed { .. })
    }

    fn judge(&self, graph: &Graph, index: usize) -> Verdict {
        let node = &graph.nodes[index];
        if context::is_ours(node) {
            return Verdict::Saved;
        }
        if self.options.leaves_on_cpu(graph, node) {
            return Verdict::LeftByUser;
        }
        if !self.can_own_bodies && node.bodies().next().is_some() {
            return Verdict::Declined(Decline(
                "control flow inside a partition needs ONNX Runtime 1.27 or later".into(),
            ));
        }
        match ops::parse_with_bodies(graph, node) {
            Ok(parsed) => Verdict::Claimed { heavy: parsed.lowering.properties.heavy },
            Err(reason) => Verdict::Declined(reason),
        }
    }
}

/// A node's level is the most times that a path to it leaves our nodes. Each level is one partition.
fn group(graph: &Graph, verdicts: &[Verdict]) -> Vec<Vec<usize>> {
    #[derive(Clone, Copy, Default)]
    struct Earliest {
        for_ours: usize,
        after_others: usize,
    }
    let mut earliest = vec![Earliest::default(); graph.values.len()];
    let mut levels: Vec<Vec<usize>> = Vec::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        let latest =
            |pick: fn(Earliest) -> usize| node.reads().map(|value| pick(earliest[value])).max().unwrap_or(0);
        let made = if let Verdict::Claimed { .. } = verdicts[index] {
            let level = latest(|it| it.for_ours);
            levels.resize(levels.len().max(level + 1), Vec::new());
            levels[level].push(index);
            Earliest { for_ours: level, after_others: level + 1 }
        } else {
            let level = latest(|it| it.after_others);
            Earliest { for_ours: level, after_others: level }
        };
        node.results().for_each(|value| earliest[value] = made);
    }
    levels
}

/// ONNX Runtime's `If` and `Scan` allocate an output of unknown shape late. If the body's comes from another
/// allocator they count on a copy, which is never made between two kinds of host memory.
fn decline_lost_outputs(body: &Graph, parent: &Node, verdicts: &mut [Verdict]) {
    let is_late =
        |value: usize| parent.is("Scan") || (parent.is("If") && body.values[value].fixed_shape().is_none());
    for (node, verdict) in body.nodes.iter().zip(verdicts) {
        if matches!(verdict, Verdict::Claimed { .. })
            && node.results().any(|it| body.outputs.contains(&it) && is_late(it))
        {
            let reason = format!("the {} around it runs on the CPU, and would lose its output", parent.op);
            *verdict = Verdict::Declined(Decline(reason));
        }
    }
}

/// ONNX Runtime can pass a partition only tensors. Returns whether any node was declined for that.
fn decline_crossing_sequences(graph: &Graph, partitions: &[Vec<usize>], verdicts: &mut [Verdict]) -> bool {
    let mut homes = vec![None; graph.nodes.len()];
    for (partition, nodes) in partitions.iter().enumerate() {
        nodes.iter().for_each(|&node| homes[node] = Some(partition));
    }
    let is_sequence = |&value: &usize| matches!(graph.values[value].ty, ValueType::Sequence(_));
    let mut users: HashMap<usize, Vec<usize>> = HashMap::new();
    for (index, node) in graph.nodes.iter().enumerate() {
        node.reads()
            .chain(node.results())
            .filter(is_sequence)
            .for_each(|value| users.entry(value).or_default().push(index));
    }
    let producers = graph.producers();
    let mut changed = false;
    for (value, users) in users {
        let outside = producers[value].is_none() || graph.outputs.contains(&value);
        if outside || users.iter().any(|&user| homes[user] != homes[users[0]]) {
            for user in users.into_iter().filter(|&user| homes[user].is_some()) {
                let name = &graph.values[value].name;
                verdicts[user] = Verdict::Declined(Decline(format!(
                    "the sequence \"{name}\" would have to enter or leave a partition"
                )));
                changed = true;
            }
        }
    }
    changed
}

fn keep_or_decline_island(graph: &Graph, nodes: &[usize], verdicts: &mut [Verdict]) -> bool {
    let worthwhile = |&index: &usize| {
        // The CPU provider has few bfloat16 kernels, and the session fails if it is given such a node.
        let cpu_may_lack_it =
            graph.nodes[index].reads().any(|value| graph.values[value].dtype() == Some(DType::BF16));
        matches!(verdicts[index], Verdict::Claimed { heavy: true }) || cpu_may_lack_it
    };
    let keep = nodes.len() >= WORTHWHILE_NODES || nodes.iter().any(worthwhile);
    if !keep {
        let reason = "it is among too few supported nodes to pay for crossing to the device";
        nodes.iter().for_each(|&index| verdicts[index] = Verdict::Declined(Decline(reason.into())));
    }
    keep
}
