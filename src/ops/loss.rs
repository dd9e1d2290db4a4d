//! Classification losses.

use super::gather::from_front;
use super::softmax::log_softmax;
use super::{Op, onnx};
use crate::error::{Decline, ensure};
use crate::ir::{DType, Types, shape};
use crate::lowering::{Bounds, Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("NegativeLogLikelihoodLoss", 12..=22, |node| loss(node, false)),
    onnx("SoftmaxCrossEntropyLoss", 12..=13, |node| loss(node, true)),
];

#[derive(Clone, Copy)]
enum Reduction {
    Mean,
    Sum,
    None,
}

fn loss(node: &mut Reader, takes_logits: bool) -> Result<Lowering, Decline> {
    let scores = node.input(0, Types::FLOAT)?;
    let (labels, class_weights) = (node.input(1, Types::INDEX)?, node.optional_like(2, scores)?);
    let reduction = node.choice(
        "reduction",
        &[("mean", Reduction::Mean), ("sum", Reduction::Sum), ("none", Reduction::None)],
    )?;
    let ignored = node.attr::<i64>("ignore_index")?;
    node.makes_outputs(1 + usize::from(takes_logits));
    Ok(Lowering::many(move |cx| {
        let (x, labels) = (cx.array(scores)?.widen()?, cx.array(labels)?.cast(DType::I64)?);
        ensure!(x.rank() >= 2, "the scores have shape {:?}, expected a batch and a class axis", x.shape());
        shape::expect(labels.shape(), &shape::splice(x.shape(), 1, &[]), "the labels")?;
        let (classes, logs) = (x.shape()[1], if takes_logits { log_softmax(&x, 1)? } else { x });
        let counted =
            ignored.map_or(Array::full(labels.shape(), true, DType::Bool), |ignored| labels.ne(ignored))?;
        let labels = from_front(
            &cx.clamped(&labels.or_else(&counted, 0)?, Bounds { what: "label", ..Bounds::indices(classes) })?,
            classes,
        )?;
        let weights = match cx.optional(class_weights)? {
            Some(weights) => shape::expect(weights.shape(), &[classes], "the weights")
                .and_then(|()| weights.widen()?.take(&labels, 0))?,
            None => Array::scalar(1, logs.dtype())?,
        };
        let losses = logs
            .take_along(&labels.insert_axis(1)?, 1)?
            .split_axis(1, &[])?
            .neg()?
            .mul(&weights)?
            .or_else(&counted, 0)?;
        let total = |x: &Array| x.flatten()?.sum(&[0])?.reshape(&[]);
        let loss = match reduction {
            Reduction::Mean => total(&losses)?.div(total(&weights.or_else(&counted, 0)?)?)?,
            Reduction::Sum => total(&losses)?,
            Reduction::None => losses,
        };
        Ok([loss.cast(scores.dtype)?, logs.cast(scores.dtype)?])
    }))
}
