//! Ops that read or change a shape and leave the elements alone.

use super::{Op, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{DType, Tensor, Types, shape};
use crate::lowering::{Context, In, Lowering, Reader};

pub const OPS: &[Op] = &[
    onnx("Shape", 1..=25, shape_of),
    onnx("Size", 1..=25, size_of),
    onnx("Identity", 1..=25, identity).limits("Tensors and sequences."),
    onnx("Reshape", 5..=25, reshape),
    onnx("Flatten", 1..=25, flatten),
    onnx("Squeeze", 1..=25, squeeze),
    onnx("Unsqueeze", 1..=25, unsqueeze),
];

fn shape_of(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.shape_input(0)?;
    let bounds = [node.attr_or("start", 0)?, node.attr_or("end", i64::MAX)?];
    let lowering = Lowering::new(move |cx| {
        let dims = cx.shape(x);
        let rank = dims.len() as i64;
        let [start, end] =
            bounds.map(|bound| (if bound < 0 { bound + rank } else { bound }).clamp(0, rank) as usize);
        Ok(Tensor::vector(DType::I64, dims[start..end.max(start)].iter().copied()))
    });
    Ok(lowering.folds())
}

fn size_of(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.shape_input(0)?;
    Ok(Lowering::new(move |cx| Ok(Tensor::scalar(DType::I64, shape::size(&cx.shape(x))?))).folds())
}

fn identity(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.any_input(0)?;
    Ok(Lowering::new(move |cx| Ok(cx.value(x).clone())).folds().rearranges())
}

fn reshaping(
    x: In,
    new_shape: impl Fn(&Context, &[i64]) -> Result<Vec<i64>> + Send + Sync + 'static,
) -> Lowering {
    Lowering::new(move |cx| cx.value(x).reshape(&new_shape(cx, &cx.shape(x))?)).folds().rearranges()
}

fn reshape(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, target) = (node.input(0, Types::ANY)?, node.host_input(1)?);
    let zero_copies = !node.attr_or("allowzero", false)?;
    Ok(reshaping(x, move |cx, from| reshaped(from, &cx.ints(target)?, zero_copies)))
}

/// The shape that `Reshape` gives, with its 0 and -1 worked out.
pub fn reshaped(from: &[i64], asked: &[i64], zero_copies: bool) -> Result<Vec<i64>> {
    let mut dims = asked.to_vec();
    for (axis, dim) in dims.iter_mut().enumerate().filter(|(_, dim)| **dim == 0 && zero_copies) {
        let Some(&copied) = from.get(axis) else {
            bail!("shape {from:?} has no axis {axis} for {asked:?} to copy")
        };
        *dim = copied;
    }
    if let Some(free) = dims.iter().position(|&dim| dim == -1) {
        let others = shape::splice(&dims, free, &[]);
        ensure!(
            others.iter().all(|&dim| dim >= 0),
            "shape {asked:?} may have one -1 and no other negative dimension"
        );
        let (total, known) = (shape::size(from)?, shape::size(&others)?);
        ensure!(known > 0 && total % known == 0, "shape {from:?} cannot be reshaped to {asked:?}");
        dims[free] = total / known;
    }
    Ok(dims)
}

fn flatten(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, axis) = (node.input(0, Types::ANY)?, node.attr_or("axis", 1)?);
    Ok(reshaping(x, move |_, from| {
        let axis = if axis == from.len() as i64 { from.len() } else { shape::axis(axis, from.len())? };
        Ok(vec![shape::size(&from[..axis])?, shape::size(&from[axis..])?])
    }))
}

fn squeeze(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, axes) = (node.input(0, Types::ANY)?, node.parameter("axes", 1)?);
    Ok(reshaping(x, move |cx, from| {
        let axes = cx.optional_ints(axes)?.unwrap_or_default();
        let axes = axes.iter().map(|&axis| shape::axis(axis, from.len())).collect::<Result<Vec<_>>>()?;
        if let Some(axis) = axes.iter().find(|&&axis| from[axis] != 1) {
            bail!("axis {axis} of shape {from:?} cannot be squeezed, expected a dimension of 1");
        }
        let dropped = |axis: usize| if axes.is_empty() { from[axis] == 1 } else { axes.contains(&axis) };
        Ok((0..from.len()).filter(|&axis| !dropped(axis)).map(|axis| from[axis]).collect())
    }))
}

fn unsqueeze(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, axes) = (node.input(0, Types::ANY)?, node.required_parameter("axes", 1)?);
    Ok(reshaping(x, move |cx, from| {
        let axes = cx.ints(axes)?;
        let mut axes = shape::axes(&axes, from.len() + axes.len())?;
        axes.sort_unstable();
        let mut dims = from.to_vec();
        axes.into_iter().for_each(|axis| dims.insert(axis, 1));
        Ok(dims)
    }))
}
