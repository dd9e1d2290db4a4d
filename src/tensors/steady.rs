//! Keeps a decoder's large inputs on the device while they stay the same, as cross-attention keys do from
//! token to token. Each run compares every byte, so the caller may write to them at any time.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use crate::bulk;
use crate::error::Result;
use crate::ir::{Tensor, TensorView};
use crate::mlx::{self, Array, Device};

const LEAST_BYTES: usize = 256 << 10;
const SAMPLED_BYTES: usize = 64;
/// An input that only looked steady must look so this many times longer before it is kept again.
const WARINESS: usize = 4;
const MOST_PATIENCE: usize = 1024;

#[derive(Default)]
pub struct SteadyInputs {
    histories: Mutex<HashMap<usize, History>>,
    bytes: AtomicUsize,
}

#[derive(Default)]
struct History {
    shape: Vec<i64>,
    sample: Vec<u8>,
    /// The runs in a row that had the shape and sample of the one before.
    alike_runs: usize,
    /// It is kept once there are more of those than this.
    patience: usize,
    kept: Option<Kept>,
}

struct Kept {
    array: Array,
    /// To compare with, where reading the array would move it off the device.
    on_host: Option<Tensor>,
}

impl Kept {
    fn all(tensors: &[&TensorView], device: Device) -> Result<Vec<Self>> {
        let uploads = Array::upload_all(tensors)?;
        let arrays = mlx::run(device, || {
            let arrays = uploads.iter().map(Array::resident).collect::<Result<Vec<_>>>()?;
            match mlx::has_own_memory()? {
                true => mlx::evaluate(&arrays)?,
                false => arrays.iter().try_for_each(Array::expose)?,
            }
            Ok(arrays)
        })?;
        let keep = |(array, tensor): (Array, &&TensorView)| Self {
            on_host: array.view().is_none().then(|| tensor.to_shared()),
            array,
        };
        Ok(arrays.into_iter().zip(tensors).map(keep).collect())
    }

    fn bytes(&self) -> &[u8] {
        self.on_host.as_ref().map(Tensor::bytes).or(self.array.exposed_bytes()).expect("one of the two")
    }
}

impl History {
    fn note(&mut self, tensor: &TensorView) {
        let bytes = tensor.bytes();
        let sample: Vec<_> = bytes.iter().step_by((bytes.len() / SAMPLED_BYTES) | 1).copied().collect();
        if self.shape == tensor.shape() && self.sample == sample {
            self.alike_runs += 1;
        } else {
            (self.shape, self.sample, self.alike_runs, self.kept) =
                (tensor.shape().to_vec(), sample, 0, None);
        }
    }

    fn note_comparison(&mut self, is_equal: bool) {
        if is_equal {
            self.patience = 0;
        } else {
            (self.alike_runs, self.kept) = (0, None);
            self.patience = (self.patience.max(1) * WARINESS).min(MOST_PATIENCE);
        }
    }
}

impl SteadyInputs {
    /// The arrays of those inputs that need no copy, by position.
    pub fn find(&self, inputs: &[(usize, &TensorView)], device: Device) -> Result<HashMap<usize, Array>> {
        // A concurrent run is better off copying than waiting.
        let Ok(mut histories) = self.histories.try_lock() else { return Ok(HashMap::new()) };
        let mut earlier = std::mem::take(&mut *histories);
        let large = inputs.iter().filter(|it| it.1.bytes().len() >= LEAST_BYTES);
        let mut entries: Vec<_> = large
            .map(|&(input, tensor)| (input, tensor, earlier.remove(&input).unwrap_or_default()))
            .collect();
        entries.iter_mut().for_each(|(_, tensor, history)| history.note(tensor));
        self.bytes.store(0, Relaxed);

        let pairs = entries.iter().filter_map(|it| Some((it.2.kept.as_ref()?.bytes(), it.1.bytes())));
        let verdicts = bulk::equal(&pairs.collect::<Vec<_>>());
        let compared = entries.iter_mut().filter(|it| it.2.kept.is_some());
        compared.zip(verdicts).for_each(|(entry, is_equal)| entry.2.note_comparison(is_equal));

        let due = entries.iter_mut().filter(|it| it.2.kept.is_none() && it.2.alike_runs > it.2.patience);
        let (tensors, places): (Vec<_>, Vec<_>) = due.map(|it| (it.1, &mut it.2.kept)).unzip();
        if !tensors.is_empty() {
            places
                .into_iter()
                .zip(Kept::all(&tensors, device)?)
                .for_each(|(place, kept)| *place = Some(kept));
        }

        histories.extend(entries.into_iter().map(|(input, _, history)| (input, history)));
        let found: HashMap<_, _> = histories
            .iter()
            .filter_map(|(&input, it)| Some((input, it.kept.as_ref()?.array.clone())))
            .collect();
        self.bytes.store(found.values().map(Array::byte_size).sum(), Relaxed);
        Ok(found)
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn clear(&self) {
        self.histories.lock().unwrap_or_else(PoisonError::into_inner).clear();
        self.bytes.store(0, Relaxed);
    }
}
