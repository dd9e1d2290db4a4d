//! A decoder's keys and values, each `[B, H, capacity, D]`, and how one step lengthens them.
//!
//! On the device they are one array of `2 B` sequences, the keys first, so that one kernel appends to both.

use super::{Context, In, Value};
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::ir::shape::{self, Span};
use crate::mlx::Array;

/// Stands for a cache that stays in the caller's memory.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct CallerCache {
    /// The partition's input that holds its past.
    pub input: usize,
    pub dtype: DType,
    pub shape: Vec<i64>,
    /// Its holder takes any number of rows, so that none need leave, and rows that are padded.
    pub makes_room: bool,
}

/// What the executor does for such caches.
pub trait CallerCaches {
    /// Returns at least `growth.end()` rows, and has the new ones written to the caller's presents.
    fn extend(&self, pasts: [&CallerCache; 2], new: &Array, growth: &Growth) -> Result<Array>;
}

/// One step. Each list has an entry for each sequence of the batch.
#[derive(Debug, Clone)]
pub struct Growth {
    /// How many rows of the past are valid. The new ones go after them.
    pub held: Vec<i64>,
    pub added: i64,
    /// How many of the oldest rows then leave, so that the rest fits.
    pub dropped: Vec<i64>,
    /// The length of the present.
    pub capacity: i64,
}

impl Growth {
    fn for_keys_and_values(&self) -> Self {
        Self { held: self.held.repeat(2), dropped: self.dropped.repeat(2), ..*self }
    }

    pub fn most_held(&self) -> i64 {
        self.held.iter().copied().max().unwrap_or(0)
    }

    /// The length of the longest sequence with its new rows.
    pub fn end(&self) -> i64 {
        self.most_held() + self.added
    }

    pub fn is_ragged(&self) -> bool {
        self.held.iter().any(|&held| held != self.held[0])
    }

    pub fn drops_rows(&self) -> bool {
        self.dropped.iter().any(|&dropped| dropped > 0)
    }

    /// Each sequence's length in the present.
    pub fn kept(&self) -> Vec<i64> {
        self.held.iter().zip(&self.dropped).map(|(held, dropped)| held + self.added - dropped).collect()
    }

    /// Writes `new` after the held rows. That is in place if nothing else holds `rows`.
    pub fn append(&self, rows: Array, new: &Array) -> Result<Array> {
        if !self.is_ragged() {
            return rows.overwrite(&[0, 0, self.most_held(), 0], new);
        }
        rows.overwrite_each(&self.held, new)
    }

    /// The present without its trailing zeros, given the held and new rows.
    pub fn without_dropped(&self, rows: &Array) -> Result<Array> {
        let kept = self.kept();
        let longest = kept.iter().copied().max().unwrap_or(0);
        if !self.drops_rows() {
            return rows.narrow(2, 0, longest);
        }
        let sequence = |index: usize| {
            let rows = rows.narrow(0, index as i64, 1)?.narrow(2, self.dropped[index], kept[index])?;
            rows.pad_axis(2, (0, longest - kept[index]), 0)
        };
        Array::concat(&(0..kept.len()).map(sequence).collect::<Result<Vec<_>>>()?, 0)
    }

    /// The held and new rows, with zeros after each shorter sequence.
    fn joined(&self, earlier: &Array, new: &Array) -> Result<Array> {
        if !self.is_ragged() {
            return Array::concat(&[earlier.clone(), new.clone()], 2);
        }
        let held = Array::vector(DType::I32, self.held.iter().copied())?.along(0, 4)?;
        let valid = Array::iota(self.most_held(), DType::I32)?.along(2, 4)?.lt(held)?;
        self.append(earlier.or_else(&valid, 0)?.pad_axis(2, (0, self.added), 0)?, new)
    }
}

/// The first `length` rows of the keys and of the values.
fn apart(rows: &Array, length: i64) -> Result<[Array; 2]> {
    let [both, heads, _, width] = shape::dims(rows.shape(), "the cache")?;
    let half = |first| {
        rows.slice(&[(first, both / 2), (0, heads), (0, length), (0, width)].map(|it| Span::new(it.0, it.1)))
    };
    Ok([half(0)?, half(both / 2)?])
}

impl Context<'_> {
    /// Returns the `growth.end()` keys and values to attend to, and the presents. `pasts` are from `Reader::past`,
    /// and `new` is `[2 B, H, added, D]`.
    pub fn extend_cache(
        &self,
        pasts: Option<[In; 2]>,
        new: &Array,
        growth: &Growth,
    ) -> Result<([Array; 2], [Value; 2])> {
        let ([both, heads, _, width], growth) =
            (shape::dims(new.shape(), "the new rows")?, &growth.for_keys_and_values());
        if let Some([keys, values]) = pasts {
            let [_, _, length, own_width] = shape::dims(&self.shape(keys), "the past")?;
            let makes_room = matches!(self.value(keys), Value::Caller(cache) if cache.makes_room);
            let width = if makes_room { own_width } else { width };
            shape::expect(&self.shape(keys), &[both / 2, heads, length, width], "the past")?;
            shape::expect(&self.shape(values), &self.shape(keys), "past_value")?;
        }
        let rows = match pasts.map(|pasts| pasts.map(|past| self.value(past))) {
            Some([Value::Caller(keys), Value::Caller(values)]) => {
                let caches = self.direct.and_then(|direct| direct.caches);
                let caches =
                    caches.ok_or_else(|| Error::Internal("a cache is in a compiled graph".into()))?;
                let rows = caches.extend([keys, values], new, growth)?;
                let shape = || shape::splice(&keys.shape, 2, &[growth.capacity]);
                let presents =
                    [keys, values].map(|past| Value::Caller(CallerCache { shape: shape(), ..**past }.into()));
                return Ok((apart(&rows, growth.end())?, presents));
            }
            Some(pasts) => {
                let [keys, values] = pasts.map(|past| past.to_array()?.narrow(2, 0, growth.most_held()));
                growth.joined(&Array::concat(&[keys?, values?], 0)?, new)?
            }
            None => new.clone(),
        };
        let kept = growth.without_dropped(&rows)?;
        let presents = apart(&kept.pad_axis(2, (0, growth.capacity - kept.shape()[2]), 0)?, growth.capacity)?;
        Ok((apart(&rows, growth.end())?, presents.map(Value::from)))
    }
}
