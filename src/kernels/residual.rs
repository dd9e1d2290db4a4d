//! A residual sum and its RMS norm in one kernel. A decoder has two of them in each layer.

use super::{kernel, parameters, trust};
use crate::error::Result;
use crate::ir::DType;
use crate::mlx::{Array, Kernel, Launch, Setting, THREADS};

static KERNEL: Kernel = kernel!("add_and_normalize", [], strided: false);

/// Narrower rows would leave most of a threadgroup idle.
const LEAST_WIDTH: i64 = 128;

/// The sum, and its norm along the last axis times `gain`, which is a vector of that length. All have one type.
pub fn add_and_normalize(x: &Array, skip: &Array, gain: &Array, epsilon: f64) -> Result<[Array; 2]> {
    let settings = &[("T", Setting::Type(x.dtype()))];
    let launch = |x: &Array, skip: &Array, gain: &Array| {
        KERNEL.launch(&Launch {
            settings,
            inputs: &[
                ("x", x),
                ("skip", skip),
                ("gain", gain),
                ("epsilon", &parameters(DType::F32, &[epsilon])?),
            ],
            outputs: &[("sum", x.shape(), x.dtype()), ("y", x.shape(), x.dtype())],
            threadgroups: x.size() / gain.size(),
        })
    };
    let compose = |x: &Array, skip: &Array, gain: &Array| -> Result<[Array; 2]> {
        let sum = x.add(skip)?;
        Ok([sum.clone(), sum.rms_norm(Some(gain), epsilon as f32)?])
    };
    let trial = || {
        let sample = |dims: &[i64], seed| trust::sample(dims, x.dtype(), seed);
        let width = 5 * THREADS + 3;
        let (x, skip, gain) = (sample(&[3, width], 0)?, sample(&[3, width], 1)?, sample(&[width], 2)?);
        Ok(launch(&x, &skip, &gain)?.into_iter().zip(compose(&x, &skip, &gain)?).collect())
    };
    let applies = x.shape() == skip.shape()
        && gain.size() >= LEAST_WIDTH
        && (1..i64::from(i32::MAX) - 4 * THREADS).contains(&x.size())
        && epsilon >= 0.0;
    match applies && trust::allows(&KERNEL, settings, trial)? {
        true => launch(x, skip, gain),
        false => compose(x, skip, gain),
    }
}
