//! Cuts a graph into one run of nodes for each rank, of about equal weights, where few values cross.

use std::collections::HashSet;

use super::{Caches, Place, Share, Way, stored_bytes};
use crate::error::{Result, bail};
use crate::fuse;
use crate::ir::{Attribute, DType, Domain, Graph, Node, ValueId, ValueInfo, ValueType};

/// A cut may miss the even balance by this share of one rank's weights, to cross fewer values.
const SLACK: f64 = 0.12;

/// The nodes that belong to one rank each, in order. The others are cheap or work on constants, and every rank
/// that needs one has it.
struct Line {
    nodes: Vec<usize>,
    /// Before each of them, and after the last.
    bytes: Vec<usize>,
    /// For each value that one of them makes: its place, and that of its last reader.
    lives: Vec<Option<(usize, usize)>>,
    /// From the first to the last node that uses each cache.
    caches: Vec<(usize, usize)>,
}

/// Each node comes as late as it can, so that a layer's nodes stay together.
fn depth_first(graph: &Graph) -> Vec<usize> {
    let (producers, mut order, mut seen) = (graph.producers(), Vec::new(), vec![false; graph.nodes.len()]);
    let mut path: Vec<_> =
        graph.outputs.iter().rev().filter_map(|&it| Some((producers[it]?, false))).collect();
    while let Some((index, is_ready)) = path.pop() {
        if is_ready {
            order.push(index);
        } else if !std::mem::replace(&mut seen[index], true) {
            let earlier: Vec<_> =
                graph.nodes[index].reads().filter_map(|it| Some((producers[it]?, false))).collect();
            path.extend([(index, true)].into_iter().chain(earlier.into_iter().rev()));
        }
    }
    order
}

impl Line {
    fn of(graph: &Graph, caches: &Caches) -> Self {
        let (mut nodes, mut bytes, mut counted) = (Vec::new(), vec![0], HashSet::new());
        let (mut lives, mut spans) = (vec![None; graph.values.len()], vec![(usize::MAX, 0); caches.len()]);
        // For each constant, the weights that it is made of.
        let mut made_of: Vec<_> =
            graph.values.iter().enumerate().map(|(id, it)| it.constant.as_ref().map(|_| vec![id])).collect();
        for index in depth_first(graph) {
            let (node, place) = (&graph.nodes[index], nodes.len());
            let stored: Vec<_> = node.reads().filter_map(|it| made_of[it].clone()).flatten().collect();
            let is_heavy = stored.iter().any(|&it| stored_bytes(&graph.values[it]) > 0);
            let touches = |&(past, present): &(ValueId, ValueId)| {
                node.reads().chain(node.results()).any(|it| it == past || it == present)
            };
            if node.reads().all(|it| made_of[it].is_some()) {
                node.results().for_each(|it| made_of[it] = Some(stored.clone()));
            } else if is_heavy || caches.iter().any(touches) || node.reads().any(|it| lives[it].is_some()) {
                for (_, span) in caches.iter().zip(&mut spans).filter(|it| touches(it.0)) {
                    *span = (span.0.min(place), place);
                }
                node.reads().for_each(|it| lives[it] = lives[it].map(|(made, _)| (made, place)));
                node.results().for_each(|it| lives[it] = Some((place, place)));
                // A table that every layer reads counts once, and a tied output layer, which is last, again.
                let is_new = |it: &&ValueId| {
                    counted.insert(**it)
                        || node.op.contains("MatMul") && stored_bytes(&graph.values[**it]) > 0
                };
                bytes.push(
                    bytes[place]
                        + stored
                            .iter()
                            .filter(is_new)
                            .map(|&it| stored_bytes(&graph.values[it]))
                            .sum::<usize>(),
                );
                nodes.push(index);
            }
        }
        if let Some(logits) = &mut lives[graph.outputs[0]] {
            logits.1 = nodes.len();
        }
        Self { nodes, bytes, lives, caches: spans }
    }

    /// Made before that place, and read there or later.
    fn crossing(&self, place: usize) -> Vec<ValueId> {
        (0..self.lives.len())
            .filter(|&it| self.lives[it].is_some_and(|(made, read)| made < place && place <= read))
            .collect()
    }

    /// Where each rank begins, and where the last ends.
    fn cuts(&self, graph: &Graph, ranks: usize) -> Result<Vec<usize>> {
        let (count, mut cuts) = (self.nodes.len(), vec![0]);
        let total = self.bytes[count];
        let cost = |place: usize| {
            let floats = self
                .crossing(place)
                .into_iter()
                .map(|it| &graph.values[it])
                .filter(|it| it.dtype().is_some_and(DType::is_float));
            floats.fold((0, 0), |all, it| (all.0 + 1, all.1 + width(it).unwrap_or(1 << 20)))
        };
        let is_open = |place: &usize| {
            self.caches.iter().all(|it| !(it.0 < *place && *place <= it.1))
                && self.crossing(*place).iter().all(|&it| matches!(graph.values[it].ty, ValueType::Tensor(_)))
        };
        let open: Vec<_> = (1..count).filter(is_open).collect();
        for left in (1..ranks).rev() {
            let before = self.bytes[cuts[cuts.len() - 1]];
            let even = (total - before) / (left + 1);
            let miss = |place: usize| self.bytes[place].abs_diff(before + even);
            let places: Vec<_> =
                open.iter().copied().filter(|&it| (before + 1..total).contains(&self.bytes[it])).collect();
            let Some(least) = places.iter().map(|&it| miss(it)).min() else {
                bail!(
                    "the model cannot be cut into {ranks} parts; it has too few layers, or has them inside an If"
                )
            };
            let near = places.into_iter().filter(|&it| miss(it) <= least + (SLACK * even as f64) as usize);
            cuts.extend(near.min_by_key(|&it| (cost(it), miss(it))));
        }
        Ok([cuts, vec![count]].concat())
    }
}

/// The elements for one token, of `[batch, tokens, ...]`.
fn width(value: &ValueInfo) -> Option<i64> {
    let dims = value.shape.as_ref()?;
    dims[dims.len().saturating_sub(1).min(2)..].iter().copied().product()
}

fn cast(from: ValueId, to: ValueId, graph: &Graph) -> Node {
    let code = Attribute::Int(graph.values[to].dtype().map_or(0, |it| it as i64));
    let node = Node::new("between ranks", Domain::Onnx, "Cast", &[Some(from)], &[("to", code)]);
    Node { outputs: vec![Some(to)], ..node }
}

pub fn cut(graph: &mut Graph, caches: &Caches, Place { rank, ranks }: Place) -> Result<Share> {
    let line = Line::of(graph, caches);
    let cuts = line.cuts(graph, ranks)?;
    let (start, end) = (cuts[rank], cuts[rank + 1]);
    let (own, others): (Vec<_>, Vec<_>) =
        caches.iter().zip(&line.caches).partition(|it| (start..end).contains(&it.1.0));
    let mut share =
        Share::new(Way::Pipeline, own.iter().map(|it| (graph.values[it.0.0].name.clone(), 1)).collect());

    let foreign: HashSet<_> = line.nodes[..start].iter().chain(&line.nodes[end..]).collect();
    let kept = graph.nodes.iter().enumerate().filter(|it| !foreign.contains(&it.0));
    let mut nodes: Vec<_> = kept.map(|it| it.1.clone()).collect();
    let (logits, is_last) = (graph.outputs[0], end == line.nodes.len());
    graph.inputs.retain(|&value| others.iter().all(|it| it.0.0 != value));
    graph.outputs.retain(|&value| (is_last && value == logits) || own.iter().any(|it| it.0.1 == value));

    // A float16 model has float32's range between its nodes, and keeps that between ranks.
    let mut travelling = std::collections::HashMap::new();
    let twin = |graph: &mut Graph, value: ValueId| {
        let dtype = graph.values[value].dtype().map(|it| if it == DType::F16 { DType::F32 } else { it });
        let name = format!("value {value} between ranks");
        graph.add_value(ValueInfo {
            name,
            ty: ValueType::Tensor(dtype.expect("a tensor")),
            ..graph.values[value].clone()
        })
    };
    for value in line.crossing(start) {
        let received = twin(graph, value);
        nodes.insert(0, cast(received, value, graph));
        graph.inputs.insert(0, received);
        share.received.push(graph.values[received].name.clone());
        travelling.insert(value, received);
    }
    for value in line.crossing(end).into_iter().filter(|_| !is_last) {
        let sent = twin(graph, value);
        nodes.push(cast(travelling.get(&value).copied().unwrap_or(value), sent, graph));
        graph.outputs.push(sent);
        let (info, dtype) = (&graph.values[sent], graph.values[sent].dtype().expect("a tensor"));
        share.sent.push(if dtype.is_float() {
            width(info).map(|it| it as usize * dtype.size())
        } else {
            Some(0)
        });
    }
    graph.nodes = nodes;
    fuse::remove_unused(graph);
    Ok(share)
}
