//! Norms over the pixels of each channel, or of each group of channels.

use super::norm::{Norm, affine};
use super::reshape::reshaped;
use super::{Op, fused, onnx};
use crate::error::{Decline, Result, ensure};
use crate::ir::{Types, shape};
use crate::kernels::group_statistics;
use crate::lowering::{Lowering, Reader, Value};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("InstanceNormalization", 6..=22, |node| grouped(node, None)),
    onnx("GroupNormalization", 18..=21, group_norm),
    fused("SpelledGroupNorm", spelled),
];

/// Normalizes each of `groups` runs of channels of the channels-last `x`. The result is widened.
pub fn normalize_groups(x: &Array, groups: i64, epsilon: f64) -> Result<Array> {
    let channels = x.shape()[x.rank() - 1];
    ensure!(
        channels % groups.max(1) == 0,
        "the input has {channels} channels, expected a multiple of the {groups} groups"
    );
    let [mean, inverse_deviation] = group_statistics(x, groups, epsilon)?;
    x.widen()?.sub(mean)?.mul(inverse_deviation)
}

fn group_norm(node: &mut Reader) -> Result<Lowering, Decline> {
    node.ignore("stash_type", "statistics are in float32 or better");
    let groups = node.positive("num_groups")?;
    grouped(node, Some(groups))
}

fn grouped(node: &mut Reader, groups: Option<i64>) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::FLOAT)?;
    let (scale, bias, epsilon) =
        (node.input_like(1, x)?, node.input_like(2, x)?, node.attr_or("epsilon", 1e-5)?);
    let weights_per_group = groups.is_some() && node.version() < 21;
    Ok(Lowering::new(move |cx| {
        let x = cx.channels_last(x)?;
        let channels = x.shape()[x.rank() - 1];
        let (groups, weight_count) =
            (groups.unwrap_or(channels), groups.filter(|_| weights_per_group).unwrap_or(channels));
        let normalized = normalize_groups(&x, groups, epsilon)?;
        let vector = |input, what| {
            shape::expect(&cx.shape(input), &[weight_count], what)?;
            cx.array(input)?
                .insert_axis(1)?
                .broadcast_to(&[weight_count, channels / weight_count.max(1)])?
                .flatten()
        };
        affine(&normalized, Some(&vector(scale, "the scale")?), Some(&vector(bias, "the bias")?))?
            .cast(x.dtype())
            .map(Value::ChannelsLast)
    }))
}

/// Two reshapes around an instance norm without weights, as PyTorch exports a group norm.
fn spelled(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, first, second) = (node.input(0, Types::FLOAT)?, node.host_input(1)?, node.host_input(2)?);
    let (groups, epsilon) = (node.positive("groups")?, node.required("epsilon")?);
    Ok(Lowering::new(move |cx| {
        let dims = cx.shape(x);
        let grouped = reshaped(&dims, &cx.ints(first)?, true)?;
        let result = reshaped(&grouped, &cx.ints(second)?, true)?;
        ensure!(
            grouped.len() > 2 && grouped[1] == groups,
            "the input has shape {grouped:?}, expected {groups} channels and an axis after them"
        );
        let keeps_channels =
            result == *dims && dims.len() > 2 && dims[0] == grouped[0] && dims[1] % groups == 0;
        if let (Value::ChannelsLast(image), true) = (cx.value(x), keeps_channels) {
            return normalize_groups(image, groups, epsilon)?.cast(x.dtype).map(Value::ChannelsLast);
        }
        let (norm, axes) = (Norm { centred: true, epsilon }, (2..grouped.len()).collect::<Vec<_>>());
        norm.apply(&cx.array(x)?.reshape(&grouped)?, &axes, None, None)?.reshape(&result).map(Value::from)
    }))
}
