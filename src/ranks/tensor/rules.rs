//! How each op passes on a value of which every rank has a part.

use super::products::cut_experts;
use super::{Divided, Edit, HEADS_AXIS, Product, Regions};
use crate::error::{Error, Result, bail, ensure};
use crate::ir::{Attribute, Graph, Node, ValueId, shape};
use crate::ops;

const LAST: i64 = -1;
/// A narrower product, such as a router or half an adapter, is not worth a sum.
const FEWEST_COLUMNS: i64 = 64;

/// One node, some of whose inputs are divided.
struct Passing<'a> {
    regions: &'a mut Regions,
    graph: &'a Graph,
    node: &'a Node,
    index: usize,
    region: usize,
}

impl Regions {
    /// `region` is new, and has those of the node's inputs merged into it.
    pub(super) fn pass(
        &mut self,
        graph: &Graph,
        index: usize,
        region: usize,
        reads_a_part: bool,
    ) -> Result<()> {
        let (node, place) = (&graph.nodes[index], self.place);
        let mut passing = Passing { regions: self, graph, node, index, region };
        match (Product::of(graph, node), reads_a_part) {
            (Some(product), false) if product.columns >= FEWEST_COLUMNS => {
                product.cut_columns(graph, node, &[], place)?;
                let result = Divided { axis: LAST, region, columns_of: Some(index) };
                passing.edit(Edit::Columns);
                product.bias.into_iter().for_each(|it| passing.edit(Edit::Input(it, result)));
                passing.give(result)
            }
            (Some(product), true) => {
                passing.settled_on(0, LAST)?;
                passing.edit(Edit::Rows(product.cut_rows(graph, node, place)?));
                Ok(())
            }
            (_, false) if matches!(&*node.op, "MoE" | "QMoE") => {
                let (cuts, bias) = cut_experts(graph, node, place)?;
                passing.edit(Edit::Experts(cuts, bias));
                Ok(())
            }
            (_, false) => Ok(()),
            (None, true) => passing.pass(),
        }
    }
}

impl Passing<'_> {
    fn edit(&mut self, edit: Edit) {
        self.regions.edits.push((self.region, self.index, edit));
    }

    fn give(&mut self, result: Divided) -> Result<()> {
        self.node.results().for_each(|it| self.regions.divided[it] = Some(result));
        Ok(())
    }

    fn part(&self, input: usize) -> Option<Divided> {
        self.regions.of(self.node.input(input)?)
    }

    fn settled(&mut self, input: usize) -> Result<Divided> {
        let part =
            self.part(input).ok_or_else(|| Error::Invalid(format!("its input {input} does not divide")))?;
        self.regions.settle(self.graph, part, &[])
    }

    fn settled_on(&mut self, input: usize, axis: i64) -> Result<Divided> {
        ensure!(self.settled(input)?.axis == axis, "its input {input} is divided along another axis");
        self.settled(input)
    }

    fn rank(&self, value: Option<ValueId>) -> Result<i64> {
        let rank = value.and_then(|it| self.graph.values[it].rank());
        rank.map(|it| it as i64)
            .ok_or_else(|| Error::Invalid("the model does not tell a value's rank".into()))
    }

    fn counted_from_end(&self, axis: i64, of: Option<ValueId>) -> Result<i64> {
        Ok(if axis < 0 { axis } else { axis - self.rank(of)? })
    }

    /// Stored as an attribute in earlier opsets.
    fn numbers(&self, attribute: &str, input: usize) -> Option<Vec<i64>> {
        match self.node.attribute(attribute) {
            Some(Attribute::Ints(numbers)) => Some(numbers.clone()),
            _ => Some(self.graph.values[self.node.input(input)?].small_constant()?.ints()),
        }
    }

    /// It works along those axes of its first input, and no other input is divided.
    fn along(&mut self, axes: Option<Vec<i64>>) -> Result<()> {
        let part = self.settled(0)?;
        for axis in axes.ok_or_else(|| Error::Invalid("its axes are computed".into()))? {
            ensure!(
                self.counted_from_end(axis, self.node.input(0))? != part.axis,
                "it works along the divided axis"
            );
        }
        self.only_divided(&[0])?;
        self.give(part)
    }

    fn only_divided(&self, inputs: &[usize]) -> Result<()> {
        let stray = (0..self.node.inputs.len()).find(|it| !inputs.contains(it) && self.part(*it).is_some());
        stray.map_or(Ok(()), |input| bail!("it needs its input {input} whole"))
    }

    fn pass(mut self) -> Result<()> {
        let (node, input) = (self.node, self.node.input(0));
        let axis = |default| node.int("axis").unwrap_or(default);
        match &*node.op {
            "Identity" => self.elementwise(),
            "Shape" => self.measure(),
            "Reshape" => self.reshape(),
            "Split" => self.split(axis(0)),
            "GroupQueryAttention" | "MultiHeadAttention" | "RotaryEmbedding" => self.by_heads(),
            "Softmax" if node.version >= 13 || axis(1) == LAST || axis(1) + 1 == self.rank(input)? => {
                self.along(Some(vec![axis(LAST)]))
            }
            "LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization"
                if axis(LAST) == LAST =>
            {
                self.along(Some(vec![LAST]))
            }
            "ReduceMean" if node.int("keepdims") != Some(0) => {
                self.along(self.numbers("axes", 1).filter(|it| !it.is_empty()))
            }
            "Slice" => self.along(self.numbers("axes", 3)),
            "Concat" => {
                let part = self.settled(0)?;
                (1..node.inputs.len()).try_for_each(|it| self.settled_on(it, part.axis).map(drop))?;
                ensure!(
                    self.counted_from_end(axis(0), node.output(0))? != part.axis,
                    "it joins along the divided axis"
                );
                self.give(part)
            }
            "MatMul" => {
                let part = self.settled(0)?;
                ensure!(self.settled_on(1, part.axis)?.axis < -2, "it multiplies along the divided axis");
                self.give(part)
            }
            "Transpose" => {
                let (part, rank) = (self.settled(0)?, self.rank(input)?);
                let order = self.numbers("perm", 1).unwrap_or_else(|| (0..rank).rev().collect());
                let to = order.iter().position(|&it| it == part.axis + rank).unwrap_or(0);
                self.give(Divided { axis: to as i64 - rank, ..part })
            }
            "Unsqueeze" => {
                let (part, rank) = (self.settled(0)?, self.rank(node.output(0))?);
                let new =
                    self.numbers("axes", 1).ok_or_else(|| Error::Invalid("its axes are computed".into()))?;
                let new = shape::axes(&new, rank as usize)?;
                let old = (0..rank)
                    .rev()
                    .filter(|&it| !new.contains(&(it as usize)))
                    .nth((-1 - part.axis) as usize);
                self.give(Divided { axis: old.unwrap_or(0) - rank, ..part })
            }
            "Expand" => {
                let part = self.settled(0)?;
                self.edit(Edit::Shape { to: part.axis, from: None });
                self.give(part)
            }
            _ if ops::parse(self.graph, node).is_ok_and(|it| it.lowering.properties.elementwise) => {
                self.elementwise()
            }
            "Gelu" | "FastGelu" | "BiasGelu" | "QuickGelu" => self.elementwise(),
            _ => bail!("it needs its input whole"),
        }
    }

    fn elementwise(&mut self) -> Result<()> {
        let (parts, whole): (Vec<_>, Vec<_>) = (0..self.node.inputs.len())
            .filter(|&it| self.node.input(it).is_some())
            .partition(|&it| self.part(it).is_some());
        let mut result = self.part(parts[0]).expect("a divided input");
        let is_alike = |it: Divided| (it.axis, it.columns_of) == (result.axis, result.columns_of);
        if !parts.iter().all(|&it| self.part(it).is_some_and(is_alike)) {
            for &input in &parts {
                result = self.settled_on(input, result.axis)?;
            }
        }
        for input in whole {
            self.own_part(input, result);
        }
        self.give(result)
    }

    /// Unless it is known to be broadcast.
    fn own_part(&mut self, input: usize, like: Divided) {
        let Some(value) = self.node.input(input) else { return };
        let dims = self.graph.values[value].shape.as_ref();
        if !dims.is_some_and(|dims| shape::axis(like.axis, dims.len()).map_or(true, |it| dims[it] == Some(1)))
        {
            self.edit(Edit::Input(input, like));
        }
    }

    fn measure(&mut self) -> Result<()> {
        let (rank, part) = (self.rank(self.node.input(0))?, self.part(0).expect("its only input"));
        let bound = |name, default| {
            self.node.int(name).map_or(default, |it| (if it < 0 { it + rank } else { it }).clamp(0, rank))
        };
        let (start, end) = (bound("start", 0), bound("end", rank));
        if (start..end).contains(&(part.axis + rank)) {
            self.edit(Edit::Measure((part.axis + rank - start) as usize, (end - start) as usize));
        }
        Ok(())
    }

    /// Only the reshapes of attention are known. Each run checks that the guess was right.
    fn reshape(&mut self) -> Result<()> {
        let part = self.part(0).ok_or_else(|| Error::Invalid("its shape is divided".into()))?;
        let (from, to) = (self.rank(self.node.input(0))?, self.rank(self.node.output(0))?);
        let last = |value: Option<ValueId>| *self.graph.values[value?].shape.as_ref()?.last()?;
        let keeps_width =
            last(self.node.input(0)).zip(last(self.node.output(0))).is_none_or(|it| it.0 == it.1);
        let result = match (part.axis, from, to) {
            (LAST, 2..=3, 2..=3) if keeps_width => part,
            (LAST, 2..=3, 4) => Divided { axis: -2, ..self.settled(0)? },
            (-2, 4, 2..=3) => Divided { axis: LAST, ..part },
            // Each key head is repeated for its group of queries.
            (-4, 5, 4) => Divided { axis: HEADS_AXIS, ..part },
            _ => bail!("it mixes the divided axis with others"),
        };
        self.edit(Edit::Shape { to: result.axis, from: (from < 5).then_some(part.axis) });
        self.give(result)
    }

    fn split(&mut self, axis: i64) -> Result<()> {
        let part = self.part(0).ok_or_else(|| Error::Invalid("its sizes are divided".into()))?;
        if self.counted_from_end(axis, self.node.input(0))? != part.axis {
            return self.along(Some(vec![axis]));
        }
        let sizes = self.numbers("split", 1);
        ensure!(sizes.is_some() || self.node.input(1).is_none(), "its sizes are computed");
        let sections = sizes.clone().unwrap_or(vec![1; self.node.outputs.len()]);
        let result = self.regions.settle(self.graph, part, &sections)?;
        sizes.into_iter().for_each(|it| self.edit(Edit::Sizes(it)));
        self.give(result)
    }

    fn by_heads(&mut self) -> Result<()> {
        const COUNTS: &[&str] = &["num_heads", "kv_num_heads"];
        let (node, ranks) = (self.node, self.regions.place.ranks as i64);
        for count in COUNTS.iter().filter_map(|it| node.int(it)) {
            ensure!(count % ranks == 0, "its {count} heads do not divide among {ranks} ranks");
        }
        self.edit(Edit::Attributes(COUNTS));
        if node.op == "RotaryEmbedding" {
            let axis = if self.rank(node.input(0))? == 4 { HEADS_AXIS } else { LAST };
            let part = self.settled_on(0, axis)?;
            return self.only_divided(&[0]).and_then(|()| self.give(part));
        }
        let is_grouped = node.op == "GroupQueryAttention";
        let (pasts, bias) = if is_grouped { ([3, 4], 10) } else { ([6, 7], 5) };
        ensure!(is_grouped || node.input(3).is_none(), "its bias is packed");
        ensure!(node.input(12).is_none() && node.results().count() <= 3, "its cache is quantized");
        let part = match (self.part(0), node.input(1), node.int("kv_num_heads")) {
            (Some(packed), None, Some(keys)) if packed.axis == LAST => {
                self.regions.settle(self.graph, packed, &[node.int("num_heads").unwrap_or(0), keys, keys])?
            }
            _ => [1, 2].into_iter().try_fold(self.settled_on(0, LAST)?, |_, it| self.settled_on(it, LAST))?,
        };
        pasts.iter().try_for_each(|&it| self.settled_on(it, HEADS_AXIS).map(drop))?;
        self.only_divided(&[0, 1, 2, pasts[0], pasts[1]])?;
        let heads = Divided { axis: HEADS_AXIS, ..part };
        self.own_part(bias, heads);
        self.own_part(11, part);
        self.give(heads)?;
        node.output(0).inspect(|&it| self.regions.divided[it] = Some(part));
        Ok(())
    }
}
