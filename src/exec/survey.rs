//! What a call asks of a machine, counted while its graph is built.

use crate::lowering::{Usage, Value};
use crate::mlx::Work;
use crate::plan::{SlotInfo, Step};

#[derive(Clone, Copy, Default)]
pub struct Survey {
    pub steps: i64,
    /// MLX's, with views.
    pub operations: i64,
    /// Before the call's end.
    pub waits: i64,
    pub input_bytes: i64,
    pub output_bytes: i64,
    pub work: Work,
}

/// The elements that the step passes over. How much it reads of a weight is for its lowering to count.
pub fn elements_of(step: &Step, slots: &[SlotInfo], operands: &[Value], results: &[Value]) -> i64 {
    let size = |value: &Value| value.dtype().map_or(0, |_| value.shape().iter().product());
    let read = step
        .operands
        .iter()
        .zip(operands)
        .filter(|((slot, usage), _)| *usage == Usage::Any && !slots[*slot].is_constant);
    let largest = read.map(|it| it.1).chain(results).map(size).max();
    largest.filter(|_| !step.lowering.properties.rearranges).unwrap_or(0)
}
