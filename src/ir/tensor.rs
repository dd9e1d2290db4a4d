//! Tensors in host memory, with the few operations that shape arithmetic needs.

use std::sync::Arc;

use half::{bf16, f16};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::DType;
use super::shape::{self, Span};
use crate::error::{Result, bail, ensure};

/// The most elements that a tensor may have to be kept and computed on the host by choice.
pub const SMALL_TENSOR: i64 = 1024;
/// The most elements that are computed on the host when an op needs them there.
const LARGEST_COMPUTED: i64 = 1 << 26;

/// One element of any type.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd)]
pub enum Number {
    Int(i128),
    Float(f64),
}

impl Number {
    pub fn int(self) -> i128 {
        match self {
            Self::Int(value) => value,
            Self::Float(value) => value as i128,
        }
    }

    pub fn float(self) -> f64 {
        match self {
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    pub fn is_true(self) -> bool {
        self.float() != 0.0
    }

    /// Appends the value converted as ONNX's `Cast` does: integers wrap and floats truncate.
    fn write(self, dtype: DType, bytes: &mut Vec<u8>) {
        match (dtype, self) {
            (DType::Bool, _) => bytes.push(self.is_true().into()),
            (DType::F16, _) => bytes.extend(f16::from_f64(self.float()).to_le_bytes()),
            (DType::BF16, _) => bytes.extend(bf16::from_f64(self.float()).to_le_bytes()),
            (DType::F32, Self::Int(value)) => bytes.extend((value as f32).to_le_bytes()),
            (DType::F32, Self::Float(value)) => bytes.extend((value as f32).to_le_bytes()),
            (DType::F64, _) => bytes.extend(self.float().to_le_bytes()),
            _ => bytes.extend(&self.int().to_le_bytes()[..dtype.size()]),
        }
    }

    fn read(dtype: DType, bytes: &[u8]) -> Self {
        let mut word = [0; 8];
        word[..bytes.len()].copy_from_slice(bytes);
        let (bits, unused) = (u64::from_le_bytes(word), 64 - 8 * bytes.len());
        match dtype {
            DType::F16 => Self::Float(f16::from_bits(bits as u16).into()),
            DType::BF16 => Self::Float(bf16::from_bits(bits as u16).into()),
            DType::F32 => Self::Float(f32::from_bits(bits as u32).into()),
            DType::F64 => Self::Float(f64::from_bits(bits)),
            _ if dtype.is_signed_integer() => Self::Int(((bits << unused) as i64 >> unused).into()),
            _ => Self::Int(bits.into()),
        }
    }
}

impl From<i64> for Number {
    fn from(value: i64) -> Self {
        Self::Int(value.into())
    }
}

impl From<f64> for Number {
    fn from(value: f64) -> Self {
        Self::Float(value)
    }
}

impl From<bool> for Number {
    fn from(value: bool) -> Self {
        Self::Int(value.into())
    }
}

/// Row-major elements. The number of bytes always matches the shape and type.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Tensor<Bytes = Arc<[u8]>> {
    dtype: DType,
    shape: Vec<i64>,
    bytes: Bytes,
}

/// A tensor in someone else's memory.
pub type TensorView<'a> = Tensor<std::borrow::Cow<'a, [u8]>>;

impl<Bytes: AsRef<[u8]>> Tensor<Bytes> {
    pub fn new(dtype: DType, shape: Vec<i64>, bytes: Bytes) -> Result<Self> {
        let (wanted, found) = (shape::size(&shape)? as usize * dtype.size(), bytes.as_ref().len());
        ensure!(wanted == found, "a {dtype} tensor of shape {shape:?} has {found} bytes, expected {wanted}");
        Ok(Self { dtype: dtype.storage(), shape, bytes })
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &[i64] {
        &self.shape
    }

    pub fn bytes(&self) -> &[u8] {
        self.bytes.as_ref()
    }

    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    pub fn size(&self) -> i64 {
        (self.bytes().len() / self.dtype.size()) as i64
    }

    pub fn get(&self, index: usize) -> Number {
        Number::read(self.dtype, &self.bytes()[index * self.dtype.size()..][..self.dtype.size()])
    }

    pub fn numbers(&self) -> impl Iterator<Item = Number> {
        self.bytes().chunks_exact(self.dtype.size()).map(|bytes| Number::read(self.dtype, bytes))
    }

    pub fn ints(&self) -> Vec<i64> {
        self.numbers().map(|it| it.int().clamp(i64::MIN.into(), i64::MAX.into()) as i64).collect()
    }

    /// The least and greatest element of an integer tensor. It runs on every run's token ids.
    pub fn extremes(&self) -> Option<(i128, i128)> {
        fn of<T: Ord + Copy + Into<i128>>(values: impl Iterator<Item = T>) -> Option<(i128, i128)> {
            let widest = values.map(|value| (value, value)).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
            widest.map(|(least, greatest)| (least.into(), greatest.into()))
        }
        match self.dtype {
            DType::I64 => of(self.bytes().as_chunks().0.iter().copied().map(i64::from_le_bytes)),
            DType::I32 => of(self.bytes().as_chunks().0.iter().copied().map(i32::from_le_bytes)),
            _ => of(self.numbers().map(Number::int)),
        }
    }

    pub fn floats(&self) -> Vec<f64> {
        self.numbers().map(Number::float).collect()
    }

    /// The only element.
    pub fn item(&self) -> Result<Number> {
        match self.size() {
            1 => Ok(self.get(0)),
            _ => bail!("a tensor of shape {:?} was given where one value is expected", self.shape),
        }
    }

    pub fn to_shared(&self) -> Tensor {
        Tensor { dtype: self.dtype, shape: self.shape.clone(), bytes: self.bytes().into() }
    }
}

impl Tensor {
    pub fn scalar(dtype: DType, value: impl Into<Number>) -> Self {
        Self::vector(dtype, [value]).with_shape(Vec::new())
    }

    pub fn vector(dtype: DType, values: impl IntoIterator<Item = impl Into<Number>>) -> Self {
        let (dtype, mut bytes) = (dtype.storage(), Vec::new());
        values.into_iter().for_each(|value| value.into().write(dtype, &mut bytes));
        Self { dtype, shape: vec![(bytes.len() / dtype.size()) as i64], bytes: bytes.into() }
    }

    /// A tensor whose element at each flat index is `element(index)`.
    pub fn generate(
        dtype: DType,
        shape: &[i64],
        element: impl FnMut(usize) -> Result<Number>,
    ) -> Result<Self> {
        let values: Vec<_> = (0..computable_size(shape)?).map(element).collect::<Result<_>>()?;
        Ok(Self::vector(dtype, values).with_shape(shape.to_vec()))
    }

    fn with_shape(self, shape: Vec<i64>) -> Self {
        Self { shape, ..self }
    }

    pub fn reshape(&self, shape: &[i64]) -> Result<Self> {
        Self::new(self.dtype, shape.to_vec(), self.bytes.clone())
    }

    /// The elements at `offset` plus each index times its stride.
    fn strided(&self, shape: &[i64], strides: &[i64], offset: i64) -> Result<Self> {
        Self::generate(self.dtype, shape, |index| {
            let (mut rest, mut source) = (index as i64, offset);
            for (dim, stride) in shape.iter().zip(strides).rev() {
                source += rest % dim * stride;
                rest /= dim;
            }
            Ok(self.get(source as usize))
        })
    }

    /// `target` must be a shape that this tensor broadcasts to.
    pub fn broadcast_to(&self, target: &[i64]) -> Result<Self> {
        if self.shape == target {
            return Ok(self.clone());
        }
        let own = shape::with_rank(&self.shape, target.len());
        let stride = |(&dim, stride)| if dim == 1 { 0 } else { stride };
        self.strided(target, &own.iter().zip(shape::strides(&own)).map(stride).collect::<Vec<_>>(), 0)
    }

    pub fn transpose(&self, order: &[usize]) -> Result<Self> {
        if order.is_sorted() {
            return Ok(self.clone());
        }
        let pick = |of: &[i64]| order.iter().map(|&axis| of[axis]).collect::<Vec<_>>();
        self.strided(&pick(&self.shape), &pick(&shape::strides(&self.shape)), 0)
    }

    pub fn slice(&self, spans: &[Span]) -> Result<Self> {
        let own = shape::strides(&self.shape);
        let counts: Vec<_> = spans.iter().map(|span| span.count).collect();
        let strides: Vec<_> = spans.iter().zip(&own).map(|(span, stride)| span.step * stride).collect();
        self.strided(
            &counts,
            &strides,
            spans.iter().zip(&own).map(|(span, stride)| span.start * stride).sum(),
        )
    }

    /// `indices` must be in range; negative ones count from the end.
    pub fn take(&self, indices: &Self, axis: usize) -> Result<Self> {
        let (rows, length) = (indices.ints(), self.shape[axis]);
        let inner = shape::size(&self.shape[axis + 1..])? as usize;
        Self::generate(self.dtype, &shape::splice(&self.shape, axis, &indices.shape), |index| {
            let (outer, row) = (index / inner / rows.len(), rows[index / inner % rows.len()]);
            Ok(self.get((outer * length as usize + row.rem_euclid(length) as usize) * inner + index % inner))
        })
    }

    /// `shape` is that of the result, which the caller has checked against the parts.
    pub fn concat(parts: &[&Self], axis: usize, shape: &[i64]) -> Result<Self> {
        let rows = if computable_size(shape)? == 0 { 0 } else { shape::size(&shape[..axis])? as usize };
        let mut bytes = Vec::new();
        for row in 0..rows {
            for part in parts {
                let width = part.bytes.len() / rows;
                bytes.extend(&part.bytes[row * width..][..width]);
            }
        }
        Self::new(parts[0].dtype, shape.to_vec(), bytes.into())
    }
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        (self.dtype, &self.shape, &self.bytes).serialize(to)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (dtype, shape, bytes) = Deserialize::deserialize(from)?;
        Self::new(dtype, shape, bytes).map_err(serde::de::Error::custom)
    }
}

fn computable_size(shape: &[i64]) -> Result<usize> {
    let size = shape::size(shape)?;
    ensure!(size <= LARGEST_COMPUTED, "shape {shape:?} is too large for a value that the host must compute");
    Ok(size as usize)
}

/// Two to a byte, as ONNX stores them.
pub fn pack_nibbles(nibbles: &[u8]) -> Vec<u8> {
    nibbles.chunks(2).map(|pair| pair[0] & 15 | pair.get(1).map_or(0, |high| high << 4)).collect()
}
