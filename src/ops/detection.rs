//! Ops on boxes and regions.

use super::reduce::descending_order;
use super::sample::{Image, Tap};
use super::window::sizes;
use super::{Op, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{DType, Tensor, Types, shape};
use crate::lowering::{Bounds, Context, HostIn, Lowering, Reader, Value};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("NonMaxSuppression", 10..=11, non_max_suppression)
        .limits("Scores are sorted on the device; the greedy choice runs on the host."),
    onnx("RoiAlign", 10..=22, roi_align).limits("At most 1,024 samples a bin along each axis."),
    onnx("MaxRoiPool", 1..=22, max_roi_pool),
];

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

/// The regions' bins along one axis.
struct Bins {
    /// `[R, 1, 1]`, all three.
    start: Array,
    size: Array,
    samples: Array,
    most_samples: i64,
    count: i64,
    length: i64,
}

impl Bins {
    /// The two taps of the samples numbered `numbers` in each bin, `[R, bins, numbers]`, and which exist.
    fn taps(&self, numbers: &Array) -> Result<([Tap; 2], Array)> {
        let bins = Array::iota(self.count, numbers.dtype())?.insert_axis(1)?;
        let within = numbers.add(0.5)?.mul(&self.size)?.div(self.samples.maximum(1)?)?;
        let position = self.start.add(bins.mul(&self.size)?)?.add(within)?;
        let exists = numbers.lt(&self.samples)?.broadcast_to(position.shape())?;
        let counts = position.ge(-1)?.and(&position.le(self.length)?)?.and(&exists)?;
        let [low, high] = Tap::linear(&position.clamp(0, self.length - 1)?)?;
        let finish =
            |tap: Tap| Ok::<_, crate::error::Error>(Tap { weight: tap.weight.or_else(&counts, 0)?, ..tap });
        Ok(([finish(low)?, finish(high)?], exists))
    }
}

fn roi_align(node: &mut Reader) -> Result<Lowering, Decline> {
    const MOST_SAMPLES: i64 = 1024;
    let x = node.input(0, Types::FLOAT)?;
    let (regions, images) = (node.input_like(1, x)?, node.input(2, Types::INDEX)?);
    let (average, scale) =
        (node.choice("mode", &[("avg", true), ("max", false)])?, node.attr_or("spatial_scale", 1.0)?);
    let shifted = node.version() >= 16
        && node.choice(
            "coordinate_transformation_mode",
            &[("half_pixel", true), ("output_half_pixel", false)],
        )?;
    let (height, width, fixed_samples) = (
        node.positive("output_height")?,
        node.positive("output_width")?,
        node.attr_or("sampling_ratio", 0i64)?,
    );
    let lowering = Lowering::new(move |cx: &mut Context| {
        let ([batch, channels, rows, columns], [count, _]) =
            (shape::dims(&cx.shape(x), "X")?, shape::dims(&cx.shape(regions), "rois")?);
        shape::expect(&cx.shape(regions), &[count, 4], "rois")?;
        shape::expect(&cx.shape(images), &[count], "batch_indices")?;
        if count == 0 {
            return Array::zeros(&[0, channels, height, width], x.dtype).map(Value::from);
        }
        let images = cx.up_to(images, "batch index", batch - 1)?.along(0, 4)?;
        let (image, regions) = (
            Image::new(&cx.channels_last(x)?, images)?,
            cx.array(regions)?.widen()?.mul(scale)?.sub(if shifted { 0.5 } else { 0.0 })?,
        );
        let bins = |column: i64, count: i64, length: i64| -> Result<Bins> {
            let (start, end) =
                (regions.select(1, column)?.along(0, 3)?, regions.select(1, column + 2)?.along(0, 3)?);
            let size = if shifted { end.sub(&start)? } else { end.sub(&start)?.maximum(1)? }.div(count)?;
            let samples = if fixed_samples > 0 {
                Array::scalar(fixed_samples, size.dtype())?
            } else {
                size.ceil()?.maximum(0)?
            };
            let most_samples = if fixed_samples > 0 {
                fixed_samples
            } else {
                cx.read(&samples.max_of_all()?)?.ints()[0].max(1)
            };
            ensure!(
                most_samples <= MOST_SAMPLES,
                "a bin needs {most_samples} samples along an axis, supported: at most {MOST_SAMPLES}"
            );
            Ok(Bins { start, size, samples, most_samples, count, length })
        };
        pool_bins(&image, &bins(1, height, rows)?, &bins(0, width, columns)?, average)?
            .cast(x.dtype)
            .map(Value::ChannelsLast)
    });
    Ok(if fixed_samples > 0 { lowering } else { lowering.reads_back() }.heavy())
}

/// Takes one row of samples at a time, which bounds the memory. Returns `[R, height, width, C]`.
fn pool_bins(image: &Image, down: &Bins, across: &Bins, average: bool) -> Result<Array> {
    let dtype = down.start.dtype();
    let (columns, column_exists) = across.taps(&Array::iota(across.most_samples, dtype)?)?;
    let columns = columns.iter().map(|tap| tap.map(|it| it.insert_axis(1))).collect::<Result<Vec<_>>>()?;
    let mut total = Array::scalar(if average { 0.0 } else { f64::NEG_INFINITY }, dtype)?;
    for number in 0..down.most_samples {
        let (rows, row_exists) = down.taps(&Array::scalar(number, dtype)?)?;
        let rows = rows.iter().map(|tap| tap.map(|it| it.insert_axis(3))).collect::<Result<Vec<_>>>()?;
        let corners = image.terms(&[rows, columns.clone()])?;
        total = if average {
            total.add(Image::sum(&corners)?.sum(&[3])?)?
        } else {
            // ONNX Runtime takes the greatest weighted corner, not the greatest interpolated sample.
            let peak =
                corners[1..].iter().try_fold(corners[0].clone(), |peak, corner| peak.maximum(corner))?;
            let exists = row_exists.insert_axis(3)?.and(&column_exists.insert_axis(1)?)?.insert_axis(4)?;
            total.maximum(peak.or_else(&exists, f64::NEG_INFINITY)?.max(&[3])?)?
        };
    }
    let (total, samples) = (total.split_axis(3, &[])?, down.samples.mul(&across.samples)?.along(0, 4)?);
    if average { total.div(samples.maximum(1)?) } else { total.or_else(&samples.gt(0)?, 0) }
}

fn max_roi_pool(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::FLOAT)?;
    let (regions, scale, bins) =
        (node.input_like(1, x)?, node.attr_or("spatial_scale", 1.0)?, sizes(node, "pooled_shape", 1)?);
    let [height, width] = bins[..] else { bail!("pooled_shape is {bins:?}, expected 2 sizes") };
    let lowering = Lowering::new(move |cx| {
        let ([batch, channels, rows, columns], [count, _]) =
            (shape::dims(&cx.shape(x), "X")?, shape::dims(&cx.shape(regions), "rois")?);
        shape::expect(&cx.shape(regions), &[count, 5], "rois")?;
        if count == 0 {
            return Array::zeros(&[0, channels, height, width], x.dtype).map(Value::from);
        }
        let regions = cx.array(regions)?.widen()?;
        let images = cx.clamped(
            &regions.select(1, 0)?.cast(DType::I32)?,
            Bounds { least: 0, greatest: batch - 1, what: "batch index" },
        )?;
        let (image, corners) = (Image::new(&cx.channels_last(x)?, images.along(0, 4)?)?, regions.mul(scale)?);
        // Halves round away from zero.
        let corners = corners.abs()?.add(0.5)?.floor()?.mul(corners.sign()?)?;
        // Each bin's first and last pixel along one axis of `[R, height, width, pixel]`, and the most in any.
        let extents = |column: i64, axis: usize, bins: i64, length: i64| -> Result<(Array, Array, i64)> {
            let (start, end) =
                (corners.select(1, column)?.along(0, 4)?, corners.select(1, column + 2)?.along(0, 4)?);
            let (size, numbers) = (
                end.sub(&start)?.add(1)?.maximum(1)?.div(bins)?,
                Array::iota(bins, start.dtype())?.along(axis, 4)?,
            );
            let pixel = |offset: Array| offset.add(&start)?.cast(DType::I32)?.clamp(0, length);
            let (first, last) =
                (pixel(numbers.mul(&size)?.floor()?)?, pixel(numbers.add(1)?.mul(&size)?.ceil()?)?.sub(1)?);
            let most = cx.read(&last.sub(&first)?.max_of_all()?)?.ints()[0].max(0) + 1;
            Ok((first, last, most))
        };
        let ((top, bottom, tallest), (left, right, widest)) =
            (extents(2, 1, height, rows)?, extents(1, 2, width, columns)?);
        let whole = |index: Array| {
            Ok::<_, crate::error::Error>(vec![Tap { index, weight: Array::scalar(1, x.dtype.widened())? }])
        };
        let across = whole(left.add(Array::iota(widest, DType::I32)?)?.minimum(&right)?)?;
        let row = |offset: i64| {
            image.terms(&[whole(top.add(offset)?.minimum(&bottom)?)?, across.clone()])?[0].max(&[3])
        };
        let peaks = (1..tallest)
            .try_fold(row(0)?, |peaks, offset| peaks.maximum(row(offset)?))?
            .split_axis(3, &[])?;
        peaks.or_else(&top.le(&bottom)?.and(&left.le(&right)?)?, 0)?.cast(x.dtype).map(Value::ChannelsLast)
    });
    Ok(lowering.reads_back().heavy())
}
