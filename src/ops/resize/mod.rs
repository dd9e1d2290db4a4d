//! Resizing, one axis at a time: the host lists each output position's sources, and the device gathers them.

mod taps;

use super::{Op, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{DType, Types, shape};
use crate::kernels;
use crate::lowering::{Context, HostIn, Lowering, Reader, Value};
use crate::mlx::{Array, guard};
use taps::{Coordinates, Filter, Method, Rounding, Stretch};

const LIMITS: &str = "Integers only with `nearest`.";

pub const OPS: &[Op] =
    &[onnx("Resize", 10..=19, resize).limits(LIMITS), onnx("Upsample", 7..=9, resize).limits(LIMITS)];

/// What decides the size of the result.
struct Target {
    region: Option<HostIn>,
    scales: Option<HostIn>,
    sizes: Option<HostIn>,
    axes: Option<Vec<i64>>,
    /// Chooses one scale for all axes, to keep the aspect ratio.
    common_scale: Option<fn(f32, f32) -> f32>,
}

impl Target {
    fn resolve(&self, cx: &Context, dims: &[i64]) -> Result<Vec<Stretch>> {
        let floats = |input: Option<HostIn>| {
            input.map_or(Ok(Vec::new()), |it| {
                cx.host(it).map(|it| it.floats().into_iter().map(|x| x as f32).collect())
            })
        };
        let (region, mut scales, mut sizes) =
            (floats(self.region)?, floats(self.scales)?, cx.optional_ints(self.sizes)?.unwrap_or_default());
        let axes =
            self.axes.as_ref().map_or(Ok((0..dims.len()).collect()), |axes| shape::axes(axes, dims.len()))?;
        let one_list = scales.len() + sizes.len() == axes.len() && (scales.is_empty() || sizes.is_empty());
        ensure!(
            one_list,
            "scales is {scales:?} and sizes is {sizes:?}, expected one of them, with {} values",
            axes.len()
        );
        ensure!(
            region.is_empty() || region.len() == 2 * axes.len(),
            "roi is {region:?}, expected {} values",
            2 * axes.len()
        );
        let lengths = || axes.iter().map(|&axis| dims[axis] as f32);
        if sizes.is_empty() {
            ensure!(
                scales.iter().all(|&scale| scale > 0.0 && scale.is_finite()),
                "scales is {scales:?}, expected positive numbers"
            );
            sizes = lengths().zip(&scales).map(|(length, scale)| (length * scale) as i64).collect();
        } else {
            scales = lengths()
                .zip(&sizes)
                .map(|(length, &size)| if length == 0.0 { 1.0 } else { size as f32 / length })
                .collect();
            if let Some(scale) = self.common_scale.and_then(|choose| scales.iter().copied().reduce(choose)) {
                (scales, sizes) = lengths().map(|length| (scale, (length * scale).round() as i64)).collect();
            }
        }
        let mut stretches: Vec<_> = dims
            .iter()
            .map(|&dim| Stretch { input: dim, output: dim, scale: 1.0, region: (0.0, 1.0) })
            .collect();
        for (index, &axis) in axes.iter().enumerate() {
            let region =
                if region.is_empty() { (0.0, 1.0) } else { (region[index], region[index + axes.len()]) };
            stretches[axis] =
                Stretch { output: sizes[index], scale: scales[index], region, ..stretches[axis] };
        }
        Ok(stretches)
    }
}

fn read_method(node: &mut Reader) -> Result<Method, Decline> {
    use Coordinates::*;
    let cubic = Filter::Cubic(node.attr_or("cubic_coeff_a", -0.75)? as f32);
    let roundings = [
        ("round_prefer_floor", Rounding::HalfDown),
        ("round_prefer_ceil", Rounding::HalfUp),
        ("floor", Rounding::Down),
        ("ceil", Rounding::Up),
    ];
    let mappings = [
        ("half_pixel", HalfPixel),
        ("half_pixel_symmetric", HalfPixelSymmetric),
        ("pytorch_half_pixel", PytorchHalfPixel),
        ("align_corners", AlignCorners),
        ("asymmetric", Asymmetric),
        ("tf_half_pixel_for_nn", PixelCentre),
        ("tf_crop_and_resize", Crop),
    ];
    let (coordinates, rounding) = match node.version() {
        ..11 => (Asymmetric, Rounding::TowardsSource),
        _ => (
            node.choice("coordinate_transformation_mode", &mappings)?,
            node.choice("nearest_mode", &roundings)?,
        ),
    };
    let filter = node.choice(
        "mode",
        &[
            ("nearest", Filter::Nearest(rounding)),
            ("linear", Filter::Linear),
            ("bilinear", Filter::Linear),
            ("cubic", cubic),
        ],
    )?;
    Ok(Method {
        filter,
        coordinates,
        antialias: node.attr_or("antialias", false)?,
        exclude_outside: node.attr_or("exclude_outside", false)?,
    })
}

fn resize(node: &mut Reader) -> Result<Lowering, Decline> {
    let (method, outside) = (read_method(node)?, node.attr_or("extrapolation_value", 0.0)?);
    let x =
        node.input(0, if matches!(method.filter, Filter::Nearest(_)) { Types::ANY } else { Types::FLOAT })?;
    let (old, crops) = (node.version() < 11, method.coordinates == Coordinates::Crop);
    node.ignore_input(1, "the region matters only when cropping");
    let target = Target {
        region: if crops { node.optional_host_input(1)? } else { None },
        scales: node.parameter("scales", if old { 1 } else { 2 })?,
        sizes: node.optional_host_input(3)?,
        axes: node.attr("axes")?,
        common_scale: node.choice(
            "keep_aspect_ratio_policy",
            &[
                ("stretch", None),
                ("not_larger", Some(f32::min as fn(f32, f32) -> f32)),
                ("not_smaller", Some(f32::max)),
            ],
        )?,
    };
    Ok(Lowering::new(move |cx| {
        let mut stretches = target.resolve(cx, &cx.shape(x))?;
        let result: Vec<_> = stretches.iter().map(|stretch| stretch.output).collect();
        guard::tensor(&result, x.dtype)?;
        if result.contains(&0) {
            return Array::zeros(&result, x.dtype).map(Value::from);
        }
        ensure!(
            !cx.shape(x).contains(&0),
            "an empty input of shape {:?} cannot be resized to {result:?}",
            cx.shape(x)
        );
        // ONNX Runtime copies an input whose shape stays, whatever the scales.
        if result == *cx.shape(x) {
            return Ok(cx.value(x).clone());
        }
        cx.value(x).in_own_layout(&mut stretches, |x, stretches| {
            let mut y = if matches!(method.filter, Filter::Nearest(_)) { x.clone() } else { x.widen()? };
            // With antialiasing, ONNX Runtime does not resample an axis whose length stays, but does crop it.
            let stays = |stretch: &Stretch| {
                stretch.scale == 1.0 || (method.antialias && stretch.input == stretch.output)
            };
            let mut changed: Vec<_> =
                stretches.iter().enumerate().filter(|(_, stretch)| !stays(stretch)).collect();
            // Shrinking first keeps each step within the input's size or the result's.
            changed.sort_by_key(|(_, stretch)| stretch.output > stretch.input);
            for (axis, stretch) in changed {
                y = resample(&y, axis, &method, stretch)?;
            }
            for (axis, stretch) in stretches.iter().enumerate().filter(|it| crops && it.1.scale != 1.0) {
                let inside = (0..stretch.output)
                    .map(|at| (0.0..=(stretch.input - 1) as f32).contains(&method.source(stretch, at)));
                y = y.or_else(&Array::vector(DType::Bool, inside)?.along(axis, y.rank())?, outside)?;
            }
            y.cast(x.dtype())
        })
    }))
}

fn resample(x: &Array, axis: usize, method: &Method, stretch: &Stretch) -> Result<Array> {
    let table = method.taps(stretch)?;
    let dims = [stretch.output, table.width];
    let sources = Array::vector(DType::I32, table.sources)?.reshape(&dims)?;
    if table.weights.is_empty() {
        return x.take(&sources.flatten()?, axis);
    }
    let weights = Array::vector(x.dtype(), table.weights.into_iter().map(f64::from))?.reshape(&dims)?;
    kernels::resample(x, axis, &sources, &weights)
}
