//! Writes a run's results to the caller's memory, many at a time, so that threads can share the copying.

use std::borrow::Cow;
use std::ops::Range;

use super::{Boundary, Caller, mirrors};
use crate::bulk;
use crate::error::{Error, Result};
use crate::lowering::Value;

pub struct Output {
    pub index: usize,
    pub shape: Vec<i64>,
    pub bytes: usize,
    /// For a decoder's cache, the input that holds its past.
    pub past: Option<usize>,
}

pub struct Buffers<'a> {
    /// `None` if there is none, or the caller bound one buffer to both.
    pub past: Option<Cow<'a, [u8]>>,
    pub memory: &'a mut [u8],
}

/// Fills each output through `list`, which gets its position, buffers and source, and adds the copies to make.
/// Returns the addresses of those that had no separate past.
pub(super) fn write(
    caller: &mut dyn Caller,
    outputs: &[Output],
    sources: &[&[u8]],
    list: impl for<'a> Fn(usize, &'a mut Buffers, &'a [u8], &mut Vec<bulk::Pair<'a>>),
) -> Result<Vec<Option<Range<usize>>>> {
    let mut written = Vec::new();
    while written.len() < outputs.len() {
        let (mut batch, mut copies) = (caller.outputs(&outputs[written.len()..])?, Vec::new());
        for buffers in &mut batch {
            let (position, addresses) = (written.len(), mirrors::addresses(buffers.memory));
            mirrors::forget(&addresses);
            written.push(buffers.past.is_none().then_some(addresses));
            list(position, buffers, sources[position], &mut copies);
        }
        bulk::copy(copies);
    }
    Ok(written)
}

fn pack(nibbles: &[u8]) -> Vec<u8> {
    nibbles.chunks(2).map(|pair| pair[0] & 15 | pair.get(1).map_or(0, |high| high << 4)).collect()
}

impl Boundary {
    /// All outputs but the caches. The values must be readable.
    pub(super) fn deliver(&self, caller: &mut dyn Caller, values: &[Value]) -> Result<()> {
        let (plan, mut outputs, mut contents) = (self.partition.plan(), Vec::new(), Vec::new());
        for (index, (value, &slot)) in values.iter().zip(&plan.outputs).enumerate() {
            if matches!(value, Value::Caller(_)) {
                continue;
            }
            let mut bytes = readable_bytes(value)?;
            if plan.slots[slot].dtype.is_some_and(|declared| declared.bits() == 4) {
                bytes = pack(&bytes).into();
            }
            outputs.push(Output { index, shape: value.shape().into(), bytes: bytes.len(), past: None });
            contents.push(bytes);
        }
        let sources: Vec<&[u8]> = contents.iter().map(|bytes| &**bytes).collect();
        write(caller, &outputs, &sources, |_, buffers, source, copies| copies.push((buffers.memory, source)))
            .map(drop)
    }
}

fn readable_bytes(value: &Value) -> Result<Cow<'_, [u8]>> {
    let bytes = match value {
        Value::Device(array) => array.view().map(|view| view.into_bytes()),
        other => other.host().map(|tensor| tensor.bytes().into()),
    };
    bytes.ok_or_else(|| Error::Internal("a value was read before it was readable".into()))
}
