//! Moves a decoder's caches between the caller's buffers and the device. Only valid rows are read, and only
//! new ones come back.

use std::sync::{Arc, Mutex};

use super::mirrors::{self, Mirror, Mirrors};
use super::outputs::{self, Buffers, Output};
use super::{Boundary, Caller};
use crate::error::Result;
use crate::exec::{Feed, Pending};
use crate::ir::{Tensor, TensorView, shape};
use crate::lowering::{Bounds, CallerCache, CallerCaches, Growth};
use crate::memory::{self, lock};
use crate::mlx::{self, Array, guard};

/// Device copies grow by this many rows, so that their buffers can be reused.
const MIRROR_STEP: i64 = 256;
/// The same for a copy that lasts one run, whose spare rows are paid for on each.
const COPY_STEP: i64 = 32;
/// Mirrors of earlier runs get one part in this many of the budget, since their generators may be gone.
const MIRRORS_SHARE: usize = 8;
/// The most elements that are joined to cross to the host together.
const PARCEL: i64 = 1 << 26;

/// What one run does to one layer's keys and values.
pub struct Update {
    pasts: [CallerCache; 2],
    capacity: i64,
    /// For each sequence, the first row to write. Those before it are the past's.
    starts: Vec<i64>,
    /// The rows to write, `[2 B, H, count, D]`, among those of other layers along the first axis.
    parcel: Array,
    position_in_parcel: usize,
    mirror: Option<Mirror>,
    trusted_a_mirror: bool,
}

/// What the caller gave to one run.
pub struct Fed<'a> {
    pub inputs: Vec<TensorView<'a>>,
    /// `None` if they are not to be used.
    mirrors: Option<&'a Mirrors>,
    /// Of the stage that is being built, and of those before it.
    updates: Mutex<Vec<Update>>,
    earlier_updates: Mutex<Vec<Update>>,
}

impl<'a> Fed<'a> {
    pub fn new(inputs: Vec<TensorView<'a>>, mirrors: Option<&'a Mirrors>) -> Self {
        Self { inputs, mirrors, updates: Mutex::default(), earlier_updates: Mutex::default() }
    }

    pub fn take_updates(&self) -> Vec<Update> {
        std::mem::take(&mut lock(&self.earlier_updates))
    }
}

impl Feed for Fed<'_> {
    fn check_indices(&self, input: usize, bounds: Bounds, label: &Arc<str>) -> Result<()> {
        bounds.check_all(&self.inputs[input]).map_err(|error| error.at(label))
    }

    /// Joins rows of the same shape where each array that the host reads costs a wait.
    fn end_stage(&self, pending: &mut Pending) -> Result<()> {
        let mut updates = std::mem::take(&mut *lock(&self.updates));
        let most = if mlx::has_own_memory()? { PARCEL } else { 0 };
        updates.sort_by_key(|update| (update.parcel.dtype() as u8, update.parcel.shape().to_vec()));
        let alike = |a: &Update, b: &Update| {
            (a.parcel.dtype(), a.parcel.shape()) == (b.parcel.dtype(), b.parcel.shape())
        };
        for group in updates.chunk_by_mut(alike) {
            let count = (most / group[0].parcel.size().max(1)).max(1);
            for members in group.chunks_mut(count as usize) {
                let parts: Vec<_> = members.iter().map(|update| update.parcel.clone()).collect();
                let parcel = Array::concat(&parts, 0)?.contiguous()?;
                pending.show(&parcel);
                for (position, update) in members.iter_mut().enumerate() {
                    update.mirror.iter().for_each(|mirror| pending.compute(&mirror.rows));
                    (update.parcel, update.position_in_parcel) = (parcel.clone(), position);
                }
            }
        }
        lock(&self.earlier_updates).extend(updates);
        Ok(())
    }
}

impl CallerCaches for Fed<'_> {
    fn extend(&self, pasts: [&CallerCache; 2], new: &Array, growth: &Growth) -> Result<Array> {
        let buffers = pasts.map(|past| &self.inputs[past.input]);
        let mirrors = self.mirrors.filter(|_| growth.capacity == pasts[0].shape[2] && !new.is_empty());
        let (mirrored, found) =
            (mirrors.is_some(), mirrors.and_then(|it| it.take(buffers.map(|buffer| buffer.bytes()))));
        let found = found.filter(|mirror| growth.most_held() > 0 && mirror.serves(pasts, growth));
        let (trusted_a_mirror, clean) =
            (found.is_some(), found.as_ref().is_none_or(|it| it.stays_clean(growth)));

        let step = if mirrored { MIRROR_STEP } else { COPY_STEP };
        let room = shape::ceil_div(growth.end(), step) * step;
        let mut rows = match found {
            Some(Mirror { rows, .. }) => {
                growth.append(rows.pad_axis(2, (0, (room - rows.shape()[2]).max(0)), 0)?, new)?
            }
            None if growth.most_held() > 0 => growth.append(held_rows(buffers, growth, room)?, new)?,
            None if mirrored => new.pad_axis(2, (0, room - growth.added), 0)?,
            None => new.clone(),
        };
        let attended = if growth.most_held() > 0 { rows.clone() } else { new.clone() };
        let (mut starts, mut parcel) = (growth.held.clone(), new.clone());
        if growth.drops_rows() {
            starts.fill(0);
            parcel = growth.without_dropped(&rows)?;
            rows = parcel.clone();
        }
        lock(&self.updates).push(Update {
            pasts: pasts.map(CallerCache::clone),
            capacity: growth.capacity,
            starts,
            parcel,
            position_in_parcel: 0,
            mirror: mirrored.then(|| Mirror {
                of: pasts.map(CallerCache::clone),
                rows,
                valid: growth.kept(),
                clean,
            }),
            trusted_a_mirror,
        });
        Ok(attended)
    }
}

/// The buffers' valid rows, with zeros after them up to a length of `room`.
fn held_rows(buffers: [&TensorView; 2], growth: &Growth, room: i64) -> Result<Array> {
    let ([batch, heads, capacity, width], dtype) =
        (shape::dims(buffers[0].shape(), "the past")?, buffers[0].dtype());
    let (dims, row) = (vec![2 * batch, heads, room, width], width as usize * dtype.size());
    guard::tensor(&dims, dtype)?;
    let mut bytes = Vec::with_capacity(shape::size(&dims)? as usize * dtype.size());
    for buffer in buffers {
        for head in 0..(batch * heads) as usize {
            let (held, end) =
                (growth.held[head / heads as usize] as usize, bytes.len() + room as usize * row);
            bytes.extend_from_slice(&buffer.bytes()[head * capacity as usize * row..][..held * row]);
            bytes.resize(end, 0);
        }
    }
    Array::upload(&Tensor::new(dtype, dims, bytes)?)
}

impl Update {
    /// Fills one present. A separate one also gets the earlier rows, and zeros after the new ones.
    fn write(&self, side: usize, buffers: &mut Buffers) {
        let parcel = self.parcel.exposed_bytes().expect("the stage exposed it");
        let CallerCache { shape, dtype, .. } = &self.pasts[side];
        let (heads, row) = (shape[1] as usize, shape[3] as usize * dtype.size());
        let [old, new, added] =
            [shape[2], self.capacity, self.parcel.shape()[2]].map(|rows| rows as usize * row);
        let first_head = (2 * self.position_in_parcel + side) * shape[0] as usize * heads;
        for (head, target) in buffers.memory.chunks_mut(new.max(1)).enumerate() {
            let (earlier, later) = target.split_at_mut(self.starts[head / heads] as usize * row);
            let (added_rows, spare) = later.split_at_mut(added);
            added_rows.copy_from_slice(&parcel[(first_head + head) * added..][..added]);
            if let Some(past) = &buffers.past {
                earlier.copy_from_slice(&past[head * old..][..earlier.len()]);
                spare.fill(0);
            }
        }
    }
}

impl Boundary {
    fn present(&self, update: &Update, side: usize) -> Result<Output> {
        let (plan, past) = (self.partition.plan(), &update.pasts[side]);
        let shape = shape::splice(&past.shape, 2, &[update.capacity]);
        Ok(Output {
            index: plan.slots[plan.inputs[past.input]].present.expect("it is a cache"),
            bytes: shape::size(&shape)? as usize * past.dtype.size(),
            shape,
            past: Some(past.input),
        })
    }

    /// The caller's promise covers shared buffers only, and which those are shows once the outputs exist.
    pub(super) fn trusted_a_separate_buffer(
        &self,
        caller: &mut dyn Caller,
        updates: &[Update],
    ) -> Result<bool> {
        for update in updates.iter().filter(|update| update.trusted_a_mirror) {
            for side in 0..2 {
                if caller.output(&self.present(update, side)?)?.past.is_some() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    pub(super) fn deliver_caches(&self, caller: &mut dyn Caller, updates: Vec<Update>) -> Result<()> {
        let mut kept = Vec::new();
        for update in updates {
            let mut shared = [None, None];
            for (side, addresses) in shared.iter_mut().enumerate() {
                let mut buffers = outputs::open(caller, &self.present(&update, side)?)?;
                update.write(side, &mut buffers);
                *addresses = buffers.past.is_none().then(|| mirrors::addresses(buffers.memory));
            }
            if let ([Some(keys), Some(values)], Some(mirror)) = (shared, update.mirror) {
                kept.push(([keys, values], mirror));
            }
        }
        self.mirrors.keep(kept, memory::budget()?.usable() / MIRRORS_SHARE);
        Ok(())
    }
}
