//! Ops that sample an image at computed positions.

use super::conv::Conv;
use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::kernels::{Border, Interpolation, Sampling};
use crate::lowering::{Lowering, Reader, Value};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("GridSample", 16..=22, grid_sample).limits("Floats only."),
    onnx("AffineGrid", 20..=20, affine_grid),
    onnx("DeformConv", 19..=22, deform_conv),
];

/// One neighbour along one axis. The index is int32, and may be outside the image.
#[derive(Clone)]
pub struct Tap {
    pub index: Array,
    pub weight: Array,
}

impl Tap {
    fn at(position: &Array, weight: Array) -> Result<Self> {
        const FAR_OUTSIDE: i64 = 1 << 30;
        Ok(Self { index: position.clamp(-FAR_OUTSIDE, FAR_OUTSIDE)?.cast(DType::I32)?, weight })
    }

    pub fn linear(position: &Array) -> Result<[Self; 2]> {
        let low = position.floor()?;
        let fraction = position.sub(&low)?;
        Ok([Self::at(&low, fraction.neg()?.add(1)?)?, Self::at(&low.add(1)?, fraction)?])
    }

    fn cubic(position: &Array) -> Result<Vec<Self>> {
        const A: f64 = -0.75;
        let low = position.floor()?;
        let tap = |offset: i64| {
            let distance = position.sub(&low)?.sub(offset)?.abs()?;
            let weight = match offset {
                0 | 1 => distance.mul(A + 2.0)?.sub(A + 3.0)?.mul(distance.square()?)?.add(1)?,
                _ => distance.sub(5.0)?.mul(&distance)?.add(8.0)?.mul(&distance)?.sub(4.0)?.mul(A)?,
            };
            Self::at(&low.add(offset)?, weight)
        };
        (-1..=2).map(tap).collect()
    }

    pub fn map(&self, change: impl Fn(&Array) -> Result<Array>) -> Result<Self> {
        Ok(Self { index: change(&self.index)?, weight: change(&self.weight)? })
    }

    fn zero_outside(self, length: i64) -> Result<Self> {
        Ok(Self { weight: self.weight.or_else(&self.index.ge(0)?.and(&self.index.lt(length)?)?, 0)?, ..self })
    }

    /// Mirrors at the centres of the outermost pixels, or at their outer edges.
    fn reflected(self, length: i64, at_centres: bool) -> Result<Self> {
        let (period, shift) = if at_centres { ((2 * length - 2).max(1), 0) } else { (2 * length, 1) };
        let phase = self.index.remainder(period)?;
        Ok(Self { index: phase.minimum(phase.neg()?.add(period - shift)?)?, ..self })
    }
}

/// A batch of channels-last images, and which of them each sample comes from.
pub struct Image {
    pixels: Array,
    dims: Vec<i64>,
    which: Array,
}

impl Image {
    /// `which` is int32, in range, and broadcasts against the taps.
    pub fn new(x: &Array, which: Array) -> Result<Self> {
        let dims = x.shape()[1..x.rank() - 1].to_vec();
        ensure!(!dims.contains(&0), "the image's spatial shape is {dims:?}, which has no pixel to sample");
        Ok(Self { pixels: x.as_matrix(x.rank() - 1)?, dims, which })
    }

    /// For the samples that `choose` takes.
    pub fn of(&self, choose: impl Fn(&Array) -> Result<Array>) -> Result<Self> {
        Ok(Self { pixels: self.pixels.clone(), dims: self.dims.clone(), which: choose(&self.which)? })
    }

    /// The weighted pixel `[..., C]` for each choice of one tap on each axis. Indices stop at the border.
    pub fn terms(&self, taps: &[Vec<Tap>]) -> Result<Vec<Array>> {
        let mut choices =
            vec![Tap { index: self.which.clone(), weight: Array::scalar(1, self.pixels.dtype().widened())? }];
        for (taps, &length) in taps.iter().zip(&self.dims) {
            let extended = |(so_far, tap): (&Tap, &Tap)| {
                Ok(Tap {
                    index: so_far.index.mul(length)?.add(tap.index.clamp(0, length - 1)?)?,
                    weight: so_far.weight.mul(&tap.weight)?,
                })
            };
            choices = choices
                .iter()
                .flat_map(|so_far| taps.iter().map(move |tap| (so_far, tap)))
                .map(extended)
                .collect::<Result<_>>()?;
        }
        let term = |it: &Tap| {
            let weight = it.weight.insert_axis(it.weight.rank())?;
            // A tap outside has the weight 0, and the border pixel in its place may be infinite.
            self.pixels.take(&it.index, 0)?.widen()?.mul(&weight)?.or_else(&weight.ne(0)?, 0)
        };
        choices.iter().map(term).collect()
    }

    pub fn sum(terms: &[Array]) -> Result<Array> {
        terms[1..].iter().try_fold(terms[0].clone(), |sum, term| sum.add(term))
    }
}

fn grid_sample(node: &mut Reader) -> Result<Lowering, Decline> {
    use Interpolation::*;
    let modes = [
        ("linear", Linear),
        ("bilinear", Linear),
        ("nearest", Nearest),
        ("cubic", Cubic),
        ("bicubic", Cubic),
    ];
    let borders = [("zeros", Border::Zeros), ("border", Border::Repeated), ("reflection", Border::Reflected)];
    let sampling = Sampling {
        interpolation: node.choice("mode", &modes)?,
        border: node.choice("padding_mode", &borders)?,
        corners: node.attr_or("align_corners", false)?,
    };
    let (x, grid) = (node.input(0, Types::FLOAT)?, node.input(1, Types::FLOAT)?);
    Ok(Lowering::new(move |cx| {
        let (image, grid) = (cx.channels_last(x)?, cx.array(grid)?);
        let (batch, last) = (image.shape()[0], image.rank() - 1);
        let fits =
            grid.rank() == image.rank() && grid.shape()[0] == batch && grid.shape()[last] == last as i64 - 1;
        ensure!(
            fits,
            "the grid has shape {:?}, expected {batch} grids of points with {} coordinates",
            grid.shape(),
            last - 1
        );
        match cx.value(x) {
            Value::ChannelsLast(x) => sampling.apply(x, last, &grid, gather_at).map(Value::ChannelsLast),
            other => sampling.apply(&other.to_array()?, 1, &grid, gather_at).map(Value::Device),
        }
    }))
}

/// The composed form of `GridSample`, channels last.
fn gather_at(
    Sampling { interpolation, border, corners }: Sampling,
    x: &Array,
    grid: &Array,
) -> Result<Array> {
    let (grid, last) = (grid.cast(x.dtype().widened())?, x.rank() - 1);
    let axis_taps = |axis: usize| {
        // The grid lists the last axis first.
        let (unit, length) = (grid.select(last, (last - 1 - axis) as i64)?.add(1)?, x.shape()[axis]);
        let position =
            if corners { unit.mul(0.5)?.mul(length - 1)? } else { unit.mul(length)?.sub(1)?.mul(0.5)? };
        let taps = match interpolation {
            Interpolation::Nearest => vec![Tap::at(&position.round()?, Array::scalar(1, position.dtype())?)?],
            Interpolation::Linear => Tap::linear(&position)?.into(),
            Interpolation::Cubic => Tap::cubic(&position)?,
        };
        let inside = |tap: Tap| match border {
            Border::Zeros => tap.zero_outside(length),
            Border::Repeated => Ok(tap),
            Border::Reflected => tap.reflected(length, corners),
        };
        taps.into_iter().map(inside).collect()
    };
    let image = Image::new(x, Array::iota(x.shape()[0], DType::I32)?.along(0, last)?)?;
    Image::sum(&image.terms(&(1..last).map(axis_taps).collect::<Result<Vec<_>>>()?)?)?.cast(x.dtype())
}

fn affine_grid(node: &mut Reader) -> Result<Lowering, Decline> {
    let (theta, size, corners) =
        (node.input(0, Types::FLOAT)?, node.host_input(1)?, node.attr_or("align_corners", false)?);
    Ok(Lowering::new(move |cx| {
        let size = cx.ints(size)?;
        ensure!(matches!(size.len(), 4 | 5), "size is {size:?}, expected 4 or 5 dimensions");
        let (dims, spatial) = (&size[2..], size.len() as i64 - 2);
        shape::expect(&cx.shape(theta), &[size[0], spatial, spatial + 1], "theta")?;
        cx.array(theta)?.widened(|theta| {
            let column = |column| {
                theta.select(2, column)?.reshape(&[&size[..1], &vec![1; dims.len()], &[spatial]].concat())
            };
            let mut grid = column(spatial)?;
            for (axis, &length) in dims.iter().enumerate() {
                let steps = Array::iota(length, theta.dtype())?.mul(2)?.along(axis + 1, size.len())?;
                let unit = match (corners, length) {
                    // The standard leaves this open, and ONNX Runtime takes the far corner.
                    (true, 1) => steps.add(1)?,
                    (true, _) => steps.div(length - 1)?.sub(1)?,
                    (false, _) => steps.add(1)?.div(length)?.sub(1)?,
                };
                grid = grid.add(unit.mul(column(spatial - 1 - axis as i64)?)?)?;
            }
            Ok(grid)
        })
    }))
}

fn deform_conv(node: &mut Reader) -> Result<Lowering, Decline> {
    let (conv, x) = (Conv::read(node, 1)?, node.input(0, Types::FLOAT)?);
    let (weights, offsets, bias, mask) = (
        node.input_like(1, x)?,
        node.input_like(2, x)?,
        node.optional_like(3, x)?,
        node.optional_like(4, x)?,
    );
    let offset_groups = node.attr_or("offset_group", 1i64)?;
    ensure!(offset_groups > 0, "offset_group is {offset_groups}, expected 1 or more");
    let lowering = Lowering::new(move |cx| {
        let (x, weights) = (cx.channels_last(x)?, cx.channels_last(weights)?);
        let (input, kernel) = conv.spatial(x.shape(), weights.shape())?;
        let axes = conv.window.resolve(input, kernel)?;
        let output: Vec<_> = axes.iter().map(|axis| axis.output).collect();
        let (batch, channels, filters) = (x.shape()[0], x.shape()[x.rank() - 1], weights.shape()[0]);
        let (cells, places, spatial) = (shape::size(kernel)?, shape::size(&output)?, axes.len() as i64);
        ensure!(
            channels % offset_groups == 0,
            "the input has {channels} channels, expected a multiple of {offset_groups}"
        );
        shape::expect(
            &cx.shape(offsets),
            &[&[batch, offset_groups * cells * spatial], &output[..]].concat(),
            "offset",
        )?;

        // Each offset group is an image of its own, sampled at `[image, cell, place]`.
        let images = batch * offset_groups;
        let split = x
            .split_axis(x.rank() - 1, &[offset_groups, channels / offset_groups])?
            .move_axis(x.rank() - 1, 1)?;
        let image = Image::new(
            &split.reshape(&[&[images], &split.shape()[2..]].concat())?,
            Array::iota(images, DType::I32)?.along(0, 3)?,
        )?;
        let offsets = cx.array(offsets)?.widen()?.reshape(&[images, cells, spatial, places])?;
        let axis_taps = |(index, axis): (usize, &super::window::Axis)| {
            let steps = |dims: &[i64], step: i64| {
                Array::iota(dims[index], offsets.dtype())?
                    .mul(step)?
                    .along(index, dims.len())?
                    .broadcast_to(dims)?
                    .flatten()
            };
            let regular = steps(kernel, axis.dilation)?
                .insert_axis(1)?
                .add(steps(&output, axis.stride)?)?
                .sub(axis.pads.0)?;
            Tap::linear(&offsets.select(2, index as i64)?.add(regular)?)?
                .into_iter()
                .map(|tap| tap.zero_outside(axis.input))
                .collect()
        };
        let mut samples =
            Image::sum(&image.terms(&axes.iter().enumerate().map(axis_taps).collect::<Result<Vec<_>>>()?)?)?;
        if let Some(mask) = cx.optional(mask)? {
            samples = samples.mul(mask.widen()?.reshape(&[images, cells, places, 1])?)?;
        }

        let depth = cells * channels / conv.groups;
        let columns = samples
            .transpose(&[0, 3, 1, 2])?
            .reshape(&[batch, conv.groups, depth, places])?
            .cast(x.dtype())?;
        let rows = weights.move_axis(weights.rank() - 1, 1)?.reshape(&[
            conv.groups,
            filters / conv.groups,
            depth,
        ])?;
        let y = rows.matmul(&columns)?.reshape(&[&[batch, filters], &output[..]].concat())?;
        cx.optional(bias)?.map_or(Ok(y.clone()), |bias| y.add(bias.reshape(&[filters])?.along(1, y.rank())?))
    });
    Ok(lowering.heavy())
}
