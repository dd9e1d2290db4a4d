//! Moves a decoder's caches between the caller's buffers and the device. Only valid rows are read, and only
//! new ones come back.

use std::cell::RefCell;
use std::ops::Range;

use super::mirrors::{self, Mirror, Mirrors};
use super::{Caller, Fed, Program};
use crate::error::{Error, Result};
use crate::ir::{Tensor, TensorView, shape};
use crate::lowering::{CallerCache, CallerCaches, Growth};
use crate::memory;
use crate::mlx::{Array, guard};

/// Device copies grow by this many rows, so that their buffers can be reused. CUDA's fastest attention for
/// decoding needs this multiple.
const MIRROR_STEP: i64 = 256;
/// The same for a copy that lasts one run, whose spare rows are paid for on each.
const COPY_STEP: i64 = 32;
/// Mirrors of earlier runs get one part in this many of the budget, since their generators may be gone.
const MIRRORS_SHARE: usize = 8;
/// The most elements that are joined to cross to the host together.
const PARCEL: i64 = 1 << 26;

/// What one run does to one cache.
pub struct Update {
    past: CallerCache,
    capacity: i64,
    /// For each sequence, the first row to write. Those before it are the past's.
    starts: Vec<i64>,
    /// The rows to write, `[B, H, count, D]`, among those of other caches along the first axis.
    parcel: Array,
    position_in_parcel: usize,
    mirror: Option<Mirror>,
    trusted_a_mirror: bool,
}

/// The caller's caches, as the steps of one stage see them.
pub struct StageCaches<'a> {
    fed: Option<&'a Fed<'a>>,
    updates: RefCell<Vec<Update>>,
}

impl<'a> StageCaches<'a> {
    pub fn new(fed: Option<&'a Fed<'a>>) -> Self {
        Self { fed, updates: RefCell::default() }
    }

    /// Joins rows of the same shape, since each array that CUDA shows to the host costs a wait.
    pub fn into_updates(self) -> Result<Vec<Update>> {
        let mut updates = self.updates.into_inner();
        updates.sort_by_key(|update| (update.parcel.dtype() as u8, update.parcel.shape().to_vec()));
        let alike = |a: &Update, b: &Update| {
            (a.parcel.dtype(), a.parcel.shape()) == (b.parcel.dtype(), b.parcel.shape())
        };
        for group in updates.chunk_by_mut(alike) {
            let count = (PARCEL / group[0].parcel.size().max(1)).max(1);
            for members in group.chunks_mut(count as usize) {
                let parts: Vec<_> = members.iter().map(|update| update.parcel.clone()).collect();
                let parcel = Array::concat(&parts, 0)?.contiguous()?;
                for (position, update) in members.iter_mut().enumerate() {
                    (update.parcel, update.position_in_parcel) = (parcel.clone(), position);
                }
            }
        }
        Ok(updates)
    }
}

impl CallerCaches for StageCaches<'_> {
    fn extend(&self, past: &CallerCache, new: &Array, growth: &Growth) -> Result<Array> {
        let fed = self.fed.ok_or_else(|| Error::Internal("a body has a caller's cache".into()))?;
        let buffer = &fed.inputs[past.input];
        let mirrors = fed.mirrors.filter(|_| growth.capacity == past.shape[2] && !new.is_empty());
        let (mirrored, found) = (mirrors.is_some(), mirrors.and_then(|it| it.take(buffer.bytes())));
        let found = found.filter(|mirror| growth.most_held() > 0 && mirror.serves(past, growth));
        let (trusted_a_mirror, clean) =
            (found.is_some(), found.as_ref().is_none_or(|it| it.stays_clean(growth)));

        let step = if mirrored { MIRROR_STEP } else { COPY_STEP };
        let room = shape::ceil_div(growth.end(), step) * step;
        let mut rows = match found {
            Some(Mirror { rows, .. }) => {
                growth.append(rows.pad_axis(2, (0, (room - rows.shape()[2]).max(0)), 0)?, new)?
            }
            None if growth.most_held() > 0 => growth.append(held_rows(buffer, growth, room)?, new)?,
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
        self.updates.borrow_mut().push(Update {
            past: past.clone(),
            capacity: growth.capacity,
            starts,
            parcel,
            position_in_parcel: 0,
            mirror: mirrored.then(|| Mirror { of: past.clone(), rows, valid: growth.kept(), clean }),
            trusted_a_mirror,
        });
        Ok(attended)
    }
}

/// The buffer's valid rows, with zeros after them up to a length of `room`.
fn held_rows(buffer: &TensorView, growth: &Growth, room: i64) -> Result<Array> {
    let [_, heads, capacity, width] = shape::dims(buffer.shape(), "the past")?;
    let (dims, row) = (shape::splice(buffer.shape(), 2, &[room]), width as usize * buffer.dtype().size());
    guard::tensor(&dims, buffer.dtype())?;
    let mut bytes = Vec::with_capacity(shape::size(&dims)? as usize * buffer.dtype().size());
    for head in 0..growth.held.len() * heads as usize {
        let held = growth.held[head / heads as usize] as usize;
        bytes.extend_from_slice(&buffer.bytes()[head * capacity as usize * row..][..held * row]);
        bytes.resize((head + 1) * room as usize * row, 0);
    }
    Array::upload(&Tensor::new(buffer.dtype(), dims, bytes)?)
}

impl Update {
    /// What the stage must evaluate.
    pub fn arrays(&self) -> impl Iterator<Item = &Array> {
        std::iter::once(&self.parcel).chain(self.mirror.as_ref().map(|mirror| &mirror.rows))
    }

    /// What it must then show to the host.
    pub fn parcel(&self) -> &Array {
        &self.parcel
    }

    /// Fills the present. A separate one also gets the earlier rows, and zeros after the new ones.
    fn write(&self, past: Option<&[u8]>, present: &mut [u8]) {
        let (parcel, heads) =
            (self.parcel.view().expect("the stage exposed it"), self.past.shape[1] as usize);
        let row = self.past.shape[3] as usize * self.past.dtype.size();
        let [old, new, added] =
            [self.past.shape[2], self.capacity, parcel.shape()[2]].map(|rows| rows as usize * row);
        let all_heads = self.starts.len() * heads;
        for head in 0..all_heads {
            let start = self.starts[head / heads] as usize * row;
            let target = &mut present[head * new..][..new];
            let source = &parcel.bytes()[(self.position_in_parcel * all_heads + head) * added..];
            target[start..][..added].copy_from_slice(&source[..added]);
            if let Some(past) = past {
                target[..start].copy_from_slice(&past[head * old..][..start]);
                target[start + added..].fill(0);
            }
        }
    }
}

impl Program {
    fn buffers<'a>(&self, caller: &'a mut dyn Caller, update: &Update) -> Result<super::CacheBuffers<'a>> {
        let output = self.plan.slots[self.plan.inputs[update.past.input]].present.expect("it is a cache");
        caller.cache_buffers(
            update.past.input,
            output,
            &shape::splice(&update.past.shape, 2, &[update.capacity]),
        )
    }

    /// The caller's promise covers shared buffers only, and which those are shows once the outputs exist.
    pub(super) fn trusted_a_separate_buffer(
        &self,
        caller: &mut dyn Caller,
        updates: &[Update],
    ) -> Result<bool> {
        for update in updates.iter().filter(|update| update.trusted_a_mirror) {
            if self.buffers(caller, update)?.past.is_some() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) fn deliver_caches(
        &self,
        caller: &mut dyn Caller,
        updates: Vec<Update>,
        own: &Mirrors,
    ) -> Result<()> {
        let mut kept: Vec<(Range<usize>, Mirror)> = Vec::new();
        for update in updates {
            let buffers = self.buffers(caller, &update)?;
            update.write(buffers.past.as_deref(), buffers.present);
            let written = mirrors::addresses(buffers.present);
            mirrors::forget(&written);
            kept.extend(update.mirror.filter(|_| buffers.past.is_none()).map(|mirror| (written, mirror)));
        }
        own.keep(kept, memory::budget()?.usable() / MIRRORS_SHARE);
        Ok(())
    }
}
