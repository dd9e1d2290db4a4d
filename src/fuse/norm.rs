//! Layer and RMS norms, spelled with means and elementwise ops, and group norms, spelled with reshapes.

use super::driver::{Fusion, Miss, Rewrite, require};
use super::pattern::{Pattern, any, constant, number, one_of, op, scalar};
use crate::ir::{Attribute, Domain, Node, Types};

/// `x / sqrt(mean(x²) + epsilon)`, with its optional scale and bias.
fn normalized(x: &Pattern) -> Pattern {
    let squares = one_of([op("Pow", [x, &number(2.0)]), op("Mul", [x, x])]);
    let deviation =
        op("Sqrt", [&op("Add", [&op("ReduceMean", [&squares]).named("variance"), &scalar("epsilon")])]);
    let inverse = one_of([op("Reciprocal", [&deviation]), op("Div", [&number(1.0), &deviation])]);
    one_of([op("Div", [x, &deviation]), op("Mul", [x, &inverse])])
        .maybe(|it| op("Mul", [it, &constant("scale")]))
        .maybe(|it| op("Add", [it, &constant("bias")]))
}

pub fn layer_norm() -> Fusion {
    let x = any("x");
    let centred = op("Sub", [&x, &op("ReduceMean", [&x]).named("mean")]).named("centred");
    Fusion { name: "layer norm", pattern: normalized(&centred), least_rank: 1, replace: norm }
}

pub fn rms_norm() -> Fusion {
    Fusion { name: "RMS norm", pattern: normalized(&any("x")), least_rank: 1, replace: norm }
}

/// The axes of a mean that keeps them.
fn axes(rewrite: &Rewrite, mean: &Node) -> Result<Vec<i64>, Miss> {
    require(mean.int("keepdims").unwrap_or(1) == 1, "a mean drops its axes")?;
    rewrite.axes(mean).filter(|axes| !axes.is_empty()).ok_or("a mean has no constant axes")
}

fn norm(rewrite: &mut Rewrite) -> Result<Node, Miss> {
    require(Types::GPU_FLOAT.contains(rewrite.dtype()), "the GPU lacks the type")?;
    let variance_axes = axes(rewrite, rewrite.node("variance").ok_or("there is no variance")?)?;
    if let Some(mean) = rewrite.node("mean") {
        require(axes(rewrite, mean)? == variance_axes, "the two means have different axes")?;
    }
    let attributes = [
        ("axes", Attribute::Ints(variance_axes)),
        ("centred", Attribute::Int(rewrite.get("mean").is_some().into())),
        ("epsilon", Attribute::Float(rewrite.number("epsilon").ok_or("there is no epsilon")? as f32)),
    ];
    Ok(rewrite.replacement(
        Domain::Fused,
        "SpelledNorm",
        &["x", "scale", "bias"].map(|name| rewrite.get(name)),
        &attributes,
    ))
}

pub fn group_norm() -> Fusion {
    let grouped = op("Reshape", [&any("x"), &any("first")]).named("grouped");
    let normalized =
        op("InstanceNormalization", [&grouped, &constant("ones"), &constant("zeros")]).named("norm");
    let pattern = op("Reshape", [&normalized, &any("second")]).named("result");
    Fusion { name: "group norm", pattern, least_rank: 0, replace: of_groups }
}

fn of_groups(rewrite: &mut Rewrite) -> Result<Node, Miss> {
    let all = |name, wanted: f64| {
        let values = rewrite.info(rewrite.get(name)?).small_constant()?;
        (values.shape().len() == 1 && values.numbers().all(|it| it.float() == wanted)).then(|| values.size())
    };
    let groups = all("ones", 1.0)
        .filter(|&it| it > 0 && all("zeros", 0.0) == Some(it))
        .ok_or("the norm has weights")?;
    let copies_zeros = |name| rewrite.node(name).is_some_and(|it| it.int("allowzero").unwrap_or(0) == 0);
    require(copies_zeros("grouped") && copies_zeros("result"), "a reshape has allowzero")?;
    let epsilon = rewrite.node("norm").and_then(|it| it.float("epsilon")).unwrap_or(1e-5);
    let attributes = [("groups", Attribute::Int(groups)), ("epsilon", Attribute::Float(epsilon))];
    let inputs = ["x", "first", "second"].map(|name| rewrite.get(name));
    Ok(rewrite.replacement(Domain::Fused, "SpelledGroupNorm", &inputs, &attributes))
}
