//! What the provider does on behalf of one thread, as JSON events for the `ort-mlx` command.

use std::cell::RefCell;

use serde_json::{Value, json};

use crate::ir::{Graph, Node, ValueId};

#[derive(Default)]
pub struct Report {
    /// Runs evaluate and time each step by itself.
    pub profiles: bool,
    /// Each evaluation is an event, with its primitives.
    pub counts: bool,
    pub events: Vec<Value>,
}

thread_local! {
    static OPEN: RefCell<Option<Report>> = const { RefCell::new(None) };
}

/// Returns the report that was open.
pub fn replace(report: Option<Report>) -> Option<Report> {
    OPEN.replace(report)
}

pub fn read<T: Default>(get: impl FnOnce(&Report) -> T) -> T {
    OPEN.with_borrow(|open| open.as_ref().map(get).unwrap_or_default())
}

pub fn add(event: impl FnOnce() -> Value) {
    OPEN.with_borrow_mut(|open| {
        open.iter_mut().zip([event]).for_each(|(open, event)| open.events.push(event()))
    });
}

pub fn node(graph: &Graph, node: &Node) -> Value {
    let names = |values: &mut dyn Iterator<Item = ValueId>| -> Vec<_> {
        values
            .map(|value| &graph.values[value])
            .filter(|it| it.constant.is_none())
            .map(|it| it.name.clone())
            .collect()
    };
    json!({ "name": node.name, "op": node.op, "inputs": names(&mut node.reads()), "outputs": names(&mut node.results()) })
}

/// A body's nodes come before the node that holds it.
pub fn nodes(graph: &Graph) -> Vec<Value> {
    graph.nodes.iter().flat_map(|it| it.bodies().flat_map(nodes).chain([node(graph, it)])).collect()
}
