//! Running sums and products.

use super::{Op, onnx};
use crate::error::{Decline, Result};
use crate::ir::Types;
use crate::kernels;
use crate::lowering::{Lowering, Reader};
use crate::mlx::Array;

pub const OPS: &[Op] = &[
    onnx("CumSum", 11..=14, |node| cumulative(node, kernels::cumulative_sum)),
    onnx("CumProd", 26..=26, |node| cumulative(node, Array::cumulative_product)),
];

fn cumulative(
    node: &mut Reader,
    scan: fn(&Array, usize, bool, bool) -> Result<Array>,
) -> Result<Lowering, Decline> {
    let (x, axis) = (node.input(0, Types::NUMERIC)?, node.host_input(1)?);
    let (reverse, inclusive) = (node.attr_or("reverse", false)?, !node.attr_or("exclusive", false)?);
    Ok(Lowering::new(move |cx| scan(&cx.array(x)?, cx.axis(cx.int(axis)?, x)?, reverse, inclusive)))
}
