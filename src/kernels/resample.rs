//! Each position along an axis becomes a weighted sum of a few others.

use super::{kernel, parameters, trust};
use crate::error::Result;
use crate::ir::DType::{F32, I32};
use crate::ir::shape;
use crate::mlx::{self, Array, Kernel, Launch, THREADS};

static KERNEL: Kernel = kernel!("resample", [], strided: false);

/// Up to here each tap is a gather of its own, and MLX fuses their weighted sum.
const MOST_SEPARATE_TAPS: i64 = 4;

/// `sources`, which are int32 and in range, and `weights` are `[positions, taps]`. Nothing is empty.
pub fn resample(x: &Array, axis: usize, sources: &Array, weights: &Array) -> Result<Array> {
    let trial = || {
        let (x, weights) = (trust::sample(&[3, 7, 11], F32, 0)?, trust::sample(&[5, 3], F32, 1)?);
        let sources = Array::vector(I32, (0..15i64).map(|at| at * at % 7))?.reshape(&[5, 3])?;
        Ok(vec![(launch(&x, 1, &sources, &weights)?, compose(&x, 1, &sources, &weights)?)])
    };
    match x.dtype() == F32 && trust::allows(&KERNEL, &[], trial)? {
        true => launch(x, axis, sources, weights),
        false => compose(x, axis, sources, weights),
    }
}

fn launch(x: &Array, axis: usize, sources: &Array, weights: &Array) -> Result<Array> {
    let [places, taps] = shape::dims(sources.shape(), "the taps")?;
    let result = shape::splice(x.shape(), axis, &[places]);
    let sizes = [shape::size(&result)?, x.shape()[axis], places, shape::size(&x.shape()[axis + 1..])?, taps];
    mlx::count_elements(sizes[0] * taps);
    let [y] = KERNEL.launch(&Launch {
        settings: &[],
        inputs: &[("x", x), ("sources", sources), ("weights", weights), ("sizes", &parameters(I32, &sizes)?)],
        outputs: &[("y", &result, F32)],
        threadgroups: shape::ceil_div(sizes[0], THREADS),
    })?;
    Ok(y)
}

fn compose(x: &Array, axis: usize, sources: &Array, weights: &Array) -> Result<Array> {
    let taps = sources.shape()[1];
    if taps > MOST_SEPARATE_TAPS {
        let weights = weights.reshape(&shape::splice(&vec![1; x.rank()], axis, sources.shape()))?;
        return x.take(sources, axis)?.mul(weights)?.sum(&[axis + 1])?.split_axis(axis + 1, &[]);
    }
    let term =
        |tap| x.take(&sources.select(1, tap)?, axis)?.mul(weights.select(1, tap)?.along(axis, x.rank())?);
    (1..taps).try_fold(term(0)?, |sum, tap| sum.add(term(tap)?))
}
