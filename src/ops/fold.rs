//! Builders for elementwise ops, and for those that shape arithmetic also needs on the host.

use crate::error::{Decline, Result};
use crate::ir::{DType, Number, Tensor, Types, shape};
use crate::lowering::{Context, In, Lowering, Reader, Value};
use crate::mlx::Array;

/// An elementwise op of one input.
pub fn unary(
    node: &mut Reader,
    types: Types,
    formula: impl Fn(&Array) -> Result<Array> + Send + Sync + 'static,
) -> Result<Lowering, Decline> {
    let x = node.input(0, types)?;
    Ok(Lowering::new(move |cx| formula(&cx.array(x)?)).elementwise())
}

/// An elementwise op with a form for the host and one for the device.
pub fn foldable(
    inputs: impl Into<Vec<In>>,
    result: DType,
    on_host: impl Fn(&[Number]) -> Result<Number> + Send + Sync + 'static,
    on_device: impl Fn(&mut Context, &[Array]) -> Result<Array> + Send + Sync + 'static,
) -> Lowering {
    let inputs = inputs.into();
    let lowering = Lowering::new(move |cx| {
        let dims =
            inputs.iter().try_fold(Vec::new(), |dims, &input| shape::broadcast(&dims, &cx.shape(input)))?;
        if !cx.folds(&dims) {
            let arrays = cx.arrays(&inputs)?;
            return on_device(cx, &arrays).map(Value::from);
        }
        let tensors =
            inputs.iter().map(|&input| cx.folded(input).broadcast_to(&dims)).collect::<Result<Vec<_>>>()?;
        let element = |index| on_host(&tensors.iter().map(|tensor| tensor.get(index)).collect::<Vec<_>>());
        Tensor::generate(result, &dims, element).map(Value::from)
    });
    lowering.folds().elementwise()
}

/// Two inputs of one type.
pub fn pair(node: &mut Reader, types: Types) -> Result<[In; 2], Decline> {
    let a = node.input(0, types)?;
    Ok([a, node.input_like(1, a)?])
}
