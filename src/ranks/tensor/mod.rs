//! Gives each rank a part of every layer.
//!
//! A product with a stored matrix can give each rank some of its columns. Its *region* is what then works on such
//! parts: attention by heads, or an activation. The region ends at products that take the parts as some of their
//! rows, and whose results are summed over the ranks. If a node in it needs a value whole, all of it stays whole.

mod edits;
mod products;
mod rules;

use std::collections::HashSet;

use self::products::InputCuts;
pub use self::products::Product;
use super::{Caches, Place, stored_bytes};
use crate::error::{Error, Result, ensure};
use crate::ir::{Graph, ValueId};

/// The heads of a cache.
const HEADS_AXIS: i64 = -3;

/// Says of a value that each rank has a part of it.
#[derive(Clone, Copy)]
struct Divided {
    /// From the end.
    axis: i64,
    region: usize,
    /// The product whose columns lie along the axis, as long as they may yet turn out to be several packed ones.
    columns_of: Option<usize>,
}

/// What a node needs, if its region is divided.
enum Edit {
    Columns,
    Rows(InputCuts),
    /// With the place of the last bias.
    Experts(InputCuts, usize),
    /// That input is whole, and the node needs its own part.
    Input(usize, Divided),
    /// Its second input is a shape, which is to be divided on that axis. A reshape says which axis becomes that.
    Shape {
        to: i64,
        from: Option<i64>,
    },
    /// It measures a part, and the model's arithmetic on shapes is to see the whole: that dimension of so many.
    Measure(usize, usize),
    Attributes(&'static [&'static str]),
    /// Of a `Split`.
    Sizes(Vec<i64>),
}

pub struct Regions {
    place: Place,
    /// By value.
    divided: Vec<Option<Divided>>,
    /// By region: one that it was merged into, or itself.
    parents: Vec<usize>,
    /// By region: why it stays whole.
    obstacles: Vec<Option<String>>,
    /// By node, for a product: the widths of the matrices that are packed in it. Empty if it is one.
    sections: Vec<Option<Vec<i64>>>,
    /// Each with its region and its node.
    edits: Vec<(usize, usize, Edit)>,
}

impl Regions {
    pub fn find(graph: &Graph, caches: &Caches, place: Place) -> Self {
        let (divided, sections) = (vec![None; graph.values.len()], vec![None; graph.nodes.len()]);
        let mut regions =
            Self { place, divided, sections, parents: Vec::new(), obstacles: Vec::new(), edits: Vec::new() };
        for &(past, _) in caches {
            let heads = graph.values[past].shape.as_ref().filter(|it| it.len() == 4).and_then(|it| it[1]);
            let region = regions.open();
            match heads {
                Some(heads) if heads % place.ranks as i64 != 0 => {
                    let name = &graph.values[past].name;
                    regions.obstacles[region] =
                        Some(format!("the {heads} heads of \"{name}\" do not divide"));
                }
                Some(_) => {
                    regions.divided[past] = Some(Divided { axis: HEADS_AXIS, region, columns_of: None })
                }
                None => {}
            }
        }
        for (index, node) in graph.nodes.iter().enumerate() {
            let read: Vec<_> = node.reads().filter_map(|it| regions.of(it)).collect();
            let region = regions.open();
            for it in &read {
                let root = regions.root(it.region);
                regions.parents[root] = region;
            }
            if let Err(error) = regions.pass(graph, index, region, !read.is_empty()) {
                regions.obstacles[region] = Some(error.at(&graph.label(node)).to_string());
            }
        }
        for &output in graph.outputs.iter() {
            let is_past_divided = caches.iter().any(|it| it.1 == output && regions.of(it.0).is_some());
            let fits = |it: &Divided| is_past_divided && it.axis == HEADS_AXIS;
            if let Some(stray) = regions.of(output).filter(|it| !fits(it)) {
                let root = regions.root(stray.region);
                regions.obstacles[root] = Some(String::new());
            }
        }
        regions
    }

    fn open(&mut self) -> usize {
        self.parents.push(self.parents.len());
        self.obstacles.push(None);
        self.parents.len() - 1
    }

    fn root(&self, mut region: usize) -> usize {
        while self.parents[region] != region {
            region = self.parents[region];
        }
        region
    }

    fn is_divided(&self, region: usize) -> bool {
        self.obstacles[self.root(region)].is_none()
    }

    fn of(&self, value: ValueId) -> Option<Divided> {
        self.divided[value].filter(|it| self.is_divided(it.region))
    }

    /// Settles how the product behind a value is packed.
    fn settle(&mut self, graph: &Graph, value: Divided, sections: &[i64]) -> Result<Divided> {
        if let Some(index) = value.columns_of {
            let settled = self.sections[index].get_or_insert_with(|| sections.into());
            ensure!(settled == sections, "it splits a product's columns in another way than other nodes do");
            let node = &graph.nodes[index];
            let product =
                Product::of(graph, node).ok_or_else(|| Error::Internal("a product is gone".into()))?;
            product.cut_columns(graph, node, sections, self.place)?;
        }
        ensure!(value.columns_of.is_some() || sections.is_empty(), "it splits along the divided axis");
        Ok(Divided { columns_of: None, ..value })
    }

    /// Of the bytes that the products and the experts read, apart from the output layer.
    pub fn divided_share(&self, graph: &Graph) -> f64 {
        let cuts =
            |it: &&(usize, usize, Edit)| matches!(it.2, Edit::Columns | Edit::Rows(_) | Edit::Experts(..));
        let divided: HashSet<_> =
            self.edits.iter().filter(cuts).filter(|it| self.is_divided(it.0)).map(|it| it.1).collect();
        let is_product = |it: &usize| {
            graph.nodes[*it].op.ends_with("MoE") || Product::of(graph, &graph.nodes[*it]).is_some()
        };
        let bytes = |index: usize| {
            graph.nodes[index].reads().map(|it| stored_bytes(&graph.values[it]).max(1)).sum::<usize>()
        };
        let whole =
            || (0..graph.nodes.len()).filter(is_product).filter(|it| !divided.contains(it)).map(bytes);
        let (divided, whole) = (
            divided.iter().copied().map(bytes).sum::<usize>(),
            whole().sum::<usize>() - whole().max().unwrap_or(0),
        );
        divided as f64 / (divided + whole).max(1) as f64
    }

    pub fn obstacle(&self) -> Option<String> {
        self.obstacles.iter().flatten().find(|it| !it.is_empty()).cloned()
    }
}
