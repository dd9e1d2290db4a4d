//! The gradients of a convolution, as matrix products.
//!
//! MLX's own are convolutions with uneven padding, dilated inputs and huge kernels, which meet Metal's faults.

use super::Convolution;
use crate::error::Result;
use crate::ir::shape;
use crate::mlx::Array;

impl Convolution {
    /// By the input and by the weights. All are channels last.
    pub(super) fn gradients(&self, x: &Array, weights: &Array, slope: &Array) -> Result<Vec<Array>> {
        let (spatial, groups) = (self.pads.len(), self.groups);
        let pads = [&[(0, 0)], &self.pads[..], &[(0, 0)]].concat();
        let (padded, inputs) = (x.pad(&pads, 0)?, weights.shape()[spatial + 1]);
        let (own, places) = (shape::strides(padded.shape()), &slope.shape()[..=spatial]);
        let times = |factors: &[i64]| own[1..].iter().zip(factors).map(|(a, b)| a * b).collect::<Vec<_>>();
        // `[groups, N, outputs..., taps..., C / groups]`
        let dims = [&[groups], places, &weights.shape()[1..]].concat();
        let strides = [&[inputs, own[0]], &times(&self.strides)[..], &times(&self.dilations), &[1]].concat();
        let (rows, outputs) = (shape::size(places)?, weights.shape()[0] / groups);
        let filters = weights.reshape(&[groups, outputs, weights.size() / (groups * outputs)])?;
        let windows = padded.strided(&dims, &strides)?.reshape(&[groups, rows, filters.shape()[2]])?;
        let slope = slope.reshape(&[rows, groups, outputs])?.move_axis(1, 0)?;
        let by_weights = slope.transposed()?.matmul(&windows)?.reshape(weights.shape())?;

        let mut by_input = slope.matmul(&filters)?.widen()?.reshape(&dims)?;
        for index in 0..spatial {
            by_input = self.add_up_taps(&by_input, index, padded.shape()[index + 1])?;
        }
        let crops: Vec<_> = pads.iter().map(|it| (-it.0, -it.1)).collect();
        let by_input = by_input.move_axis(0, spatial + 1)?.reshape(padded.shape())?.pad(&crops, 0)?;
        Ok(vec![by_input, by_weights])
    }

    /// Moves each tap of the first axis of taps to the positions that it read along that spatial axis.
    fn add_up_taps(&self, windows: &Array, index: usize, length: i64) -> Result<Array> {
        let (axis, taps, stride) = (index + 2, self.pads.len() + 2, self.strides[index]);
        let place = |tap: i64| {
            let (one, start) = (windows.select(taps, tap)?, tap * self.dilations[index]);
            let spread = one.shape()[axis] * stride;
            one.insert_axis(axis + 1)?
                .pad_axis(axis + 1, (0, stride - 1), 0)?
                .reshape(&shape::splice(one.shape(), axis, &[spread]))?
                .pad_axis(axis, (start, length - start - spread), 0)
        };
        (1..windows.shape()[taps]).try_fold(place(0)?, |sum, tap| sum.add(place(tap)?))
    }
}
