//! Averages of quantized images. Many are ties, so the arithmetic is the CPU provider's, step for step.

use super::elementwise::{Coding, coded};
use super::linear::to_integers;
use crate::error::{Decline, Result, ensure};
use crate::ir::DType;
use crate::ir::shape::{self, Span};
use crate::lowering::{Context, Lowering, Reader, Value};
use crate::mlx::Array;
use crate::ops::pool::{pooled, spatial, window_counts};
use crate::ops::window::{Axis, Combination, Window};

/// A window is summed cell by cell up to this size, since each cell costs a primitive.
const MOST_ORDERED_CELLS: i64 = 512;

#[derive(Clone, Copy)]
struct Codings {
    input: Coding,
    output: Coding,
}

/// `formula` takes and gives channels-last integers.
fn pool(
    node: &mut Reader,
    formula: impl Fn(&Context, &Array, Codings) -> Result<Array> + Send + Sync + 'static,
) -> Result<Lowering, Decline> {
    let ((x, input), output, channels_last) =
        (coded(node, 0)?, Coding::read(node, 3)?, node.attr_or("channels_last", false)?);
    Ok(Lowering::new(move |cx| {
        ensure!(cx.rank(x) >= 3, "the input has shape {:?}, expected rank 3 or more", cx.shape(x));
        let image = if channels_last { cx.array(x)? } else { cx.channels_last(x)? };
        let y = formula(cx, &image, Codings { input, output })?;
        Ok(if channels_last { Value::Device(y) } else { Value::ChannelsLast(y) })
    }))
}

fn whole_mean(cx: &Context, image: &Array, codings: Codings) -> Result<Array> {
    let ((scale, zero), (new_scale, new_zero)) = (codings.input.scalars(cx)?, codings.output.scalars(cx)?);
    let integers = image.cast(DType::I32)?;
    let centred = zero.map_or(Ok(integers.clone()), |zero| integers.sub(zero.cast(DType::I32)?))?;
    let sums = centred.sum(&(1..image.rank() - 1).collect::<Vec<_>>())?;
    let factor = scale.div(new_scale.mul(shape::size(spatial(image))?)?)?;
    to_integers(&sums.cast(DType::F32)?.mul(factor)?, new_zero.as_ref(), image.dtype())
}

fn sums_in_order(x: &Array, axes: &[Axis]) -> Result<Array> {
    let cells = shape::size(&axes.iter().map(|axis| axis.kernel).collect::<Vec<_>>())?;
    if cells > MOST_ORDERED_CELLS || axes.iter().any(|axis| axis.output == 0) {
        return pooled(x, axes, Combination::Sum);
    }
    let amounts = [vec![(0, 0)], axes.iter().map(Axis::exact_pads).collect(), vec![(0, 0)]].concat();
    let mut terms = vec![x.pad(&amounts, 0)?];
    for (at, axis) in (1..).zip(axes) {
        let shifted = |term: &Array, offset: i64| {
            let span = Span { start: offset * axis.dilation, step: axis.stride, count: axis.output };
            term.slice(&span.on(at, term.shape()))
        };
        terms = terms
            .iter()
            .flat_map(|term| (0..axis.kernel).map(|offset| shifted(term, offset)))
            .collect::<Result<_>>()?;
    }
    terms[1..].iter().try_fold(terms[0].clone(), |sum, term| sum.add(term))
}

pub fn global_average(node: &mut Reader) -> Result<Lowering, Decline> {
    pool(node, whole_mean)
}

pub fn average(node: &mut Reader) -> Result<Lowering, Decline> {
    let (window, padding_counts) = (Window::read(node)?, node.attr_or("count_include_pad", false)?);
    if padding_counts {
        // The CPU provider then also counts what overhangs the padding, unlike its AveragePool.
        node.only("ceil_mode", 0)?;
    }
    pool(node, move |cx, image, codings| {
        let axes = window.resolve(spatial(image), &window.kernel)?;
        if axes.iter().all(|axis| axis.kernel == axis.input && axis.pads == (0, 0)) {
            return whole_mean(cx, image, codings);
        }
        let (reals, (scale, zero)) = (codings.input.decode(cx, image)?, codings.output.scalars(cx)?);
        let steps =
            sums_in_order(&reals, &axes)?.div(window_counts(&reals, &axes, padding_counts)?)?.div(scale)?;
        let shifted = zero.map_or(Ok(steps.clone()), |zero| steps.add(zero.cast(DType::F32)?))?;
        to_integers(&shifted, None, image.dtype())
    })
}
