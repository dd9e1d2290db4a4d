//! Layer norm and RMS norm over the last axis, and their gradients.

use crate::error::Result;
use crate::mlx::Array;
use crate::mlx::call::build;

impl Array {
    /// `weight` and `bias` are vectors of the last axis' length, in this array's type.
    pub fn layer_norm(&self, weight: Option<&Self>, bias: Option<&Self>, epsilon: f32) -> Result<Self> {
        if self.is_empty() {
            return Ok(self.clone());
        }
        let (gain, shift) = (Self::raw_or_unset(weight), Self::raw_or_unset(bias));
        let norm = Norm { is_centred: true, has_weight: weight.is_some(), epsilon };
        self.by_rows(|x| {
            norm.attach(
                build!([x] mlx_fast_layer_norm(x.raw(), gain, shift, epsilon))?,
                [Some(x), weight, bias],
            )
        })
    }

    /// As `layer_norm`, without subtracting the mean.
    pub fn rms_norm(&self, weight: Option<&Self>, epsilon: f32) -> Result<Self> {
        if self.is_empty() {
            return Ok(self.clone());
        }
        let (gain, norm) =
            (Self::raw_or_unset(weight), Norm { is_centred: false, has_weight: weight.is_some(), epsilon });
        self.by_rows(|x| {
            norm.attach(build!([x] mlx_fast_rms_norm(x.raw(), gain, epsilon))?, [Some(x), weight, None])
        })
    }
}

#[derive(Clone, Copy)]
struct Norm {
    is_centred: bool,
    has_weight: bool,
    epsilon: f32,
}

impl Norm {
    /// MLX's kernel for a layer norm's gradient is wrong on CUDA for some rows, and no test could see Metal's.
    fn attach(self, result: Array, inputs: [Option<&Array>; 3]) -> Result<Array> {
        if !crate::mlx::gradient::is_recording() {
            return Ok(result);
        }
        let inputs: Vec<_> = inputs.into_iter().flatten().collect();
        result.with_gradient(&inputs, move |inputs, _, slope| self.gradients(inputs, &slope.widen()?))
    }

    fn gradients(self, inputs: &[Array], slope: &Array) -> Result<Vec<Array>> {
        let last = &[slope.rank() - 1];
        let centred = |it: Array| if self.is_centred { it.sub(it.mean(last)?) } else { Ok(it) };
        let x = centred(inputs[0].widen()?)?;
        let scale = x.square()?.mean(last)?.add(f64::from(self.epsilon))?.rsqrt()?;
        let normal = x.mul(&scale)?;
        let by_normal = if self.has_weight { slope.mul(inputs[1].widen()?)? } else { slope.clone() };
        let along = normal.mul(by_normal.mul(&normal)?.mean(last)?)?;
        let mut results = vec![centred(by_normal)?.sub(along)?.mul(scale)?];
        if self.has_weight {
            results.push(slope.mul(normal)?.sum_to(inputs[1].shape())?);
        }
        if let Some(bias) = inputs.get(results.len()) {
            results.push(slope.sum_to(bias.shape())?);
        }
        Ok(results)
    }
}
