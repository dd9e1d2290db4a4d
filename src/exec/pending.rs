//! What lazy stages leave for the next evaluation: arrays to compute, and checks to make on them.

use std::sync::Arc;

use crate::error::{Error, Result};
use crate::lowering::{Check, Checks, Judge};
use crate::mlx::{self, Array, WeakArray};

/// An array that is dropped meanwhile is not wanted, and is computed only as far as others need it.
#[derive(Default)]
pub struct Pending {
    arrays: Vec<WeakArray>,
    /// Those among them that the host will read.
    shown: Vec<WeakArray>,
    /// Each with the label of its node, and its packed witness.
    judges: Vec<(Arc<str>, Judge, Array)>,
}

impl Pending {
    pub fn is_empty(&self) -> bool {
        self.arrays.is_empty() && self.judges.is_empty()
    }

    pub fn compute(&mut self, array: &Array) {
        self.arrays.push(array.downgrade());
    }

    /// The array must come from `contiguous`.
    pub fn show(&mut self, array: &Array) {
        self.compute(array);
        self.shown.push(array.downgrade());
    }

    pub fn judge(&mut self, label: Arc<str>, witness: &Array, judge: Judge) -> Result<()> {
        self.judges.push((label, judge, witness.contiguous()?));
        Ok(())
    }

    /// Takes those that have a witness.
    pub(super) fn add_checks(&mut self, checks: Checks) -> Result<()> {
        let judges = checks.list.into_iter().filter_map(|(label, check)| match check {
            Check::Witness(judge) => Some((label, judge)),
            Check::FedIndices { .. } => None,
        });
        judges.zip(checks.witnesses).try_for_each(|((label, judge), it)| self.judge(label, &it, judge))
    }

    /// The arrays are left to whatever needs them.
    pub(super) fn move_checks_to(self, checks: &mut Checks) {
        for (label, judge, witness) in self.judges {
            checks.list.push((label, Check::Witness(judge)));
            checks.witnesses.push(witness);
        }
    }

    pub fn wanted(&self) -> Vec<Array> {
        let witnesses = self.judges.iter().map(|it| it.2.clone());
        self.arrays.iter().filter_map(WeakArray::upgrade).chain(witnesses).collect()
    }

    /// Computes what is not yet started, waits for all of it, and makes the checks.
    pub fn finish(self) -> Result<()> {
        mlx::evaluate(&self.wanted())?;
        let shown: Vec<_> = self.shown.iter().filter_map(WeakArray::upgrade).collect();
        // A buffer can go to the caller only once the commands that read it have let go.
        if shown.iter().any(Array::is_worth_sharing) {
            mlx::wait_for_device()?;
        }
        shown.iter().try_for_each(Array::expose)?;
        let verdict = |(label, judge, witness): (Arc<str>, Judge, Array)| {
            let value = witness.expose().and_then(|()| witness.view().expect("just exposed").item());
            value.and_then(|value| judge(value)).map_err(|error| error.at(&label)).err()
        };
        // An overflow may be the cause of the other failures.
        let failures = self.judges.into_iter().filter_map(verdict);
        failures.min_by_key(|error| !matches!(error, Error::Overflow)).map_or(Ok(()), Err)
    }
}
