//! A product with a dequantized constant matrix becomes MLX's quantized product, which makes no float copy.

use super::driver::{Fusion, Miss, Rewrite, require};
use super::pattern::{any, constant, one_of, op};
use crate::ir::{Attribute, Constant, Domain, Node};

/// The numbers of consecutive rows that MLX lets share a scale.
const GROUPS: [i64; 3] = [128, 64, 32];

pub fn fusion() -> Fusion {
    let (x, matrix) =
        (any("x"), op("DequantizeLinear", [&constant("weights"), &constant("scale")]).named("matrix"));
    let pattern = one_of([op("MatMul", [&x, &matrix]), op("Linear", [&x, &matrix, &any("bias")])]);
    Fusion { name: "quantized product", pattern, least_rank: 1, replace }
}

fn replace(rewrite: &mut Rewrite) -> Result<Node, Miss> {
    let dequantize = rewrite.node("matrix").ok_or("there is no matrix")?;
    let [weights, scale, zero] =
        [0, 1, 2].map(|index| dequantize.input(index).map(|value| rewrite.info(value)));
    let weights =
        weights.filter(|it| matches!(it.constant, Some(Constant::Weight(_)))).ok_or("the matrix is small")?;
    let [rows, _] = weights.fixed_shape().unwrap_or_default()[..] else {
        return Err("the weights are no matrix");
    };
    require(weights.dtype().is_some_and(|dtype| dtype.bits() <= 8), "the weights have more than 8 bits")?;
    require(zero.is_none_or(|zero| zero.constant.is_some()), "the zero point is not constant")?;
    let scale =
        scale.filter(|scale| scale.dtype() == Some(rewrite.dtype())).ok_or("the scale has another type")?;

    let (axis, block) = (dequantize.int("axis").unwrap_or(1), dequantize.int("block_size").unwrap_or(0));
    let single = scale.fixed_shape().is_some_and(|dims| dims.iter().all(|&dim| dim == 1));
    let same_down_columns = single || (block == 0 && matches!(axis, 1 | -1));
    let group = match same_down_columns {
        true => GROUPS.into_iter().find(|group| rows % group == 0).or(Some(32)),
        false => GROUPS.into_iter().find(|group| block > 0 && block % group == 0 && matches!(axis, 0 | -2)),
    };
    let group = group.ok_or("the scales do not cover runs of 32 rows")?;
    let inputs = [
        rewrite.get("x"),
        dequantize.input(0),
        dequantize.input(1),
        dequantize.input(2),
        rewrite.get("bias"),
    ];
    let attributes = [("axis", axis), ("block_size", block), ("group", group)]
        .map(|(name, value)| (name, Attribute::Int(value)));
    Ok(rewrite.replacement(Domain::Fused, "QuantizedLinear", &inputs, &attributes))
}
