//! Rewrites a decoder into the share of one rank, before any weight is read.

mod pipeline;
mod tensor;
mod weights;

use serde::{Deserialize, Serialize};

pub use self::weights::{OwnWeights, Parts};
use crate::error::{Result, ensure};
use crate::ir::shape::Span;
use crate::ir::{Constant, Graph, ValueId, ValueInfo, shape};

/// By default, a tensor split must divide this share of the layers' weights.
const ENOUGH_DIVIDED: f64 = 0.9;

#[derive(Clone, Copy, Deserialize)]
pub struct Place {
    pub rank: usize,
    pub ranks: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Way {
    /// Each rank has some of the layers.
    Pipeline,
    /// Each rank has a part of every layer.
    Tensor,
}

#[derive(Deserialize)]
pub struct Split {
    #[serde(flatten)]
    pub place: Place,
    /// `None` takes a tensor split where that divides enough.
    way: Option<Way>,
    /// The names of each past and its present.
    caches: Vec<(String, String)>,
}

/// What a rank has, and what it exchanges in a step.
#[derive(Clone, Serialize)]
pub struct Share {
    pub way: Way,
    pub weight_bytes: usize,
    /// The pasts that it keeps, each with the number that divides its heads.
    pub caches: Vec<(String, i64)>,
    /// The names of the inputs that the rank before sends.
    pub received: Vec<String>,
    /// For each of its last outputs, which go to the next rank: the bytes for a token, if known.
    pub sent: Vec<Option<usize>>,
    /// The same for each sum over the ranks.
    pub sums: Vec<Option<usize>>,
    /// The first and the last of its products.
    pub products: Vec<String>,
    /// Why a tensor split leaves some weights whole.
    pub obstacle: Option<String>,
}

/// Each past with its present.
type Caches = [(ValueId, ValueId)];

impl Place {
    /// Its part of each section of an axis. Their lengths are in any unit, and without any the axis is one.
    pub fn spans(self, sections: &[i64], length: i64) -> Result<Vec<Span>> {
        let (sections, ranks) = (if sections.is_empty() { &[1] } else { sections }, self.ranks as i64);
        let (units, mut start) = (sections.iter().sum::<i64>() * ranks, 0);
        let part = |section: &i64| {
            ensure!(
                units > 0 && section * length % units == 0,
                "a length of {length} does not divide among {ranks} ranks"
            );
            let count = section * length / units;
            start += count * ranks;
            Ok(Span::new(start - count * (ranks - self.rank as i64), count))
        };
        sections.iter().map(part).collect()
    }
}

fn stored_bytes(value: &ValueInfo) -> usize {
    let size = || Some(shape::size(&value.fixed_shape()?).ok()? as usize * value.dtype()?.size());
    if matches!(value.constant, Some(Constant::Weight(_))) { size().unwrap_or(0) } else { 0 }
}

impl Split {
    /// The graph's first output is the logits, and its last input may be `add_logit_rows`'. Both stay in those
    /// places, but a rank that is not the end of a pipeline has no logits.
    pub fn apply(&self, graph: &mut Graph, place: Place) -> Result<(Share, Parts)> {
        let find = |among: &[ValueId], name: &String| {
            among.iter().copied().find(|&it| graph.values[it].name == *name)
        };
        let pairs = self.caches.iter().map(|it| find(&graph.inputs, &it.0).zip(find(&graph.outputs, &it.1)));
        let caches: Vec<_> = pairs.flatten().collect();
        let (regions, mut cuts) = (tensor::Regions::find(graph, &caches, place), weights::Cuts::new());
        let divided = regions.divided_share(graph);
        let obstacle = regions.obstacle().filter(|_| divided < ENOUGH_DIVIDED);
        let mut share =
            match self.way.unwrap_or(if divided < ENOUGH_DIVIDED { Way::Pipeline } else { Way::Tensor }) {
                Way::Pipeline => pipeline::cut(graph, &caches, place)?,
                Way::Tensor => {
                    let cause = obstacle.as_deref().unwrap_or("it has no such products");
                    ensure!(
                        divided > 0.0,
                        "no layer divides among {} ranks, so split it as a pipeline: {cause}",
                        place.ranks
                    );
                    regions.apply(graph, &caches, &mut cuts)?
                }
            };
        let parts = Parts::of(graph, &cuts);
        let mut products = graph.nodes.iter().filter(|it| tensor::Product::of(graph, it).is_some());
        share.products =
            products.next().into_iter().chain(products.next_back()).map(|it| graph.label(it)).collect();
        (share.weight_bytes, share.obstacle) = (parts.bytes(), obstacle);
        Ok((share, parts))
    }
}

impl Share {
    fn new(way: Way, caches: Vec<(String, i64)>) -> Self {
        let (received, sent, sums, products) = Default::default();
        Self { way, weight_bytes: 0, caches, received, sent, sums, products, obstacle: None }
    }
}
