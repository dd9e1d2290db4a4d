//! Parses each node into a step, and gives its literal, prepared and fresh operands slots of their own.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Plan, Slot, SlotInfo, Step};
use crate::error::{Error, Result};
use crate::ir::{Constant, Graph, Node, ValueInfo, ValueType};
use crate::lowering::{Context, Lowering, Source, Usage, Value};
use crate::ops;

#[derive(Default)]
struct Builder {
    slots: Vec<SlotInfo>,
    steps: Vec<Step>,
    prepared: HashMap<(String, Vec<Slot>, bool), Slot>,
}

pub fn from_graph(graph: &Graph) -> Result<(Vec<SlotInfo>, Vec<Step>)> {
    let mut builder = Builder { slots: graph.values.iter().map(slot_for).collect(), ..Builder::default() };
    for node in &graph.nodes {
        let label: Arc<str> = graph.label(node).into();
        builder.add_node(graph, node, &label).map_err(|error| error.at(&label))?;
    }
    Ok((builder.slots, builder.steps))
}

fn slot_for(value: &ValueInfo) -> SlotInfo {
    let dtype = if let ValueType::Tensor(dtype) = value.ty { Some(dtype) } else { None };
    SlotInfo {
        dtype,
        stored: value.constant.clone(),
        is_constant: value.constant.is_some(),
        ..SlotInfo::default()
    }
}

impl Builder {
    fn add_node(&mut self, graph: &Graph, node: &Node, label: &Arc<str>) -> Result<()> {
        let parsed = ops::parse(graph, node)
            .map_err(|reason| Error::Internal(format!("a claimed node is declined: {reason}")))?;
        let mut operands: Vec<_> = parsed
            .operands
            .into_iter()
            .map(|it| (self.slot_of(it.source, label, node.provisional), it.usage))
            .collect();
        operands.extend(node.captures.iter().map(|&value| (value, Usage::Any)));
        let types: Vec<_> = node.results().map(|value| graph.values[value].ty).collect();
        let recipe = format!("{} {types:?} {}", node.recipe(), node.provisional);
        let mut step = new_step(label, recipe, parsed.lowering, operands, node.outputs.clone());
        (step.captures, step.provisional) = (node.captures.len(), node.provisional);
        step.bodies = parsed.bodies.iter().map(|body| Plan::build(body, false)).collect::<Result<_>>()?;
        self.steps.push(step);
        Ok(())
    }

    fn add_slot(&mut self, info: SlotInfo) -> Slot {
        self.slots.push(info);
        self.slots.len() - 1
    }

    fn slot_of(&mut self, source: Source, label: &Arc<str>, provisional: bool) -> Slot {
        match source {
            Source::Value(value) => value,
            Source::Literal(tensor) => self.add_slot(SlotInfo {
                stored: Some(Constant::Small(tensor)),
                is_constant: true,
                ..SlotInfo::default()
            }),
            Source::Fresh(make) => self.add_slot(SlotInfo { fresh: Some(make), ..SlotInfo::default() }),
            Source::Prepared { recipe, inputs, prepare } => {
                let key = (recipe, inputs, provisional);
                if let Some(&slot) = self.prepared.get(&key) {
                    return slot;
                }
                let slot = self.add_slot(SlotInfo::default());
                let lowering = Lowering::new(move |cx: &mut Context| {
                    prepare(&cx.operands.iter().map(Value::to_array).collect::<Result<Vec<_>>>()?)
                });
                let operands = key.1.iter().map(|&input| (input, Usage::Any)).collect();
                let step = new_step(label, key.0.clone(), lowering, operands, vec![Some(slot)]);
                self.steps.push(Step { provisional, ..step });
                self.prepared.insert(key, slot);
                slot
            }
        }
    }
}

fn new_step(
    label: &Arc<str>,
    recipe: String,
    lowering: Lowering,
    operands: Vec<(Slot, Usage)>,
    outputs: Vec<Option<Slot>>,
) -> Step {
    let origins = vec![None; operands.len()];
    Step {
        label: label.clone(),
        recipe,
        lowering,
        operands,
        captures: 0,
        last_reads: Vec::new(),
        outputs,
        bodies: Vec::new(),
        origins,
        must_fold: false,
        direct: false,
        may_repeat: false,
        provisional: false,
    }
}
