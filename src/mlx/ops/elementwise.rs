//! Casts and elementwise operations.

use crate::error::{Error, Result};
use crate::ir::{DType, Number, shape};
use crate::mlx::Array;
use crate::mlx::call::{build, mlx_dtype, stream_for};

/// The other side of an operation: an array of the same type, or a number, which takes that type.
pub trait Operand {
    fn to_array(self, dtype: DType) -> Result<Array>;
}

impl Operand for &Array {
    fn to_array(self, dtype: DType) -> Result<Array> {
        match self.dtype() == dtype {
            true => Ok(self.clone()),
            // MLX would promote silently, in places to float32.
            false => Err(Error::Internal(format!("a {} operand met a {dtype} one", self.dtype()))),
        }
    }
}

impl Operand for Array {
    fn to_array(self, dtype: DType) -> Result<Array> {
        (&self).to_array(dtype)
    }
}

impl<T: Into<Number>> Operand for T {
    fn to_array(self, dtype: DType) -> Result<Array> {
        Array::scalar(self, dtype)
    }
}

macro_rules! unary {
    ($($name:ident $function:ident),* $(,)?) => {$(
        pub fn $name(&self) -> Result<Self> {
            Self::unreshaped([self], |[x]| build!([x] $function(x.raw())))
        }
    )*};
}

macro_rules! binary {
    ($($name:ident $function:ident),* $(,)?) => {$(
        pub fn $name(&self, other: impl Operand) -> Result<Self> {
            let other = other.to_array(self.dtype())?;
            shape::broadcast(self.shape(), other.shape())?;
            Self::unreshaped([self, &other], |[a, b]| build!([a, b] $function(a.raw(), b.raw())))
        }
    )*};
}

impl Array {
    unary! {
        abs mlx_abs, neg mlx_negative, sign mlx_sign, floor mlx_floor, ceil mlx_ceil,
        sqrt mlx_sqrt, rsqrt mlx_rsqrt, square mlx_square, reciprocal mlx_reciprocal,
        expm1 mlx_expm1, log mlx_log, log1p mlx_log1p, erf mlx_erf,
        sin mlx_sin, cos mlx_cos, tan mlx_tan, asin mlx_arcsin, acos mlx_arccos, atan mlx_arctan,
        sinh mlx_sinh, cosh mlx_cosh, tanh mlx_tanh, asinh mlx_arcsinh, acosh mlx_arccosh, atanh mlx_arctanh,
        not mlx_logical_not, bit_not mlx_bitwise_invert, is_nan mlx_isnan,
    }

    // `div` is for floats. Integer division can kill the process on a divisor of 0 or -1.
    binary! {
        add mlx_add, sub mlx_subtract, mul mlx_multiply, div mlx_divide, pow mlx_power,
        div_flooring mlx_floor_divide, fusable_remainder mlx_remainder, maximum mlx_maximum, minimum mlx_minimum,
        eq mlx_equal, ne mlx_not_equal, lt mlx_less, le mlx_less_equal, gt mlx_greater, ge mlx_greater_equal,
        and mlx_logical_and, or mlx_logical_or, bit_and mlx_bitwise_and, bit_or mlx_bitwise_or,
        bit_xor mlx_bitwise_xor, shift_left mlx_left_shift, shift_right mlx_right_shift,
    }

    /// For integers.
    pub fn div_truncating(&self, divisor: impl Operand) -> Result<Self> {
        let divisor = divisor.to_array(self.dtype())?;
        let floor = self.div_flooring(&divisor)?;
        match self.dtype().is_signed_integer() {
            true => floor.replace(&floor.lt(0)?.and(floor.mul(divisor)?.ne(self)?)?, floor.add(1)?),
            false => Ok(floor),
        }
    }

    /// It has the divisor's sign.
    pub fn remainder(&self, divisor: impl Operand) -> Result<Self> {
        let divisor = divisor.to_array(self.dtype())?;
        if !self.dtype().is_float() {
            return self.fusable_remainder(divisor);
        }
        // A fused kernel gets Metal's fast `fmod`, which can be off by a whole divisor. Packing is never fused.
        let dims = shape::broadcast(self.shape(), divisor.shape())?;
        let packed = |it: &Self| it.broadcast_to(&dims)?.contiguous();
        packed(self)?.fusable_remainder(packed(&divisor)?)?.contiguous()
    }

    // In float64, MLX's own exp and all that is built on it have only float32's accuracy. Its pow is exact.
    pub fn exp(&self) -> Result<Self> {
        match self.dtype() {
            DType::F64 => Self::scalar(std::f64::consts::E, DType::F64)?.pow(self),
            _ => Self::unreshaped([self], |[x]| build!([x] mlx_exp(x.raw()))),
        }
    }

    pub fn sigmoid(&self) -> Result<Self> {
        match self.dtype() {
            DType::F64 => self.neg()?.exp()?.add(1)?.reciprocal(),
            _ => Self::unreshaped([self], |[x]| build!([x] mlx_sigmoid(x.raw()))),
        }
    }

    /// Halves go to even.
    pub fn round(&self) -> Result<Self> {
        Self::unreshaped([self], |[x]| build!([x] mlx_round(x.raw(), 0)))
    }

    pub fn clamp(&self, low: impl Operand, high: impl Operand) -> Result<Self> {
        self.maximum(low)?.minimum(high)
    }

    /// `self` where `keep` is true, and `other` elsewhere.
    pub fn or_else(&self, keep: &Self, other: impl Operand) -> Result<Self> {
        let other = other.to_array(self.dtype())?;
        shape::broadcast(&shape::broadcast(keep.shape(), self.shape())?, other.shape())?;
        Self::unreshaped(
            [self, &other, keep],
            |[a, b, keep]| build!([keep, a, b] mlx_where(keep.raw(), a.raw(), b.raw())),
        )
    }

    /// `other` where `replace` is true, and `self` elsewhere.
    pub fn replace(&self, replace: &Self, other: impl Operand) -> Result<Self> {
        other.to_array(self.dtype())?.or_else(replace, self)
    }

    pub fn cast(&self, dtype: DType) -> Result<Self> {
        if self.dtype() == dtype.storage() {
            return Ok(self.clone());
        }
        let (stream, to) = (stream_for([self.dtype(), dtype])?, mlx_dtype(dtype));
        Self::unreshaped([self], |[x]| build!(on stream, &[x], mlx_astype(x.raw(), to)))
    }

    /// Half precision as float32; any other type as it is.
    pub fn widen(&self) -> Result<Self> {
        self.cast(self.dtype().widened())
    }

    /// Computes `formula` in float32 if the array is in half precision, and rounds once at the end.
    pub fn widened(&self, formula: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        formula(&self.widen()?)?.cast(self.dtype())
    }

    /// The same bytes as another type. A different width changes the last dimension.
    pub fn bit_cast(&self, dtype: DType) -> Result<Self> {
        let (stream, to) = (stream_for([self.dtype(), dtype])?, mlx_dtype(dtype));
        let view = |x: &Self| build!(on stream, &[x], mlx_view(x.raw(), to));
        // An axis of length 1 can have any stride, which MLX keeps when it cuts the elements into smaller ones.
        match self.shape() {
            [leading @ .., 1] if dtype.size() < self.dtype().size() && !self.is_empty() => {
                let parts = (self.dtype().size() / dtype.size()) as i64;
                view(&self.strided(&[self.size()], &[1])?)?.reshape(&[leading, &[parts]].concat())
            }
            _ => view(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mlx::{self, Device};

    #[test]
    fn narrower_elements_of_a_last_axis_with_an_odd_stride() {
        let high_words = mlx::run(Device::Cpu, || {
            let column =
                Array::vector(DType::I64, [1i64 << 32, 2 << 32, 3 << 32])?.strided(&[3, 1], &[1, 2])?;
            column.bit_cast(DType::I32)?.select(1, 1)?.to_host()
        });
        assert_eq!(high_words.unwrap().ints(), [1, 2, 3]);
    }
}
