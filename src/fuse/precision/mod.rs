//! Chooses each node's float type: half precision for products and attention, and float32 for what lies between.
//!
//! That widens most of a float16 model, and narrows a float32 one if the `precision` option asks for it. The
//! model's own values keep their types, so casts lead back to each, and those that nothing reads are dropped.

mod constants;
mod kinds;
pub mod overflow;
mod residual;

use std::collections::{HashMap, HashSet};

use self::constants::Constants;
use self::kinds::{Kind, STATE, has_a_state, kind, moves};
use super::Report;
use crate::error::Result;
use crate::ir::DType::{self, F16, F32};
use crate::ir::{Attribute, Domain, Graph, Node, ValueId, ValueInfo, ValueType, WeightSource};
use crate::ops;

/// What becomes of a node.
enum Choice {
    AsWritten,
    /// Its float16 inputs and outputs become float32.
    Widened,
    /// Those of the first type become the second, which is half precision.
    Half(DType, DType),
}

struct Pass<'a> {
    graph: &'a mut Graph,
    /// What the `precision` option narrows float32 to.
    to: Option<DType>,
    constants: Constants,
    nodes: Vec<Node>,
    /// For a value that is made in another type than the model's, that twin.
    made_as: HashMap<ValueId, ValueId>,
    conversions: HashMap<(ValueId, DType), ValueId>,
    /// The float16 values that may have overflowed where float32 would not.
    provisional: HashSet<ValueId>,
    /// The results of the model's own casts to float16.
    rounded: HashSet<ValueId>,
    /// Each sum's addends, as the model has them.
    sums: HashMap<ValueId, [ValueId; 2]>,
    /// For the result of a `ResidualNorm`, its place among the nodes.
    norms: HashMap<ValueId, usize>,
}

pub fn choose(
    graph: &mut Graph,
    to: Option<DType>,
    source: &dyn WeightSource,
    report: &mut Report,
) -> Result<()> {
    if to.is_none() && graph.values.iter().all(|it| it.dtype() != Some(F16)) {
        return Ok(());
    }
    let (constants, nodes) = (Constants::find(graph, to, source)?, std::mem::take(&mut graph.nodes));
    let mut pass = Pass {
        graph,
        to,
        constants,
        nodes: Vec::new(),
        made_as: HashMap::new(),
        conversions: HashMap::new(),
        provisional: HashSet::new(),
        rounded: HashSet::new(),
        sums: HashMap::new(),
        norms: HashMap::new(),
    };
    nodes.into_iter().for_each(|node| pass.add(node, report));
    graph.nodes = pass.nodes;
    residual::drop_unread_results(graph);
    Ok(())
}

impl Pass<'_> {
    fn dtype(&self, value: ValueId) -> Option<DType> {
        if let ValueType::Tensor(dtype) = self.graph.values[value].ty { Some(dtype) } else { None }
    }

    fn as_made(&self, value: ValueId) -> ValueId {
        self.made_as.get(&value).copied().unwrap_or(value)
    }

    fn is_made_in(&self, value: ValueId, dtype: DType) -> bool {
        self.dtype(self.as_made(value)) == Some(dtype)
    }

    fn add(&mut self, mut node: Node, report: &mut Report) {
        if self.add_residual_norm(&node) {
            return;
        }
        let retyped = match self.choose(&node) {
            Choice::AsWritten => false,
            Choice::Widened => self.add_retyped(&node, F16, F32),
            Choice::Half(from, to) => {
                let retyped = self.add_retyped(&node, from, to);
                if retyped && from != to && kind(&node) != Kind::Move {
                    *report.applied.entry("narrowed node").or_default() += 1;
                }
                retyped
            }
        };
        if retyped {
            return;
        }
        if kind(&node) == Kind::Measure {
            node.inputs[0] = node.input(0).map(|it| self.as_made(it));
        } else if overflow::is_grouped_in_float16(self.graph, &node)
            || node.reads().any(|it| self.provisional.contains(&it))
        {
            node.provisional = moves(&node);
            self.note_provisional_results(&node);
        }
        self.nodes.push(node);
    }

    fn choose(&mut self, node: &Node) -> Choice {
        let values = || node.reads().chain(node.results());
        if values().any(|it| self.dtype(it).is_none()) {
            return Choice::AsWritten;
        }
        if is_cast(node) {
            return self.for_cast(node);
        }
        let halves: Vec<_> = node.reads().filter(|&it| self.dtype(it) == Some(F16)).collect();
        match self.to {
            _ if !halves.is_empty() => self.for_float16(node, &halves),
            Some(to) if self.is_worth_narrowing(node, to) => Choice::Half(F32, to),
            _ => Choice::AsWritten,
        }
    }

    /// As on the CPU provider, the model's own cast to float16 rounds only for another cast or a move.
    fn for_cast(&mut self, cast: &Node) -> Choice {
        let (Some(x), Some(result)) = (cast.input(0), cast.output(0)) else { return Choice::AsWritten };
        if self.constants.all.contains(&x) || self.rounded.contains(&x) {
            return Choice::AsWritten;
        }
        if self.dtype(result) == Some(F16) {
            self.rounded.insert(result);
        }
        match [x, result].map(|it| self.dtype(it)) {
            // Through float32 it would round twice.
            [Some(DType::F64), _] => Choice::AsWritten,
            [Some(F16), _] | [_, Some(F16)] => Choice::Widened,
            _ => Choice::AsWritten,
        }
    }

    fn for_float16(&self, node: &Node, halves: &[ValueId]) -> Choice {
        let is_half = |&value: &ValueId| self.is_made_in(value, F16);
        let is_constant = |value: ValueId| self.constants.all.contains(&value);
        if moves(node) {
            // A decoder's cache is joined and returned, and is never converted.
            let is_returned = node.results().all(|it| self.graph.outputs.contains(&it));
            return match halves.iter().all(|it| is_half(it) || self.rounded.contains(it)) {
                _ if is_returned => Choice::AsWritten,
                true if halves.iter().all(is_half) => Choice::Half(F16, F16),
                true => Choice::AsWritten,
                false => Choice::Widened,
            };
        }
        let gains = match kind(node) {
            Kind::Typed | Kind::Measure | Kind::Lookup => return Choice::AsWritten,
            _ if node.op == "DequantizeLinear" && node.reads().all(is_constant) => return Choice::AsWritten,
            Kind::Product => halves.iter().any(|it| is_half(it) && !self.constants.is_small(self.graph, *it)),
            Kind::Attention => true,
            Kind::RowWise => node.input(0).is_some_and(|it| is_half(&it)),
            Kind::Move | Kind::Other => false,
        };
        // What is computed while loading could not be computed again after an overflow.
        if gains && !node.reads().all(is_constant) { Choice::Half(F16, F16) } else { Choice::Widened }
    }

    /// A product of two computed values stays, since they may be positions or angles that rounding would ruin.
    fn is_worth_narrowing(&self, node: &Node, to: DType) -> bool {
        let Constants { all, weights, too_large, .. } = &self.constants;
        let reads_a_weight = node.reads().any(|it| weights.contains(&it));
        let floats: Vec<_> = node.reads().filter(|&it| self.dtype(it) == Some(F32)).collect();
        let gains = match kind(node) {
            _ if moves(node) && !floats.is_empty() && floats.iter().all(|&it| self.is_made_in(it, to)) => {
                true
            }
            Kind::Product => reads_a_weight && !node.reads().all(|it| all.contains(&it)),
            Kind::Lookup => reads_a_weight,
            // A cache of float32 is thus never converted.
            Kind::Attention => {
                node.input(2).is_some_and(|values| self.is_made_in(values, to)) && node.results().count() == 1
            }
            Kind::Move => !node.is("Concat") && node.results().any(|it| weights.contains(&it)),
            _ => false,
        };
        gains && !node.reads().any(|it| too_large.contains(&it))
    }

    /// Fails for an op that lacks the type. The casts that it leaves then are unused.
    fn add_retyped(&mut self, node: &Node, from: DType, to: DType) -> bool {
        let mut retyped = node.clone();
        for (index, input) in retyped.inputs.iter_mut().enumerate() {
            let Some(value) = input.as_mut().filter(|it| self.dtype(**it) == Some(from)) else { continue };
            if has_a_state(node) && index == STATE.0 {
                continue;
            }
            let takes_any_type =
                node.is("SpelledAttention") && ops::SPELLED_MASK_AND_FACTORS.contains(&index);
            *value = if takes_any_type { self.as_made(*value) } else { self.convert(*value, to, &node.name) };
        }
        let is_exact = moves(node) || kind(node) == Kind::Lookup;
        retyped.provisional =
            to == F16 && (!is_exact || retyped.reads().any(|it| self.provisional.contains(&it)));
        let mut twins = Vec::new();
        for (index, output) in retyped.outputs.iter_mut().enumerate() {
            // Attention's presents must stay the graph's outputs, for the plan to know a cache.
            let has_twin = from != to || (retyped.provisional && (index == 0 || is_exact));
            let has_twin = has_twin && !(has_a_state(node) && index == STATE.1);
            if let Some(output) = output.as_mut().filter(|it| has_twin && self.dtype(**it) == Some(from)) {
                let twin = self.add_twin(*output, to);
                twins.push((std::mem::replace(output, twin), twin));
            }
        }
        if ops::parse(self.graph, &retyped).is_err() {
            return false;
        }
        if retyped.provisional {
            self.note_provisional_results(&retyped);
        }
        self.nodes.push(retyped);
        twins.into_iter().for_each(|(original, twin)| self.lead_back(twin, original, &node.name));
        true
    }

    /// Makes the model's value from the twin that stands for it.
    fn lead_back(&mut self, twin: ValueId, original: ValueId, name: &str) {
        self.made_as.insert(original, twin);
        if self.dtype(original) == Some(F32) {
            self.widen(twin, original, name);
            self.conversions.insert((twin, F32), original);
        } else if self.provisional.contains(&twin) {
            // On a repeated run this rounds for the readers that need it, and the others keep the twin.
            self.provisional.insert(original);
            let identity = Node::new(name, Domain::Onnx, "Identity", &[Some(twin)], &[]);
            self.nodes.push(Node { outputs: vec![Some(original)], provisional: true, ..identity });
        } else {
            self.add_cast(twin, original, name);
        }
    }

    fn note_provisional_results(&mut self, node: &Node) {
        self.provisional.extend(node.results().filter(|&it| self.graph.values[it].dtype() == Some(F16)));
    }

    fn convert(&mut self, value: ValueId, to: DType, name: &str) -> ValueId {
        let source = self.as_made(value);
        if self.dtype(source) == Some(to) {
            return source;
        }
        if let Some(&known) = self.conversions.get(&(source, to)) {
            return known;
        }
        let twin = self.add_twin(value, to);
        self.conversions.insert((source, to), twin);
        match to {
            F32 => self.widen(source, twin, name),
            _ if self.constants.fitting.contains(&source) => self.add_cast(source, twin, name),
            _ if self.narrow_in_its_norm(source, twin) => {}
            F16 => {
                self.provisional.insert(twin);
                self.nodes.push(overflow::node(name, "Narrow", source, Some(twin)));
            }
            _ => self.add_cast(source, twin, name),
        }
        twin
    }

    fn widen(&mut self, half: ValueId, wide: ValueId, name: &str) {
        match self.provisional.contains(&half) {
            true => self.nodes.push(overflow::node(name, "MarkOverflow", half, Some(wide))),
            false => self.add_cast(half, wide, name),
        }
    }

    fn add_twin(&mut self, of: ValueId, dtype: DType) -> ValueId {
        let info =
            ValueInfo { ty: ValueType::Tensor(dtype), constant: None, ..self.graph.values[of].clone() };
        self.graph.add_value(info)
    }

    fn add_cast(&mut self, from: ValueId, to: ValueId, name: &str) {
        let code = self.graph.values[to].dtype().map_or(0, |dtype| dtype as i64);
        let cast = Node::new(name, Domain::Onnx, "Cast", &[Some(from)], &[("to", Attribute::Int(code))]);
        self.nodes.push(Node { outputs: vec![Some(to)], ..cast });
    }
}

fn is_cast(node: &Node) -> bool {
    node.is("Cast") || node.is("CastLike")
}
