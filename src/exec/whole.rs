//! Calls a partition as part of a larger graph, such as a loss and its gradient, and compiles all of that as one.

use std::sync::{Arc, Mutex};

use super::{Call, Ending, Feed, Partition, Pending, Precautions};
use crate::error::{Error, Result};
use crate::ir::Tensor;
use crate::lowering::{Bounds, CallerCache, CallerCaches, Check, Checks, Growth, Value};
use crate::memory::lock;
use crate::mlx::{self, Array, Tape};
use crate::options::Compile;
use crate::replay::{Traced, Way, signature};
use crate::report;

/// Adds calls of the partition's parts to the lazy graph.
pub struct Caller<'a> {
    call: Call<'a>,
    /// The host's copy of each input of the first part that came from there.
    fed: &'a [Option<Tensor>],
    checks: Mutex<Checks>,
}

type Build<'a> = &'a dyn Fn(&Caller, Vec<Value>) -> Result<Vec<Array>>;

impl Caller<'_> {
    /// Returns that part's first output.
    pub fn call(&self, part: usize, inputs: Vec<Value>) -> Result<Array> {
        let (outputs, pending) = self.call.make_part(part, inputs, self, Ending::Lazy)?;
        pending.move_checks_to(&mut lock(&self.checks));
        outputs[0].to_array()
    }

    /// Has the call repeated with float32's range, unless it has that, if `evidence` holds an infinity or NaN.
    pub fn watch(&self, evidence: &Array) -> Result<()> {
        if !self.call.precautions.keeps_range && !evidence.is_empty() {
            let judge =
                |it: crate::ir::Number| if it.float().is_finite() { Ok(()) } else { Err(Error::Overflow) };
            let mut checks = lock(&self.checks);
            checks.witnesses.push(evidence.abs()?.max_of_all()?);
            checks.list.push(("".into(), Check::Witness(Arc::new(judge))));
        }
        Ok(())
    }
}

fn check_fed(fed: &[Option<Tensor>], input: usize, bounds: Bounds, label: &str) -> Result<()> {
    let indices = fed[input].as_ref().ok_or_else(|| Error::Internal("indices were not fed".into()))?;
    bounds.check_all(indices).map_err(|error| error.at(label))
}

impl Feed for Caller<'_> {
    fn check_indices(&self, input: usize, bounds: Bounds, label: &Arc<str>) -> Result<()> {
        lock(&self.checks).list.push((label.clone(), Check::FedIndices { input, bounds }));
        check_fed(self.fed, input, bounds, label)
    }
}

impl CallerCaches for Caller<'_> {
    fn extend(&self, _: [&CallerCache; 2], _: &Array, _: &Growth) -> Result<Array> {
        Err(Error::Internal("no cache stays with this caller".into()))
    }
}

impl Partition {
    /// Computes what `build` makes of `operands`, which must decide its graph. A host value among them is part of
    /// the signature. Only on the MLX thread.
    ///
    /// A signature is compiled at first sight, so that its rounding does not depend on the calls before it.
    pub fn compute_whole(
        &self,
        fed: &[Option<Tensor>],
        operands: &[Value],
        build: Build,
    ) -> Result<Vec<Array>> {
        let mut precautions =
            Precautions { avoids_tapes: !self.can_compile_whole(), ..Precautions::default() };
        loop {
            let attempt = self.add_whole(fed, operands, build, precautions).and_then(|(arrays, checks)| {
                let mut pending = Pending::default();
                arrays.iter().for_each(|array| pending.compute(array));
                pending.add_checks(checks)?;
                let ((), peak) = mlx::with_peak(|| pending.finish())?;
                self.settings().account.note_working_memory(peak);
                report::add(|| serde_json::json!({ "event": "whole", "peak": peak }));
                Ok(arrays)
            });
            match attempt {
                Ok(arrays) => return Ok(arrays),
                Err(error) => {
                    precautions = precautions.remedy(&error, !precautions.avoids_tapes).ok_or(error)?
                }
            }
        }
    }

    fn can_compile_whole(&self) -> bool {
        let is_one_graph = |plan: &crate::plan::Plan| {
            plan.stages.iter().all(|it| !it.needs_results && !it.is_control())
                && plan.slots.iter().all(|it| it.fresh.is_none())
        };
        self.settings().compile != Compile::Never && self.programs.iter().all(|it| is_one_graph(&it.plan))
    }

    fn add_whole(
        &self,
        fed: &[Option<Tensor>],
        operands: &[Value],
        build: Build,
        precautions: Precautions,
    ) -> Result<(Vec<Array>, Checks)> {
        let add = |operands| {
            let call = Call::new(self, Precautions { avoids_tapes: true, ..precautions }, &|| Ok(()));
            let caller = Caller { call, fed, checks: Mutex::default() };
            let (arrays, tally) = mlx::tallied(|| build(&caller, operands));
            report::add(|| serde_json::json!({ "event": "whole graph", "launches": tally.launches }));
            Ok((arrays?, std::mem::take(&mut *lock(&caller.checks))))
        };
        if precautions.avoids_tapes {
            return add(operands.to_vec());
        }
        let mut inputs = Vec::new();
        let outlines =
            operands.iter().map(|it| signature::split(it, &mut inputs)).collect::<Result<Vec<_>>>()?;
        let mut known = self.whole[usize::from(precautions.keeps_range)].lock();
        if known.visit(&outlines, true, false) != Way::Replayed {
            let mut traced = Traced::default();
            let mut trace = |inputs: Vec<Array>| {
                let (results, checks) = add(signature::join(&outlines, &mut inputs.into_iter())?)?;
                let mut arrays = Vec::new();
                let outputs = results.into_iter().map(|it| signature::split(&it.into(), &mut arrays));
                traced = Traced { outputs: outputs.collect::<Result<_>>()?, checks: checks.list };
                Ok([arrays, checks.witnesses].concat())
            };
            let uses_float64 =
                self.plan().stages.iter().flat_map(|it| &it.stretches).any(|it| it.uses_float64);
            let (fuse, group) = (self.settings().fuses() && !uses_float64, &self.settings().precomputed);
            let tape = Tape::compile(&inputs, fuse, group, &mut trace)?;
            known.keep(outlines, Way::Compiled, tape, traced);
        }
        let (tape, traced) = known.latest_tape().expect("it was kept, now or earlier");
        for (label, check) in &traced.checks {
            if let Check::FedIndices { input, bounds } = *check {
                check_fed(fed, input, bounds, label)?;
            }
        }
        let mut arrays = tape.replay(&inputs)?.into_iter();
        let results = signature::join(&traced.outputs, &mut arrays)?;
        let checks = Checks { list: traced.checks.clone(), witnesses: arrays.collect() };
        Ok((results.iter().map(Value::to_array).collect::<Result<_>>()?, checks))
    }
}
