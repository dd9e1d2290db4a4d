//! Which constants of a product are cut, to divide its columns or its rows.

use crate::error::{Error, Result, ensure};
use crate::ir::{Domain, Graph, Node, shape};
use crate::ranks::Place;
use crate::ranks::weights::Cut;

/// A product of a computed value with a stored matrix.
#[derive(Clone, Copy)]
pub struct Product {
    pub rows: i64,
    pub columns: i64,
    /// The axis of its weights along which the columns lie.
    column_axis: usize,
    /// The place of its bias among its inputs.
    pub bias: Option<usize>,
}

/// Each with the place of its constant among the node's inputs.
pub type InputCuts = Vec<(usize, Cut)>;

fn stored_shape(graph: &Graph, node: &Node, input: usize) -> Option<Vec<i64>> {
    let info = &graph.values[node.input(input)?];
    info.constant.as_ref().and(info.fixed_shape())
}

/// Of those inputs that the node has, each seen as `leading` and one more axis.
fn cut_inputs(
    graph: &Graph,
    node: &Node,
    inputs: &[usize],
    (leading, axis): (&[i64], usize),
    spans_of: &dyn Fn(i64) -> Result<Vec<shape::Span>>,
) -> Result<InputCuts> {
    let cut = |&input: &usize| {
        let own = stored_shape(graph, node, input)
            .ok_or_else(|| Error::Invalid("its weights are computed".into()))?;
        let (size, outer) = (shape::size(&own)?, shape::size(leading)?);
        ensure!(outer > 0 && size % outer == 0, "its weights have shape {own:?}");
        let is_whole = own.len() > leading.len() || (own.len() == leading.len() && size == outer);
        let dims =
            if own.starts_with(leading) && is_whole { own } else { [leading, &[size / outer]].concat() };
        Ok((input, Cut { spans: spans_of(dims.get(axis).copied().unwrap_or(1))?, dims, axis }))
    };
    inputs.iter().filter(|&&it| node.input(it).is_some()).map(cut).collect()
}

impl Product {
    pub fn of(graph: &Graph, node: &Node) -> Option<Self> {
        let (dims, has) = (stored_shape(graph, node, 1)?, |input| node.input(input).map(|_| input));
        let is_default = |name| node.float(name).is_none_or(|it| it == 1.0);
        match (&*node.op, &dims[..]) {
            ("MatMulNBits", _) if node.domain == Domain::Microsoft && node.input(4).is_none() => {
                Some(Self { rows: node.int("K")?, columns: node.int("N")?, column_axis: 0, bias: has(5) })
            }
            ("MatMul", &[rows, columns]) => Some(Self { rows, columns, column_axis: 1, bias: None }),
            ("Gemm", &[_, _]) if node.int("transA").unwrap_or(0) == 0 && is_default("beta") => {
                let column_axis = usize::from(node.int("transB").unwrap_or(0) == 0);
                Some(Self {
                    rows: dims[1 - column_axis],
                    columns: dims[column_axis],
                    column_axis,
                    bias: has(2),
                })
            }
            _ => None,
        }
    }

    fn cut(
        self,
        graph: &Graph,
        node: &Node,
        axis: usize,
        sections: &[i64],
        place: Place,
    ) -> Result<InputCuts> {
        let (inputs, first) = match &*node.op {
            "MatMulNBits" => (&[1, 2, 3][..], self.columns),
            _ => (&[1][..], if self.column_axis == 0 { self.columns } else { self.rows }),
        };
        cut_inputs(graph, node, inputs, (&[first], axis), &|length| place.spans(sections, length))
    }

    pub fn cut_columns(
        self,
        graph: &Graph,
        node: &Node,
        sections: &[i64],
        place: Place,
    ) -> Result<InputCuts> {
        self.cut(graph, node, self.column_axis, sections, place)
    }

    /// The scales have one for each block, so they divide only on the blocks' edges.
    pub fn cut_rows(self, graph: &Graph, node: &Node, place: Place) -> Result<InputCuts> {
        ensure!(node.int("block_size").is_none_or(|it| self.rows % it == 0), "its last block is not full");
        self.cut(graph, node, 1 - self.column_axis, &[], place)
    }
}

/// Every expert's first matrix by its columns, and its second by its rows. Also returns the place of the last bias.
pub fn cut_experts(graph: &Graph, node: &Node, place: Place) -> Result<(InputCuts, usize)> {
    let (first, second, bias) = match &*node.op {
        "MoE" => (&[2, 3][..], &[4][..], 5),
        _ => (&[2, 3, 4, 11][..], &[5, 6, 12][..], 7),
    };
    let leading = |input| match stored_shape(graph, node, input).as_deref() {
        Some(&[experts, outputs, _]) => Ok([experts, outputs]),
        _ => Err(Error::Invalid("its weights are computed".into())),
    };
    let spans_of = |length| place.spans(&[], length);
    let columns = cut_inputs(graph, node, first, (&leading(first[0])?, 1), &spans_of)?;
    Ok(([columns, cut_inputs(graph, node, second, (&leading(second[0])?, 2), &spans_of)?].concat(), bias))
}
