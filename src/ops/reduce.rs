//! Reductions, and the position of an extreme.

use super::{Op, onnx};
use crate::error::{Decline, Result};
use crate::ir::{DType, Number, Tensor, Types, shape};
use crate::lowering::{Context, HostIn, In, Lowering, Reader, Value};
use crate::mlx::Array;

const ORDERED: Types = Types::NUMERIC.or(Types::BOOL);
const NAN_WINS: &str = "NaN is passed on, where the CPU provider may skip it.";

pub const OPS: &[Op] = &[
    onnx("ReduceSum", 1..=13, |node| foldable(node, Array::sum, 0, i128::wrapping_add)),
    onnx("ReduceMean", 1..=18, |node| reduce(node, Types::NUMERIC, mean)),
    onnx("ReduceProd", 1..=18, |node| foldable(node, Array::product, 1, i128::wrapping_mul)),
    onnx("ReduceMax", 1..=20, |node| reduce(node, ORDERED, Array::max)).limits(NAN_WINS),
    onnx("ReduceMin", 1..=20, |node| reduce(node, ORDERED, Array::min)).limits(NAN_WINS),
    onnx("ReduceL1", 1..=18, |node| reduce(node, Types::NUMERIC, |x, axes| x.abs()?.sum(axes))),
    onnx("ReduceSumSquare", 1..=18, |node| {
        reduce(node, Types::NUMERIC, |x, axes| x.widened(|x| x.square()?.sum(axes)))
    }),
    onnx("ReduceL2", 1..=18, |node| {
        reduce(node, Types::NUMERIC, |x, axes| as_float(x, |x| x.square()?.sum(axes)?.sqrt()))
    }),
    onnx("ReduceLogSum", 1..=28, |node| {
        reduce(node, Types::NUMERIC, |x, axes| as_float(x, |x| x.sum(axes)?.log()))
    }),
    onnx("ReduceLogSumExp", 1..=28, |node| reduce(node, Types::FLOAT, Array::log_sum_exp))
        .limits("Floats only."),
    onnx("ArgMax", 1..=13, |node| arg_extreme(node, true)),
    onnx("ArgMin", 1..=13, |node| arg_extreme(node, false)),
];

type Formula = fn(&Array, &[usize]) -> Result<Array>;

#[derive(Clone, Copy)]
struct Reduction {
    x: In,
    axes: Option<HostIn>,
    keep_dims: bool,
    none_means_all: bool,
}

impl Reduction {
    fn read(node: &mut Reader, types: Types) -> Result<Self, Decline> {
        let (x, axes) = (node.input(0, types)?, node.parameter("axes", 1)?);
        Ok(Self {
            x,
            axes,
            keep_dims: node.attr_or("keepdims", true)?,
            none_means_all: !node.attr_or("noop_with_empty_axes", false)?,
        })
    }

    /// The axes to reduce, and the shape of the result.
    fn resolve(&self, cx: &Context) -> Result<(Vec<usize>, Vec<i64>)> {
        let (dims, given) = (cx.shape(self.x), cx.optional_ints(self.axes)?.unwrap_or_default());
        let given = given.iter().map(|&axis| shape::axis(axis, dims.len())).collect::<Result<Vec<_>>>()?;
        let reduced = |axis: &usize| given.contains(axis) || (given.is_empty() && self.none_means_all);
        let result = (0..dims.len())
            .filter_map(|axis| if reduced(&axis) { self.keep_dims.then_some(1) } else { Some(dims[axis]) });
        Ok(((0..dims.len()).filter(reduced).collect(), result.collect()))
    }

    fn apply(&self, cx: &Context, formula: Formula) -> Result<Value> {
        let (axes, result) = self.resolve(cx)?;
        let Value::ChannelsLast(x) = cx.value(self.x) else {
            return formula(&cx.array(self.x)?, &axes)?.reshape(&result).map(Value::from);
        };
        let axes: Vec<_> = axes.iter().map(|&axis| shape::channels_last_axis(axis, x.rank())).collect();
        let reduced = Value::ChannelsLast(formula(x, &axes)?);
        if self.keep_dims { Ok(reduced) } else { reduced.reshape(&result) }
    }
}

fn reduce(node: &mut Reader, types: Types, formula: Formula) -> Result<Lowering, Decline> {
    let reduction = Reduction::read(node, types)?;
    Ok(Lowering::new(move |cx| reduction.apply(cx, formula)))
}

/// Exporters multiply dimensions and count a mask's ones, so for integers these have a host form.
fn foldable(
    node: &mut Reader,
    on_device: Formula,
    start: i128,
    combine: fn(i128, i128) -> i128,
) -> Result<Lowering, Decline> {
    let reduction = Reduction::read(node, Types::NUMERIC)?;
    let lowering = Lowering::new(move |cx| {
        let (x, (axes, result)) = (reduction.x, reduction.resolve(cx)?);
        if x.dtype.is_float() || !cx.folds(&result) {
            return reduction.apply(cx, on_device);
        }
        let order: Vec<_> =
            (0..cx.rank(x)).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
        let (rows, width) = (
            cx.folded(x).transpose(&order)?,
            axes.iter().map(|&axis| cx.shape(x)[axis] as usize).product::<usize>(),
        );
        let row = |row| {
            Ok(Number::Int(
                (0..width).fold(start, |so_far, at| combine(so_far, rows.get(row * width + at).int())),
            ))
        };
        Tensor::generate(x.dtype, &result, row).map(Value::from)
    });
    Ok(if reduction.x.dtype.is_float() { lowering } else { lowering.folds().condenses() })
}

fn mean(x: &Array, axes: &[usize]) -> Result<Array> {
    if x.dtype().is_float() {
        return x.mean(axes);
    }
    let wide = if x.dtype().is_signed_integer() { DType::I64 } else { DType::U64 };
    let count: i64 = axes.iter().map(|&axis| x.shape()[axis]).product();
    x.cast(wide)?.sum(axes)?.div_truncating(count.max(1))?.cast(x.dtype())
}

fn as_float(x: &Array, formula: impl FnOnce(&Array) -> Result<Array>) -> Result<Array> {
    if x.dtype().is_float() { x.widened(formula) } else { formula(&x.cast(DType::F64)?)?.cast(x.dtype()) }
}

/// As uint32, with the axis kept. The CPU provider starts from the first element and takes each better one, so a NaN
/// is chosen only in first place. MLX's back ends each have a rule of their own.
pub fn extreme_position(x: &Array, axis: usize, greatest: bool, last_of_ties: bool) -> Result<Array> {
    let (length, (least, most)) = (x.shape()[axis], x.dtype().limits());
    let is_float = x.dtype().is_float();
    let numbers =
        if is_float { x.replace(&x.is_nan()?, if greatest { least } else { most })? } else { x.clone() };
    let mut position = numbers.arg_extreme(axis, greatest)?;
    if last_of_ties {
        let ties = x.eq(numbers.take_along(&position, axis)?)?;
        position = Array::iota(length, DType::U32)?.along(axis, x.rank())?.or_else(&ties, 0)?.max(&[axis])?;
    }
    if is_float { position.replace(&x.narrow(axis, 0, 1)?.is_nan()?, 0) } else { Ok(position) }
}

fn arg_extreme(node: &mut Reader, greatest: bool) -> Result<Lowering, Decline> {
    let (x, axis) = (node.input(0, Types::NUMERIC)?, node.attr_or("axis", 0)?);
    let (keep_dims, last_of_ties) =
        (node.attr_or("keepdims", true)?, node.attr_or("select_last_index", false)?);
    Ok(Lowering::new(move |cx| {
        let (axis, x) = (cx.axis(axis, x)?, cx.array(x)?);
        let positions = extreme_position(&x, axis, greatest, last_of_ties)?.cast(DType::I64)?;
        if keep_dims { Ok(positions) } else { positions.split_axis(axis, &[]) }
    }))
}
