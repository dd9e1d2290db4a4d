//! Reads a node for an op's `parse`, and remembers what was read. Whatever was not declines the node.

use std::sync::Arc;

use super::Lowering;
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{Attribute, DType, Graph, Node, Tensor, Types, ValueId, ValueInfo, ValueType};
use crate::mlx::{Array, guard};

/// An operand of a lowering.
#[derive(Debug, Clone, Copy)]
pub struct In {
    pub(super) index: usize,
    /// As the model declares it.
    pub dtype: DType,
}

/// An operand whose value is known on the host before the lowering runs.
#[derive(Debug, Clone, Copy)]
pub struct HostIn(pub(super) usize);

/// One of a node's subgraphs.
#[derive(Debug, Clone, Copy)]
pub struct Body(pub usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Usage {
    Any,
    Host,
    ShapeOnly,
    /// A decoder's cache, which the step lengthens into its output of this index.
    Past {
        present: usize,
    },
}

type Prepare = dyn Fn(&[Array]) -> Result<Array> + Send + Sync;

pub enum Source {
    Value(ValueId),
    Literal(Tensor),
    /// A function of values: computed while loading if they are constant, and once for all nodes that
    /// give the same recipe and values.
    Prepared {
        recipe: String,
        inputs: Vec<ValueId>,
        prepare: Box<Prepare>,
    },
    /// Made anew for each run.
    Fresh(Box<dyn Fn() -> Tensor + Send + Sync>),
}

pub struct Operand {
    pub source: Source,
    pub usage: Usage,
}

/// A node that we can run.
pub struct Parsed {
    pub operands: Vec<Operand>,
    pub bodies: Vec<Arc<Graph>>,
    pub lowering: Lowering,
}

pub struct Reader<'a> {
    graph: &'a Graph,
    node: &'a Node,
    inputs_read: Vec<bool>,
    attributes_read: Vec<bool>,
    outputs_made: usize,
    operands: Vec<Operand>,
    bodies: Vec<Arc<Graph>>,
}

impl<'a> Reader<'a> {
    pub fn new(graph: &'a Graph, node: &'a Node) -> Self {
        let (inputs_read, attributes_read) =
            (vec![false; node.inputs.len()], vec![false; node.attributes.len()]);
        Self {
            graph,
            node,
            inputs_read,
            attributes_read,
            outputs_made: 1,
            operands: Vec::new(),
            bodies: Vec::new(),
        }
    }

    pub fn finish(self, lowering: Lowering) -> Result<Parsed, Decline> {
        if let Some(unread) = self.attributes_read.iter().position(|read| !read) {
            bail!("attribute {} is not supported", self.node.attributes[unread].0);
        }
        if let Some(unread) =
            (0..self.node.inputs.len()).find(|&at| self.has_input(at) && !self.inputs_read[at])
        {
            bail!("input {unread} is not supported");
        }
        for index in (0..self.node.outputs.len()).filter(|&index| self.has_output(index)) {
            ensure!(index < self.outputs_made, "output {index} is not supported");
            self.output_dtype(index)?;
        }
        Ok(Parsed { operands: self.operands, bodies: self.bodies, lowering })
    }

    /// The opset in which this form of the op first appeared.
    pub fn version(&self) -> i32 {
        self.node.version
    }

    // Inputs

    pub fn input_count(&self) -> usize {
        self.node.inputs.len()
    }

    pub fn has_input(&self, index: usize) -> bool {
        self.node.input(index).is_some()
    }

    /// What the graph says about an input. Looking does not count as reading it.
    pub fn info(&self, index: usize) -> Option<&'a ValueInfo> {
        self.node.input(index).map(|value| &self.graph.values[value])
    }

    fn mark(&mut self, index: usize) -> Result<(ValueId, DType), Decline> {
        let Some(value) = self.node.input(index) else { bail!("input {index} is missing") };
        self.inputs_read[index] = true;
        Ok((value, supported(&self.graph.values[value], "input", index)?))
    }

    fn mark_tensor(&mut self, index: usize, types: Types) -> Result<(ValueId, DType), Decline> {
        let (value, dtype) = self.mark(index)?;
        ensure!(
            self.graph.values[value].ty == ValueType::Tensor(dtype),
            "input {index} is a sequence, expected a tensor"
        );
        ensure!(types.contains(dtype), "input {index} is {dtype}, supported: {types}");
        Ok((value, dtype))
    }

    fn add(&mut self, source: Source, usage: Usage, dtype: DType) -> In {
        self.operands.push(Operand { source, usage });
        In { index: self.operands.len() - 1, dtype }
    }

    pub fn input(&mut self, index: usize, types: Types) -> Result<In, Decline> {
        let (value, dtype) = self.mark_tensor(index, types)?;
        Ok(self.add(Source::Value(value), Usage::Any, dtype))
    }

    /// An input that must have the type of another.
    pub fn input_like(&mut self, index: usize, other: In) -> Result<In, Decline> {
        self.input(index, Types::of(&[other.dtype]))
    }

    pub fn optional_input(&mut self, index: usize, types: Types) -> Result<Option<In>, Decline> {
        self.has_input(index).then(|| self.input(index, types)).transpose()
    }

    pub fn optional_like(&mut self, index: usize, other: In) -> Result<Option<In>, Decline> {
        self.optional_input(index, Types::of(&[other.dtype]))
    }

    pub fn all_inputs(&mut self, types: Types) -> Result<Vec<In>, Decline> {
        (0..self.input_count().max(1)).map(|index| self.input(index, types)).collect()
    }

    /// A cache for `Context::extend_cache`, whose result is the output `present`. The lowering must vary.
    pub fn past(&mut self, index: usize, present: usize, dtype: DType) -> Result<In, Decline> {
        let (value, dtype) = self.mark_tensor(index, Types::of(&[dtype]))?;
        Ok(self.add(Source::Value(value), Usage::Past { present }, dtype))
    }

    /// A tensor or a sequence.
    pub fn any_input(&mut self, index: usize) -> Result<In, Decline> {
        let (value, dtype) = self.mark(index)?;
        Ok(self.add(Source::Value(value), Usage::Any, dtype))
    }

    /// An input of which only the shape is used, so that it need not be computed.
    pub fn shape_input(&mut self, index: usize) -> Result<In, Decline> {
        let (value, dtype) = self.mark(index)?;
        Ok(self.add(Source::Value(value), Usage::ShapeOnly, dtype))
    }

    /// An input that decides shapes or control. If the device computes it, the plan syncs first.
    pub fn host_input(&mut self, index: usize) -> Result<HostIn, Decline> {
        let (value, dtype) = self.mark_tensor(index, Types::ANY)?;
        Ok(HostIn(self.add(Source::Value(value), Usage::Host, dtype).index))
    }

    pub fn optional_host_input(&mut self, index: usize) -> Result<Option<HostIn>, Decline> {
        self.has_input(index).then(|| self.host_input(index)).transpose()
    }

    /// A parameter that is an attribute in old opsets and an input in new ones.
    pub fn parameter(&mut self, name: &str, index: usize) -> Result<Option<HostIn>, Decline> {
        let literal = match self.raw_attribute(name) {
            None => return self.optional_host_input(index),
            Some(Attribute::Int(value)) => Tensor::scalar(DType::I64, *value),
            Some(Attribute::Ints(values)) => Tensor::vector(DType::I64, values.iter().copied()),
            Some(Attribute::Floats(values)) => {
                Tensor::vector(DType::F32, values.iter().map(|&it| f64::from(it)))
            }
            Some(_) => bail!("attribute {name} has the wrong type, expected numbers"),
        };
        let dtype = literal.dtype();
        Ok(Some(HostIn(self.add(Source::Literal(literal), Usage::Host, dtype).index)))
    }

    pub fn required_parameter(&mut self, name: &str, index: usize) -> Result<HostIn, Decline> {
        self.parameter(name, index)?.ok_or_else(|| Decline(format!("{name} is missing")))
    }

    /// An operand computed from inputs: once while loading if they are constants, else on each run.
    /// `recipe` must tell apart any two functions that could be given the same inputs.
    pub fn prepared(
        &mut self,
        recipe: impl Into<String>,
        inputs: &[(usize, Types)],
        prepare: impl Fn(&[Array]) -> Result<Array> + Send + Sync + 'static,
    ) -> Result<In, Decline> {
        let marked = inputs.iter().map(|&(index, types)| self.mark_tensor(index, types));
        let (inputs, dtypes): (Vec<_>, Vec<_>) = marked.collect::<Result<_, _>>()?;
        let source = Source::Prepared { recipe: recipe.into(), inputs, prepare: Box::new(prepare) };
        Ok(self.add(source, Usage::Any, dtypes[0]))
    }

    /// An operand that `make` gives anew for each run, which a compiled graph takes as an input.
    pub fn fresh(&mut self, dtype: DType, make: impl Fn() -> Tensor + Send + Sync + 'static) -> In {
        self.add(Source::Fresh(Box::new(make)), Usage::Any, dtype)
    }

    /// Marks an input as having no effect on the result. The reason is for the reader of the code.
    pub fn ignore_input(&mut self, index: usize, _reason: &str) {
        if let Some(read) = self.inputs_read.get_mut(index) {
            *read = true;
        }
    }

    // Outputs

    /// Declares how many outputs the lowering makes, if not one.
    pub fn makes_outputs(&mut self, count: usize) {
        self.outputs_made = count;
    }

    pub fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    pub fn has_output(&self, index: usize) -> bool {
        self.node.output(index).is_some()
    }

    pub fn output_dtype(&self, index: usize) -> Result<DType, Decline> {
        let Some(value) = self.node.output(index) else { bail!("output {index} is missing") };
        supported(&self.graph.values[value], "output", index)
    }

    // Attributes

    fn raw_attribute(&mut self, name: &str) -> Option<&'a Attribute> {
        let index = self.node.attributes.iter().position(|(key, _)| key == name)?;
        self.attributes_read[index] = true;
        Some(&self.node.attributes[index].1)
    }

    pub fn attr<T: FromAttribute>(&mut self, name: &str) -> Result<Option<T>, Decline> {
        let Some(attribute) = self.raw_attribute(name) else { return Ok(None) };
        match (T::from_attribute(attribute), attribute) {
            (Some(value), _) => Ok(Some(value)),
            (None, Attribute::Int(found)) => bail!("{name} is {found}, must be {}", T::WANTED),
            (None, _) => bail!("attribute {name} has the wrong type, must be {}", T::WANTED),
        }
    }

    pub fn attr_or<T: FromAttribute>(&mut self, name: &str, default: T) -> Result<T, Decline> {
        Ok(self.attr(name)?.unwrap_or(default))
    }

    pub fn required<T: FromAttribute>(&mut self, name: &str) -> Result<T, Decline> {
        self.attr(name)?.ok_or_else(|| Decline(format!("attribute {name} is missing")))
    }

    /// A required size or count.
    pub fn positive(&mut self, name: &str) -> Result<i64, Decline> {
        let value = self.required(name)?;
        ensure!(
            (1..=guard::MAX_ELEMENTS).contains(&value),
            "{name} is {value}, must be 1 to {}",
            guard::MAX_ELEMENTS
        );
        Ok(value)
    }

    /// A string attribute as one of `choices`, of which the first is the default.
    pub fn choice<T: Copy>(&mut self, name: &str, choices: &[(&str, T)]) -> Result<T, Decline> {
        let Some(found) = self.attr::<String>(name)? else { return Ok(choices[0].1) };
        match choices.iter().find(|choice| choice.0 == found) {
            Some(choice) => Ok(choice.1),
            None => {
                let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
                bail!("{name} is \"{found}\", supported: {}", names.join(", "))
            }
        }
    }

    /// Declines unless an integer attribute is absent or has the one value that is supported.
    pub fn only(&mut self, name: &str, supported: i64) -> Result<(), Decline> {
        let found = self.attr_or(name, supported)?;
        ensure!(found == supported, "{name} is {found}, supported: {supported}");
        Ok(())
    }

    /// Marks an attribute as having no effect on the result. The reason is for the reader of the code.
    pub fn ignore(&mut self, name: &str, _reason: &str) {
        self.raw_attribute(name);
    }

    pub fn body(&mut self, name: &str) -> Result<(Body, &'a Graph), Decline> {
        let Some(Attribute::Graph(body)) = self.raw_attribute(name) else {
            bail!("attribute {name} is missing")
        };
        for (index, &output) in body.outputs.iter().enumerate() {
            supported(&body.values[output], "the body's output", index)?;
        }
        for (index, &capture) in self.node.captures.iter().enumerate() {
            supported(&self.graph.values[capture], "captured value", index)?;
        }
        self.bodies.push(body.clone());
        Ok((Body(self.bodies.len() - 1), body))
    }

    /// How many of a body's inputs are its own, and not captured.
    pub fn own_inputs(&self, body: &Graph) -> usize {
        body.inputs.len() - self.node.captures.len()
    }
}

fn supported(info: &ValueInfo, role: &str, index: usize) -> Result<DType, Decline> {
    let rank = info.rank().unwrap_or(0);
    ensure!(
        rank <= guard::MAX_RANK,
        "{role} {index} has rank {rank}, supported: at most {}",
        guard::MAX_RANK
    );
    match info.ty {
        ValueType::Tensor(dtype) | ValueType::Sequence(dtype) => Ok(dtype),
        ValueType::Unsupported(what) => bail!("{role} {index} is {what}, which MLX cannot carry"),
    }
}

pub trait FromAttribute: Sized {
    const WANTED: &str;
    fn from_attribute(attribute: &Attribute) -> Option<Self>;
}

macro_rules! from_attribute {
    ($($type:ty, $wanted:literal, $pattern:pat => $value:expr;)*) => {$(
        impl FromAttribute for $type {
            const WANTED: &str = $wanted;
            fn from_attribute(attribute: &Attribute) -> Option<Self> {
                if let $pattern = attribute { Some($value) } else { None }
            }
        }
    )*};
}

from_attribute! {
    bool, "0 or 1", Attribute::Int(value @ (0 | 1)) => *value == 1;
    i64, "an integer", Attribute::Int(value) => *value;
    f64, "a float", Attribute::Float(value) => f64::from(*value);
    String, "a string", Attribute::String(value) => value.clone();
    Tensor, "a tensor of a type that MLX can carry", Attribute::Tensor(value) => value.clone();
    Vec<i64>, "a list of integers", Attribute::Ints(values) => values.clone();
    Vec<f64>, "a list of floats", Attribute::Floats(values) => values.iter().map(|&it| it.into()).collect();
    Vec<String>, "a list of strings", Attribute::Strings(values) => values.clone();
}
