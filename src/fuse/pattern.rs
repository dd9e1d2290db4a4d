//! Patterns over the IR, written as expressions and matched in either operand order.

use std::sync::Arc;

use crate::ir::{DType, Graph, Node, Tensor, ValueId};

#[derive(Clone)]
pub struct Pattern {
    kind: Arc<Kind>,
    /// Binds the matched value. A name that appears twice must match the same value.
    name: Option<&'static str>,
}

enum Kind {
    Any,
    Constant,
    /// One value that needs no device work: a small constant, or made from shapes and such constants.
    HostKnown,
    /// A constant of one element, and the number that it must round from.
    Scalar(Option<f64>),
    Op(&'static str, Vec<Pattern>),
    OneOf(Vec<Pattern>),
}

fn pattern(kind: Kind, name: Option<&'static str>) -> Pattern {
    Pattern { kind: Arc::new(kind), name }
}

pub fn any(name: &'static str) -> Pattern {
    pattern(Kind::Any, Some(name))
}

pub fn constant(name: &'static str) -> Pattern {
    pattern(Kind::Constant, Some(name))
}

pub fn host_known(name: &'static str) -> Pattern {
    pattern(Kind::HostKnown, Some(name))
}

pub fn scalar(name: &'static str) -> Pattern {
    pattern(Kind::Scalar(None), Some(name))
}

pub fn number(value: f64) -> Pattern {
    pattern(Kind::Scalar(Some(value)), None)
}

/// Matches the leading inputs. Any others are for the fusion's conditions to look at.
pub fn op<const N: usize>(name: &'static str, inputs: [&Pattern; N]) -> Pattern {
    pattern(Kind::Op(name, inputs.map(Pattern::clone).into()), None)
}

/// Earlier choices are preferred.
pub fn one_of<const N: usize>(choices: [Pattern; N]) -> Pattern {
    pattern(Kind::OneOf(choices.into()), None)
}

impl Pattern {
    pub fn named(self, name: &'static str) -> Self {
        Self { name: Some(name), ..self }
    }

    /// This pattern inside `wrapper`, or else alone.
    pub fn maybe(self, wrapper: impl FnOnce(&Self) -> Self) -> Self {
        one_of([wrapper(&self), self])
    }
}

#[derive(Clone, Default)]
pub struct Match {
    bindings: Vec<(&'static str, ValueId)>,
    /// The matched nodes, the root first.
    pub nodes: Vec<usize>,
    /// The greatest rank among the matched scalars, which may broadcast the result.
    pub scalar_rank: usize,
}

impl Match {
    pub fn get(&self, name: &str) -> Option<ValueId> {
        self.bindings.iter().find(|binding| binding.0 == name).map(|binding| binding.1)
    }
}

pub struct Matcher<'a> {
    pub graph: &'a Graph,
    producers: Vec<Option<usize>>,
    host_known: Vec<bool>,
}

impl<'a> Matcher<'a> {
    pub fn new(graph: &'a Graph) -> Self {
        let mut host_known: Vec<_> =
            graph.values.iter().map(|value| value.small_constant().is_some()).collect();
        for node in &graph.nodes {
            let known = node.is("Shape") || node.reads().all(|value| host_known[value]);
            node.results().for_each(|value| host_known[value] = known);
        }
        Self { graph, producers: graph.producers(), host_known }
    }

    pub fn producer(&self, value: ValueId) -> Option<&'a Node> {
        self.producers[value].map(|index| &self.graph.nodes[index])
    }

    /// Every way in which `pattern` matches at `value`, each extending `so_far`.
    pub fn matches(&self, pattern: &Pattern, value: ValueId, so_far: &Match) -> Vec<Match> {
        let bound = pattern.name.and_then(|name| so_far.get(name));
        if bound.is_some_and(|bound| bound != value) {
            return Vec::new();
        }
        let info = &self.graph.values[value];
        let only_if = |holds: bool| if holds { vec![so_far.clone()] } else { Vec::new() };
        let mut found = match &*pattern.kind {
            Kind::Any => only_if(true),
            Kind::Constant => only_if(info.constant.is_some()),
            Kind::HostKnown => only_if(
                self.host_known[value]
                    && info.fixed_shape().is_none_or(|dims| dims.iter().all(|&dim| dim == 1)),
            ),
            Kind::Scalar(wanted) => {
                let mut found =
                    only_if(info.small_constant().is_some_and(|it| {
                        it.size() == 1 && wanted.is_none_or(|wanted| rounds_from(it, wanted))
                    }));
                found.iter_mut().for_each(|it| it.scalar_rank = it.scalar_rank.max(info.rank().unwrap_or(0)));
                found
            }
            Kind::OneOf(choices) => {
                choices.iter().flat_map(|choice| self.matches(choice, value, so_far)).collect()
            }
            Kind::Op(name, inputs) => self.op_matches(name, inputs, value, so_far),
        };
        if let (Some(name), None) = (pattern.name, bound) {
            found.iter_mut().for_each(|it| it.bindings.push((name, value)));
        }
        found
    }

    fn op_matches(&self, name: &str, inputs: &[Pattern], value: ValueId, so_far: &Match) -> Vec<Match> {
        let Some((index, node)) =
            self.producers[value].zip(self.producer(value)).filter(|(_, node)| node.is(name))
        else {
            return Vec::new();
        };
        let Some(mut operands) = (0..inputs.len()).map(|at| node.input(at)).collect::<Option<Vec<_>>>()
        else {
            return Vec::new();
        };
        let mut start = so_far.clone();
        start.nodes.push(index);
        let in_order = |operands: &[ValueId]| {
            let extend = |found: Vec<Match>, (input, &operand)| {
                found.iter().flat_map(|it| self.matches(input, operand, it)).collect()
            };
            inputs.iter().zip(operands).fold(vec![start.clone()], extend)
        };
        let mut found = in_order(&operands);
        if matches!(name, "Add" | "Mul") && operands[0] != operands[1] {
            operands.reverse();
            found.extend(in_order(&operands));
        }
        found
    }
}

/// Whether the one element is `wanted`, give or take the rounding of its type and of a printed constant.
fn rounds_from(tensor: &Tensor, wanted: f64) -> bool {
    let tolerance = match tensor.dtype() {
        DType::BF16 => 4e-3,
        DType::F16 => 5e-4,
        _ => 2e-7,
    };
    let exact = wanted == (wanted * 2.0).round() / 2.0;
    (tensor.get(0).float() - wanted).abs() <= if exact { 0.0 } else { tolerance * wanted.abs() }
}
