//! Rotary embeddings composed of MLX's operations.

use crate::error::{Result, ensure};
use crate::ir::shape;
use crate::mlx::{Array, Formula};

/// Turns pairs of elements of heads `[B, H, S, D]`: both results of a pair `(a, b)` are `a * first + b * second`.
pub struct Rotation {
    /// Widened, and `[B or 1, 1, S, 2, pairs]`, or with the last two axes swapped for interleaved pairs.
    first: Array,
    second: Array,
    interleaved: bool,
}

/// One kernel, which reads the halves where they lie.
pub static TURN: Formula<4> =
    Formula::new(|[a, b, first, second]| a.widened(|a| a.mul(first)?.add(b.widen()?.mul(second)?)));

impl Rotation {
    /// The tables are `[B or 1, S, pairs]`.
    pub fn new(cos: &Array, sin: &Array, interleaved: bool) -> Result<Self> {
        let [batch, length, pairs] = shape::dims(cos.shape(), "the cosines")?;
        shape::expect(sin.shape(), cos.shape(), "the sines")?;
        let (axis, dims) =
            if interleaved { (4, [batch, 1, length, pairs, 1]) } else { (3, [batch, 1, length, 1, pairs]) };
        let (cos, sin) = (cos.reshape(&dims)?.widen()?, sin.reshape(&dims)?.widen()?);
        let first = Array::concat(&[cos.clone(), sin.clone()], axis)?;
        Ok(Self { first, second: Array::concat(&[sin.neg()?, cos], axis)?, interleaved })
    }

    /// Elements beyond the pairs stay as they are.
    pub fn apply(&self, x: &Array) -> Result<Array> {
        let ([batch, _, length, head], table) = (shape::dims(x.shape(), "the input")?, self.first.shape());
        let (axis, turned) = (3 + usize::from(self.interleaved), table[3] * table[4]);
        ensure!(
            turned <= head && shape::broadcasts_to(&table[..3], &[batch, 1, length]),
            "tables of shape {:?} do not fit heads of shape {:?}",
            [table[0], table[2], turned / 2],
            x.shape()
        );
        let [a, b] = x.narrow(3, 0, turned)?.split_axis(3, &table[3..])?.chunks(axis)?;
        let rotated = TURN
            .apply([a, b, self.first.clone(), self.second.clone()], false)?
            .reshape(&shape::splice(x.shape(), 3, &[turned]))?;
        if turned == head {
            Ok(rotated)
        } else {
            Array::concat(&[rotated, x.narrow(3, turned, head - turned)?], 3)
        }
    }
}
