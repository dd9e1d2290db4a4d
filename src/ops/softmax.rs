//! Softmax and its relatives.

use super::reduce::extreme_position;
use super::{Op, onnx};
use crate::error::{Decline, Result};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("Softmax", 1..=13, |node| along_axis(node, Array::softmax)),
    onnx("LogSoftmax", 1..=13, |node| along_axis(node, log_softmax)),
    onnx("Hardmax", 1..=13, |node| along_axis(node, hardmax)),
];

type Formula = fn(&Array, usize) -> Result<Array>;

#[derive(Clone, Copy)]
pub struct SoftmaxAxis {
    axis: i64,
    /// Before opset 13, the axes from `axis` on count as one.
    with_the_rest: bool,
}

impl SoftmaxAxis {
    pub fn read(node: &mut Reader, version: i64) -> Result<Self, Decline> {
        let with_the_rest = version < 13;
        Ok(Self { axis: node.attr_or("axis", if with_the_rest { 1 } else { -1 })?, with_the_rest })
    }

    pub fn is_last_of(self, rank: usize) -> bool {
        shape::axis(self.axis, rank).is_ok_and(|axis| axis + 1 == rank)
    }

    pub fn apply(self, x: &Array, formula: Formula) -> Result<Array> {
        let axis = shape::axis(self.axis, x.rank())?;
        match self.with_the_rest && axis + 1 < x.rank() {
            _ if x.is_empty() => Ok(x.clone()),
            true => formula(&x.as_matrix(axis)?, 1)?.reshape(x.shape()),
            false => formula(x, axis),
        }
    }
}

fn along_axis(node: &mut Reader, formula: Formula) -> Result<Lowering, Decline> {
    let (x, axis) = (node.input(0, Types::FLOAT)?, SoftmaxAxis::read(node, node.version().into())?);
    Ok(Lowering::new(move |cx| axis.apply(&cx.array(x)?, formula)))
}

pub fn log_softmax(x: &Array, axis: usize) -> Result<Array> {
    x.widened(|x| {
        // Subtracting the peak first keeps small results exact beside large inputs.
        let shifted = x.sub(x.max(&[axis])?)?;
        shifted.sub(shifted.exp()?.sum(&[axis])?.log()?)
    })
}

fn hardmax(x: &Array, axis: usize) -> Result<Array> {
    let positions = Array::iota(x.shape()[axis], DType::U32)?.along(axis, x.rank())?;
    extreme_position(x, axis, true, false)?.eq(positions)?.cast(x.dtype())
}
