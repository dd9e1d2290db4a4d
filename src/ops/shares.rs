//! The ops that `ranks/tensor` puts into one rank's graph.

use super::reshape::reshaped;
use super::{Op, fused};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Tensor, Types, shape};
use crate::lowering::{Lowering, Reader};
use crate::mlx::{Array, Group};
use crate::ranks::Place;

pub const OPS: &[Op] =
    &[fused("SumOfRanks", sum), fused("OwnShare", own_share), fused("ShareOfShape", share_of_shape)];

/// The second input is the sum before it. MLX would otherwise choose their order, perhaps differently on each rank.
fn sum(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, earlier) = (node.input(0, Types::GPU_FLOAT)?, node.optional_input(1, Types::GPU_FLOAT)?);
    Ok(Lowering::new(move |cx| Group::join()?.sum(&cx.array(x)?.after(&cx.optional(earlier)?)?)))
}

/// Of an operand that every rank has whole. One that is broadcast along the axis stays as it is.
fn own_share(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, axis, sections) =
        (node.input(0, Types::ANY)?, node.required::<i64>("axis")?, node.required::<Vec<i64>>("sections")?);
    let place =
        Place { rank: node.required::<i64>("rank")? as usize, ranks: node.positive("ranks")? as usize };
    Ok(Lowering::new(move |cx| {
        let x = cx.array(x)?;
        let Some(axis) = shape::axis(axis, x.rank()).ok().filter(|&it| x.shape()[it] != 1) else {
            return Ok(x);
        };
        let spans = place.spans(&sections, x.shape()[axis])?;
        Array::concat(
            &spans.iter().map(|it| x.narrow(axis, it.start, it.count)).collect::<Result<Vec<_>>>()?,
            axis,
        )
    }))
}

/// Turns a shape that the model computed for a whole value into this rank's. With the share that is being reshaped,
/// it checks that the axis `from` becomes the axis `to`.
fn share_of_shape(node: &mut Reader) -> Result<Lowering, Decline> {
    let (target, ranks, to) = (node.host_input(0)?, node.positive("ranks")?, node.required::<i64>("to")?);
    let reshapes =
        node.has_input(1).then(|| Ok::<_, Decline>((node.shape_input(1)?, node.required::<i64>("from")?)));
    let reshapes = reshapes.transpose()?;
    let lowering = Lowering::new(move |cx| {
        let mut dims = cx.ints(target)?;
        let Ok(to) = shape::axis(to, dims.len()) else { return Ok(cx.host(target)?.clone()) };
        let mut fits = dims[to] <= 1 || dims[to] % ranks == 0;
        if let Some((x, from)) = reshapes {
            let (mut whole, from) = (cx.shape(x).to_vec(), cx.axis(from, x)?);
            whole[from] *= ranks;
            dims = reshaped(&whole, &dims, true)?;
            fits = dims[to] % ranks == 0 && shape::size(&whole[..from])? == shape::size(&dims[..to])?;
        }
        ensure!(fits, "shape {dims:?} does not divide among {ranks} ranks; split the model as a pipeline");
        if dims[to] > 1 {
            dims[to] /= ranks;
        }
        Ok(Tensor::vector(DType::I64, dims))
    });
    Ok(lowering.folds())
}
