//! Pools regions of an image into grids of one size.

use super::sample::{Image, Tap};
use super::window::sizes;
use super::{Op, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Bounds, Context, Lowering, Reader, Value};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("RoiAlign", 10..=22, roi_align).limits("At most 1,024 samples a bin along each axis."),
    onnx("MaxRoiPool", 1..=22, max_roi_pool),
];

/// The most elements in one row of samples of the regions that are pooled together.
const ROW_ELEMENTS: i64 = 1 << 22;

/// Takes some regions' part of an array that has all of them on its first axis.
type Choose<'a> = &'a dyn Fn(&Array) -> Result<Array>;

/// Regions that are pooled together all pay for the largest, so only those of about one size are. `samples` has each
/// one's samples a bin, down and across, and `pool` gets the most of those. A region's result has `elements`.
fn by_size(
    samples: &[[i64; 2]],
    elements: i64,
    pool: impl Fn(Choose, [i64; 2]) -> Result<Array>,
) -> Result<Array> {
    let class = |&region: &usize| samples[region].map(|it| (it as u64).next_power_of_two());
    let most =
        |regions: &[usize]| [0, 1].map(|axis| regions.iter().map(|&it| samples[it][axis]).fold(1, i64::max));
    let mut order: Vec<_> = (0..samples.len()).collect();
    order.sort_by_key(class);
    let groups = order.chunk_by(|a, b| class(a) == class(b)).flat_map(|alike| {
        alike.chunks((ROW_ELEMENTS / elements.saturating_mul(most(alike)[1]).max(1)).max(1) as usize)
    });
    let groups: Vec<_> = groups.collect();
    if let [all] = groups[..] {
        return pool(&|it| Ok(it.clone()), most(all));
    }
    let numbers = |regions: &[usize]| Array::vector(DType::I32, regions.iter().map(|&it| it as i64));
    let mut pooled = Vec::new();
    for regions in groups {
        let numbers = numbers(regions)?.after(pooled.last())?;
        pooled.push(pool(&|it| it.take(&numbers, 0), most(regions))?);
    }
    let mut places = vec![0; order.len()];
    order.iter().enumerate().for_each(|(place, &region)| places[region] = place);
    Array::concat(&pooled, 0)?.take(&numbers(&places)?, 0)
}

/// Of two arrays with an element for each region, in one evaluation.
fn read_pairs(cx: &Context, down: &Array, across: &Array) -> Result<Vec<[i64; 2]>> {
    let both = cx.read(&Array::stack(&[down.flatten()?, across.flatten()?], 1)?)?.ints();
    Ok(both.chunks(2).map(|pair| [pair[0].max(1), pair[1].max(1)]).collect())
}

/// The regions' bins along one axis.
struct Bins {
    /// `[R, 1, 1]`, all three.
    start: Array,
    size: Array,
    samples: Array,
    count: i64,
    length: i64,
}

impl Bins {
    fn of(&self, choose: Choose) -> Result<Self> {
        Ok(Self {
            start: choose(&self.start)?,
            size: choose(&self.size)?,
            samples: choose(&self.samples)?,
            ..*self
        })
    }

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
                Array::full(size.shape(), fixed_samples, size.dtype())?
            } else {
                size.ceil()?.maximum(0)?
            };
            Ok(Bins { start, size, samples, count, length })
        };
        let (down, across) = (bins(1, height, rows)?, bins(0, width, columns)?);
        let samples = match fixed_samples > 0 {
            true => vec![[fixed_samples; 2]; count as usize],
            false => read_pairs(cx, &down.samples, &across.samples)?,
        };
        let most = samples.iter().flatten().fold(0, |most, &it| it.max(most));
        ensure!(
            most <= MOST_SAMPLES,
            "a bin needs {most} samples along an axis, supported: at most {MOST_SAMPLES}"
        );
        let pooled = by_size(&samples, shape::size(&[height, width, channels])?, |choose, most| {
            pool_bins(&image.of(choose)?, &down.of(choose)?, &across.of(choose)?, most, average)
        });
        pooled?.cast(x.dtype).map(Value::ChannelsLast)
    });
    Ok(if fixed_samples > 0 { lowering } else { lowering.reads_back() }.heavy())
}

/// Takes one row of samples at a time, which bounds the memory. Returns `[R, height, width, C]`.
fn pool_bins(image: &Image, down: &Bins, across: &Bins, most: [i64; 2], average: bool) -> Result<Array> {
    let dtype = down.start.dtype();
    let (columns, column_exists) = across.taps(&Array::iota(most[1], dtype)?)?;
    let columns = columns.iter().map(|tap| tap.map(|it| it.insert_axis(1))).collect::<Result<Vec<_>>>()?;
    let mut total = Array::scalar(if average { 0.0 } else { f64::NEG_INFINITY }, dtype)?;
    for number in 0..most[0] {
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
        // Each bin's first and last pixel along one axis of `[R, height, width, pixel]`, and each region's most.
        let extents = |column: i64, axis: usize, bins: i64, length: i64| -> Result<[Array; 3]> {
            let (start, end) =
                (corners.select(1, column)?.along(0, 4)?, corners.select(1, column + 2)?.along(0, 4)?);
            let (size, numbers) = (
                end.sub(&start)?.add(1)?.maximum(1)?.div(bins)?,
                Array::iota(bins, start.dtype())?.along(axis, 4)?,
            );
            let pixel = |offset: Array| offset.add(&start)?.cast(DType::I32)?.clamp(0, length);
            let (first, last) =
                (pixel(numbers.mul(&size)?.floor()?)?, pixel(numbers.add(1)?.mul(&size)?.ceil()?)?.sub(1)?);
            let most = last.sub(&first)?.max(&[axis])?.add(1)?;
            Ok([first, last, most])
        };
        let ([top, bottom, tallest], [left, right, widest]) =
            (extents(2, 1, height, rows)?, extents(1, 2, width, columns)?);
        let whole = |index: Array| {
            Ok::<_, crate::error::Error>(vec![Tap { index, weight: Array::scalar(1, x.dtype.widened())? }])
        };
        let (samples, elements) =
            (read_pairs(cx, &tallest, &widest)?, shape::size(&[height, width, channels])?);
        let peaks = by_size(&samples, elements, |choose, [tallest, widest]| {
            let (image, top, bottom) = (image.of(choose)?, choose(&top)?, choose(&bottom)?);
            let across =
                whole(choose(&left)?.add(Array::iota(widest, DType::I32)?)?.minimum(choose(&right)?)?)?;
            let row = |offset: i64| {
                image.terms(&[whole(top.add(offset)?.minimum(&bottom)?)?, across.clone()])?[0].max(&[3])
            };
            (1..tallest).try_fold(row(0)?, |peaks, offset| peaks.maximum(row(offset)?))?.split_axis(3, &[])
        })?;
        peaks.or_else(&top.le(&bottom)?.and(&left.le(&right)?)?, 0)?.cast(x.dtype).map(Value::ChannelsLast)
    });
    Ok(lowering.reads_back().heavy())
}
