//! A partition's weights, which can move to a file and back. Views of one buffer stay views of one.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use super::disk::Extent;
use super::{lock, wiring};
use crate::error::{Error, Result};
use crate::ir::{DType, Tensor};
use crate::lowering::Value;
use crate::mlx::{self, Array, Device, Layout};

/// One buffer, and the constants that lie in it.
struct Buffer {
    views: Vec<(usize, Layout)>,
    /// The widest of its views' types, and its length in those.
    dtype: DType,
    length: usize,
}

pub struct Shelf {
    device: Device,
    constants: Mutex<Arc<[Option<Value>]>>,
    buffers: Vec<Buffer>,
    /// Of those buffers, and of the small constants that never leave.
    movable_bytes: usize,
    fixed_bytes: usize,
    is_spilled: AtomicBool,
    /// Weights never change, so it is written once.
    extent: Mutex<Option<Extent>>,
}

impl Buffer {
    fn bytes(&self) -> usize {
        self.length * self.dtype.size()
    }
}

impl Shelf {
    pub fn new(constants: Vec<Option<Value>>, device: Device) -> Self {
        let (mut buffers, mut sizes) = (HashMap::<_, Vec<_>>::new(), HashMap::new());
        for (index, constant) in constants.iter().enumerate() {
            if let Some(Value::Device(array) | Value::Both(_, array)) = constant
                && let Some(found) = array.placement()
            {
                sizes.insert(found.buffer, found.buffer_size);
                if matches!(constant, Some(Value::Device(_))) {
                    buffers.entry(found.buffer).or_default().push((index, found.layout));
                }
            }
        }
        let movable_bytes: usize = buffers.keys().map(|buffer| sizes[buffer]).sum();
        let describe = |mut views: Vec<(usize, Layout)>| {
            views.sort_by_key(|view| std::cmp::Reverse(view.1.reach()));
            let dtype =
                views.iter().map(|view| view.1.dtype).max_by_key(|dtype| dtype.size()).expect("one view");
            Buffer { length: views[0].1.reach().div_ceil(dtype.size()), dtype, views }
        };
        wiring::weights_arrived(sizes.values().sum());
        Self {
            device,
            constants: Mutex::new(constants.into()),
            buffers: buffers.into_values().map(describe).collect(),
            movable_bytes,
            fixed_bytes: sizes.values().sum::<usize>() - movable_bytes,
            is_spilled: false.into(),
            extent: Mutex::default(),
        }
    }

    /// They are all there while the session is admitted.
    pub fn constants(&self) -> Arc<[Option<Value>]> {
        lock(&self.constants).clone()
    }

    pub fn spilled_bytes(&self) -> usize {
        if self.is_spilled.load(Relaxed) { self.movable_bytes } else { 0 }
    }

    pub fn resident_bytes(&self) -> usize {
        self.fixed_bytes + self.movable_bytes - self.spilled_bytes()
    }

    /// The weights leave memory only once all of them are on the disk.
    pub(super) fn spill(&self) -> Result<()> {
        if self.buffers.is_empty() || self.is_spilled.load(Relaxed) {
            return Ok(());
        }
        let (mut constants, mut extent) = (self.constants().to_vec(), lock(&self.extent));
        if extent.is_none() {
            *extent = Some(self.write(&constants)?);
        }
        self.buffers.iter().flat_map(|buffer| &buffer.views).for_each(|view| constants[view.0] = None);
        *lock(&self.constants) = constants.into();
        self.is_spilled.store(true, Relaxed);
        wiring::weights_left(self.movable_bytes);
        Ok(())
    }

    fn write(&self, constants: &[Option<Value>]) -> Result<Extent> {
        let failed = |cause| {
            Error::Invalid(format!(
                "weights could not be written to {}: {cause}",
                tempfile::env::temp_dir().display()
            ))
        };
        let (extent, mut at) =
            (Extent::reserve(self.buffers.iter().map(Buffer::bytes).sum()).map_err(failed)?, 0);
        for buffer in &self.buffers {
            let Some(Value::Device(furthest)) = &constants[buffer.views[0].0] else {
                unreachable!("it is resident")
            };
            let bytes = mlx::run(self.device, || furthest.buffer_bytes())?;
            extent.write(bytes, at).map_err(failed)?;
            // The last view can end within an element of the widest type.
            extent.write(&vec![0; buffer.bytes() - bytes.len()], at + bytes.len()).map_err(failed)?;
            at += buffer.bytes();
        }
        extent.sync().map_err(failed)?;
        Ok(extent)
    }

    pub(super) fn restore(&self) -> Result<()> {
        let extent = lock(&self.extent);
        let Some(extent) = extent.as_ref().filter(|_| self.is_spilled.load(Relaxed)) else { return Ok(()) };
        let (mut constants, mut at) = (self.constants().to_vec(), 0);
        for buffer in &self.buffers {
            let mut bytes = vec![0; buffer.bytes()];
            extent
                .read(&mut bytes, at)
                .map_err(|cause| Error::Invalid(format!("weights could not be read back: {cause}")))?;
            at += bytes.len();
            let whole = Array::upload(&Tensor::new(buffer.dtype, vec![buffer.length as i64], bytes)?)?;
            let views = mlx::run(self.device, move || {
                let whole = whole.to_resident()?;
                let views =
                    buffer.views.iter().map(|view| view.1.view_of(&whole)).collect::<Result<Vec<_>>>()?;
                mlx::evaluate(&views).map(|()| views)
            })?;
            buffer.views.iter().zip(views).for_each(|(view, array)| constants[view.0] = Some(array.into()));
        }
        *lock(&self.constants) = constants.into();
        self.is_spilled.store(false, Relaxed);
        wiring::weights_arrived(self.movable_bytes);
        Ok(())
    }
}

impl Drop for Shelf {
    fn drop(&mut self) {
        wiring::weights_left(self.resident_bytes());
    }
}
