//! The launches of the kernels in `kernels/metal/`, each beside a form composed of MLX's operations.

mod attention;
mod blockwise;
mod bytes;
mod causal_conv;
mod grid;
mod groups;
mod heads;
mod linear_attention;
mod recurrence;
mod resample;
mod residual;
mod rotation;
mod scan;
mod trust;

pub use attention::AttentionGradient;
pub use blockwise::{BLOCK, dequantize, quantize};
pub use bytes::{Factor as ByteFactor, byte_product, fit_to_bytes};
pub use causal_conv::CausalConv;
pub use grid::{Border, Interpolation, Sampling};
pub use groups::group_statistics;
pub use heads::{NewTokens, Tables};
pub use linear_attention::LinearAttention;
pub use recurrence::{Cell, GateFunction, Recurrence};
pub use resample::resample;
pub use residual::Residual;
pub use rotation::{Rotation, TURN};
pub use scan::cumulative_sum;
pub use trust::take_warnings;

use std::cell::RefCell;
use std::num::NonZeroUsize;

use lru::LruCache;

use crate::error::Result;
use crate::ir::{DType, Tensor};
use crate::mlx::Array;

const LANES: i64 = 32;

macro_rules! kernel {
    ($name:literal, [$($header:literal),*], strided: $strided:literal) => {
        $crate::mlx::Kernel {
            name: $name,
            header: concat!(
                include_str!("../../kernels/metal/common.h"),
                $(include_str!(concat!("../../kernels/metal/", $header)),)*
            ),
            body: include_str!(concat!("../../kernels/metal/", $name, ".metal")),
            strided: $strided,
        }
    };
}

use kernel;

/// Numbers that a kernel reads at run time, padded here so that the device need not.
fn parameters<T: Into<crate::ir::Number> + Default + Copy>(dtype: DType, values: &[T]) -> Result<Array> {
    thread_local! {
        static RECENT: RefCell<LruCache<Tensor, Array>> = RefCell::new(LruCache::new(NonZeroUsize::new(64).unwrap()));
    }
    let numbers = Tensor::vector(dtype, (0..8).map(|at| values.get(at).copied().unwrap_or_default()));
    RECENT.with_borrow_mut(|recent| {
        recent.try_get_or_insert(numbers.clone(), || Array::upload(&numbers)?.to_resident()).cloned()
    })
}
