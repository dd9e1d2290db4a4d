//! Sequences of tensors, which exporters use for lists around loops.

use super::movement::cut;
use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Tensor, Types, shape};
use crate::lowering::{Context, HostIn, Lowering, Reader, Value};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("SequenceEmpty", 11..=11, empty),
    onnx("SequenceConstruct", 11..=11, construct),
    onnx("SequenceLength", 11..=11, length),
    onnx("SequenceAt", 11..=11, at),
    onnx("SequenceInsert", 11..=11, insert),
    onnx("SequenceErase", 11..=11, erase),
    onnx("SplitToSequence", 11..=24, split),
    onnx("ConcatFromSequence", 11..=11, concat),
];

fn empty(node: &mut Reader) -> Result<Lowering, Decline> {
    node.ignore("dtype", "the output has that type");
    Ok(Lowering::new(|_| Ok(Vec::<Value>::new())))
}

fn construct(node: &mut Reader) -> Result<Lowering, Decline> {
    node.all_inputs(Types::ANY)?;
    Ok(Lowering::new(|cx| Ok(cx.operands.to_vec())))
}

fn length(node: &mut Reader) -> Result<Lowering, Decline> {
    let sequence = node.shape_input(0)?;
    Ok(Lowering::new(move |cx| Ok(Tensor::scalar(DType::I64, cx.value(sequence).items()?.len() as i64)))
        .folds())
}

/// A position from the front, at most `last`, which is also the default.
fn position(cx: &Context, given: Option<HostIn>, length: usize, last: i64) -> Result<usize> {
    let (given, length) = (given.map_or(Ok(last), |given| cx.int(given))?, length as i64);
    ensure!((-length..=last).contains(&given), "position {given} is out of range for a sequence of {length}");
    Ok(if given < 0 { given + length } else { given } as usize)
}

fn at(node: &mut Reader) -> Result<Lowering, Decline> {
    let (sequence, given) = (node.any_input(0)?, node.host_input(1)?);
    Ok(Lowering::new(move |cx| {
        let items = cx.value(sequence).items()?;
        Ok(items.at(position(cx, Some(given), items.len(), items.len() as i64 - 1)?).clone())
    }))
}

fn insert(node: &mut Reader) -> Result<Lowering, Decline> {
    let (sequence, item, given) =
        (node.any_input(0)?, node.input(1, Types::ANY)?, node.optional_host_input(2)?);
    Ok(Lowering::new(move |cx| {
        let items = cx.value(sequence).items()?;
        let position = position(cx, given, items.len(), items.len() as i64)?;
        Ok(Value::Sequence(items.spliced(position, 0, Some(cx.value(item).clone()))))
    }))
}

fn erase(node: &mut Reader) -> Result<Lowering, Decline> {
    let (sequence, given) = (node.any_input(0)?, node.optional_host_input(1)?);
    Ok(Lowering::new(move |cx| {
        let items = cx.value(sequence).items()?;
        Ok(Value::Sequence(items.spliced(position(cx, given, items.len(), items.len() as i64 - 1)?, 1, None)))
    }))
}

fn split(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, sizes) = (node.input(0, Types::ANY)?, node.optional_host_input(1)?);
    let (axis, drops_axis) = (node.attr_or("axis", 0)?, !node.attr_or("keepdims", true)? && sizes.is_none());
    Ok(Lowering::new(move |cx| {
        let axis = cx.axis(axis, x)?;
        let sizes = match sizes.map(|sizes| cx.host(sizes)).transpose()? {
            Some(listed) if !listed.shape().is_empty() => listed.ints(),
            each => {
                let (each, length) = (each.map_or(1, |each| each.ints()[0]), cx.shape(x)[axis]);
                ensure!(each > 0, "split is {each}, expected 1 or more");
                (0..length).step_by(each as usize).map(|start| each.min(length - start)).collect()
            }
        };
        let finish = |part: Value| {
            if drops_axis { part.reshape(&shape::splice(&part.shape(), axis, &[])) } else { Ok(part) }
        };
        cut(cx.value(x), axis, &sizes)?.into_iter().map(finish).collect::<Result<Vec<_>>>()
    }))
}

fn concat(node: &mut Reader) -> Result<Lowering, Decline> {
    let (sequence, axis, new_axis) =
        (node.any_input(0)?, node.required("axis")?, node.attr_or("new_axis", false)?);
    Ok(Lowering::new(move |cx| {
        let parts = cx.value(sequence).items()?.iter().map(Value::to_array).collect::<Result<Vec<_>>>()?;
        ensure!(!parts.is_empty(), "the sequence is empty");
        ensure!(
            parts.iter().all(|part| part.rank() == parts[0].rank()),
            "the sequence's tensors differ in rank"
        );
        let axis = shape::axis(axis, parts[0].rank() + usize::from(new_axis))?;
        if new_axis { Array::stack(&parts, axis) } else { Array::concat(&parts, axis) }
    }))
}
