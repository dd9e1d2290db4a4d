//! Chooses among overlapping boxes.

use super::reduce::descending_order;
use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Tensor, Types, shape};
use crate::lowering::{HostIn, Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[onnx("NonMaxSuppression", 10..=11, non_max_suppression)
    .limits("Scores are sorted on the device; the greedy choice runs on the host.")];

/// The low corner, then the high one.
type Corners = [f32; 4];

fn overlap(a: Corners, b: Corners) -> f32 {
    let area = |it: Corners| (it[2] - it[0]).max(0.0) * (it[3] - it[1]).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

fn non_max_suppression(node: &mut Reader) -> Result<Lowering, Decline> {
    let float = Types::of(&[DType::F32]);
    let (boxes, scores, centred) =
        (node.input(0, float)?, node.input(1, float)?, node.attr_or("center_point_box", false)?);
    let (most, most_overlap, least_score) =
        (node.optional_host_input(2)?, node.optional_host_input(3)?, node.optional_host_input(4)?);
    let lowering = Lowering::new(move |cx| {
        let setting = |input: Option<HostIn>, default| {
            input.map_or(Ok(default), |input| cx.number(input).map(|it| it.float()))
        };
        let (most, most_overlap) = (setting(most, 0.0)? as usize, setting(most_overlap, 0.0)? as f32);
        ensure!((0.0..=1.0).contains(&most_overlap), "iou_threshold is {most_overlap}, expected 0 to 1");
        let (boxes, scores) = (cx.array(boxes)?, cx.array(scores)?);
        let [batch, classes, count] = shape::dims(scores.shape(), "scores")?;
        shape::expect(boxes.shape(), &[batch, count, 4], "boxes")?;
        let [a, b] = boxes.chunks(2)?;
        let corners = if centred {
            [a.sub(b.mul(0.5)?)?, a.add(b.mul(0.5)?)?]
        } else {
            [a.minimum(&b)?, a.maximum(&b)?]
        };
        let passing = if least_score.is_some() {
            scores.gt(setting(least_score, 0.0)?)?
        } else {
            scores.is_nan()?.not()?
        };
        let passing = cx.read(&passing.cast(DType::I32)?.sum(&[2])?)?.ints();
        let longest = passing.iter().copied().max().unwrap_or(0);
        let (order, corners) = (
            cx.read(&descending_order(&scores, 2)?.narrow(2, 0, longest)?)?,
            cx.read(&Array::concat(&corners, 2)?)?,
        );

        let mut chosen = Vec::new();
        for (row, &passing) in (0..).zip(&passing) {
            let mut kept: Vec<Corners> = Vec::new();
            for candidate in (0..passing).map(|rank| order.get((row * longest + rank) as usize).int() as i64)
            {
                if kept.len() == most {
                    break;
                }
                let first = ((row / classes * count + candidate) * 4) as usize;
                let corners = std::array::from_fn(|at| corners.get(first + at).float() as f32);
                if kept.iter().all(|&other| overlap(corners, other) <= most_overlap) {
                    kept.push(corners);
                    chosen.extend([row / classes, row % classes, candidate]);
                }
            }
        }
        let rows = chosen.len() as i64 / 3;
        Array::upload(&Tensor::vector(DType::I64, chosen).reshape(&[rows, 3])?)
    });
    Ok(lowering.reads_back())
}
