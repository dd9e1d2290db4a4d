//! Random numbers. The key is always explicit, since MLX's default one is shared with the user's own MLX.

use crate::error::Result;
use crate::ir::DType;
use crate::mlx::call::{build, ints, stream_for};
use crate::mlx::{Array, guard, sys};

impl Array {
    /// float32 in [0, 1), from this key of two uint32.
    pub fn draw_uniform(&self, shape: &[i64]) -> Result<Self> {
        guard::tensor(shape, DType::F32)?;
        let (dims, stream) = (ints(shape)?, stream_for([])?);
        let (low, high) = (Self::scalar(0, DType::F32)?, Self::scalar(1, DType::F32)?);
        build!(on stream, &[], mlx_random_uniform(low.raw(), high.raw(), dims.as_ptr(), dims.len(), sys::MLX_FLOAT32, self.raw()))
    }

    /// Standard normal float32, from this key of two uint32.
    pub fn draw_normal(&self, shape: &[i64]) -> Result<Self> {
        // MLX's own sampler has constants that seven digits round to -1 and 1, where this is infinite.
        const EDGE: f64 = 1.0 - 1.0 / (1 << 24) as f64;
        let centred = self.draw_uniform(shape)?.mul(2)?.sub(1)?.clamp(-EDGE, EDGE)?;
        build!([&centred] mlx_erfinv(centred.raw()))?.mul(std::f64::consts::SQRT_2)
    }
}
