//! One of MLX's primitives in a lazy graph, and its rule for gradients.

use std::ffi::{CStr, c_char, c_int, c_void};

use crate::error::{Result, ensure};
use crate::mlx::Array;
use crate::mlx::call::{ArrayList, check, ints};

unsafe extern "C" {
    fn ort_mlx_array_id(array: *const c_void) -> usize;
    fn ort_mlx_maker_of(
        array: *const c_void,
        name: *mut *const c_char,
        inputs: *mut c_void,
        outputs: *mut c_void,
    ) -> *mut c_void;
    fn ort_mlx_maker_gradients(
        maker: *const c_void,
        inputs: *const c_void,
        outputs: *const c_void,
        wanted: *const c_int,
        count: usize,
        slopes: *mut c_void,
    ) -> c_int;
    fn ort_mlx_maker_repeat(maker: *const c_void, inputs: *const c_void, outputs: *mut c_void) -> c_int;
    fn ort_mlx_maker_free(maker: *mut c_void);
}

/// No gradient passes them.
const FLAT: [&str; 5] = ["Ceil", "Floor", "Round", "Sign", "StopGradient"];
/// Their derivative can be infinite where a `Select` discards the result, and 0 times that would be NaN.
const STEEP: [&str; 9] = ["Cosh", "Divide", "Exp", "Expm1", "Log", "Log1p", "Power", "Rsqrt", "Sqrt"];

const VIEWS: [&str; 7] = ["Broadcast", "Depends", "ExpandDims", "Reshape", "Slice", "Squeeze", "Transpose"];

pub struct Maker {
    raw: *mut c_void,
    name: String,
}

/// Equal for all handles of one array, and unique while one lives.
pub fn id(array: &Array) -> usize {
    // SAFETY: the handle is live.
    unsafe { ort_mlx_array_id(array.raw().ctx) }
}

impl Maker {
    /// With its inputs and outputs. `None` for a leaf.
    pub fn of(array: &Array) -> Result<Option<(Self, [Vec<Array>; 2])>> {
        let (mut name, [inputs, outputs]) = (std::ptr::null(), [(); 2].map(|()| ArrayList::new([])));
        // SAFETY: all three are live, and the name is a C string of the primitive that the result holds.
        let maker = unsafe {
            let raw = ort_mlx_maker_of(array.raw().ctx, &mut name, inputs.context()?, outputs.context()?);
            (!raw.is_null()).then(|| Self { raw, name: CStr::from_ptr(name).to_string_lossy().into() })
        };
        let Some(maker) = maker else { return Ok(None) };
        let (mut inputs, outputs) = (inputs.to_vec()?, outputs.to_vec()?);
        // The others only say when to compute it.
        if maker.name == "Depends" {
            inputs.truncate(outputs.len());
        }
        Ok(Some((maker, [inputs, outputs])))
    }

    pub fn is_flat(&self) -> bool {
        FLAT.contains(&&*self.name)
    }

    /// Its results take no memory of their own.
    pub fn only_views(&self) -> bool {
        VIEWS.contains(&&*self.name)
    }

    /// New arrays like `outputs`, made of other inputs.
    pub fn repeat(&self, inputs: &[Array], outputs: &[Array]) -> Result<Vec<Array>> {
        let [inputs, outputs] = [inputs, outputs].map(ArrayList::new);
        // SAFETY: the lists are live and ours alone, and have this primitive's shapes and types.
        check(unsafe { ort_mlx_maker_repeat(self.raw, inputs.context()?, outputs.context()?) })?;
        outputs.to_vec()
    }

    /// The gradients by the `wanted` inputs, from those by the outputs.
    pub fn gradients(
        &self,
        inputs: &[Array],
        outputs: &[Array],
        slopes: &[Array],
        wanted: &[usize],
    ) -> Result<Vec<Array>> {
        // Metal's exclusive scan of a view overwrites what it has yet to read.
        let packed = self.name.starts_with("Cum").then(|| slopes[0].contiguous()).transpose()?;
        let slopes = packed.as_ref().map_or(slopes, std::slice::from_ref);
        let by_mlx = || {
            let ([inputs, outputs, slopes], wanted) =
                ([inputs, outputs, slopes].map(ArrayList::new), ints(wanted)?);
            let [inputs, outputs, results] = [inputs.context()?, outputs.context()?, slopes.context()?];
            // SAFETY: the lists are live and ours alone, and belong to this primitive.
            check(unsafe {
                ort_mlx_maker_gradients(self.raw, inputs, outputs, wanted.as_ptr(), wanted.len(), results)
            })?;
            slopes.to_vec()
        };
        let results = match &*self.name {
            // MLX would sum half precision in half precision.
            "Broadcast" => vec![slopes[0].sum_to(inputs[0].shape())?],
            // A row without a visible key is NaN, and is replaced afterwards.
            "Softmax" => vec![by_mlx()?[0].replace(&outputs[0].is_nan()?.and(slopes[0].eq(0)?)?, 0)?],
            name if STEEP.contains(&name) => {
                let is_used = slopes[0].ne(0)?;
                by_mlx()?.iter().map(|it| it.or_else(&is_used, 0)).collect::<Result<_>>()?
            }
            _ => by_mlx()?,
        };
        let shapes = wanted.iter().map(|&at| inputs[at].shape());
        ensure!(results.iter().map(Array::shape).eq(shapes), "MLX's {} has none by that input", self.name);
        Ok(results)
    }
}

impl Drop for Maker {
    fn drop(&mut self) {
        // SAFETY: this is its only owner.
        unsafe { ort_mlx_maker_free(self.raw) };
    }
}

impl Array {
    /// Sums over the axes along which an array of that shape would be broadcast to this one's.
    pub(in crate::mlx) fn sum_to(&self, dims: &[i64]) -> Result<Self> {
        let padded = crate::ir::shape::with_rank(dims, self.rank());
        self.sum(&(0..self.rank()).filter(|&axis| padded[axis] == 1).collect::<Vec<_>>())?.reshape(dims)
    }
}
