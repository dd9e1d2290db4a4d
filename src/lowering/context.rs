//! What a lowering sees of one run.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Check, Checks, HostIn, In, Value};
use crate::error::{Error, Result, ensure};
use crate::ir::{DType, Number, SMALL_TENSOR, Tensor, shape};
use crate::mlx::Array;

pub struct Context<'a> {
    pub label: &'a Arc<str>,
    pub operands: &'a [Value],
    /// For each operand, the caller's input whose elements it holds, if any.
    pub origins: &'a [Option<usize>],
    /// A later step needs this one's results on the host.
    pub must_fold: bool,
    pub checks: &'a mut Checks,
}

impl Context<'_> {
    pub fn value(&self, input: In) -> &Value {
        &self.operands[input.index]
    }

    pub fn shape(&self, input: In) -> Cow<'_, [i64]> {
        self.value(input).shape()
    }

    pub fn rank(&self, input: In) -> usize {
        self.shape(input).len()
    }

    pub fn axis(&self, axis: i64, of: In) -> Result<usize> {
        shape::axis(axis, self.rank(of))
    }

    pub fn array(&self, input: In) -> Result<Array> {
        self.value(input).to_array()
    }

    pub fn optional(&self, input: Option<In>) -> Result<Option<Array>> {
        input.map(|input| self.array(input)).transpose()
    }

    pub fn arrays(&self, inputs: &[In]) -> Result<Vec<Array>> {
        inputs.iter().map(|&input| self.array(input)).collect()
    }

    /// An input `[N, C, spatial...]` as `[N, spatial..., C]`.
    pub fn channels_last(&self, input: In) -> Result<Array> {
        let rank = self.rank(input);
        ensure!(
            rank >= 2,
            "the input has shape {:?}, expected a batch and a channel axis",
            self.shape(input)
        );
        self.value(input).to_channels_last(rank)
    }

    pub fn host(&self, input: HostIn) -> Result<&Tensor> {
        self.operands[input.0].host().ok_or_else(|| Error::Internal("a host input is on the device".into()))
    }

    pub fn ints(&self, input: HostIn) -> Result<Vec<i64>> {
        Ok(self.host(input)?.ints())
    }

    pub fn optional_ints(&self, input: Option<HostIn>) -> Result<Option<Vec<i64>>> {
        input.map(|input| self.ints(input)).transpose()
    }

    pub fn number(&self, input: HostIn) -> Result<Number> {
        self.host(input)?.item()
    }

    pub fn int(&self, input: HostIn) -> Result<i64> {
        self.number(input)?;
        Ok(self.ints(input)?[0])
    }

    /// Whether a result of that shape is to be computed on the host, where all operands then are.
    pub fn folds(&self, result: &[i64]) -> bool {
        let small = || shape::size(result).is_ok_and(|size| size <= SMALL_TENSOR);
        self.operands.iter().all(|operand| operand.host().is_some()) && (self.must_fold || small())
    }

    /// An operand's host value. Only valid after `folds` said yes.
    pub fn folded(&self, input: In) -> &Tensor {
        self.value(input).host().expect("a folded operand is on the host")
    }

    /// Evaluates an array now. Only for lowerings marked `reads_back`.
    pub fn read(&self, array: &Array) -> Result<Tensor> {
        array.to_host()
    }

    /// Fails the run if `judge` rejects the greatest element of `evidence`, an integer or boolean array.
    /// The graph still runs to its end first, so it must be safe whatever the verdict.
    pub fn check_greatest(
        &mut self,
        evidence: &Array,
        judge: impl Fn(i128) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        if !evidence.is_empty() {
            self.checks.witnesses.push(evidence.max_of_all()?);
            self.checks.list.push((self.label.clone(), Check::Witness(Arc::new(judge))));
        }
        Ok(())
    }

    /// An input of indices into a dimension of `length`, safe to gather or scatter with. Negative ones
    /// count from the end, and any out of range fails the run.
    pub fn indices(&mut self, input: In, length: i64) -> Result<Array> {
        let indices = self.array(input)?;
        match (self.value(input).host(), self.origins[input.index]) {
            (Some(known), _) => Check::indices(known, length)?,
            (None, Some(input)) if length > 0 => {
                self.checks.list.push((self.label.clone(), Check::FedIndices { input, length }))
            }
            _ => return self.checked_indices(&indices, length),
        }
        Ok(indices)
    }

    /// As `indices`, for an array computed on the device.
    pub fn checked_indices(&mut self, indices: &Array, length: i64) -> Result<Array> {
        ensure!(length > 0 || indices.is_empty(), "there are indices into a dimension of 0");
        // Interleaving 0, -1, 1, -2, ... lets one maximum find the worst index of either sign.
        let wide = indices.cast(DType::I64)?;
        let doubled = wide.shift_left(1)?;
        let interleaved = doubled.or_else(&wide.ge(0)?, doubled.bit_not()?)?.cast(DType::U64)?;
        self.check_greatest(&interleaved, move |worst| {
            Check::index(if worst % 2 == 0 { worst / 2 } else { !(worst / 2) }, length)
        })?;
        wide.clamp(-length, length - 1)?.cast(DType::I32)
    }

    /// Fails the run unless every element of the integer array is in `low..=high`. Returns it clamped.
    pub fn within(&mut self, values: &Array, what: &'static str, low: i64, high: i64) -> Result<Array> {
        let wide = values.cast(DType::I64)?;
        let outside = wide.lt(low)?.or(&wide.gt(high)?)?;
        let unseen = i64::MIN;
        let offenders = wide.maximum(unseen + 1)?.or_else(&outside, unseen)?;
        self.check_greatest(&offenders, move |value| {
            ensure!(value == unseen.into(), "{what} holds {value}, expected {low} to {high}");
            Ok(())
        })?;
        wide.clamp(low, high)?.cast(DType::I32)
    }
}
