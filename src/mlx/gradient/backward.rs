//! Walks a trail back.
//!
//! A long one is cut into segments. Only what crosses from one to the next is kept from the forward pass, and each
//! is computed again once the one after it is done.

use std::collections::HashMap;
use std::collections::hash_map::Entry::Vacant;

use super::maker::id;
use super::{Backward, Entry, Trail};
use crate::error::{Error, Result};
use crate::ir::DType;
use crate::mlx::Array;

/// About as many arrays cross a cut.
const CROSSING: usize = 4;

/// By the id of each array of the forward pass that the gradient is to read anew.
type Repeated = HashMap<usize, Array>;

impl Entry {
    fn bytes(&self) -> usize {
        match &self.backward {
            Backward::Mlx(maker) if !maker.only_views() => self.outputs.iter().map(Array::byte_size).sum(),
            _ => 0,
        }
    }
}

/// The last one first. Their size balances what one holds with what crosses all the cuts.
fn segments(mut entries: &[Entry], least_bytes: usize) -> Vec<&[Entry]> {
    let (total, largest) =
        entries.iter().map(Entry::bytes).fold((0, 0), |all, it| (all.0 + it, all.1.max(it)));
    let size = least_bytes.max((total as u128 * (CROSSING * largest) as u128).isqrt() as usize);
    let mut segments = Vec::new();
    while !entries.is_empty() {
        let mut bytes = 0;
        let is_full = |entry: &Entry| {
            bytes += entry.bytes();
            bytes > size
        };
        let (earlier, last) = entries.split_at(entries.iter().rposition(is_full).unwrap_or(0));
        entries = earlier;
        segments.push(last);
    }
    segments
}

fn current(arrays: &[Array], repeated: &Repeated) -> Vec<Array> {
    arrays.iter().map(|it| repeated.get(&id(it)).unwrap_or(it).clone()).collect()
}

impl Trail {
    pub(super) fn go_back(&mut self, result: &Array, slope: &Array, mark: usize) -> Result<()> {
        self.add_slope(result, slope)?;
        let entries = self.entries.split_off(mark);
        for (index, segment) in segments(&entries, self.settings.kept_bytes).into_iter().enumerate() {
            let repeated = if index == 0 { Repeated::new() } else { self.repeat(segment)? };
            for entry in segment.iter().rev() {
                self.step_back(entry, &repeated)
                    .map_err(|error| error.at("its gradient").at(&entry.label))?;
            }
        }
        Ok(())
    }

    /// It begins once every slope so far is computed. MLX would leave those of the sources to the very end.
    fn repeat(&self, segment: &[Entry]) -> Result<Repeated> {
        let turn = Array::zeros(&[], DType::F32)?.after(self.slopes.values())?;
        let mut repeated = Repeated::new();
        for Entry { backward, inputs, outputs, .. } in segment {
            let Backward::Mlx(maker) = backward else { continue };
            for input in inputs.iter().filter(|it| self.active.contains(&id(it))) {
                if let Vacant(place) = repeated.entry(id(input)) {
                    place.insert(input.after([&turn])?);
                }
            }
            repeated.extend(outputs.iter().map(id).zip(maker.repeat(&current(inputs, &repeated), outputs)?));
        }
        Ok(repeated)
    }

    fn add_slope(&mut self, of: &Array, slope: &Array) -> Result<()> {
        let slope = slope.cast(of.dtype())?;
        let sum = self.take_slope(of).map_or(Ok(slope.clone()), |it| it.add(&slope))?;
        self.slopes.insert(self.seen[&id(of)].0, sum);
        Ok(())
    }

    fn step_back(
        &mut self,
        Entry { backward, inputs, outputs, .. }: &Entry,
        repeated: &Repeated,
    ) -> Result<()> {
        let slopes: Vec<_> = outputs.iter().map(|it| self.take_slope(it)).collect();
        if slopes.iter().all(Option::is_none) {
            return Ok(());
        }
        let or_zeros = |(slope, of): (Option<Array>, &Array)| {
            slope.map_or_else(|| Array::zeros(of.shape(), of.dtype()), Ok)
        };
        let slopes = slopes.into_iter().zip(outputs).map(or_zeros).collect::<Result<Vec<_>>>()?;
        let wanted: Vec<_> = (0..inputs.len()).filter(|&at| self.active.contains(&id(&inputs[at]))).collect();
        let [operands, results] = [inputs, outputs].map(|it| current(it, repeated));
        let found = match backward {
            Backward::Mlx(maker) => maker.gradients(&operands, &results, &slopes, &wanted)?,
            Backward::Own(rule) => {
                let all = rule(&operands, &results[0], &slopes[0])?;
                let picked: Option<_> = wanted.iter().map(|&at| all.get(at).cloned()).collect();
                picked.ok_or_else(|| Error::Invalid("there is none by that input".into()))?
            }
        };
        wanted.iter().zip(found).try_for_each(|(&at, slope)| self.add_slope(&inputs[at], &slope))
    }
}
