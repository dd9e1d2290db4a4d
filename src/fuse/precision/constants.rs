//! Finds the constants that are at home in half precision.

use std::collections::HashSet;

use crate::error::Result;
use crate::ir::{Constant, DType, Graph, Tensor, ValueId, WeightSource};

#[derive(Default)]
pub struct Constants {
    /// Stored, or made from nothing else.
    pub all: HashSet<ValueId>,
    /// The large ones, which are worth narrowing a node for.
    pub weights: HashSet<ValueId>,
    /// Those that are known to stay finite when narrowed, and those known not to.
    pub fitting: HashSet<ValueId>,
    pub too_large: HashSet<ValueId>,
}

impl Constants {
    /// `to` is the type that float32 ones may be narrowed to.
    pub fn find(graph: &Graph, to: Option<DType>, source: &dyn WeightSource) -> Result<Self> {
        let mut found = Self::default();
        for (value, info) in graph.values.iter().enumerate() {
            let Some(constant) = &info.constant else { continue };
            found.all.insert(value);
            let fits = match (info.dtype(), to, constant) {
                (Some(DType::F16), ..) => true,
                (Some(DType::F32), Some(to), Constant::Weight(id)) => fits(&source.weight(*id)?, to),
                (Some(DType::F32), Some(to), Constant::Small(tensor)) => fits(tensor, to),
                _ => continue,
            };
            (if fits { &mut found.fitting } else { &mut found.too_large }).insert(value);
            if fits && matches!(constant, Constant::Weight(_)) {
                found.weights.insert(value);
            }
        }
        for node in &graph.nodes {
            if node.bodies().next().is_some() || !node.reads().all(|it| found.all.contains(&it)) {
                continue;
            }
            found.all.extend(node.results());
            // Merged and tied weights are weights too.
            if ["Concat", "Reshape", "Transpose"].iter().any(|op| node.is(op)) {
                let parts = || node.reads().take(if node.is("Concat") { usize::MAX } else { 1 });
                if parts().any(|it| found.too_large.contains(&it)) {
                    found.too_large.extend(node.results());
                } else if parts().all(|it| found.fitting.contains(&it)) {
                    found.fitting.extend(node.results());
                    if parts().any(|it| found.weights.contains(&it)) {
                        found.weights.extend(node.results());
                    }
                }
            }
        }
        Ok(found)
    }

    pub fn is_small(&self, graph: &Graph, value: ValueId) -> bool {
        graph.values[value].small_constant().is_some()
            || (self.fitting.contains(&value) && !self.weights.contains(&value))
    }
}

/// Whether every finite element of a float32 tensor stays finite.
fn fits(tensor: &Tensor<impl AsRef<[u8]>>, to: DType) -> bool {
    let greatest = if to == DType::F16 { half::f16::MAX.to_f32() } else { half::bf16::MAX.to_f32() };
    let magnitudes = tensor.bytes().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes).abs());
    magnitudes.fold(true, |fits, it| fits & (it <= greatest || !it.is_finite()))
}
