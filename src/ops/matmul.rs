//! Matrix products.

use super::activation::Activation;
use super::fold::pair;
use super::integer_product::wrapping_product;
use super::overflow::marked;
use super::{Op, fused, microsoft, onnx};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{Types, shape};
use crate::lowering::{Context, Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("MatMul", 1..=13, matmul)
        .limits("Integers are exact, and take 10 float products, or 36 for 64 bits."),
    onnx("Gemm", 7..=13, |node| gemm(node, None)).limits("Floats only."),
    onnx("Einsum", 12..=28, einsum).limits("Floats only."),
    onnx("Det", 11..=22, determinant).limits("Runs on MLX's CPU stream."),
    microsoft("FusedMatMul", scaled_matmul),
    microsoft("FusedGemm", activated_gemm),
    fused("Linear", linear),
];

/// As NumPy's `matmul`, for integers too, which MLX has no kernel for.
fn multiply(a: &Array, b: &Array) -> Result<Array> {
    if a.dtype().is_float() { a.matmul(b) } else { wrapping_product(a, b) }
}

fn matmul(node: &mut Reader) -> Result<Lowering, Decline> {
    let [a, b] = pair(node, Types::NUMERIC)?;
    Ok(Lowering::new(move |cx| multiply(&cx.array(a)?, &cx.array(b)?)).heavy())
}

fn linear(node: &mut Reader) -> Result<Lowering, Decline> {
    let [x, weights] = pair(node, Types::FLOAT)?;
    let bias = node.input_like(2, x)?;
    Ok(Lowering::new(move |cx| cx.array(x)?.matmul_add(&cx.array(weights)?, &cx.array(bias)?)).heavy())
}

fn scaled(x: Array, factor: f64) -> Result<Array> {
    if factor == 1.0 { Ok(x) } else { x.widened(|x| x.mul(factor)) }
}

fn gemm(node: &mut Reader, activation: Option<Activation>) -> Result<Lowering, Decline> {
    let [a, b] = pair(node, Types::FLOAT)?;
    let (c, alpha, beta) =
        (node.optional_like(2, a)?, node.attr_or("alpha", 1.0)?, node.attr_or("beta", 1.0)?);
    let (turn_a, turn_b) = (node.attr_or("transA", 0i64)? != 0, node.attr_or("transB", 0i64)? != 0);
    let product = move |cx: &Context| {
        let matrix = |input, turned| {
            // ONNX Runtime also takes a vector for a matrix of one row.
            let matrix = cx.array(input)?.with_rank(2)?;
            shape::dims::<2>(matrix.shape(), "a factor")?;
            if turned { matrix.transposed() } else { Ok(matrix) }
        };
        let (a, b) = (matrix(a, turn_a)?, matrix(b, turn_b)?);
        let Some(c) = cx.optional(c.filter(|_| beta != 0.0))? else { return scaled(a.matmul(&b)?, alpha) };
        let result = Array::product_shape(a.shape(), b.shape())?;
        ensure!(
            shape::broadcasts_to(c.shape(), &result),
            "C has shape {:?}, which does not broadcast to the product's {result:?}",
            c.shape()
        );
        if alpha == 1.0 {
            a.matmul_add(&b, &scaled(c, beta)?)
        } else {
            scaled(a.matmul(&b)?, alpha)?.add(scaled(c, beta)?)
        }
    };
    let lowering = Lowering::new(move |cx| match activation {
        Some(activation) => activation.of(&marked(&product(cx)?)?),
        None => product(cx),
    });
    Ok(lowering.heavy())
}

fn activated_gemm(node: &mut Reader) -> Result<Lowering, Decline> {
    let name = node.required::<String>("activation")?;
    let mut parameter = |name: &str| node.required::<f64>(&format!("activation_{name}"));
    let activation = match name.as_str() {
        "Relu" => Activation::Relu,
        "Tanh" => Activation::Tanh,
        "Sigmoid" => Activation::Sigmoid,
        "Softplus" => Activation::Softplus,
        "Softsign" => Activation::Softsign,
        "LeakyRelu" => Activation::LeakyRelu(parameter("alpha")?),
        "ThresholdedRelu" => Activation::ThresholdedRelu(parameter("alpha")?),
        "Elu" => Activation::Elu(parameter("alpha")?),
        "Selu" => Activation::Selu(parameter("alpha")?, parameter("gamma")?),
        "HardSigmoid" => Activation::HardSigmoid(parameter("alpha")?, parameter("beta")?),
        other => bail!(
            "activation is \"{other}\", supported: Relu, Tanh, Sigmoid, Softplus, Softsign, LeakyRelu, ThresholdedRelu, Elu, Selu, HardSigmoid"
        ),
    };
    gemm(node, Some(activation))
}

fn scaled_matmul(node: &mut Reader) -> Result<Lowering, Decline> {
    let ([a, b], alpha) = (pair(node, Types::FLOAT)?, node.attr_or("alpha", 1.0)?);
    let turns_a = (node.attr_or("transBatchA", false)?, node.attr_or("transA", false)?);
    let turns_b = (node.attr_or("transBatchB", false)?, node.attr_or("transB", false)?);
    let lowering = Lowering::new(move |cx| {
        let factor = |input, (rows_first, turned): (bool, bool)| {
            let x = cx.array(input)?;
            let x = if rows_first && x.rank() > 2 { x.move_axis(0, x.rank() - 2)? } else { x };
            if turned && x.rank() > 1 { x.transposed() } else { Ok(x) }
        };
        scaled(factor(a, turns_a)?.matmul(&factor(b, turns_b)?)?, alpha)
    });
    Ok(lowering.heavy())
}

fn einsum(node: &mut Reader) -> Result<Lowering, Decline> {
    let (operands, equation) =
        (node.all_inputs(Types::FLOAT)?, node.required::<String>("equation")?.replace(' ', ""));
    let (terms, result) = equation.split_once("->").unwrap_or((&equation, ""));
    let labels = |term: &str| term.replacen("...", "", 1).chars().all(|label| label.is_ascii_alphabetic());
    let well_formed =
        terms.split(',').count() == operands.len() && terms.split(',').chain([result]).all(labels);
    ensure!(
        well_formed,
        "equation is \"{equation}\", expected a term of letters for each of the {} inputs",
        operands.len()
    );
    let equation = std::ffi::CString::new(equation).unwrap_or_default();
    Ok(Lowering::new(move |cx| Array::einsum(&equation, &cx.arrays(&operands)?)).heavy())
}

fn determinant(node: &mut Reader) -> Result<Lowering, Decline> {
    let x = node.input(0, Types::FLOAT)?;
    Ok(Lowering::new(move |cx| {
        let x = cx.array(x)?;
        ensure!(
            matches!(x.shape(), [.., rows, columns] if rows == columns),
            "the input has shape {:?}, expected square matrices",
            x.shape()
        );
        x.determinant()
    }))
}
