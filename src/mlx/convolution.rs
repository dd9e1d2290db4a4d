//! Convolutions, plain and transposed.

use std::cell::RefCell;
use std::collections::HashMap;

use super::call::{build, int, ints};
use super::device::{self, Backend};
use super::guard::{self, Primitive};
use super::reduction::kernel_dtype;
use super::{Array, Operand};
use crate::error::Result;
use crate::ir::shape;

/// Each list has one entry for each of the one to three spatial axes.
#[derive(Debug, Clone)]
pub struct Convolution {
    pub strides: Vec<i64>,
    pub pads: Vec<(i64, i64)>,
    pub kernel_dilations: Vec<i64>,
    /// Spreads the input out with zeros, which makes a transposed convolution.
    pub input_dilations: Vec<i64>,
    pub groups: i64,
    pub flip_kernel: bool,
}

impl Convolution {
    /// MLX's CUDA back end caches plans under a key that lacks the input dilations, so a convolution that
    /// differs from an earlier one only in those would run the earlier one's plan. The CPU is treated alike,
    /// so that tests cover the detour.
    fn collides_with_an_earlier_one(&self, weights: &Array) -> Result<bool> {
        thread_local! {
        static FIRST_DILATIONS: RefCell<HashMap<String, Vec<i64>>> = RefCell::default();
        }
        if !self.flip_kernel || device::selected()?.backend == Backend::Metal {
            return Ok(false);
        }
        let key = format!("{:?}", (weights.shape(), &self.pads, &self.kernel_dilations, self.groups));
        Ok(FIRST_DILATIONS.with_borrow_mut(|first| {
            *first.entry(key).or_insert_with(|| self.input_dilations.clone()) != self.input_dilations
        }))
    }

    /// MLX's CPU kernels write one output for each window that starts in the leading padding, even past the
    /// output's end. Returns the index of a spatial axis that has more such starts than outputs.
    fn axis_padded_beyond_its_output(&self, x: &Array, weights: &Array) -> Option<usize> {
        if self.input_dilations.iter().any(|&step| step > 1) {
            return None;
        }
        (0..self.pads.len()).find(|&index| {
            let ((before, after), stride) = (self.pads[index], self.strides[index]);
            let reach = (weights.shape()[index + 1] - 1) * self.kernel_dilations[index] + 1;
            let outputs = (before + x.shape()[index + 1] + after - reach) / stride + 1;
            shape::ceil_div(before, stride) > outputs
        })
    }
}

impl Array {
    /// Channels last: `self` is `[N, spatial..., C]` and `weights` is `[M, kernel..., C / groups]`.
    /// Neither may be empty, and the kernel must fit the padded input.
    pub fn convolve(&self, weights: &Self, convolution: &Convolution) -> Result<Self> {
        guard::require(Primitive::Product, self.dtype())?;
        let Convolution { groups, flip_kernel, .. } = *convolution;
        let (last, spatial) = (self.rank() - 1, self.rank() - 2);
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
        if let Some(index) = convolution.axis_padded_beyond_its_output(self, weights) {
            let mut rest = convolution.clone();
            let pads = std::mem::take(&mut rest.pads[index]);
            return self.pad_axis(index + 1, pads, 0)?.convolve(weights, &rest);
        }
        if convolution.collides_with_an_earlier_one(weights)? {
            return self.convolve_spread_out(weights, convolution);
        }
        let wide = kernel_dtype(self.dtype())?;
        let (x, w) = (self.cast(wide)?, weights.to_array(self.dtype())?.cast(wide)?);
        let (before, after): (Vec<_>, Vec<_>) = convolution.pads.iter().copied().unzip();
        let lists = [
            &convolution.strides,
            &before,
            &after,
            &convolution.kernel_dilations,
            &convolution.input_dilations,
        ];
        let lists = lists.iter().map(|list| ints(list)).collect::<Result<Vec<_>>>()?;
        assert!(lists.iter().all(|list| list.len() == spatial));
        let ([strides, before, after, kernel, input], groups) =
            (std::array::from_fn(|at| lists[at].as_ptr()), int(groups)?);
        build!([&x, &w] mlx_conv_general(
            x.raw(), w.raw(), strides, spatial, before, spatial, after, spatial, kernel, spatial, input, spatial, groups, flip_kernel
        ))?
        .cast(self.dtype())
    }

    /// A transposed convolution as a plain one, of an input with its zeros filled in.
    fn convolve_spread_out(&self, weights: &Self, convolution: &Convolution) -> Result<Self> {
        let (mut x, mut weights) = (self.clone(), weights.clone());
        for (axis, &step) in (1..).zip(&convolution.input_dilations) {
            let spread = shape::splice(x.shape(), axis, &[x.shape()[axis] * step]);
            x = x.insert_axis(axis + 1)?.pad_axis(axis + 1, (0, step - 1), 0)?.reshape(&spread)?.narrow(
                axis,
                0,
                spread[axis] - step + 1,
            )?;
            weights = weights.flip(axis)?;
        }
        let input_dilations = vec![1; convolution.input_dilations.len()];
        x.convolve(&weights, &Convolution { input_dilations, flip_kernel: false, ..convolution.clone() })
    }
}
