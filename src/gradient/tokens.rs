//! The cross-entropy of a language model, for a few positions at a time.
//!
//! Each piece's logits are made, differentiated and dropped before the next piece begins.

use crate::error::Result;
use crate::ir::{DType, shape};
use crate::mlx::Array;
use crate::mlx::gradient::Recording;

pub struct Tokens<'a> {
    /// int32 `[B, L]`: the token that follows each position.
    pub targets: &'a Array,
    /// float32 `[B, L]`.
    pub weights: &'a Array,
    pub rows_at_once: i64,
}

impl Tokens<'_> {
    /// `states` is `[B, L, width]`, and `head` turns `[1, rows, width]` into logits. Returns the weighted sum,
    /// and its slope by `states` if there is a recording.
    pub fn cross_entropy(
        &self,
        states: &Array,
        head: &dyn Fn(&Array) -> Result<Array>,
        recording: Option<&Recording>,
    ) -> Result<(Array, Option<Array>)> {
        let [batch, length, width] = shape::dims(states.shape(), "the model's result")?;
        shape::expect(&[batch, length], self.targets.shape(), "the positions of the model's result")?;
        let count = batch * length;
        let all = states.reshape(&[1, count, width])?;
        let (mut sums, mut slopes) = (Vec::new(), Vec::new());
        for first in (0..count).step_by(self.rows_at_once as usize) {
            let size = self.rows_at_once.min(count - first);
            let column = |of: &Array| of.reshape(&[1, count, 1])?.narrow(1, first, size);
            let rows = all.narrow(1, first, size)?.after(slopes.last().into_iter().chain(sums.last()))?;
            let mark = recording.map(|it| it.mark(&rows)).transpose()?;
            let (logits, weights) = (head(&rows)?, column(self.weights)?);
            let (wide, vocabulary) = (logits.cast(DType::F32)?, logits.shape()[2]);
            let (total, targets) = (wide.log_sum_exp(&[2])?, column(self.targets)?.clamp(0, vocabulary - 1)?);
            sums.push(total.sub(wide.take_along(&targets, 2)?)?.mul(&weights)?.sum(&[1])?);
            if let Some((recording, mark)) = recording.zip(mark) {
                let is_target = Array::iota(vocabulary, DType::I32)?.eq(&targets)?.cast(DType::F32)?;
                recording.go_back(&logits, &wide.sub(&total)?.exp()?.sub(is_target)?.mul(&weights)?, mark)?;
                slopes.push(recording.take_slope(&rows)?);
            }
        }
        let slope = recording.map(|_| Array::concat(&slopes, 1)?.reshape(states.shape())).transpose()?;
        Ok((Array::concat(&sums, 1)?.sum(&[1])?.reshape(&[])?, slope))
    }
}
