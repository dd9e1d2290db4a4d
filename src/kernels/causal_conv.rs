//! A short convolution of each channel over the tokens, which goes on from the last few of an earlier call.

use super::{kernel, trust};
use crate::error::Result;
use crate::ir::{DType, shape};
use crate::mlx::{Array, Kernel, Launch, Setting, THREADS};

static KERNEL: Kernel = kernel!("causal_conv", [], strided: true);

/// The kernel's loops are unrolled.
const MOST_TAPS: i64 = 32;
/// MLX puts smaller inputs in another address space, and compiles the kernel again.
const FEWEST_CHANNELS: i64 = 8;

pub struct CausalConv {
    /// `[batch, channels, tokens]`.
    pub x: Array,
    /// `[channels, 1, taps]`.
    pub weights: Array,
    /// `[channels, 1, 1]`.
    pub bias: Option<Array>,
    /// `[batch, channels, taps - 1]`.
    pub state: Array,
    pub swish: bool,
}

impl CausalConv {
    /// The result, shaped as `x`, and the new state.
    pub fn run(&self) -> Result<[Array; 2]> {
        let [channels, _, taps] = shape::dims(self.weights.shape(), "the weights")?;
        let settings = &[
            ("T", Setting::Type(self.x.dtype())),
            ("S", Setting::Type(self.state.dtype())),
            ("TAPS", Setting::Int(taps as u16)),
            ("BIASED", Setting::Bool(self.bias.is_some())),
            ("SWISH", Setting::Bool(self.swish)),
        ];
        let trial = || {
            let sample = |dims: [i64; 3], seed| trust::sample(&dims, self.x.dtype(), seed);
            let sample = Self {
                x: sample([2, 2, 37], 0)?.transposed()?,
                weights: sample([37, 1, taps], 1)?,
                bias: self.bias.as_ref().map(|_| sample([37, 1, 1], 2)).transpose()?,
                state: sample([2, 37, taps - 1], 3)?.cast(self.state.dtype())?,
                swish: self.swish,
            };
            Ok(sample.launch(settings)?.into_iter().zip(sample.compose()?).collect())
        };
        let applies = self.x.dtype() != DType::F64
            && (2..=MOST_TAPS).contains(&taps)
            && channels >= FEWEST_CHANNELS
            && !self.x.is_empty();
        match applies && trust::allows(&KERNEL, settings, trial)? {
            true => self.launch(settings),
            false => self.compose(),
        }
    }

    fn launch(&self, settings: &[(&'static str, Setting)]) -> Result<[Array; 2]> {
        let ([batch, channels, tokens], dtype) = (shape::dims(self.x.shape(), "the input")?, self.x.dtype());
        let [y, state] = KERNEL.launch(&Launch {
            settings,
            inputs: &[
                ("x", &self.x),
                ("weights", &self.weights),
                ("bias", self.bias.as_ref().unwrap_or(&self.weights)),
                ("past", &self.state),
            ],
            // The products before and after it have their channels last.
            outputs: &[
                ("y", &[batch, tokens, channels], dtype),
                ("present", self.state.shape(), self.state.dtype()),
            ],
            threadgroups: shape::ceil_div(self.x.size(), THREADS),
        })?;
        Ok([y.transposed()?, state])
    }

    fn compose(&self) -> Result<[Array; 2]> {
        let (tokens, taps, weights) = (self.x.shape()[2], self.weights.shape()[2], self.weights.widen()?);
        let history = Array::concat(&[self.state.widen()?, self.x.widen()?], 2)?;
        let mut y =
            self.bias.as_ref().map_or(Array::scalar(0, weights.dtype()), |it| it.widen()?.select(2, 0))?;
        for tap in 0..taps {
            y = y.add(history.narrow(2, tap, tokens)?.mul(weights.select(2, tap)?)?)?;
        }
        let y = if self.swish { y.mul(y.sigmoid()?)? } else { y };
        Ok([y.cast(self.x.dtype())?, history.narrow(2, tokens, taps - 1)?.cast(self.state.dtype())?])
    }
}
