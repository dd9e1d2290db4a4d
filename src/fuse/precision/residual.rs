//! Joins a residual sum, its norm and the casts around them, which would otherwise be three kernels.

use super::Pass;
use crate::ir::DType::{F16, F32};
use crate::ir::{Attribute, Domain, Graph, Node, ValueId};

/// The outputs of `ResidualNorm`.
const NORMALIZED: usize = 0;
const SUM: usize = 1;
const NARROWED: usize = 2;

struct Found {
    addends: [ValueId; 2],
    sum: Option<ValueId>,
    gain: ValueId,
    shift: Option<ValueId>,
    centred: bool,
    epsilon: f32,
}

impl Pass<'_> {
    /// Returns whether the node was such a norm.
    pub(super) fn add_residual_norm(&mut self, node: &Node) -> bool {
        if let (true, Some(a), Some(b), Some(sum)) =
            (node.is("Add"), node.input(0), node.input(1), node.output(0))
        {
            self.sums.insert(sum, [a, b]);
        }
        let Some((found, result)) = self.find_norm(node).zip(node.output(0)) else { return false };
        let addends = found.addends.map(|it| self.as_made(it));
        let gains = match self.dtype(result) {
            Some(F16) => true,
            Some(F32) => addends.iter().any(|&it| self.dtype(it) != Some(F32)),
            _ => false,
        };
        let has_its_type = |it: &ValueId| self.dtype(*it) == self.dtype(result);
        let is_vector = |it: ValueId| has_its_type(&it) && self.graph.values[it].rank() == Some(1);
        let fits = found.addends.iter().all(has_its_type)
            && is_vector(found.gain)
            && found.shift.is_none_or(is_vector);
        if !(gains && fits) || addends.iter().all(|it| self.constants.all.contains(it)) {
            return false;
        }

        let [gain, shift] =
            [Some(found.gain), found.shift].map(|it| Some(self.convert(it?, F32, &node.name)));
        let attributes =
            [("centred", Attribute::Int(found.centred.into())), ("epsilon", Attribute::Float(found.epsilon))];
        let inputs = [Some(addends[0]), Some(addends[1]), gain, shift];
        let mut fused = Node::new(&node.name, Domain::Fused, "ResidualNorm", &inputs, &attributes);
        fused.provisional = addends.iter().any(|it| self.provisional.contains(it));
        let [normalized, sum] = [result; 2].map(|like| self.add_twin(like, F32));
        fused.outputs = vec![Some(normalized), Some(sum), None];
        self.norms.insert(normalized, self.nodes.len());
        self.nodes.push(fused);
        self.lead_back(normalized, result, &node.name);
        match found.sum {
            Some(own) if node.output(3) == Some(own) => self.lead_back(sum, own, &node.name),
            // The `Add` stays for those that read it before this, or in the model's type.
            Some(earlier) => drop(self.made_as.insert(earlier, sum)),
            None => {}
        }
        true
    }

    fn find_norm(&self, node: &Node) -> Option<Found> {
        let epsilon = |default| node.float("epsilon").unwrap_or(default);
        if let Some(centred) = ["SkipSimplifiedLayerNormalization", "SkipLayerNormalization"]
            .iter()
            .position(|&op| node.op == op)
            .map(|position| position == 1)
        {
            let is_plain =
                node.input(3 + usize::from(centred)).or(node.output(1)).or(node.output(2)).is_none();
            let (addends, shift) = ([node.input(0)?, node.input(1)?], node.input(3));
            let (sum, gain, epsilon) = (node.output(3), node.input(2)?, epsilon(1e-12));
            return is_plain.then_some(Found { addends, sum, gain, shift, centred, epsilon });
        }
        let sum = node.input(0)?;
        let (axis, centred) = match (&*node.op, node.attribute("axes")) {
            ("SpelledNorm", Some(Attribute::Ints(axes))) if axes.len() == 1 => {
                (axes[0], node.int("centred") == Some(1))
            }
            ("LayerNormalization" | "RMSNormalization" | "SimplifiedLayerNormalization", _) => {
                (node.int("axis").unwrap_or(-1), node.op == "LayerNormalization")
            }
            _ => return None,
        };
        let is_last = axis == -1 || self.graph.values[sum].rank().is_some_and(|rank| axis + 1 == rank as i64);
        let (addends, gain, shift) = (*self.sums.get(&sum)?, node.input(1)?, node.input(2));
        (is_last && node.results().count() == 1 && (centred || shift.is_none())).then(|| Found {
            addends,
            sum: Some(sum),
            gain,
            shift,
            centred,
            epsilon: epsilon(1e-5),
        })
    }

    /// Has the `ResidualNorm` that makes `wide` make `narrow` too. Returns whether there is one.
    pub(super) fn narrow_in_its_norm(&mut self, wide: ValueId, narrow: ValueId) -> bool {
        let Some(index) = self.norms.remove(&wide) else { return false };
        self.nodes[index].outputs[NARROWED] = Some(narrow);
        if self.dtype(narrow) == Some(F16) {
            self.nodes[index].provisional = true;
            self.provisional.insert(narrow);
        }
        true
    }
}

/// For a `ResidualNorm`, its result in half precision, with the gain and the shift or else the gain again.
pub(super) fn narrowed_rows(node: &Node) -> Option<(ValueId, [ValueId; 2])> {
    let gain = node.input(2).filter(|_| node.is("ResidualNorm") && node.float("epsilon") >= Some(0.0))?;
    Some((node.output(NARROWED)?, [gain, node.input(3).unwrap_or(gain)]))
}

/// The kernel writes only the results that are asked for.
pub fn drop_unread_results(graph: &mut Graph) {
    crate::fuse::cleanup::remove_unused(graph);
    let consumers = graph.consumers();
    for node in graph.nodes.iter_mut().filter(|node| node.is("ResidualNorm")) {
        for index in [NORMALIZED, SUM, NARROWED] {
            node.outputs[index].take_if(|it| consumers[*it].is_empty());
        }
    }
}
