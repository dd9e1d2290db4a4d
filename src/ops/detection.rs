//! Chooses among overlapping boxes. Each choice depends on the last, and the host must learn their number
//! anyway, so it makes them, reading the device's memory where it lies.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Tensor, Types, shape};
use crate::lowering::{HostIn, Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] =
    &[onnx("NonMaxSuppression", 10..=11, non_max_suppression).limits("The greedy choice runs on the host.")];

/// The low corner, then the high one.
type Corners = [f32; 4];
type Float = [u8; 4];

fn overlap(a: Corners, b: Corners) -> f32 {
    let area = |it: Corners| (it[2] - it[0]).max(0.0) * (it[3] - it[1]).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    if shared > 0.0 { shared / (area(a) + area(b) - shared) } else { 0.0 }
}

struct Suppression {
    centred: bool,
    most: usize,
    most_overlap: f32,
    least_score: Option<f32>,
}

impl Suppression {
    fn corners(&self, given: [Float; 4]) -> Corners {
        let [a, b, c, d] = given.map(f32::from_ne_bytes);
        match self.centred {
            true => [a - c * 0.5, b - d * 0.5, a + c * 0.5, b + d * 0.5],
            false => [a.min(c), b.min(d), a.max(c), b.max(d)],
        }
    }

    /// The best on top, and the first of ties.
    fn candidates(&self, scores: &[Float]) -> BinaryHeap<(i32, Reverse<usize>)> {
        const RUN: usize = 32;
        let passes = |score: &Float| {
            let score = f32::from_ne_bytes(*score);
            self.least_score.map_or(!score.is_nan(), |least| score > least)
        };
        let rank = |score: &Float| match i32::from_ne_bytes(*score) {
            bits @ 0.. => bits,
            bits => -(bits & i32::MAX),
        };
        // Few pass, and a run without a branch in it is looked through with vector instructions.
        let runs = scores
            .chunks(RUN)
            .enumerate()
            .filter(|(_, run)| run.iter().fold(false, |any, it| any | passes(it)));
        let scored = runs.flat_map(|(index, run)| (index * RUN..).zip(run)).filter(|it| passes(it.1));
        scored.map(|(place, score)| (rank(score), Reverse(place))).collect()
    }

    fn choose(&self, boxes: &[[Float; 4]], scores: &[Float]) -> Vec<i64> {
        let (mut candidates, mut kept, mut chosen) = (self.candidates(scores), Vec::new(), Vec::new());
        while let Some((_, Reverse(place))) = candidates.pop().filter(|_| kept.len() < self.most) {
            let corners = self.corners(boxes[place]);
            if kept.iter().all(|&other| overlap(corners, other) <= self.most_overlap) {
                kept.push(corners);
                chosen.push(place as i64);
            }
        }
        chosen
    }
}

fn non_max_suppression(node: &mut Reader) -> Result<Lowering, Decline> {
    let float = Types::of(&[DType::F32]);
    let (boxes, scores, centred) =
        (node.input(0, float)?, node.input(1, float)?, node.attr_or("center_point_box", false)?);
    let (most, most_overlap, least_score) =
        (node.optional_host_input(2)?, node.optional_host_input(3)?, node.optional_host_input(4)?);
    let lowering = Lowering::new(move |cx| {
        let setting = |input: Option<HostIn>| input.map(|it| cx.number(it).map(|it| it.float())).transpose();
        let (most, most_overlap) =
            (setting(most)?.unwrap_or(0.0) as usize, setting(most_overlap)?.unwrap_or(0.0) as f32);
        ensure!((0.0..=1.0).contains(&most_overlap), "iou_threshold is {most_overlap}, expected 0 to 1");
        let least_score = setting(least_score)?.map(|it| it as f32);
        let suppression = Suppression { centred, most, most_overlap, least_score };
        let [batch, classes, count] = shape::dims(&cx.shape(scores), "scores")?;
        shape::expect(&cx.shape(boxes), &[batch, count, 4], "boxes")?;

        let readable = [cx.show(boxes)?, cx.show(scores)?];
        let [boxes, scores] = readable.each_ref().map(|it| it.exposed_bytes().expect("shown").as_chunks().0);
        let mut chosen = Vec::new();
        for (row, scores) in (0..).zip(scores.chunks(count.max(1) as usize)) {
            let boxes = &boxes.as_chunks().0[(row / classes * count) as usize..];
            chosen.extend(
                suppression
                    .choose(boxes, scores)
                    .into_iter()
                    .flat_map(|it| [row / classes, row % classes, it]),
            );
        }
        let rows = chosen.len() as i64 / 3;
        Array::upload(&Tensor::vector(DType::I64, chosen).reshape(&[rows, 3])?)
    });
    Ok(lowering.reads_back())
}
