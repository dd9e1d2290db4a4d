//! Splits values into what a compiled graph takes or returns (arrays) and what it is specialised on.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::ir::{DType, Tensor};
use crate::lowering::{CallerCache, Value};
use crate::mlx::Array;

/// All of a value but its device data.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Outline {
    /// Empty arrays are here too, which keeps them out of MLX's graphs.
    Host(Tensor),
    Device(DType, Vec<i64>),
    Sequence(Vec<Outline>),
    Caller(Arc<CallerCache>),
}

pub type Signature = Vec<Outline>;

/// Returns the value's outline, and appends its device data to `arrays`.
pub fn split(value: &Value, arrays: &mut Vec<Array>) -> Result<Outline> {
    if let Value::Sequence(items) = value {
        return Ok(Outline::Sequence(items.iter().map(|item| split(item, arrays)).collect::<Result<_>>()?));
    }
    if let Value::Caller(cache) = value {
        return Ok(Outline::Caller(cache.clone()));
    }
    if let Some(tensor) = value.host() {
        return Ok(Outline::Host(tensor.clone()));
    }
    let array = value.to_array()?;
    let (dtype, shape) = (array.dtype(), array.shape().to_vec());
    if array.is_empty() {
        return Ok(Outline::Host(Tensor::new(dtype, shape, [].into())?));
    }
    arrays.push(array);
    Ok(Outline::Device(dtype, shape))
}

/// The reverse of `split`, for a list of values.
pub fn join(outlines: &[Outline], arrays: &mut impl Iterator<Item = Array>) -> Result<Vec<Value>> {
    let value = |outline: &Outline| match outline {
        Outline::Host(tensor) => Ok(tensor.clone().into()),
        Outline::Device(..) => {
            arrays.next().map(Value::from).ok_or_else(|| Error::Internal("an array is missing".into()))
        }
        Outline::Caller(cache) => Ok(Value::Caller(cache.clone())),
        Outline::Sequence(items) => Ok(join(items, arrays)?.into()),
    };
    outlines.iter().map(value).collect()
}
