//! Takes a model's partition from ONNX Runtime, which loads, optimizes and partitions it as any other.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use crate::error::{Decline, Error, Result, bail};
use crate::exec::Partition;
use crate::ir::{DType, Graph, ValueId};
use crate::ranks::{Parts, Place, Share, Split};
use crate::{fuse, gradient};

/// What will be asked of the session that this thread creates next.
#[derive(Deserialize)]
pub struct Wanted {
    /// The output that the model is there for.
    result: String,
    is_logits: bool,
    /// How the names of the other wanted outputs begin.
    prefixes: Vec<String>,
    /// The inputs by which the result will be differentiated.
    #[serde(default)]
    sources: Vec<String>,
    /// For a model whose output layer is to be called by itself: that layer's input and output.
    head: Option<(String, String)>,
    split: Option<Split>,
    /// Loading ends once every rank's share is known.
    #[serde(default)]
    only_plans: bool,
}

/// What decides how the model can be driven.
#[derive(Default, Serialize)]
pub struct Traits {
    /// It has an `If`, or takes the greatest of its integer inputs' elements. LongRoPE chooses its angles in one
    /// of those ways, so that a token's result depends on the others in its step.
    branches: bool,
    /// Its attention takes a length for each sequence, where other models take a mask.
    counts_rows: bool,
    /// By the names of a graph's outputs.
    declined: BTreeMap<String, Vec<String>>,
    /// This rank's, or those of all if they are only planned.
    shares: Vec<Share>,
}

/// A partition that only we call, so that it need not compute outputs that nobody wants.
pub struct Model {
    /// Its session owns it, and logs for it.
    partition: Weak<Partition>,
    pub inputs: Vec<String>,
    /// The result comes first.
    pub outputs: Vec<String>,
    /// It has one more input, from `fuse::add_logit_rows`.
    pub takes_rows: bool,
    /// Of the partition's second part, the output layer, after its rows.
    pub head_inputs: Option<Vec<String>>,
    /// Where that part begins.
    rows: Option<ValueId>,
    /// If it is split among ranks.
    pub share: Option<Share>,
}

struct Loading {
    wanted: Wanted,
    traits: Traits,
    models: Vec<Model>,
}

thread_local! {
    static LOADING: RefCell<Option<Loading>> = const { RefCell::new(None) };
}

pub fn begin(wanted: Wanted) {
    LOADING.set(Some(Loading { wanted, traits: Traits::default(), models: Vec::new() }));
}

/// Also returns each partition that was cut down to the wanted outputs, and can no longer serve `Run`.
pub fn end() -> (Traits, Vec<Model>) {
    LOADING.take().map(|it| (it.traits, it.models)).unwrap_or_default()
}

/// For each graph that ONNX Runtime offers, with the nodes that are left to it.
pub fn note_declined(graph: &Graph, declined: &[(usize, Decline)]) {
    let scope = graph.outputs.iter().map(|&it| graph.values[it].name.clone()).collect();
    let lines = declined.iter().map(|(at, reason)| format!("{}: {reason}", graph.label(&graph.nodes[*at])));
    // A graph is offered again after its declined functions were expanded, and the last answer counts.
    LOADING.with_borrow_mut(|it| it.as_mut().map(|it| it.traits.declined.insert(scope, lines.collect())));
}

/// For each graph that ONNX Runtime offers.
pub fn survey(graph: &Graph) {
    fn has(graph: &Graph, op: &str) -> bool {
        graph.nodes.iter().any(|node| node.op == op || node.bodies().any(|body| has(body, op)))
    }
    fn is_integer_input(graph: &Graph, value: ValueId) -> bool {
        match graph.nodes.iter().find(|node| node.output(0) == Some(value)) {
            Some(node) => node.is("Cast") && node.input(0).is_some_and(|it| is_integer_input(graph, it)),
            None => graph.values[value].dtype().is_some_and(DType::is_integer),
        }
    }
    LOADING.with_borrow_mut(|loading| {
        if let Some(Loading { traits, .. }) = loading {
            let mut reduced = graph.nodes.iter().filter(|it| it.is("ReduceMax")).filter_map(|it| it.input(0));
            traits.branches |= has(graph, "If") || reduced.any(|it| is_integer_input(graph, it));
            traits.counts_rows |= has(graph, "GroupQueryAttention");
        }
    });
}

/// Cuts a partition down to the wanted outputs, if the result is among them.
pub fn adapt(graph: &mut Graph) -> Result<Option<Model>> {
    LOADING.with_borrow(|loading| {
        let Some(Loading { wanted, traits, .. }) = loading else { return Ok(None) };
        let name = |value: &ValueId| graph.values[*value].name.clone();
        let find = |among: &[ValueId], wanted: &str| among.iter().copied().find(|it| name(it) == wanted);
        let Some(result) = find(&graph.outputs, &wanted.result) else { return Ok(None) };
        let head =
            wanted.head.as_ref().and_then(|it| find(&graph.inputs, &it.0).zip(find(&graph.outputs, &it.1)));
        let is_other = |it: &ValueId| wanted.prefixes.iter().any(|start| name(it).starts_with(start));
        let others = graph.outputs.iter().copied().filter(is_other);
        let kept: Vec<_> = [result].into_iter().chain(others).chain(head.map(|it| it.1)).collect();
        let [inputs, outputs] = [&graph.inputs, &kept].map(|values| values.iter().map(name).collect());
        graph.outputs = kept;
        let (takes_rows, rows) =
            (wanted.is_logits && fuse::add_logit_rows(graph, result), head.map(|it| it.0));
        // With a declined node this is only a part of the model, and the caller says so.
        if !wanted.sources.is_empty() && traits.declined.values().all(Vec::is_empty) {
            gradient::check(graph, &wanted.sources, rows.as_slice())?;
        }
        Ok(Some(Model {
            partition: Weak::new(),
            inputs,
            outputs,
            takes_rows,
            head_inputs: None,
            rows,
            share: None,
        }))
    })
}

impl Model {
    /// Cuts it down to this rank's share, if it is to be split. Returns which weights that needs.
    pub fn take_share(&mut self, graph: &mut Graph) -> Result<Option<Parts>> {
        LOADING.with_borrow_mut(|loading| {
            let Some(Loading { wanted: Wanted { split: Some(split), only_plans, .. }, traits, .. }) = loading
            else {
                return Ok(None);
            };
            if let Some(line) = traits.declined.values().flatten().next() {
                bail!("a model that is split needs every node on MLX, which declines {line}");
            }
            fuse::remove_unused(graph);
            if *only_plans {
                let plan = |rank| Ok(split.apply(&mut graph.clone(), Place { rank, ..split.place })?.0);
                traits.shares = (0..split.place.ranks).map(plan).collect::<Result<_>>()?;
                return Err(Error::Surveyed);
            }
            let (share, parts) = split.apply(graph, split.place)?;
            let names = |ids: &[ValueId]| ids.iter().map(|&it| graph.values[it].name.clone()).collect();
            self.inputs = names(&graph.inputs[..graph.inputs.len() - usize::from(self.takes_rows)]);
            (self.outputs, self.share, traits.shares) =
                (names(&graph.outputs), Some(share.clone()), vec![share]);
            Ok(Some(parts))
        })
    }

    /// After the fusions, which find its tied weights.
    pub fn split_off_head(&mut self, graph: &mut Graph) -> Option<Graph> {
        let head = gradient::split_off(graph, self.rows?);
        let names = |ids: &[ValueId]| ids.iter().map(|&it| graph.values[it].name.clone()).collect();
        (self.inputs, self.head_inputs) = (names(&graph.inputs), Some(names(&head.inputs[1..])));
        Some(head)
    }

    pub fn hand_over(self, partition: &Arc<Partition>) {
        let model = Self { partition: Arc::downgrade(partition), ..self };
        LOADING.with_borrow_mut(|loading| loading.as_mut().map(|it| it.models.push(model)));
    }

    pub fn partition(&self) -> Result<Arc<Partition>> {
        self.partition.upgrade().ok_or_else(|| Error::Internal("a model outlived its session".into()))
    }
}
