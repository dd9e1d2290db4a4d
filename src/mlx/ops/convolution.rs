//! Convolutions.

use super::reduction::kernel_dtype;
use crate::error::Result;
use crate::ir::shape;
use crate::mlx::call::{build, int, ints};
use crate::mlx::device::{self, Backend};
use crate::mlx::guard::{self, Fault, Primitive};
use crate::mlx::tally;
use crate::mlx::{Array, Operand};

/// Each list has one entry for each of the one to three spatial axes.
#[derive(Debug, Clone)]
pub struct Convolution {
    pub strides: Vec<i64>,
    pub pads: Vec<(i64, i64)>,
    pub dilations: Vec<i64>,
    pub groups: i64,
}

impl Convolution {
    fn is_dense(&self, index: usize) -> bool {
        self.strides[index] == 1 && self.dilations[index] == 1
    }

    fn has_trailing_excess(&self, index: usize) -> bool {
        self.is_dense(index) && self.pads[index].1 > self.pads[index].0
    }

    /// MLX's CPU kernels write one output for each window that starts in the leading padding, even past the
    /// output's end.
    fn is_padded_beyond_its_output(&self, index: usize, x: &Array, weights: &Array) -> bool {
        let ((before, after), stride) = (self.pads[index], self.strides[index]);
        let reach = (weights.shape()[index + 1] - 1) * self.dilations[index] + 1;
        let outputs = (before + x.shape()[index + 1] + after - reach) / stride + 1;
        shape::ceil_div(before, stride) > outputs
    }

    /// Metal may take it for two axes, and for each frame of three.
    fn is_half_winograd(&self, x: &Array, weights: &Array) -> bool {
        let (&[outputs, .., 3, 3, inputs], spatial) = (weights.shape(), self.pads.len()) else {
            return false;
        };
        // CUDA has no such fault, and its float32 is many times slower than its half precision.
        x.dtype().widened() != x.dtype()
            && device::selected().is_ok_and(|it| it.backend != Backend::Cuda)
            && self.groups == 1
            && (spatial - 2..spatial).all(|index| self.is_dense(index))
            && inputs % 32 == 0
            && outputs % 32 == 0
            && inputs + outputs >= 256
            && x.size() / inputs >= 4096
    }
}

impl Array {
    /// Channels last: `self` is `[N, spatial..., C]` and `weights` is `[M, kernel..., C / groups]`.
    /// Neither may be empty, and the kernel must fit the padded input.
    pub fn convolve(&self, weights: &Self, convolution: &Convolution) -> Result<Self> {
        let (groups, last, spatial) = (convolution.groups, self.rank() - 1, self.rank() - 2);
        if spatial == 3 && groups > 1 {
            // MLX has no groups in three dimensions.
            let (inputs, outputs) = (self.shape()[last] / groups, weights.shape()[0] / groups);
            let single = Convolution { groups: 1, ..convolution.clone() };
            let part = |group| {
                self.narrow(last, group * inputs, inputs)?
                    .convolve(&weights.narrow(0, group * outputs, outputs)?, &single)
            };
            return Self::concat(&(0..groups).map(part).collect::<Result<Vec<_>>>()?, last);
        }
        let (mut rest, mut first) = (convolution.clone(), vec![(0, 0); self.rank()]);
        for index in 0..spatial {
            if rest.has_trailing_excess(index) || rest.is_padded_beyond_its_output(index, self, weights) {
                first[index + 1] = std::mem::take(&mut rest.pads[index]);
            }
        }
        let x = self.pad(&first, 0)?;
        match rest.is_half_winograd(&x, weights) {
            true => x.widened(|x| x.convolve_in_mlx(&weights.widen()?, &rest)),
            false => x.convolve_in_mlx(weights, &rest),
        }
    }

    fn convolve_in_mlx(&self, weights: &Self, convolution: &Convolution) -> Result<Self> {
        let (spatial, groups) = (self.rank() - 2, int(convolution.groups)?);
        guard::require(Primitive::Product, self.dtype())?;
        guard::avoid(Fault::TrailingPadding, (0..spatial).any(|it| convolution.has_trailing_excess(it)))?;
        guard::avoid(Fault::HalfWinograd, convolution.is_half_winograd(self, weights))?;
        let wide = kernel_dtype(self.dtype())?;
        let (x, w) = (self.cast(wide)?, weights.to_array(self.dtype())?.cast(wide)?);
        let (before, after): (Vec<_>, Vec<_>) = convolution.pads.iter().copied().unzip();
        let lists = [&convolution.strides, &before, &after, &convolution.dilations, &vec![1; spatial]];
        let lists = lists.iter().map(|list| ints(list)).collect::<Result<Vec<_>>>()?;
        assert!(lists.iter().all(|list| list.len() == spatial));
        let [strides, before, after, kernel, input] = std::array::from_fn(|at| lists[at].as_ptr());
        let y = build!([&x, &w] mlx_conv_general(
            x.raw(), w.raw(), strides, spatial, before, spatial, after, spatial, kernel, spatial, input, spatial, groups, false
        ))?;
        tally::count_product(y.shape(), w.size() / w.shape()[0], w.size());
        let convolution = convolution.clone();
        y.with_gradient(&[&x, &w], move |it, _, slope| convolution.gradients(&it[0], &it[1], slope))?
            .cast(self.dtype())
    }
}
