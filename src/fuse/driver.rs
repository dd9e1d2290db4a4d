//! Finds each fusion's matches, checks what all fusions must hold, and swaps in the replacements.

use super::Report;
use super::pattern::{Match, Matcher, Pattern};
use crate::ir::{Attribute, Constant, DType, Domain, Graph, Node, Tensor, ValueId, ValueInfo};
use crate::ops;

/// The condition that a match failed.
pub type Miss = &'static str;

pub struct Fusion {
    pub name: &'static str,
    pub pattern: Pattern,
    /// The pattern can only run on values of at least this rank.
    pub least_rank: usize,
    /// Checks the conditions and returns the node that takes the root's place.
    pub replace: fn(&mut Rewrite) -> Result<Node, Miss>,
}

/// One match, and the nodes and values that its replacement adds.
pub struct Rewrite<'a> {
    matcher: &'a Matcher<'a>,
    found: &'a Match,
    first_new_value: ValueId,
    values: Vec<ValueInfo>,
    nodes: Vec<Node>,
}

pub fn require(holds: bool, condition: Miss) -> Result<(), Miss> {
    if holds { Ok(()) } else { Err(condition) }
}

impl<'a> Rewrite<'a> {
    pub fn get(&self, name: &str) -> Option<ValueId> {
        self.found.get(name)
    }

    pub fn info(&self, value: ValueId) -> &'a ValueInfo {
        &self.matcher.graph.values[value]
    }

    /// The node that makes a named value.
    pub fn node(&self, name: &str) -> Option<&'a Node> {
        self.matcher.producer(self.get(name)?)
    }

    pub fn producer(&self, value: ValueId) -> Option<&'a Node> {
        self.matcher.producer(value)
    }

    /// A node's axes, from its attribute or its constant second input.
    pub fn axes(&self, node: &Node) -> Option<Vec<i64>> {
        match node.attribute("axes") {
            Some(Attribute::Ints(axes)) => Some(axes.clone()),
            _ => Some(self.info(node.input(1)?).small_constant()?.ints()),
        }
    }

    pub fn number(&self, name: &str) -> Option<f64> {
        Some(self.info(self.get(name)?).small_constant()?.get(0).float())
    }

    fn root(&self) -> &'a Node {
        &self.matcher.graph.nodes[self.found.nodes[0]]
    }

    /// The type of the root's result.
    pub fn dtype(&self) -> DType {
        self.root().output(0).and_then(|value| self.info(value).dtype()).unwrap_or(DType::F32)
    }

    /// The root's replacement. It keeps the root's name, which errors then point to.
    pub fn replacement(
        &self,
        domain: Domain,
        op: &str,
        inputs: &[Option<ValueId>],
        attributes: &[(&str, Attribute)],
    ) -> Node {
        let root = self.root();
        Node { outputs: root.outputs.clone(), ..Node::new(&root.name, domain, op, inputs, attributes) }
    }

    pub fn add_scalar(&mut self, value: f64) -> ValueId {
        let constant = Some(Constant::Small(Tensor::scalar(self.dtype(), value)));
        self.add_value(ValueInfo {
            constant,
            shape: Some(Vec::new()),
            ..ValueInfo::tensor(String::new(), self.dtype())
        })
    }

    /// Adds a standard node whose result has the root's type.
    pub fn add_node(&mut self, op: &str, inputs: &[ValueId]) -> ValueId {
        let result = self.add_value(ValueInfo::tensor(String::new(), self.dtype()));
        let inputs: Vec<_> = inputs.iter().copied().map(Some).collect();
        self.nodes.push(Node {
            outputs: vec![Some(result)],
            ..Node::new(&self.root().name, Domain::Onnx, op, &inputs, &[])
        });
        result
    }

    /// Adds a copy of the node that makes a named value, on another first input. `input` if there is no such value.
    pub fn repeat_on(&mut self, name: &str, input: ValueId) -> ValueId {
        let Some((value, node)) = self.get(name).zip(self.node(name)) else { return input };
        let (result, mut node) = (self.add_value(self.info(value).clone()), node.clone());
        (node.inputs[0], node.outputs) = (Some(input), vec![Some(result)]);
        self.nodes.push(node);
        result
    }

    fn add_value(&mut self, info: ValueInfo) -> ValueId {
        self.values.push(info);
        self.first_new_value + self.values.len() - 1
    }
}

impl Node {
    /// A node without outputs, in the newest form of its op that we support.
    pub fn new(
        name: &str,
        domain: Domain,
        op: &str,
        inputs: &[Option<ValueId>],
        attributes: &[(&str, Attribute)],
    ) -> Self {
        Self {
            name: name.into(),
            version: ops::newest_version(&domain, op),
            domain,
            op: op.into(),
            inputs: inputs.to_vec(),
            outputs: Vec::new(),
            captures: Vec::new(),
            provisional: false,
            attributes: attributes.iter().map(|(key, value)| (key.to_string(), value.clone())).collect(),
        }
    }
}

/// Replaces only each match's root. The rest of it stays until nothing reads it.
pub fn apply(graph: &mut Graph, fusions: &[Fusion], report: &mut Report) {
    let (matcher, consumers) = (Matcher::new(graph), graph.consumers());
    let mut absorbed = vec![false; graph.nodes.len()];
    let (mut new_values, mut new_nodes) = (Vec::new(), Vec::new());
    // From the end, so that the largest pattern that ends in a node is found before its parts.
    for (index, root) in graph.nodes.iter().enumerate().rev() {
        let mut nodes = vec![root.clone()];
        let candidates = fusions.iter().zip(std::iter::repeat(root.output(0).filter(|_| !absorbed[index])));
        'fusions: for (fusion, result) in candidates.filter_map(|(fusion, result)| Some((fusion, result?))) {
            let mut first_miss = None;
            for found in matcher.matches(&fusion.pattern, result, &Match::default()) {
                let first_new_value = graph.values.len() + new_values.len();
                let mut rewrite = Rewrite {
                    matcher: &matcher,
                    found: &found,
                    first_new_value,
                    values: Vec::new(),
                    nodes: Vec::new(),
                };
                match (fusion.replace)(&mut rewrite)
                    .and_then(|node| check(graph, &consumers, fusion, &found, &node).map(|()| node))
                {
                    Err(miss) => first_miss = first_miss.or(Some(miss)),
                    Ok(node) => {
                        found.nodes.iter().for_each(|&inner| absorbed[inner] = true);
                        new_values.append(&mut rewrite.values);
                        nodes = [rewrite.nodes, vec![node]].concat();
                        *report.applied.entry(fusion.name).or_default() += 1;
                        break 'fusions;
                    }
                }
            }
            report.near_misses.extend(
                first_miss.map(|miss| format!("no {} at {}: {miss}", fusion.name, graph.label(root))),
            );
        }
        new_nodes.extend(nodes.into_iter().rev());
    }
    new_nodes.reverse();
    graph.nodes = new_nodes;
    graph.values.append(&mut new_values);
}

fn check(
    graph: &Graph,
    consumers: &[Vec<usize>],
    fusion: &Fusion,
    found: &Match,
    replacement: &Node,
) -> Result<(), Miss> {
    // Reading a shape computes nothing, so it does not keep an intermediate's work alive.
    let is_inside = |reader: &usize| found.nodes.contains(reader) || graph.nodes[*reader].is("Shape");
    let escapes = |value: ValueId| graph.outputs.contains(&value) || !consumers[value].iter().all(is_inside);
    require(
        !found.nodes[1..].iter().flat_map(|&inner| graph.nodes[inner].results()).any(escapes),
        "an intermediate is used elsewhere",
    )?;
    let rank = replacement.input(0).and_then(|first| graph.values.get(first)?.rank());
    require(found.scalar_rank <= rank.unwrap_or(fusion.least_rank), "a constant could raise the rank")
}
