//! Element types, and the sets of them that ops accept.

use std::fmt;

/// The element types that we can carry. Each has its number in ONNX's `TensorProto.DataType`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub enum DType {
    F32 = 1,
    U8 = 2,
    I8 = 3,
    U16 = 4,
    I16 = 5,
    I32 = 6,
    I64 = 7,
    Bool = 9,
    F16 = 10,
    F64 = 11,
    U32 = 12,
    U64 = 13,
    /// Only ever an intermediate of a Fourier transform.
    Complex64 = 14,
    BF16 = 16,
    U4 = 21,
    I4 = 22,
}

use DType::*;

impl DType {
    const OF_MODELS: [Self; 15] = [F32, F16, BF16, F64, I4, I8, I16, I32, I64, U4, U8, U16, U32, U64, Bool];

    pub fn from_onnx(code: i64) -> Option<Self> {
        Self::OF_MODELS.into_iter().find(|&dtype| dtype as i64 == code)
    }

    /// The type that holds such values once they are ours: 4-bit values are unpacked into bytes.
    pub fn storage(self) -> Self {
        match self {
            U4 => U8,
            I4 => I8,
            other => other,
        }
    }

    pub fn bits(self) -> u32 {
        match self {
            U4 | I4 => 4,
            Bool | U8 | I8 => 8,
            U16 | I16 | F16 | BF16 => 16,
            U32 | I32 | F32 => 32,
            U64 | I64 | F64 | Complex64 => 64,
        }
    }

    /// Bytes for each element, as stored.
    pub fn size(self) -> usize {
        self.storage().bits() as usize / 8
    }

    pub fn is_float(self) -> bool {
        matches!(self, F16 | BF16 | F32 | F64)
    }

    pub fn is_half(self) -> bool {
        matches!(self, F16 | BF16)
    }

    pub fn is_signed_integer(self) -> bool {
        matches!(self, I4 | I8 | I16 | I32 | I64)
    }

    pub fn is_unsigned_integer(self) -> bool {
        matches!(self, U4 | U8 | U16 | U32 | U64)
    }

    pub fn is_integer(self) -> bool {
        self.is_signed_integer() || self.is_unsigned_integer()
    }

    /// The type that sums and formulas on this one are computed in.
    pub fn widened(self) -> Self {
        if self.is_half() { F32 } else { self }
    }

    /// The least and greatest value, which for floats are the infinities.
    pub fn limits(self) -> (super::Number, super::Number) {
        use super::Number::{Float, Int};
        let bits = self.bits();
        match self {
            Bool => (Int(0), Int(1)),
            _ if self.is_signed_integer() => (Int(-(1 << (bits - 1))), Int((1 << (bits - 1)) - 1)),
            _ if self.is_unsigned_integer() => (Int(0), Int((1 << bits) - 1)),
            _ => (Float(f64::NEG_INFINITY), Float(f64::INFINITY)),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = match self {
            Bool => return f.write_str("bool"),
            BF16 => "bfloat",
            Complex64 => "complex",
            _ if self.is_float() => "float",
            _ if self.is_signed_integer() => "int",
            _ => "uint",
        };
        write!(f, "{kind}{}", self.bits())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Types(u32);

impl Types {
    pub const BOOL: Self = Self::of(&[Bool]);
    /// The floats that the GPU has. For ops that MLX computes with only float32's accuracy in float64.
    pub const GPU_FLOAT: Self = Self::of(&[F32, F16, BF16]);
    pub const FLOAT: Self = Self::GPU_FLOAT.or(Self::of(&[F64]));
    pub const INDEX: Self = Self::of(&[I32, I64]);
    pub const INTEGER: Self = Self::of(&[I8, I16, I32, I64, U8, U16, U32, U64]);
    pub const NIBBLE: Self = Self::of(&[I4, U4]);
    pub const NUMERIC: Self = Self::FLOAT.or(Self::INTEGER);
    pub const ANY: Self = Self::NUMERIC.or(Self::BOOL).or(Self::NIBBLE);

    pub const fn of(mut dtypes: &[DType]) -> Self {
        let mut set = 0;
        while let [first, rest @ ..] = dtypes {
            set |= 1 << *first as u32;
            dtypes = rest;
        }
        Self(set)
    }

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn contains(self, dtype: DType) -> bool {
        self.0 & (1 << dtype as u32) != 0
    }
}

impl fmt::Display for Types {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let members = DType::OF_MODELS.iter().filter(|&&dtype| self.contains(dtype));
        f.write_str(&members.map(DType::to_string).collect::<Vec<_>>().join(", "))
    }
}
