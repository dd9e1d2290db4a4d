//! What a lowering sees of one run.

use std::borrow::Cow;
use std::sync::Arc;

use super::{Bounds, Check, Checks, Direct, HostIn, In, Value};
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
    /// The step is provisional, and the run is a repeat: its float16 operands have been widened.
    pub keeps_range: bool,
    /// The run is a repeat, whether or not the step is provisional.
    pub is_repeat: bool,
    /// `None` in a compiled graph and while loading.
    pub direct: Option<&'a Direct<'a>>,
    pub checks: &'a mut Checks,
}

impl Context<'_> {
    pub fn value(&self, input: In) -> &Value {
        &self.operands[input.index]
    }

    /// The type that a result has on this run, given the one that it is declared with.
    pub fn provisional(&self, declared: DType) -> DType {
        if self.keeps_range { declared.widened() } else { declared }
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

    /// As `read`, without a copy: the result's `view` and `exposed_bytes` work.
    pub fn show(&self, input: In) -> Result<Array> {
        self.array(input)?.to_readable()
    }

    /// Fails the run if `judge` rejects the greatest element of `evidence`, which is NaN if any is.
    /// The graph still runs to its end first, so it must be safe whatever the verdict.
    pub fn check_greatest(
        &mut self,
        evidence: &Array,
        judge: impl Fn(Number) -> Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        if !evidence.is_empty() {
            self.checks.witnesses.push(evidence.max_of_all()?);
            self.checks.list.push((self.label.clone(), Check::Witness(Arc::new(judge))));
        }
        Ok(())
    }

    /// An integer input that must lie within `bounds`, or the run fails. The result is safe to index with.
    pub fn bounded(&mut self, input: In, bounds: Bounds) -> Result<Array> {
        let values = self.array(input)?;
        match (self.value(input).host(), self.origins[input.index]) {
            (Some(known), _) => bounds.check_all(known)?,
            (None, Some(input)) if bounds.least <= bounds.greatest => {
                self.checks.list.push((self.label.clone(), Check::FedIndices { input, bounds }))
            }
            _ => return self.clamped(&values, bounds),
        }
        Ok(values)
    }

    /// As `bounded`, for an array computed on the device.
    pub fn clamped(&mut self, values: &Array, bounds: Bounds) -> Result<Array> {
        ensure!(
            bounds.least <= bounds.greatest || values.is_empty(),
            "any {} is out of range for a dimension of 0",
            bounds.what
        );
        let (wide, none) = (values.cast(DType::I64)?, i64::MIN);
        let clamped = wide.clamp(bounds.least, bounds.greatest)?;
        let offenders = wide.maximum(none + 1)?.or_else(&wide.ne(&clamped)?, none)?;
        self.check_greatest(&offenders, move |value| {
            if value.int() == none.into() { Ok(()) } else { bounds.check(value.int()) }
        })?;
        clamped.cast(values.dtype())
    }

    /// An input of indices into a dimension of `length`, of which negative ones count from the end.
    pub fn indices(&mut self, input: In, length: i64) -> Result<Array> {
        self.bounded(input, Bounds::indices(length))
    }

    /// An input of counts or positions from 0 to `greatest`, as int32.
    pub fn up_to(&mut self, input: In, what: &'static str, greatest: i64) -> Result<Array> {
        self.bounded(input, Bounds { least: 0, greatest, what })?.cast(DType::I32)
    }
}
