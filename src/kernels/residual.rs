//! A residual sum, its norm and the casts around them in one kernel. A transformer has two in each layer.

use super::{kernel, parameters, trust};
use crate::error::Result;
use crate::ir::DType;
use crate::mlx::{Array, Kernel, Launch, Setting, THREADS};

static KERNEL: Kernel = kernel!("add_and_normalize", [], strided: false);

/// Narrower rows would leave most of a threadgroup idle.
const LEAST_WIDTH: i64 = 128;
/// The most that Metal allows in a threadgroup.
const MOST_THREADS: i64 = 1024;

pub struct Residual {
    /// Of any of the GPU's float types.
    pub addends: [Array; 2],
    /// Vectors as long as the sum's last axis. The sum has their type.
    pub gain: Array,
    /// Only with `centred`.
    pub shift: Option<Array>,
    pub centred: bool,
    pub epsilon: f64,
    /// Whether the first result is the sum, or else the norm in the sum's type.
    pub carries_sum: bool,
    /// The type of the second result, the norm.
    pub result: DType,
}

type Settings = [(&'static str, Setting); 8];

impl Residual {
    pub fn add_and_normalize(&self) -> Result<[Array; 2]> {
        let [x, skip] = &self.addends;
        let settings = &[
            ("T", Setting::Type(self.gain.dtype())),
            ("RESULT", Setting::Type(self.result)),
            // The text does not name these two. They tell the variants apart.
            ("LEFT", Setting::Type(x.dtype())),
            ("RIGHT", Setting::Type(skip.dtype())),
            ("GROUP", Setting::Int(self.threads() as u16)),
            ("CENTRED", Setting::Bool(self.centred)),
            ("SHIFTED", Setting::Bool(self.shift.is_some())),
            ("CARRIES_SUM", Setting::Bool(self.carries_sum)),
        ];
        let trial = || {
            let sample = self.sample()?;
            Ok(sample.launch(settings)?.into_iter().zip(sample.compose()?).collect())
        };
        let applies = x.shape() == skip.shape()
            && self.gain.size() >= LEAST_WIDTH
            && (1..i64::from(i32::MAX) - 4 * MOST_THREADS).contains(&x.size())
            && self.epsilon >= 0.0;
        match applies && trust::allows(&KERNEL, settings, trial)? {
            true => self.launch(settings),
            false => self.compose(),
        }
    }

    /// One for four elements, since a token is a single row, which no other threadgroup helps with.
    fn threads(&self) -> i64 {
        let wanted = (self.gain.size() as u64).div_ceil(4).next_power_of_two();
        (wanted as i64).clamp(THREADS, MOST_THREADS)
    }

    fn sample(&self) -> Result<Self> {
        let (width, [x, skip]) = (5 * self.threads() + 3, &self.addends);
        let vector = |seed| trust::sample(&[width], self.gain.dtype(), seed);
        let rows = |like: &Array, seed| trust::sample(&[3, width], like.dtype(), seed);
        Ok(Self {
            // Rows with a mean of 0 would not show whether it is subtracted.
            addends: [rows(x, 0)?.abs()?, rows(skip, 1)?],
            gain: vector(2)?,
            shift: self.shift.as_ref().map(|_| vector(3)).transpose()?,
            ..*self
        })
    }

    fn launch(&self, settings: &Settings) -> Result<[Array; 2]> {
        // Products take and give matrices, so staying in their shape saves two reshapes.
        let (dims, made) = (self.addends[0].shape(), self.addends.iter().find_map(Array::source_of_rows));
        let rows = made.as_ref().map_or(dims, Array::shape);
        let (x, skip) = (&self.addends[0].reshape(rows)?, &self.addends[1].reshape(rows)?);
        let [carried, y] = KERNEL.launch(&Launch {
            settings,
            inputs: &[
                ("x", x),
                ("skip", skip),
                ("gain", &self.gain),
                ("shift", self.shift.as_ref().unwrap_or(&self.gain)),
                ("epsilon", &parameters(DType::F32, &[self.epsilon])?),
            ],
            outputs: &[("carried", rows, self.gain.dtype()), ("y", rows, self.result)],
            threadgroups: x.size() / self.gain.size(),
        })?;
        Ok([carried.reshape(dims)?, y.reshape(dims)?])
    }

    fn compose(&self) -> Result<[Array; 2]> {
        let [x, skip] = self.addends.each_ref().map(|it| it.cast(self.gain.dtype()));
        let (sum, gain, epsilon) = (x?.add(skip?)?, Some(&self.gain), self.epsilon as f32);
        let y = match self.centred {
            true => sum.layer_norm(gain, self.shift.as_ref(), epsilon),
            false => sum.rms_norm(gain, epsilon),
        }?;
        Ok([if self.carries_sum { sum } else { y.clone() }, y.cast(self.result)?])
    }
}
