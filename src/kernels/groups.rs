//! The statistics of a group norm, channels last, in one pass over the image. MLX fuses what is done with them.

use super::{kernel, parameters, trust};
use crate::error::Result;
use crate::ir::{DType, shape};
use crate::mlx::{self, Array, Kernel, Launch, Setting, THREADS};

static CHANNELS: Kernel = kernel!("channel_moments", [], strided: false);
static GROUPS: Kernel = kernel!("group_moments", [], strided: false);

/// How many threads the first kernel should keep busy.
const BUSY_THREADS: i64 = 1 << 17;
/// A longer run's squares would lose digits if its first value lay far from the others.
const RUNS: (i64, i64) = (16, 128);

/// For each image and channel, its group's mean and one over its deviation. They are widened, and broadcast.
pub fn group_statistics(x: &Array, groups: i64, epsilon: f64) -> Result<[Array; 2]> {
    // The text does not name it. It tells the variants apart.
    let settings = &[("T", Setting::Type(x.dtype()))];
    let trial = || {
        let x = trust::sample(&[2, 411, 18], x.dtype(), 0)?.abs()?;
        Ok(launch(&x, 3, 0.25, settings)?.into_iter().zip(compose(&x, 3, 0.25)?).collect())
    };
    match x.dtype() != DType::F64 && !x.is_empty() && trust::allows(&CHANNELS, settings, trial)? {
        true => launch(x, groups, epsilon, settings),
        false => compose(x, groups, epsilon),
    }
}

/// Images, pixels and channels, and the shape of a result.
fn sizes_of(x: &Array) -> Result<([i64; 3], Vec<i64>)> {
    let (dims, last) = (x.shape(), x.rank() - 1);
    let result = [&dims[..1], &vec![1; last - 1], &dims[last..]].concat();
    Ok(([dims[0], shape::size(&dims[1..last])?, dims[last]], result))
}

fn launch(x: &Array, groups: i64, epsilon: f64, settings: &[(&'static str, Setting)]) -> Result<[Array; 2]> {
    let ([images, pixels, channels], result) = sizes_of(x)?;
    let run = (x.size() / BUSY_THREADS).clamp(RUNS.0, RUNS.1);
    let runs = shape::ceil_div(pixels, run);
    let sizes = parameters(DType::I32, &[images, pixels, channels, run, runs, channels / groups])?;
    let parts = [images, runs, channels];
    mlx::count_elements(2 * x.size());
    let [means, spreads] = CHANNELS.launch(&Launch {
        settings,
        inputs: &[("x", x), ("sizes", &sizes)],
        outputs: &[("means", &parts, DType::F32), ("spreads", &parts, DType::F32)],
        threadgroups: shape::ceil_div(images * runs * channels, THREADS),
    })?;
    let epsilon = parameters(DType::F32, &[epsilon])?;
    GROUPS.launch(&Launch {
        settings: &[],
        inputs: &[("means", &means), ("spreads", &spreads), ("sizes", &sizes), ("epsilon", &epsilon)],
        outputs: &[("mean", &result, DType::F32), ("inverse", &result, DType::F32)],
        threadgroups: images * groups,
    })
}

fn compose(x: &Array, groups: i64, epsilon: f64) -> Result<[Array; 2]> {
    let ([images, pixels, channels], result) = sizes_of(x)?;
    let width = channels / groups.max(1);
    let grouped = x.widen()?.reshape(&[images, pixels, groups, width])?;
    // A long sum far from 0 drifts, so the mean of what is left corrects it.
    let rough = grouped.mean(&[1, 3])?;
    let mean = rough.add(grouped.sub(&rough)?.mean(&[1, 3])?)?;
    let inverse = grouped.sub(&mean)?.square()?.mean(&[1, 3])?.add(epsilon)?.rsqrt()?;
    let by_channel = |it: Array| it.broadcast_to(&[images, 1, groups, width])?.reshape(&result);
    Ok([by_channel(mean)?, by_channel(inverse)?])
}
