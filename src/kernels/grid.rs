//! Samples images at the points of a grid.

use super::{kernel, parameters, trust};
use crate::error::Result;
use crate::ir::{DType, shape};
use crate::mlx::{self, Array, Kernel, Launch, Setting, THREADS};

static KERNEL: Kernel = kernel!("grid_sample", ["grid_sample.h"], strided: false);

/// Each with its number of taps on an axis.
#[derive(Clone, Copy)]
pub enum Interpolation {
    Nearest = 1,
    Linear = 2,
    Cubic = 4,
}

/// What lies outside an image.
#[derive(Clone, Copy)]
pub enum Border {
    Zeros,
    Repeated,
    Reflected,
}

#[derive(Clone, Copy)]
pub struct Sampling {
    pub interpolation: Interpolation,
    pub border: Border,
    /// Whether -1 and 1 are the centres of the outermost pixels, or else their outer edges.
    pub corners: bool,
}

impl Sampling {
    /// The result has its channels where `x` has, on axis 1 or last. `compose` has them last in both.
    pub fn apply(
        self,
        x: &Array,
        channels: usize,
        grid: &Array,
        compose: fn(Self, &Array, &Array) -> Result<Array>,
    ) -> Result<Array> {
        let (last, axes) = (x.rank() - 1, x.rank() - 2);
        let settings = &[
            ("T", Setting::Type(x.dtype())),
            // The text does not name it. It tells the variants apart.
            ("GRID", Setting::Type(grid.dtype())),
            ("AXES", Setting::Int(axes as u16)),
            ("TAPS", Setting::Int(self.interpolation as u16)),
            ("BORDER", Setting::Int(self.border as u16)),
            ("CORNERS", Setting::Bool(self.corners)),
        ];
        let trial = || {
            let x = trust::sample(&[&[2], &[4, 5, 7][..axes], &[3]].concat(), x.dtype(), 0)?;
            let points = [&[2], &[29, 2, 2][..axes], &[axes as i64]].concat();
            let grid = trust::sample(&points, grid.dtype(), 1)?.mul(1.5)?;
            Ok(vec![(launch(&x, last, &grid, settings)?, compose(self, &x, &grid)?)])
        };
        let applies =
            (1..=3).contains(&axes) && [x, grid].iter().all(|it| it.dtype() != DType::F64 && !it.is_empty());
        match applies && trust::allows(&KERNEL, settings, trial)? {
            true => launch(x, channels, grid, settings)
                .inspect(|y| mlx::count_elements(y.size() * (self.interpolation as i64).pow(axes as u32))),
            false => compose(self, &x.move_axis(channels, last)?, grid)?.move_axis(last, channels),
        }
    }
}

fn launch(x: &Array, channels: usize, grid: &Array, settings: &[(&'static str, Setting)]) -> Result<Array> {
    let (count, mut result) = (x.shape()[channels], grid.shape()[..grid.rank() - 1].to_vec());
    let (points, image) = (shape::size(&result[1..])?, shape::splice(x.shape(), channels, &[]));
    result.insert(channels, count);
    let (planes, inner) = if channels == 1 { (count, 1) } else { (1, count) };
    let sizes =
        [vec![shape::size(&result)?, planes, points, inner], shape::with_rank(&image[1..], 3)].concat();
    let [y] = KERNEL.launch(&Launch {
        settings,
        inputs: &[("x", x), ("grid", grid), ("sizes", &parameters(DType::I32, &sizes)?)],
        outputs: &[("y", &result, x.dtype())],
        threadgroups: shape::ceil_div(sizes[0], THREADS),
    })?;
    Ok(y)
}
