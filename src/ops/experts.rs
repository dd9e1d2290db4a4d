//! Mixtures of experts. Each token is multiplied only by the experts that its router chose.

use super::activation::Activation;
use super::overflow::marked;
use super::quantized::BlockLayout;
use super::ranking::leading_positions;
use super::{Op, microsoft};
use crate::error::{Decline, Result, bail, ensure};
use crate::ir::{Types, shape};
use crate::lowering::{Context, In, Lowering, Reader};
use crate::mlx::{Array, Chosen, QuantizedMatrix};

pub const OPS: &[Op] = &[
    microsoft("MoE", moe).limits("No third matrix or sparse mixer. SwiGLU needs `swiglu_fusion` 1."),
    microsoft("QMoE", quantized_moe)
        .limits("As MoE, with integer weights in blocks of a multiple of 32, and no `router_weights`."),
];

/// From this many pairs of a token and an expert on, they are sorted by expert, so that its weights are read once.
const FEWEST_SORTED: i64 = 64;
/// CUDA's product of sorted rows takes no more.
const MOST_SORTED_EXPERTS: i64 = 1024;

/// Multiplies rows `[..., 1, in]` by their chosen matrices. The last argument is how many experts the router has.
type Product = Box<dyn Fn(&Context, &Array, &Chosen, i64) -> Result<Array> + Send + Sync>;

struct Layer {
    product: Product,
    /// With its greatest magnitude, since onnxruntime-genai's builder writes zeros for a model without one.
    bias: Option<[In; 2]>,
}

fn read_bias(node: &mut Reader, index: usize, x: In) -> Result<Option<[In; 2]>, Decline> {
    let Some(bias) = node.optional_like(index, x)? else { return Ok(None) };
    Ok(Some([
        bias,
        node.prepared("greatest magnitude", &[(index, Types::GPU_FLOAT)], |it| it[0].abs()?.max_of_all())?,
    ]))
}

fn check_count(weights: &[i64], experts: i64) -> Result<()> {
    ensure!(
        matches!(weights, [count, _, _] if *count == experts),
        "the weights have shape {weights:?}, expected a matrix for each of {experts} experts"
    );
    Ok(())
}

impl Layer {
    fn apply(&self, cx: &Context, x: &Array, chosen: &Chosen, experts: i64) -> Result<Array> {
        let y = (self.product)(cx, x, chosen, experts)?;
        let Some([bias, greatest]) = self.bias else { return Ok(y) };
        shape::expect(&cx.shape(bias), &[experts, y.shape()[y.rank() - 1]], "the experts' bias")?;
        match cx.value(greatest).host().is_some_and(|it| !it.get(0).is_true()) {
            true => Ok(y),
            false => y.add(cx.array(bias)?.insert_axis(1)?.take(&chosen.indices, 0)?),
        }
    }
}

type Between = Box<dyn Fn(&Array) -> Result<Array> + Send + Sync>;

fn read_activation(node: &mut Reader) -> Result<Between, Decline> {
    let (alpha, beta) = (node.attr_or("activation_alpha", 1.0)?, node.attr_or("activation_beta", 0.0)?);
    let (limit, fusion) =
        (node.attr_or("swiglu_limit", f64::INFINITY)?, node.attr_or("swiglu_fusion", 0i64)?);
    let plain = [
        ("relu", Activation::Relu),
        ("gelu", Activation::TanhGelu),
        ("silu", Activation::Swish(1.0)),
        ("identity", Activation::Affine(1.0, 0.0)),
    ];
    let choices: Vec<_> =
        plain.iter().map(|&(name, it)| (name, Some(it))).chain([("swiglu", None)]).collect();
    if let Some(activation) = node.choice("activation_type", &choices)? {
        return Ok(Box::new(move |x| activation.of(x)));
    }
    ensure!(fusion == 1, "swiglu_fusion is {fusion}, supported: 1");
    Ok(Box::new(move |x| {
        x.widened(|x| {
            let last = x.rank() - 1;
            let pairs = x.split_axis(last, &[x.shape()[last] / 2, 2])?;
            let (mut gate, mut linear) = (pairs.select(last + 1, 0)?, pairs.select(last + 1, 1)?);
            if limit < f64::INFINITY {
                (gate, linear) = (gate.minimum(limit)?, linear.clamp(-limit, limit)?);
            }
            Activation::Swish(alpha).of(&gate)?.mul(if beta == 0.0 { linear } else { linear.add(beta)? })
        })
    }))
}

fn mixture(node: &mut Reader, x: In, [up, down]: [Layer; 2], renormalize: bool) -> Result<Lowering, Decline> {
    node.only("use_sparse_mixer", 0)?;
    node.only("swiglu_limit_after_activation", 0)?;
    let (router, count, activation) = (node.input_like(1, x)?, node.positive("k")?, read_activation(node)?);
    let lowering = Lowering::new(move |cx| {
        let (x, logits) = (cx.array(x)?, cx.array(router)?.widen()?);
        let ([tokens, experts], rows) =
            (shape::dims(logits.shape(), "router_probs")?, x.as_matrix(x.rank().saturating_sub(1))?);
        ensure!(
            rows.shape()[0] == tokens,
            "the input has {} tokens, and router_probs has {tokens}",
            rows.shape()[0]
        );
        ensure!(count <= experts, "k is {count}, and there are {experts} experts");
        if x.is_empty() {
            return Ok(x);
        }
        let chosen = leading_positions(&logits, 1, count, true)?.contiguous()?;
        let shares = if renormalize {
            logits.take_along(&chosen, 1)?.softmax(1)?
        } else {
            logits.softmax(1)?.take_along(&chosen, 1)?
        };
        let through_experts = |rows: &Array, chosen: Chosen| {
            let hidden = activation(&marked(&up.apply(cx, rows, &chosen, experts)?)?)?;
            down.apply(cx, &hidden, &chosen, experts)
        };
        let answers = if chosen.size() < FEWEST_SORTED || experts > MOST_SORTED_EXPERTS {
            through_experts(
                &rows.split_axis(0, &[tokens, 1, 1])?,
                Chosen { indices: chosen, are_sorted: false },
            )
        } else {
            let (chosen, rows) = (chosen.flatten()?, rows.insert_axis(1)?);
            let order = chosen.argsort(0)?;
            let sorted = Chosen { indices: chosen.take(&order, 0)?, are_sorted: true };
            let answers = through_experts(&rows.take(&order.div_flooring(count)?, 0)?, sorted)?;
            answers.take(&order.argsort(0)?.reshape(&[tokens, count])?, 0)
        }?;
        answers
            .widened(|answers| answers.mul(shares.reshape(&[tokens, count, 1, 1])?)?.sum(&[1]))?
            .reshape(x.shape())
    });
    Ok(lowering.heavy())
}

fn moe(node: &mut Reader) -> Result<Lowering, Decline> {
    let (x, renormalize) =
        (node.input(0, Types::GPU_FLOAT)?, node.attr_or("normalize_routing_weights", false)?);
    let mut layer = |first: usize| -> Result<Layer, Decline> {
        let weights = node.input_like(first, x)?;
        let product: Product = Box::new(move |cx, x, chosen, experts| {
            check_count(&cx.shape(weights), experts)?;
            x.matmul_chosen(&cx.array(weights)?, chosen)
        });
        Ok(Layer { product, bias: read_bias(node, first + 1, x)? })
    };
    let layers = [layer(2)?, layer(4)?];
    mixture(node, x, layers, renormalize)
}

fn quantized_moe(node: &mut Reader) -> Result<Lowering, Decline> {
    node.ignore("normalize_routing_weights", "the CPU provider always renormalizes");
    node.ignore("accuracy_level", "it permits a coarser product, and asks for none");
    node.only("weights_prepacked", -1)?;
    node.choice("quant_type", &[("int", ())])?;
    let (x, bits, block) = (
        node.input(0, Types::GPU_FLOAT)?,
        node.attr_or("expert_weight_bits", 4)?,
        node.attr_or("block_size", 0i64)?,
    );
    ensure!(matches!(bits, 2 | 4 | 8), "expert_weight_bits is {bits}, supported: 2, 4, 8");
    let mut layer = |first: usize, zeros: usize| -> Result<Layer, Decline> {
        let fixed = |index| node.info(index).and_then(|info| info.fixed_shape()).unwrap_or_default();
        let ([experts, outputs, bytes], scales) =
            (shape::dims(&fixed(first), "the fixed shape of the weights")?, fixed(first + 1));
        let columns = bytes * 8 / bits;
        let block = if scales.len() == 3 { block } else { columns };
        if block <= 0 || block % 32 != 0 || columns % block != 0 {
            bail!(
                "rows of {columns} weights have blocks of {block}, supported: whole blocks of a multiple of 32"
            );
        }
        let matrix = BlockLayout { rows: experts * outputs, columns, block, bits }.prepare(
            node,
            first,
            first + 1,
            zeros,
            x.dtype,
        )?;
        let product: Product = Box::new(move |cx, x, chosen, routed| {
            check_count(&[experts, outputs, bytes], routed)?;
            let QuantizedMatrix { words, scales, biases, group, bits } = matrix.get(cx)?;
            let [words, scales, biases] =
                [words, scales, biases].map(|it| it.split_axis(0, &[experts, outputs]));
            x.matmul_chosen_quantized(
                &QuantizedMatrix { words: words?, scales: scales?, biases: biases?, group, bits },
                chosen,
            )
        });
        Ok(Layer { product, bias: read_bias(node, first + 2, x)? })
    };
    let layers = [layer(2, 11)?, layer(5, 12)?];
    mixture(node, x, layers, true)
}
