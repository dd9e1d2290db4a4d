//! One step of AdamW on float32 vectors that stay on the device.

use serde::Deserialize;

use crate::error::Result;
use crate::ir::{DType, Tensor};
use crate::mlx::{self, Array};
use crate::requests::loading::Model;
use crate::requests::objects::{self, Named};

const DECAYS: [f64; 2] = [0.9, 0.999];
const EPSILON: f64 = 1e-8;

#[derive(Deserialize)]
pub struct AdamW {
    /// It says where to compute.
    model: Named<Model>,
    /// The weights, and the means of the gradients and of their squares.
    state: [Named<Array>; 3],
    #[serde(deserialize_with = "objects::array")]
    gradient: Array,
    /// Multiplies the gradient first.
    scale: f64,
    /// The gradient's length is then cut to this, unless it is 0.
    longest: f64,
    rate: f64,
    weight_decay: f64,
    /// From 1.
    step: i32,
}

impl AdamW {
    /// Returns the new state, and the gradient's length before it was cut.
    pub fn apply(&self) -> Result<([Array; 3], f64)> {
        let number = |value: f64| Array::from_host(&Tensor::scalar(DType::F32, value));
        mlx::run(self.model.0.partition()?.settings().device, || {
            let [weights, mean, square] = self.state.each_ref().map(|it| &*it.0);
            let mut gradient = self.gradient.mul(number(self.scale)?)?;
            let length = gradient.square()?.sum(&[0])?.sqrt()?;
            if self.longest > 0.0 {
                gradient = gradient.div(length.div(self.longest)?.maximum(1)?)?;
            }
            let mean = mean.mul(DECAYS[0])?.add(gradient.mul(1.0 - DECAYS[0])?)?;
            let square = square.mul(DECAYS[1])?.add(gradient.square()?.mul(1.0 - DECAYS[1])?)?;
            let [first, second] = DECAYS.map(|it| 1.0 - it.powi(self.step));
            let direction = mean.div(square.div(number(second)?)?.sqrt()?.add(EPSILON)?)?;
            let kept = weights.mul(number(1.0 - self.rate * self.weight_decay)?)?;
            let state = [kept.sub(direction.mul(number(self.rate / first)?)?)?, mean, square];
            mlx::evaluate(state.iter().chain([&length]))?;
            Ok((state, length.to_host()?.item()?.float()))
        })
    }
}
