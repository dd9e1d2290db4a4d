//! Rewrites the nodes of the regions that are divided.

use super::products::InputCuts;
use super::{Edit, Product, Regions};
use crate::error::{Error, Result};
use crate::ir::{Attribute, Constant, DType, Domain, Graph, Node, Tensor, ValueId, ValueInfo, shape};
use crate::ranks::weights::Cuts;
use crate::ranks::{Caches, Share, Way};

struct Editor<'a> {
    graph: &'a mut Graph,
    cuts: &'a mut Cuts,
    ranks: i64,
    /// The node, and those that now come before and after it.
    node: Node,
    before: Vec<Node>,
    after: Vec<Node>,
    last_sum: Option<ValueId>,
}

impl Regions {
    pub fn apply(self, graph: &mut Graph, caches: &Caches, cuts: &mut Cuts) -> Result<Share> {
        let ranks = self.place.ranks as i64;
        let own =
            |&(past, _): &(ValueId, _)| (graph.values[past].name.clone(), self.of(past).map_or(1, |_| ranks));
        let mut share = Share::new(Way::Tensor, caches.iter().map(own).collect());
        let mut edits = self.edits.iter().filter(|it| self.is_divided(it.0)).peekable();
        let (mut nodes, mut last_sum) = (Vec::new(), None);
        for (index, node) in graph.nodes.clone().into_iter().enumerate() {
            let mut editor =
                Editor { graph, cuts, ranks, node, before: Vec::new(), after: Vec::new(), last_sum };
            while let Some((_, _, edit)) = edits.next_if(|it| it.1 == index) {
                share.sums.extend(editor.apply(edit, index, &self)?);
            }
            nodes.extend(editor.before.into_iter().chain([editor.node]).chain(editor.after));
            last_sum = editor.last_sum;
        }
        graph.nodes = nodes;
        for value in 0..self.divided.len() {
            if let Some((part, dims)) = self.of(value).zip(graph.values[value].shape.as_mut()) {
                let axis = shape::axis(part.axis, dims.len())?;
                dims[axis] = dims[axis].map(|it| it / ranks);
            }
        }
        Ok(share)
    }
}

impl Editor<'_> {
    /// For a sum, returns its bytes for a token.
    fn apply(&mut self, edit: &Edit, index: usize, regions: &Regions) -> Result<Option<Option<usize>>> {
        let sections_of =
            |index: Option<usize>| index.and_then(|it| regions.sections[it].clone()).unwrap_or_default();
        let (product, ranks) = (Product::of(self.graph, &self.node), ("ranks", Attribute::Int(self.ranks)));
        let product = || product.ok_or_else(|| Error::Internal("a product is gone".into()));
        match edit {
            Edit::Columns => {
                self.cut(&product()?.cut_columns(
                    self.graph,
                    &self.node,
                    &sections_of(Some(index)),
                    regions.place,
                )?)?;
                self.divide(&["N"]);
            }
            Edit::Rows(cuts) => {
                let Product { columns, bias, .. } = product()?;
                if let Some(bias) = bias.and_then(|it| self.node.inputs[it].take()) {
                    self.follow(Domain::Onnx, "Add", Some(bias));
                }
                self.cut(cuts)?;
                self.divide(&["K"]);
                return Ok(Some(self.sum(Some(columns))));
            }
            Edit::Experts(cuts, bias) => {
                self.cut(cuts)?;
                if let Some(dtype) = self.node.input(*bias).and_then(|it| self.graph.values[it].dtype()) {
                    // Which experts' biases count is known only inside, so the first rank adds them.
                    let factor = self.graph.add_constant(Tensor::scalar(dtype, regions.place.rank == 0));
                    self.precede(*bias, Domain::Onnx, "Mul", Some(factor), &[]);
                }
                return Ok(Some(self.sum(cuts.last().map(|it| it.1.dims[1]))));
            }
            Edit::Input(input, like) => {
                let attributes = [
                    ("axis", Attribute::Int(like.axis)),
                    ("sections", Attribute::Ints(sections_of(like.columns_of))),
                    ("rank", Attribute::Int(regions.place.rank as i64)),
                    ranks,
                ];
                self.precede(*input, Domain::Fused, "OwnShare", None, &attributes);
            }
            &Edit::Shape { to, from } => {
                let mut attributes = vec![("to", Attribute::Int(to)), ranks];
                attributes.extend(from.map(|it| ("from", Attribute::Int(it))));
                self.precede(1, Domain::Fused, "ShareOfShape", from.and(self.node.input(0)), &attributes);
            }
            &Edit::Measure(dimension, count) => {
                let factors = (0..count).map(|it| if it == dimension { self.ranks } else { 1 });
                let factors = self.graph.add_constant(Tensor::vector(DType::I64, factors));
                self.follow(Domain::Onnx, "Mul", Some(factors));
            }
            Edit::Attributes(names) => self.divide(names),
            Edit::Sizes(sizes) => {
                let own: Vec<_> = sizes.iter().map(|it| it / self.ranks).collect();
                match self.node.attributes.iter_mut().find(|it| it.0 == "split") {
                    Some(attribute) => attribute.1 = Attribute::Ints(own),
                    None => {
                        self.node.inputs[1] = Some(self.graph.add_constant(Tensor::vector(DType::I64, own)))
                    }
                }
            }
        }
        Ok(None)
    }

    fn cut(&mut self, cuts: &InputCuts) -> Result<()> {
        for (input, cut) in cuts {
            let mut info = self.graph.values[self.node.inputs[*input].expect("it was measured")].clone();
            info.shape = Some(cut.shape().into_iter().map(Some).collect());
            if let Some(whole) = info.small_constant() {
                info.constant =
                    Some(Constant::Small(Tensor::new(whole.dtype(), cut.shape(), cut.of(whole)?.into())?));
            }
            let part = self.graph.add_value(info);
            self.cuts.insert(part, cut.clone());
            self.node.inputs[*input] = Some(part);
        }
        Ok(())
    }

    fn divide(&mut self, names: &[&str]) {
        for (name, value) in &mut self.node.attributes {
            if let (true, Attribute::Int(value)) = (names.contains(&&**name), value) {
                *value /= self.ranks;
            }
        }
    }

    fn sum(&mut self, width: Option<i64>) -> Option<usize> {
        self.follow(Domain::Fused, "SumOfRanks", self.last_sum);
        self.last_sum = self.after[0].output(0);
        let dtype = self.graph.values[self.last_sum?].dtype()?;
        Some(width? as usize * if dtype == DType::F16 { DType::F32 } else { dtype }.size())
    }

    /// Passes that input through a new node.
    fn precede(
        &mut self,
        input: usize,
        domain: Domain,
        op: &str,
        other: Option<ValueId>,
        attributes: &[(&str, Attribute)],
    ) {
        let given = self.node.inputs[input].expect("an input that is edited");
        let info = &self.graph.values[given];
        let shape =
            if op == "OwnShare" { info.rank().map(|rank| vec![None; rank]) } else { info.shape.clone() };
        let made = Some(self.graph.add_value(ValueInfo { constant: None, shape, ..info.clone() }));
        let node = Node::new(&self.node.name, domain, op, &[Some(given), other], attributes);
        self.before.push(Node { outputs: vec![made], ..node });
        self.node.inputs[input] = made;
    }

    /// Passes the result through a new node, before those that already follow.
    fn follow(&mut self, domain: Domain, op: &str, other: Option<ValueId>) {
        let result = self.node.outputs[0].expect("a result");
        self.node.outputs[0] = Some(self.graph.add_value(self.graph.values[result].clone()));
        let node = Node::new(&self.node.name, domain, op, &[self.node.outputs[0], other], &[]);
        self.after.insert(0, Node { outputs: vec![Some(result)], ..node });
    }
}
