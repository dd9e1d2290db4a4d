//! Copies a node's attributes.

use super::api::{call, get, text};
use super::{Api, PAYLOAD, sys, value};
use crate::error::Result;
use crate::ir::Attribute;

/// `None` for a graph, which is read with its node's other bodies.
///
/// # Safety
/// `raw` must be live.
pub(super) unsafe fn read(api: Api, raw: *const sys::OrtOpAttr) -> Result<Option<(String, Attribute)>> {
    // SAFETY: each kind is read as the element type that ONNX Runtime documents for it.
    unsafe {
        let name = text(get!(api, OpAttr_GetName(raw))?);
        let string = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let kind = get!(api, OpAttr_GetType(raw)).unwrap_or(sys::ORT_OP_ATTR_UNDEFINED);
        let attribute = match kind {
            sys::ORT_OP_ATTR_GRAPH => return Ok(None),
            // It may be a whole model, and is read when it is loaded.
            _ if name == PAYLOAD => return Ok(None),
            sys::ORT_OP_ATTR_INT => {
                elements(api, raw, kind).map(|it| it.first().copied().map(Attribute::Int))
            }
            sys::ORT_OP_ATTR_FLOAT => {
                elements(api, raw, kind).map(|it| it.first().copied().map(Attribute::Float))
            }
            sys::ORT_OP_ATTR_INTS => elements(api, raw, kind).map(|it| Some(Attribute::Ints(it))),
            sys::ORT_OP_ATTR_FLOATS => elements(api, raw, kind).map(|it| Some(Attribute::Floats(it))),
            sys::ORT_OP_ATTR_STRING => {
                elements(api, raw, kind).map(|it| Some(Attribute::String(string(&it))))
            }
            sys::ORT_OP_ATTR_STRINGS => elements::<u8>(api, raw, kind).map(|bytes| {
                let strings = bytes
                    .split_inclusive(|&byte| byte == 0)
                    .map(|it| string(it.strip_suffix(&[0]).unwrap_or(it)));
                Some(Attribute::Strings(strings.collect()))
            }),
            sys::ORT_OP_ATTR_TENSOR => tensor(api, raw).map(Some),
            _ => Ok(None),
        };
        // What cannot be read declines its own node, and must not cost us the whole graph.
        Ok(Some((name, attribute.ok().flatten().unwrap_or(Attribute::Unsupported))))
    }
}

pub(super) unsafe fn elements<T: Default + Clone>(
    api: Api,
    raw: *const sys::OrtOpAttr,
    kind: sys::OrtOpAttrType,
) -> Result<Vec<T>> {
    let mut bytes = 0;
    // SAFETY: the first call, given no room, fails and says how much it needs; the second gets that much.
    unsafe {
        let asked = call!(api, ReadOpAttr(raw, kind, std::ptr::null_mut(), 0, &mut bytes));
        let mut elements = vec![T::default(); bytes.div_ceil(size_of::<T>())];
        match bytes {
            0 => asked?,
            _ => call!(api, ReadOpAttr(raw, kind, elements.as_mut_ptr().cast(), bytes, &mut bytes))?,
        }
        Ok(elements)
    }
}

unsafe fn tensor(api: Api, raw: *const sys::OrtOpAttr) -> Result<Attribute> {
    // SAFETY: the value is ours to release, after it was copied.
    unsafe {
        let owned: *mut sys::OrtValue = get!(api, OpAttr_GetTensorAttributeAsOrtValue(raw))?;
        let copy = value::view(api, owned).map(|view| Attribute::Tensor(view.to_shared()));
        api.core.ReleaseValue.inspect(|release| release(owned));
        copy
    }
}
