//! Ops that make a tensor from a few numbers.

use super::movement::diagonal_offsets;
use super::{Op, onnx};
use crate::error::{Decline, ensure};
use crate::ir::{DType, Number, Tensor, Types, shape};
use crate::lowering::{Lowering, Reader, Value};
use crate::mlx::{Array, guard};

pub const OPS: &[Op] = &[
    onnx("ConstantOfShape", 9..=25, constant_of_shape),
    onnx("Range", 11..=27, range),
    onnx("EyeLike", 9..=22, eye_like),
    onnx("OneHot", 9..=28, one_hot),
];

fn constant_of_shape(node: &mut Reader) -> Result<Lowering, Decline> {
    let dims = node.host_input(0)?;
    let value = node.attr_or("value", Tensor::scalar(DType::F32, 0))?;
    let value = Tensor::scalar(value.dtype(), value.item()?);
    let lowering = Lowering::new(move |cx| {
        let dims = cx.ints(dims)?;
        guard::shape(&dims)?;
        match cx.folds(&dims) {
            true => value.broadcast_to(&dims).map(Value::from),
            false => Array::from_host(&value)?.broadcast_to(&dims).map(Value::from),
        }
    });
    Ok(lowering.folds())
}

fn range(node: &mut Reader) -> Result<Lowering, Decline> {
    node.only("stash_type", DType::F32 as i64)?;
    let (start, limit, step, dtype) =
        (node.host_input(0)?, node.host_input(1)?, node.host_input(2)?, node.output_dtype(0)?);
    let lowering = Lowering::new(move |cx| {
        let (start, limit, step) = (cx.number(start)?, cx.number(limit)?, cx.number(step)?);
        ensure!(step.is_true(), "delta is 0, expected any other number");
        let count = match (start, limit, step) {
            (Number::Int(start), Number::Int(limit), Number::Int(step)) => {
                (limit - start + step - step.signum()) / step
            }
            _ => ((limit.float() - start.float()) / step.float()).ceil() as i128,
        };
        let count = guard::shape(&[count.clamp(0, i64::MAX.into()) as i64])?;
        if !cx.folds(&[count]) {
            let [start, step] =
                [start, step].map(|it| Array::from_host(&Tensor::scalar(dtype.widened(), it)));
            return Array::iota(count, dtype.widened())?
                .mul(step?)?
                .add(start?)?
                .cast(dtype)
                .map(Value::from);
        }
        let element = |index| match (start, step) {
            (Number::Int(start), Number::Int(step)) => Ok(Number::Int(start + step * index as i128)),
            _ => Ok(Number::Float(start.float() + step.float() * index as f64)),
        };
        Tensor::generate(dtype, &[count], element).map(Value::from)
    });
    Ok(lowering.folds())
}

fn eye_like(node: &mut Reader) -> Result<Lowering, Decline> {
    node.ignore("dtype", "the output has that type");
    let (x, diagonal, dtype) = (node.shape_input(0)?, node.attr_or("k", 0i64)?, node.output_dtype(0)?);
    Ok(Lowering::new(move |cx| {
        let [rows, columns] = shape::dims(&cx.shape(x), "the input")?;
        diagonal_offsets(rows, columns)?.eq(diagonal.clamp(-rows, columns))?.cast(dtype)
    }))
}

fn one_hot(node: &mut Reader) -> Result<Lowering, Decline> {
    let (indices, depth, values) =
        (node.input(0, Types::NUMERIC)?, node.host_input(1)?, node.input(2, Types::ANY)?);
    let axis = node.attr_or("axis", -1)?;
    Ok(Lowering::new(move |cx| {
        let (indices, depth, values) =
            (cx.array(indices)?.cast(DType::I64)?, cx.int(depth)?, cx.array(values)?);
        ensure!(depth > 0, "depth is {depth}, expected 1 or more");
        shape::expect(values.shape(), &[2], "values")?;
        let axis = shape::axis(axis, indices.rank() + 1)?;
        let classes = Array::iota(depth, DType::I64)?.along(axis, indices.rank() + 1)?;
        let hot = indices.replace(&indices.lt(0)?, indices.add(depth)?)?.insert_axis(axis)?.eq(classes)?;
        values.select(0, 1)?.or_else(&hot, values.select(0, 0)?)
    }))
}
