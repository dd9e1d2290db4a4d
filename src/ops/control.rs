//! Control flow. Each body is a program of its own, which runs inside the partition.

use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Graph, Tensor, Types, ValueId, shape};
use crate::lowering::{In, Lowering, Reader, Runner, Value};
use crate::mlx::Array;

const LIMITS: &str = "Inside a partition from ONNX Runtime 1.27; before that, its bodies are partitions.";

pub const OPS: &[Op] = &[
    onnx("If", 1..=25, branch).limits(LIMITS),
    onnx("Loop", 1..=25, repeat).limits(LIMITS),
    onnx("Scan", 8..=8, batched_scan).limits("No `sequence_lens`."),
    onnx("Scan", 9..=25, scan).limits(LIMITS),
];

fn branch(node: &mut Reader) -> Result<Lowering, Decline> {
    let (condition, then, otherwise) =
        (node.host_input(0)?, node.body("then_branch")?.0, node.body("else_branch")?.0);
    node.makes_outputs(node.output_count());
    Ok(Lowering::control(move |cx, runner| {
        runner.call(if cx.number(condition)?.is_true() { then } else { otherwise }, Vec::new(), false)
    })
    .forwards())
}

/// Collects one output of a body, turn by turn.
#[derive(Clone)]
struct Stack {
    /// The result when the body never runs, with 0 for each dimension that the model does not fix.
    never_ran: Tensor,
    /// Earlier turns, joined.
    blocks: Vec<Value>,
    turns: Vec<Value>,
}

impl Stack {
    /// Metal limits the number of live buffers.
    const TURNS_IN_A_BLOCK: usize = 1024;

    fn for_outputs(body: &Graph, first: usize) -> Result<Vec<Self>, Decline> {
        ensure!(
            first <= body.outputs.len(),
            "the body has {} outputs, expected at least {first}",
            body.outputs.len()
        );
        let stack = |&output: &usize| {
            let info = &body.values[output];
            let dims = std::iter::once(0).chain(info.shape.iter().flatten().map(|dim| dim.unwrap_or(0)));
            let never_ran = Tensor::new(info.dtype().unwrap_or(DType::F32), dims.collect(), [].into())?;
            Ok(Self { never_ran, blocks: Vec::new(), turns: Vec::new() })
        };
        body.outputs[first..].iter().map(stack).collect()
    }

    fn joined(&self) -> Result<Array> {
        let blocks = self.blocks.iter().map(Value::to_array);
        let parts = blocks
            .chain(self.turns.iter().map(|turn| turn.to_array()?.insert_axis(0)))
            .collect::<Result<Vec<_>>>()?;
        if parts.is_empty() { Array::from_host(&self.never_ran) } else { Array::concat(&parts, 0) }
    }

    fn push(&mut self, value: Value, runner: &dyn Runner) -> Result<()> {
        self.turns.push(value);
        if self.turns.len() == Self::TURNS_IN_A_BLOCK {
            let recent = Self {
                blocks: Vec::new(),
                turns: std::mem::take(&mut self.turns),
                never_ran: self.never_ran.clone(),
            };
            self.blocks.extend(runner.compute(&|| Ok(vec![recent.joined()?]))?);
        }
        Ok(())
    }
}

/// Moves a turn's trailing results onto the stacks, and leaves the carried ones.
fn collect(results: &mut Vec<Value>, stacks: &mut [Stack], runner: &dyn Runner) -> Result<()> {
    let stacked = results.split_off(results.len() - stacks.len());
    stacks.iter_mut().zip(stacked).try_for_each(|(stack, value)| stack.push(value, runner))
}

/// Of a value of a loop's body, which runs only while its own condition holds.
fn is_always_true(body: &Graph, value: ValueId) -> bool {
    match body.nodes.iter().find(|node| node.output(0) == Some(value)) {
        Some(node) => node.is("Identity") && node.input(0).is_some_and(|it| is_always_true(body, it)),
        None => {
            let constant = body.values[value].small_constant().and_then(|it| it.item().ok());
            value == body.inputs[1] || constant.is_some_and(|it| it.is_true())
        }
    }
}

fn repeat(node: &mut Reader) -> Result<Lowering, Decline> {
    let (most, first_condition) = (node.optional_host_input(0)?, node.optional_host_input(1)?);
    let initial =
        (2..node.input_count()).map(|index| node.any_input(index)).collect::<Result<Vec<_>, _>>()?;
    let (body, graph) = node.body("body")?;
    ensure!(
        node.own_inputs(graph) == initial.len() + 2,
        "the body has {} inputs, expected {}",
        node.own_inputs(graph),
        initial.len() + 2
    );
    let stacks = Stack::for_outputs(graph, initial.len() + 1)?;
    // Some exporters declare the counter and the condition as vectors of one.
    let [counter_shape, condition_shape] =
        [0, 1].map(|index| vec![1; graph.values[graph.inputs[index]].rank().unwrap_or(1).min(1)]);
    let may_end_itself = !is_always_true(graph, graph.outputs[0]);
    node.makes_outputs(initial.len() + stacks.len());
    Ok(Lowering::control(move |cx, runner| {
        let most = most.map_or(Ok(i64::MAX), |most| cx.int(most))?;
        let begins =
            first_condition.map_or(Ok(true), |condition| cx.number(condition).map(|it| it.is_true()))?;
        let (mut carried, mut stacks): (Vec<_>, _) =
            (initial.iter().map(|&input| cx.value(input).clone()).collect(), stacks.clone());
        let mut turn = 0;
        let mut take_turn = || {
            let counter = Tensor::scalar(DType::I64, turn).reshape(&counter_shape)?;
            let condition = Tensor::scalar(DType::Bool, true).reshape(&condition_shape)?;
            let arguments = [counter.into(), condition.into()].into_iter().chain(carried.drain(..)).collect();
            carried = runner.call(body, arguments, may_end_itself)?;
            let verdict = carried.remove(0);
            collect(&mut carried, &mut stacks, runner)?;
            turn += 1;
            Ok(turn < most && (!may_end_itself || runner.read(&verdict)?.item()?.is_true()))
        };
        if begins && most > 0 {
            runner.repeat(body, &mut take_turn)?;
        }
        if !stacks.is_empty() {
            carried.extend(runner.compute(&|| stacks.iter().map(Stack::joined).collect())?);
        }
        Ok(carried)
    }))
}

/// The axis that a scanned tensor is cut or stacked along, and whether it runs backwards.
type Course = (i64, bool);

const TURNS_SLICED_AT_ONCE: i64 = 64;

struct Scan {
    body: crate::lowering::Body,
    states: usize,
    inputs: Vec<Course>,
    outputs: Vec<Course>,
    stacks: Vec<Stack>,
}

impl Scan {
    fn read(
        node: &mut Reader,
        first_input: usize,
        input_directions: &str,
    ) -> Result<(Self, Vec<In>), Decline> {
        let operands = (first_input..node.input_count())
            .map(|index| node.input(index, Types::ANY))
            .collect::<Result<Vec<_>, _>>()?;
        let (scanned, (body, graph)) = (node.positive("num_scan_inputs")? as usize, node.body("body")?);
        ensure!(
            scanned <= operands.len(),
            "num_scan_inputs is {scanned}, and there are {} inputs",
            operands.len()
        );
        let states = operands.len() - scanned;
        let stacks = Stack::for_outputs(graph, states)?;
        let mut courses = |axes: &str, directions: &str, count: usize| -> Result<Vec<Course>, Decline> {
            let (axes, directions) =
                (node.attr_or(axes, vec![0; count])?, node.attr_or(directions, vec![0i64; count])?);
            ensure!(
                axes.len() == count && directions.len() == count,
                "the axes are {axes:?} and the directions {directions:?}, expected {count} of each"
            );
            Ok(axes.into_iter().zip(directions.into_iter().map(|direction| direction == 1)).collect())
        };
        let (inputs, outputs) = (
            courses("scan_input_axes", input_directions, scanned)?,
            courses("scan_output_axes", "scan_output_directions", stacks.len())?,
        );
        node.makes_outputs(states + stacks.len());
        Ok((Self { body, states, inputs, outputs, stacks }, operands))
    }

    fn run(&self, operands: &[Value], runner: &dyn Runner) -> Result<Vec<Value>> {
        let (mut states, scanned, mut stacks) =
            (operands[..self.states].to_vec(), &operands[self.states..], self.stacks.clone());
        let axes = scanned
            .iter()
            .zip(&self.inputs)
            .map(|(x, course)| shape::axis(course.0, x.shape().len()))
            .collect::<Result<Vec<_>>>()?;
        let lengths: Vec<_> = scanned.iter().zip(&axes).map(|(x, &axis)| x.shape()[axis]).collect();
        ensure!(
            lengths.iter().all(|&length| length == lengths[0]),
            "the scanned inputs have lengths {lengths:?}, expected one length"
        );
        let (mut slices, mut turn) = (Vec::new().into_iter(), 0);
        let mut take_turn = || {
            let slice = |turn: i64, index: usize| {
                scanned[index]
                    .to_array()?
                    .select(axes[index], if self.inputs[index].1 { lengths[0] - 1 - turn } else { turn })
            };
            if turn % TURNS_SLICED_AT_ONCE == 0 {
                let turns = turn..lengths[0].min(turn + TURNS_SLICED_AT_ONCE);
                let of_turn = |turn| (0..scanned.len()).map(move |index| slice(turn, index));
                slices = runner.compute(&|| turns.clone().flat_map(of_turn).collect())?.into_iter();
            }
            states.extend(slices.by_ref().take(scanned.len()));
            states = runner.call(self.body, std::mem::take(&mut states), false)?;
            collect(&mut states, &mut stacks, runner)?;
            turn += 1;
            Ok(turn < lengths[0])
        };
        if lengths[0] > 0 {
            runner.repeat(self.body, &mut take_turn)?;
        }
        let laid_out = |(stack, &(axis, backwards)): (&Stack, &Course)| {
            let joined = if backwards { stack.joined()?.flip(0)? } else { stack.joined()? };
            joined.move_axis(0, shape::axis(axis, joined.rank())?)
        };
        states.extend(runner.compute(&|| stacks.iter().zip(&self.outputs).map(laid_out).collect())?);
        Ok(states)
    }
}

fn scan(node: &mut Reader) -> Result<Lowering, Decline> {
    let (scan, _) = Scan::read(node, 0, "scan_input_directions")?;
    Ok(Lowering::control(move |cx, runner| scan.run(cx.operands, runner)))
}

/// The first form of `Scan`, in which everything has a leading batch axis.
fn batched_scan(node: &mut Reader) -> Result<Lowering, Decline> {
    let (scan, operands) = Scan::read(node, 1, "directions")?;
    Ok(Lowering::control(move |cx, runner| {
        let batch = cx.shape(operands[0]).first().copied().unwrap_or(0);
        let same_batch = operands.iter().all(|&operand| cx.shape(operand).first() == Some(&batch));
        ensure!(batch > 0 && same_batch, "the inputs must share a first dimension of 1 or more");
        let row = |row| {
            scan.run(
                &runner.compute(&|| cx.operands.iter().map(|it| it.to_array()?.select(0, row)).collect())?,
                runner,
            )
        };
        let rows = (0..batch).map(row).collect::<Result<Vec<_>>>()?;
        let output = |index: usize| {
            Array::stack(&rows.iter().map(|row| row[index].to_array()).collect::<Result<Vec<_>>>()?, 0)
        };
        runner.compute(&|| (0..rows[0].len()).map(output).collect())
    }))
}
