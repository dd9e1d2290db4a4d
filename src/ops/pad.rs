//! Padding and cropping.

use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Context, HostIn, Lowering, Reader};
use crate::mlx::{Array, guard};

pub const OPS: &[Op] = &[onnx("Pad", 2..=25, pad), onnx("CenterCropPad", 18..=18, center_crop_pad)];

#[derive(Clone, Copy)]
enum Border {
    Edge,
    Reflect,
    Wrap,
}

impl Border {
    /// The position inside an axis of `length` that each position outside it repeats.
    fn source(self, positions: &Array, length: i64) -> Result<Array> {
        match self {
            Self::Wrap => positions.remainder(length),
            Self::Reflect if length > 1 => {
                positions.remainder(2 * length - 2)?.sub(length - 1)?.abs()?.neg()?.add(length - 1)
            }
            Self::Edge | Self::Reflect => positions.clamp(0, length - 1),
        }
    }

    fn extend(self, x: &Array, axis: usize, (before, after): (i64, i64)) -> Result<Array> {
        let length = x.shape()[axis];
        ensure!(length > 0, "axis {axis} of shape {:?} has no element to repeat", x.shape());
        guard::tensor(
            &shape::splice(x.shape(), axis, &[length.saturating_add(before).saturating_add(after)]),
            x.dtype(),
        )?;
        let side = |first: i64, count| {
            x.take(&self.source(&Array::iota(count, DType::I64)?.add(first)?, length)?, axis)
        };
        Array::concat(&[side(-before, before)?, x.clone(), side(length, after)?], axis)
    }
}

fn amounts(cx: &Context, pads: HostIn, axes: Option<HostIn>, rank: usize) -> Result<Vec<(i64, i64)>> {
    let pads = cx.ints(pads)?;
    let axes = cx.optional_ints(axes)?.map_or(Ok((0..rank).collect()), |axes| shape::axes(&axes, rank))?;
    ensure!(pads.len() == 2 * axes.len(), "pads is {pads:?}, expected {} values", 2 * axes.len());
    ensure!(
        pads.iter().all(|pad| pad.unsigned_abs() <= guard::MAX_ELEMENTS as u64),
        "pads {pads:?} are too large"
    );
    let mut amounts = vec![(0, 0); rank];
    for (index, &axis) in axes.iter().enumerate() {
        amounts[axis] = (pads[index], pads[index + axes.len()]);
    }
    Ok(amounts)
}

fn pad(node: &mut Reader) -> Result<Lowering, Decline> {
    let modes = [
        ("constant", None),
        ("edge", Some(Border::Edge)),
        ("reflect", Some(Border::Reflect)),
        ("wrap", Some(Border::Wrap)),
    ];
    let (x, border) = (node.input(0, Types::ANY)?, node.choice("mode", &modes)?);
    let (pads, axes) = (node.required_parameter("pads", 1)?, node.optional_host_input(3)?);
    let (fill, old_fill) = (node.optional_like(2, x)?, node.attr_or("value", 0.0)?);
    Ok(Lowering::new(move |cx| {
        let mut amounts = amounts(cx, pads, axes, cx.rank(x))?;
        cx.value(x).in_own_layout(&mut amounts, |array, amounts| {
            let Some(border) = border else {
                let fill = cx.optional(fill)?.filter(|fill| !fill.is_empty());
                return array
                    .pad(amounts, fill.map_or(Array::scalar(old_fill, x.dtype), |fill| fill.reshape(&[]))?);
            };
            let crops: Vec<_> =
                amounts.iter().map(|&(before, after)| (before.min(0), after.min(0))).collect();
            let mut padded = array.pad(&crops, 0)?;
            for (axis, &(before, after)) in amounts.iter().enumerate().filter(|(_, it)| it.0 > 0 || it.1 > 0)
            {
                padded = border.extend(&padded, axis, (before.max(0), after.max(0)))?;
            }
            Ok(padded)
        })
    }))
}

fn center_crop_pad(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, target, axes) = (node.input(0, Types::ANY)?, node.host_input(1)?, node.attr::<Vec<i64>>("axes")?);
    Ok(Lowering::new(move |cx| {
        let (x, target) = (cx.array(x)?, cx.ints(target)?);
        let axes = axes.as_ref().map_or(Ok((0..x.rank()).collect()), |axes| shape::axes(axes, x.rank()))?;
        ensure!(target.len() == axes.len(), "shape is {target:?}, expected {} dimensions", axes.len());
        guard::shape(&target)?;
        let mut amounts = vec![(0, 0); x.rank()];
        for (axis, wanted) in axes.into_iter().zip(target) {
            let growth = wanted - x.shape()[axis];
            amounts[axis] = (growth / 2, growth - growth / 2);
        }
        x.pad(&amounts, 0)
    }))
}
