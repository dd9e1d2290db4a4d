//! Remembers which inputs made a call small, so that few calls need a survey.

use super::estimate::Estimate;
use crate::ir::{DType, TensorView};

/// With more, a partition's calls are too unlike each other, and new ones go to the GPU unexamined.
const MOST_VERDICTS: usize = 256;
/// A verdict holds this far beyond its sizes, so that a length that keeps growing needs few.
const SLACK: f64 = 1.25;
/// A longer input is data, even if the host reads it.
const LONGEST_PARAMETER: i64 = 16;

/// All that the inputs say about a call's work before it runs.
pub struct Extent {
    /// Ranks and flags.
    kind: Vec<usize>,
    /// Dimensions and parameters. The work is taken to grow with each.
    sizes: Vec<f64>,
}

impl Extent {
    /// Each input comes with whether the host reads it.
    pub fn of<'a>(inputs: impl Iterator<Item = (&'a TensorView<'a>, bool)>) -> Self {
        let (mut kind, mut sizes) = (Vec::new(), Vec::new());
        for (input, on_host) in inputs {
            let count = if on_host && input.size() <= LONGEST_PARAMETER { input.size() as usize } else { 0 };
            kind.extend([input.shape().len(), count]);
            sizes.extend(input.shape().iter().map(|&dim| dim as f64));
            let numbers = input.numbers().take(count);
            match input.dtype() {
                DType::Bool => kind.extend(numbers.map(|it| usize::from(it.is_true()))),
                _ => sizes.extend(numbers.map(|it| it.float().abs().min(f64::MAX))),
            }
        }
        Self { kind, sizes }
    }

    fn is_within(&self, other: &Self) -> bool {
        self.kind == other.kind
            && self.sizes.iter().zip(&other.sizes).all(|(own, other)| *own <= other * SLACK)
    }
}

/// The first that holds counts and none is forgotten, so equal inputs always run in the same place.
#[derive(Default)]
pub struct Verdicts(Vec<(Extent, Estimate)>);

impl Verdicts {
    pub fn find(&self, extent: &Extent) -> Option<Estimate> {
        let holds = |(known, estimate): &&(Extent, Estimate)| match estimate.is_small() {
            true => extent.is_within(known),
            false => known.is_within(extent),
        };
        self.0.iter().find(holds).map(|it| it.1)
    }

    pub fn is_full(&self) -> bool {
        self.0.len() >= MOST_VERDICTS
    }

    pub fn add(&mut self, extent: Extent, estimate: Estimate) {
        self.0.push((extent, estimate));
    }
}
