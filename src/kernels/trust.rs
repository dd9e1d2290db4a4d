//! No Apple compiler has seen our kernels. So each variant is compared with its composed form on a small
//! input before its first use, and is replaced by that form if it fails.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::error::{Result, ensure};
use crate::ir::{DType, Number, Tensor};
use crate::mlx::{self, Array, Kernel, Setting};

type Variant = (&'static str, Vec<Setting>);

thread_local! {
    static VERDICTS: RefCell<HashMap<Variant, bool>> = RefCell::default();
    static WARNINGS: RefCell<Vec<String>> = RefCell::default();
}

/// The failures on this thread since the last look.
pub fn take_warnings() -> Vec<String> {
    WARNINGS.take()
}

/// Whether to launch the kernel. `trial` returns pairs of its results and the composed form's.
pub fn allows(
    kernel: &Kernel,
    settings: &[(&str, Setting)],
    trial: impl FnOnce() -> Result<Vec<(Array, Array)>>,
) -> Result<bool> {
    // A kernel has no gradient, and its composed form has.
    if !mlx::acts_as_gpu()? || mlx::gradient::is_recording() {
        return Ok(false);
    }
    let variant = (kernel.name, settings.iter().map(|it| it.1).collect());
    if let Some(verdict) = VERDICTS.with_borrow(|verdicts| verdicts.get(&variant).copied()) {
        return Ok(verdict);
    }
    // Its launches are no part of the graph.
    let (verdict, _) =
        mlx::tallied(|| trial()?.iter().try_for_each(|(got, want)| agree(&got.to_host()?, &want.to_host()?)));
    if let Err(cause) = &verdict {
        let warning = format!(
            "the kernel {} with {settings:?} failed its first-use check, so a slower form runs; please report this: {cause}",
            kernel.name
        );
        WARNINGS.with_borrow_mut(|warnings| warnings.push(warning));
    }
    VERDICTS.with_borrow_mut(|verdicts| verdicts.insert(variant, verdict.is_ok()));
    Ok(verdict.is_ok())
}

fn agree(got: &Tensor, want: &Tensor) -> Result<()> {
    // Wide enough for a composed form whose products are rounded to TF32.
    let share = match want.dtype() {
        DType::BF16 => 2e-2,
        DType::F16 | DType::F32 => 4e-3,
        _ => 0.0,
    };
    let limit = share * want.numbers().map(|it| it.float().abs()).fold(0.0, f64::max);
    for (index, (got, want)) in got.numbers().zip(want.numbers()).enumerate() {
        let close = got == want || (share > 0.0 && (got.float() - want.float()).abs() <= limit);
        ensure!(close, "element {index} is {}, expected {}", got.float(), want.float());
    }
    Ok(())
}

/// Irregular values: from -1 to 1, over an integer's whole range, or mostly true.
pub fn sample(dims: &[i64], dtype: DType, seed: u64) -> Result<Array> {
    let element = |index: usize| {
        let step = (index as u64 + (seed << 20)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let bits = (step ^ step >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) as i64;
        Ok(match dtype {
            DType::Bool => Number::from(bits > i64::MIN / 2),
            _ if dtype.is_float() => (bits as f64 / i64::MAX as f64).into(),
            _ => bits.into(),
        })
    };
    Array::upload(&Tensor::generate(dtype, dims, element)?)
}
