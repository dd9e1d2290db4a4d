//! How long a call would take on the GPU and on the CPU provider, from what it asks of them.
//!
//! The rates are round figures for a laptop's four fast cores and its GPU. Near the point where the two
//! estimates meet, either choice is as good.

use crate::exec::Survey;

/// In microseconds.
#[derive(Clone, Copy, serde::Serialize)]
pub struct Estimate {
    pub gpu: f64,
    pub cpu: f64,
    /// Whether its steps are long enough for threads to share.
    #[serde(skip)]
    pub wants_threads: bool,
}

impl Estimate {
    pub fn of(survey: Survey, shares_memory: bool) -> Self {
        let Survey { steps, operations, waits, input_bytes, output_bytes, work } = survey;
        let crossing =
            input_bytes as f64 / if shares_memory { 1e4 } else { 1.2e3 } + output_bytes as f64 / 1e4;
        let arithmetic =
            work.elements as f64 / 4e3 + work.multiplications as f64 / 1e5 + work.weights as f64 / 2e4;
        let host = (waits + 1) as f64 * 200.0 + operations as f64 * 3.0 + crossing;
        let in_turn = work.turns as f64 * 1.5 + work.weights_on_one_core as f64 / 2.5e4;
        Self {
            gpu: host + in_turn + arithmetic / 20.0,
            cpu: steps as f64 + work.turns as f64 / 4.0 + arithmetic,
            wants_threads: arithmetic > 100.0,
        }
    }

    pub fn is_small(self) -> bool {
        self.cpu < self.gpu
    }

    /// Whether the rest of a long loop is unlikely to change the verdict.
    pub fn is_clear(self) -> bool {
        (self.cpu - self.gpu).abs() > 5e3
    }
}
