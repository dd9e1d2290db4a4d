//! Reads ONNX Runtime's tensors and type descriptions.

use std::borrow::Cow;

use super::api::{call, get};
use super::{Api, sys};
use crate::error::{Result, bail};
use crate::ir::{DType, Tensor, TensorView, ValueType, shape};

/// Borrows a tensor's elements. 4-bit ones are unpacked into a copy.
///
/// # Safety
/// `value` must be a tensor in host memory that lives, unchanged, for `'a`.
pub(super) unsafe fn view<'a>(api: Api, value: *const sys::OrtValue) -> Result<TensorView<'a>> {
    if value.is_null() {
        bail!("a tensor is missing");
    }
    let (mut code, mut dims, mut rank) = (0, std::ptr::null(), 0);
    // SAFETY: the shape has `rank` entries and the data as many bytes as ONNX Runtime says.
    let (shape, bytes) = unsafe {
        call!(api, GetTensorElementTypeAndShapeDataReference(value, &mut code, &mut dims, &mut rank))?;
        let shape: Vec<i64> = (0..rank).map(|axis| *dims.add(axis)).collect();
        let bytes: &[u8] = match get!(api, GetTensorSizeInBytes(value))? {
            0 => &[],
            length => std::slice::from_raw_parts(
                get!(api, GetTensorData(value)).map(|data: *const std::ffi::c_void| data.cast())?,
                length,
            ),
        };
        (shape, bytes)
    };
    let Some(dtype) = DType::from_onnx(code.into()) else {
        bail!("a tensor has element type {code}, which MLX cannot carry")
    };
    let bytes = if dtype.bits() == 4 {
        unpack(dtype, bytes, shape::size(&shape)? as usize).into()
    } else {
        Cow::from(bytes)
    };
    Tensor::new(dtype, shape, bytes)
}

fn unpack(dtype: DType, packed: &[u8], count: usize) -> Vec<u8> {
    let extend = |high: u8| if dtype.is_signed_integer() { (high as i8 >> 4) as u8 } else { high >> 4 };
    packed.iter().flat_map(|&byte| [extend(byte << 4), extend(byte)]).take(count).collect()
}

type Described = (ValueType, Option<Vec<Option<i64>>>);

/// The type and, for a tensor, what is known of its shape.
///
/// # Safety
/// `info` must be null or live.
pub(super) unsafe fn describe(api: Api, info: *const sys::OrtTypeInfo) -> Result<Described> {
    if info.is_null() {
        return Ok((ValueType::Unsupported("of unknown type"), None));
    }
    // SAFETY: each cast matches the kind that was asked for, and the element's description is ours to free.
    unsafe {
        match get!(api, GetOnnxTypeFromTypeInfo(info))? {
            sys::ONNX_TYPE_TENSOR => describe_tensor(api, get!(api, CastTypeInfoToTensorInfo(info))?),
            sys::ONNX_TYPE_SEQUENCE => {
                let sequence = get!(api, CastTypeInfoToSequenceTypeInfo(info))?;
                let element: *mut sys::OrtTypeInfo = get!(api, GetSequenceElementType(sequence))?;
                let described = describe(api, element);
                api.core.ReleaseTypeInfo.inspect(|release| release(element));
                Ok(match described?.0 {
                    ValueType::Tensor(dtype) => (ValueType::Sequence(dtype), None),
                    _ => (ValueType::Unsupported("a sequence of something other than numbers"), None),
                })
            }
            _ => Ok((ValueType::Unsupported("neither a tensor nor a sequence"), None)),
        }
    }
}

unsafe fn describe_tensor(api: Api, info: *const sys::OrtTensorTypeAndShapeInfo) -> Result<Described> {
    // SAFETY: `info` is live, and `dims` has room for the rank.
    let (code, dims) = unsafe {
        let mut dims = vec![0; get!(api, GetDimensionsCount(info))?];
        call!(api, GetDimensions(info, dims.as_mut_ptr(), dims.len()))?;
        let has_shape = api.core.TensorTypeAndShape_HasShape.is_some_and(|has_shape| has_shape(info));
        (get!(api, GetTensorElementType(info))?, has_shape.then_some(dims))
    };
    let ty = match DType::from_onnx(i64::from(code)) {
        Some(dtype) => ValueType::Tensor(dtype),
        None if code == sys::ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING => {
            ValueType::Unsupported("a string tensor")
        }
        None => ValueType::Unsupported("a complex, float8, float4 or 2-bit tensor"),
    };
    Ok((ty, dims.map(|dims| dims.into_iter().map(|dim| (dim >= 0).then_some(dim)).collect())))
}
