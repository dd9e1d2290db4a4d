//! Runs a control-flow step, which calls its bodies as programs of their own.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::call::{Ending, Pass, read};
use super::trace::check_results;
use super::{Program, missing};
use crate::error::{Result, ensure};
use crate::ir::Tensor;
use crate::lowering::{Action, Body, Checks, Context, Runner, Value};
use crate::memory::lock;
use crate::mlx::{self, Array, Device};

/// A loop that needs no result on the host waits this often, which bounds what is queued and left unchecked.
const TURNS_BETWEEN_WAITS: usize = 64;
/// A trip to the MLX thread and a start of the device each cost as much as several steps, so short turns share them.
const STEPS_AT_ONCE: usize = 64;

struct Bodies<'a> {
    programs: &'a [Program],
    pass: Pass<'a>,
    captures: &'a [Value],
    device: Device,
    ending: Ending,
    turns: AtomicUsize,
}

impl Program {
    fn turns_at_once(&self) -> usize {
        match &self.plan.stages[..] {
            [only] if !only.is_control() => STEPS_AT_ONCE / only.steps().count().clamp(4, STEPS_AT_ONCE),
            _ => 1,
        }
    }

    pub(super) fn run_control(
        &self,
        pass: Pass,
        index: usize,
        inputs: Vec<Value>,
        ending: Ending,
    ) -> Result<Vec<Value>> {
        let stage = &self.plan.stages[index];
        let step = stage.first_step();
        let Action::Control(control) = &step.lowering.action else {
            unreachable!("the stage is a control step")
        };
        let live = |slot| stage.live_in.binary_search(&slot).ok().map(|position| &inputs[position]);
        let operand =
            |slot: usize| self.constant(pass, slot).or(live(slot)).cloned().ok_or_else(|| missing(slot));
        let operands = step.reads().map(operand).collect::<Result<Vec<_>>>()?;
        let (operands, captures) = operands.split_at(operands.len() - step.captures);

        let context = Context {
            label: &step.label,
            operands,
            origins: &step.origins,
            must_fold: false,
            keeps_range: false,
            is_repeat: false,
            direct: None,
            checks: &mut Checks::default(),
        };
        // A loop's graph would grow with each turn.
        let ending = if step.lowering.properties.forwards { ending } else { Ending::Started };
        let bodies = Bodies {
            programs: &self.bodies[index],
            pass,
            captures,
            device: self.settings.device,
            ending,
            turns: 0.into(),
        };
        let results = control(&context, &bodies)
            .and_then(|results| check_results(step, &self.plan.slots, &results).map(|()| results));
        let results = results.map_err(|error| error.at(&step.label))?;
        let result = |&slot: &usize| {
            let position = step.outputs.iter().position(|&output| output == Some(slot));
            position.map(|position| results[position].clone()).ok_or_else(|| missing(slot))
        };
        stage.live_out.iter().map(result).collect()
    }
}

impl Runner for Bodies<'_> {
    fn repeat(&self, body: Body, turn: &mut (dyn FnMut() -> Result<bool> + Send)) -> Result<()> {
        let count = self.programs[body.0].turns_at_once();
        let mut some_turns = || (0..count).try_fold(true, |again, _| if again { turn() } else { Ok(false) });
        loop {
            (self.pass.call.may_go_on)()?;
            if !(if count > 1 { mlx::run(self.device, &mut some_turns) } else { some_turns() })? {
                return Ok(());
            }
        }
    }

    fn call(&self, body: Body, mut arguments: Vec<Value>, will_read: bool) -> Result<Vec<Value>> {
        let program = &self.programs[body.0];
        arguments.extend_from_slice(self.captures);
        ensure!(
            arguments.len() == program.plan.inputs.len(),
            "the body does not take as many inputs as it is given"
        );
        let ending = match self.turns.fetch_add(1, Relaxed) + 1 {
            turns if will_read || turns.is_multiple_of(TURNS_BETWEEN_WAITS) => Ending::Finished,
            turns if self.ending == Ending::Started && !turns.is_multiple_of(program.turns_at_once()) => {
                Ending::Lazy
            }
            _ => self.ending,
        };
        program.call(self.pass, arguments, ending)
    }

    fn read(&self, value: &Value) -> Result<Tensor> {
        read(value, self.device)
    }

    fn compute(&self, build: &(dyn Fn() -> Result<Vec<Array>> + Sync)) -> Result<Vec<Value>> {
        let pending = &self.pass.call.pending;
        mlx::run(self.device, || {
            let arrays = build()?;
            mlx::start(&arrays)?;
            arrays.iter().for_each(|array| lock(pending).compute(array));
            Ok(arrays.into_iter().map(Value::from).collect())
        })
    }
}
