//! Chooses where the device begins on a graph whose later steps are still to be built.

use crate::plan::Step;

/// A shorter graph is built in less time than an extra start takes.
const FEWEST_STEPS: usize = 32;
/// Each part keeps the device busy while the next, which is about five times as long, is built.
const PARTS_END_AT_ONE_IN: [usize; 2] = [32, 6];

#[derive(Default)]
pub struct HeadStart {
    /// After how many steps to start.
    marks: Vec<usize>,
    built: usize,
}

impl HeadStart {
    pub fn new(steps: usize) -> Self {
        let marks = PARTS_END_AT_ONE_IN.iter().map(|share| steps / share);
        Self { marks: marks.filter(|_| steps >= FEWEST_STEPS).collect(), built: 0 }
    }

    pub fn skip(&mut self, steps: usize) {
        self.built += steps;
    }

    /// Only a heavy step's results are sure to be computed as they stand.
    pub fn is_due_after(&mut self, step: &Step) -> bool {
        self.built += 1;
        let before = self.marks.len();
        if step.lowering.properties.heavy {
            self.marks.retain(|&mark| mark > self.built);
        }
        self.marks.len() < before
    }
}
