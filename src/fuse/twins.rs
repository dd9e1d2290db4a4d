//! A weight that repeats another, in any shape or transposed, becomes a view of it. Exporters store tied
//! embeddings twice, and ONNX Runtime does so when it folds a `Reshape` or `Transpose` of one.

use std::collections::HashMap;

use super::Report;
use crate::error::Result;
use crate::ir::{Constant, DType, Domain, Graph, Node, Tensor, TensorView, ValueId, WeightId, WeightSource};

pub fn share(graph: &mut Graph, weights: &dyn WeightSource, report: &mut Report) -> Result<()> {
    let consumers = graph.consumers();
    let mut candidates: Vec<_> =
        (0..graph.values.len()).filter(|&value| !consumers[value].is_empty()).collect();
    // A table keeps its layout, which suits both looking rows up and multiplying.
    candidates.sort_by_key(|&value| !consumers[value].iter().any(|&reader| graph.nodes[reader].is("Gather")));

    let mut originals: HashMap<_, Vec<(ValueId, WeightId)>> = HashMap::new();
    let mut views = Vec::new();
    for value in candidates {
        let info = &graph.values[value];
        let (Some(&Constant::Weight(id)), Some(dtype)) =
            (info.constant.as_ref(), info.dtype().filter(|it| it.bits() >= 8))
        else {
            continue;
        };
        let (name, tensor) = (info.name.clone(), weights.weight(id)?);
        // Transposing moves neither end.
        let ends = [0, tensor.size() as usize - 1]
            .map(|index| tensor.bytes()[index * dtype.size()..][..dtype.size()].to_vec());
        let alike = originals.entry((dtype, tensor.size(), ends)).or_default();
        // They are read again, since a source may make a copy of each.
        let find = |is_twin: &dyn Fn(&TensorView) -> bool| {
            alike.iter().find(|it| weights.weight(it.1).is_ok_and(|it| is_twin(&it))).map(|it| it.0)
        };
        let view = if let Some(original) = find(&|it| it.bytes() == tensor.bytes()) {
            let dims = graph.add_constant(Tensor::vector(DType::I64, tensor.shape().iter().copied()));
            Node::new(&name, Domain::Onnx, "Reshape", &[Some(original), Some(dims)], &[])
        } else if let Some(original) = find(&|it| are_transposes(it, &tensor)) {
            Node::new(&name, Domain::Onnx, "Transpose", &[Some(original)], &[])
        } else {
            alike.push((value, id));
            continue;
        };
        graph.values[value].constant = None;
        views.push(Node { outputs: vec![Some(value)], ..view });
        *report.applied.entry("tied weight").or_default() += 1;
    }
    graph.nodes.splice(0..0, views);
    Ok(())
}

fn are_transposes(a: &TensorView, b: &TensorView) -> bool {
    let &[rows, columns] = a.shape() else { return false };
    let compare = match a.dtype().size() {
        1 => are_transposed_elements::<1>,
        2 => are_transposed_elements::<2>,
        4 => are_transposed_elements::<4>,
        _ => are_transposed_elements::<8>,
    };
    b.shape() == [columns, rows] && compare(a.bytes(), b.bytes(), rows as usize, columns as usize)
}

fn are_transposed_elements<const SIZE: usize>(a: &[u8], b: &[u8], rows: usize, columns: usize) -> bool {
    /// Squares of this side are compared at a time, so that reading down their columns stays in the cache.
    const SIDE: usize = 128;
    let (a, b) = (a.as_chunks::<SIZE>().0, b.as_chunks::<SIZE>().0);
    let same_square = |top: usize, left: usize| {
        (top..rows.min(top + SIDE)).all(|row| {
            let across = &a[row * columns..][left..columns.min(left + SIDE)];
            across.iter().zip(b[left * rows + row..].iter().step_by(rows)).all(|(a, b)| a == b)
        })
    };
    (0..rows).step_by(SIDE).all(|top| (0..columns).step_by(SIDE).all(|left| same_square(top, left)))
}
