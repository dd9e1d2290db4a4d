//! Gives a run's results to the caller: as MLX's own buffers where ONNX Runtime takes them, and else as copies.

use std::borrow::Cow;

use super::held::{Foreign, Memory};
use super::{Boundary, Caller, count_copy, mirrors};
use crate::error::{Error, Result};
use crate::ir::pack_nibbles;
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

impl Buffers<'_> {
    fn fill(self, bytes: &[u8]) {
        count_copy(bytes.len());
        self.memory.copy_from_slice(bytes);
    }
}

pub(super) fn open<'a>(caller: &'a mut dyn Caller, output: &Output) -> Result<Buffers<'a>> {
    caller.output(output).inspect(|buffers| mirrors::forget(&mirrors::addresses(buffers.memory)))
}

impl Boundary {
    pub fn deliver_foreign(&self, caller: &mut dyn Caller, results: Vec<impl Foreign>) -> Result<()> {
        for (index, result) in results.into_iter().enumerate() {
            let tensor = result.tensor()?;
            let packed = (tensor.dtype().bits() == 4).then(|| pack_nibbles(tensor.bytes()));
            let bytes = packed.as_ref().map_or(tensor.bytes().len(), Vec::len);
            let output = Output { index, shape: tensor.shape().into(), bytes, past: None };
            if let Some(packed) = packed {
                open(caller, &output)?.fill(&packed);
            } else if let (buffers, Some(Memory::Foreign(refused))) =
                self.holdings.offer(Memory::Foreign(Box::new(result)), || open(caller, &output))?
            {
                buffers.fill(refused.tensor()?.bytes());
            }
        }
        Ok(())
    }

    /// All outputs but the caches. The values must be readable.
    pub(super) fn deliver(&self, caller: &mut dyn Caller, values: Vec<Value>) -> Result<()> {
        let plan = self.partition.plan();
        for (index, (value, &slot)) in values.into_iter().zip(&plan.outputs).enumerate() {
            let is_packed = plan.slots[slot].dtype.is_some_and(|declared| declared.bits() == 4);
            let output = |shape: &[i64], bytes| Output { index, shape: shape.into(), bytes, past: None };
            match value {
                Value::Caller(_) => {}
                Value::Device(array) if !is_packed => {
                    let output = output(array.shape(), array.byte_size());
                    if let (buffers, Some(Memory::Mlx(array))) =
                        self.holdings.offer(Memory::Mlx(array), || open(caller, &output))?
                    {
                        buffers.fill(&readable_bytes(&array.into())?);
                    }
                }
                other => {
                    let bytes = readable_bytes(&other)?;
                    let bytes = if is_packed { pack_nibbles(&bytes).into() } else { bytes };
                    open(caller, &output(&other.shape(), bytes.len()))?.fill(&bytes);
                }
            }
        }
        Ok(())
    }
}

fn readable_bytes(value: &Value) -> Result<Cow<'_, [u8]>> {
    let bytes = match value {
        Value::Device(array) => array.view().map(|view| view.into_bytes()),
        other => other.host().map(|tensor| tensor.bytes().into()),
    };
    bytes.ok_or_else(|| Error::Internal("a value was read before it was readable".into()))
}
