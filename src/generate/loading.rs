//! Takes a model's partition from ONNX Runtime, which loads, optimizes and partitions it as any other.

use std::cell::RefCell;
use std::sync::{Arc, Weak};

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::exec::Partition;
use crate::fuse;
use crate::ir::{DType, Graph, ValueId};

/// What will be asked of the session that this thread creates next.
#[derive(Deserialize)]
pub struct Wanted {
    /// The output that the model is there for.
    result: String,
    is_logits: bool,
    /// How the names of the other wanted outputs begin.
    prefixes: Vec<String>,
}

/// What decides how the model can be driven.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Traits {
    /// It has an `If`, or takes the greatest of its integer inputs' elements. LongRoPE chooses its angles in one
    /// of those ways, so that a token's result depends on the others in its step.
    branches: bool,
    /// Its attention takes a length for each sequence, where other models take a mask.
    counts_rows: bool,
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
pub fn adapt(graph: &mut Graph) -> Option<Model> {
    LOADING.with_borrow(|loading| {
        let wanted = &loading.as_ref()?.wanted;
        let name = |value: &ValueId| graph.values[*value].name.clone();
        let result = *graph.outputs.iter().find(|it| name(it) == wanted.result)?;
        let is_other = |it: &&ValueId| wanted.prefixes.iter().any(|start| name(it).starts_with(start));
        let kept: Vec<_> =
            [&result].into_iter().chain(graph.outputs.iter().filter(is_other)).copied().collect();
        let [inputs, outputs] = [&graph.inputs, &kept].map(|values| values.iter().map(name).collect());
        graph.outputs = kept;
        let takes_rows = wanted.is_logits && fuse::add_logit_rows(graph, result);
        Some(Model { partition: Weak::new(), inputs, outputs, takes_rows })
    })
}

impl Model {
    pub fn hand_over(self, partition: &Arc<Partition>) {
        let model = Self { partition: Arc::downgrade(partition), ..self };
        LOADING.with_borrow_mut(|loading| loading.as_mut().map(|it| it.models.push(model)));
    }

    pub fn partition(&self) -> Result<Arc<Partition>> {
        self.partition.upgrade().ok_or_else(|| Error::Internal("a model outlived its session".into()))
    }
}
