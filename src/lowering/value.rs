//! What flows between steps at run time.

use std::borrow::Cow;
use std::sync::Arc;

use super::{CallerCache, Sequence};
use crate::error::{Error, Result};
use crate::ir::shape::Span;
use crate::ir::{DType, Tensor};
use crate::mlx::Array;

#[derive(Clone)]
pub enum Value {
    /// Known without any device work.
    Host(Tensor),
    /// A small constant, kept on both sides.
    Both(Tensor, Array),
    Device(Array),
    /// A tensor `[N, C, spatial...]` held as `[N, spatial..., C]`, the layout of MLX's convolutions.
    ChannelsLast(Array),
    Sequence(Sequence),
    /// Only its shape and `Context::extend_cache` can be asked for.
    Caller(Arc<CallerCache>),
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Device(array)
    }
}

impl From<Tensor> for Value {
    fn from(tensor: Tensor) -> Self {
        Self::Host(tensor)
    }
}

impl From<Vec<Value>> for Value {
    fn from(items: Vec<Value>) -> Self {
        Self::Sequence(items.into())
    }
}

impl Value {
    /// `None` for a sequence.
    pub fn dtype(&self) -> Option<DType> {
        match self {
            Self::Host(tensor) | Self::Both(tensor, _) => Some(tensor.dtype()),
            Self::Device(array) | Self::ChannelsLast(array) => Some(array.dtype()),
            Self::Caller(cache) => Some(cache.dtype),
            Self::Sequence(_) => None,
        }
    }

    /// As the model sees it. A sequence has its length as its one dimension.
    pub fn shape(&self) -> Cow<'_, [i64]> {
        match self {
            Self::Host(tensor) | Self::Both(tensor, _) => tensor.shape().into(),
            Self::Device(array) => array.shape().into(),
            Self::Caller(cache) => cache.shape[..].into(),
            Self::ChannelsLast(array) => {
                let mut shape = array.shape().to_vec();
                shape[1..].rotate_right(1);
                shape.into()
            }
            Self::Sequence(items) => vec![items.len() as i64].into(),
        }
    }

    pub fn host(&self) -> Option<&Tensor> {
        match self {
            Self::Host(tensor) | Self::Both(tensor, _) => Some(tensor),
            _ => None,
        }
    }

    /// A tensor's array, in whatever layout it has.
    pub fn on_device(&self) -> Option<&Array> {
        match self {
            Self::Device(array) | Self::ChannelsLast(array) => Some(array),
            _ => None,
        }
    }

    pub fn device_bytes(&self) -> usize {
        match self {
            Self::Device(array) | Self::ChannelsLast(array) => array.byte_size(),
            Self::Sequence(items) => items.device_bytes(),
            Self::Host(_) | Self::Both(..) | Self::Caller(_) => 0,
        }
    }

    pub fn items(&self) -> Result<&Sequence> {
        match self {
            Self::Sequence(items) => Ok(items),
            _ => Err(Error::Internal("a tensor was used as a sequence".into())),
        }
    }

    pub fn to_array(&self) -> Result<Array> {
        match self {
            Self::Host(tensor) => Array::from_host(tensor),
            Self::Both(_, array) | Self::Device(array) => Ok(array.clone()),
            Self::ChannelsLast(array) => array.move_axis(array.rank() - 1, 1),
            Self::Sequence(_) | Self::Caller(_) => {
                Err(Error::Internal("a sequence or a cache was used as a tensor".into()))
            }
        }
    }

    /// A tensor's elements in another type, and a channels-last one still so.
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        match self.host() {
            _ if self.dtype() == Some(dtype) => Ok(self.clone()),
            Some(tensor) => Ok(Tensor::generate(dtype, tensor.shape(), |at| Ok(tensor.get(at)))?.into()),
            None => self.in_own_layout(&mut [(); 2], |array, _| array.cast(dtype)),
        }
    }

    /// In the layout of `ChannelsLast`, after broadcasting to `rank` axes, which must be at least 2.
    pub fn to_channels_last(&self, rank: usize) -> Result<Array> {
        match self {
            Self::ChannelsLast(array) if array.rank() == rank => Ok(array.clone()),
            _ => self.to_array()?.with_rank(rank)?.move_axis(1, rank - 1),
        }
    }

    /// Applies `work` to the array as it is laid out, with `per_axis` put in the same order.
    pub fn in_own_layout<T>(
        &self,
        per_axis: &mut [T],
        work: impl FnOnce(&Array, &[T]) -> Result<Array>,
    ) -> Result<Self> {
        match self {
            Self::ChannelsLast(array) => {
                per_axis[1..].rotate_left(1);
                work(array, per_axis).map(Self::ChannelsLast)
            }
            _ => work(&self.to_array()?, per_axis).map(Self::Device),
        }
    }

    /// A host value stays on the host.
    pub fn reshape(&self, shape: &[i64]) -> Result<Self> {
        match self.host() {
            Some(tensor) => {
                let fits = crate::mlx::guard::shape(shape)? == tensor.size();
                crate::error::ensure!(fits, "shape {:?} cannot be reshaped to {shape:?}", tensor.shape());
                Ok(tensor.reshape(shape)?.into())
            }
            None => Ok(self.to_array()?.reshape(shape)?.into()),
        }
    }

    /// A host value stays on the host, and a channels-last one stays so.
    pub fn slice(&self, spans: &[Span]) -> Result<Self> {
        match self.host() {
            Some(tensor) => Ok(tensor.slice(spans)?.into()),
            None => self.in_own_layout(&mut spans.to_vec(), Array::slice),
        }
    }
}
