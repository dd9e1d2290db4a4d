//! Running sums. Where there are too few lanes to fill the GPU, the axis is cut into runs: one launch sums
//! each run, those sums are scanned, and a last launch scans each run. No threadgroup waits for another.

use super::{LANES, kernel, parameters, trust};
use crate::error::Result;
use crate::ir::{DType, shape};
use crate::mlx::{Array, Kernel, Launch, Setting, THREADS};

/// How one kernel divides the work.
struct Strategy {
    kernel: Kernel,
    threads_for_a_run: i64,
    /// With this many lanes, or with lanes this short, nothing is cut.
    enough_lanes: i64,
    longest_whole: i64,
    /// Runs are a multiple of this long.
    least_run: i64,
    /// The sizes of a first-use check, which reach every path.
    trial: [i64; 3],
}

static ROWS: Strategy = Strategy {
    kernel: kernel!("scan_rows", ["scan.h"], strided: false),
    threads_for_a_run: LANES,
    enough_lanes: 2048,
    longest_whole: 2048,
    least_run: 512,
    trial: [2, 2311, 1],
};
static COLUMNS: Strategy = Strategy {
    kernel: kernel!("scan_columns", ["scan.h"], strided: false),
    threads_for_a_run: 1,
    enough_lanes: 65536,
    longest_whole: 64,
    least_run: 32,
    trial: [2, 75, 3],
};

/// How many threads a cut axis should keep busy.
const BUSY_THREADS: i64 = 1 << 18;

pub fn cumulative_sum(x: &Array, axis: usize, reverse: bool, inclusive: bool) -> Result<Array> {
    // Unsigned sums wrap, where signed ones may not.
    let stored = match x.dtype() {
        DType::I32 => DType::U32,
        DType::I64 => DType::U64,
        other => other,
    };
    let dims = [shape::size(&x.shape()[..axis])?, x.shape()[axis], shape::size(&x.shape()[axis + 1..])?];
    let supported = matches!(stored, DType::F32 | DType::F16 | DType::BF16 | DType::U32 | DType::U64);
    if !supported || x.is_empty() || dims[1] == 1 {
        return x.cumulative_sum(axis, reverse, inclusive);
    }
    let strategy = if dims[2] == 1 && dims[1] > COLUMNS.longest_whole { &ROWS } else { &COLUMNS };
    let trial = || {
        let x = trust::sample(&strategy.trial, stored, 0)?;
        let both =
            |reverse| Ok((strategy.scan(&x, reverse, reverse)?, x.cumulative_sum(1, reverse, reverse)?));
        [false, true].into_iter().map(both).collect()
    };
    if !trust::allows(&strategy.kernel, &[("T", Setting::Type(stored))], trial)? {
        return x.cumulative_sum(axis, reverse, inclusive);
    }
    let same_bits = |it: Array, to: DType| if it.dtype() == to { Ok(it) } else { it.bit_cast(to) };
    same_bits(strategy.scan(&same_bits(x.reshape(&dims)?, stored)?, reverse, inclusive)?, x.dtype())?
        .reshape(x.shape())
}

impl Strategy {
    /// Along the middle axis of three.
    fn scan(&self, x: &Array, reverse: bool, inclusive: bool) -> Result<Array> {
        let [outer, length, inner] = shape::dims(x.shape(), "the input")?;
        let run = match outer * inner >= self.enough_lanes || length <= self.longest_whole {
            true => length,
            false => (shape::ceil_div(x.size() * self.threads_for_a_run, BUSY_THREADS * self.least_run)
                * self.least_run)
                .min(length),
        };
        let (runs, sum) = (shape::ceil_div(length, run), x.dtype().widened());
        let sizes =
            parameters(DType::I32, &[outer, length, inner, run, runs, reverse.into(), (!inclusive).into()])?;
        let launch = |totals: bool, before: &Array, dims: &[i64], result: DType| {
            let [y] = self.kernel.launch(&Launch {
                settings: &[
                    ("T", Setting::Type(x.dtype())),
                    ("A", Setting::Type(sum)),
                    ("R", Setting::Type(result)),
                    ("TOTALS", Setting::Bool(totals)),
                ],
                inputs: &[("x", x), ("before", before), ("sizes", &sizes)],
                outputs: &[("y", dims, result)],
                threadgroups: shape::ceil_div(outer * runs * inner * self.threads_for_a_run, THREADS),
            })?;
            Ok(y)
        };
        let mut before = parameters::<i64>(sum, &[])?;
        if runs > 1 {
            before = self.scan(&launch(true, &before, &[outer, runs, inner], sum)?, false, false)?;
        }
        launch(false, &before, x.shape(), x.dtype())
    }
}
