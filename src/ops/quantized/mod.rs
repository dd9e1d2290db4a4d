//! Quantized tensors, and arithmetic on them.

mod blockwise;
mod elementwise;
mod linear;
mod loaded;
mod packed;
mod pairs;
mod pool;
mod products;

pub use blockwise::BlockLayout;
pub use packed::{pack, unpack};

use super::{Op, fused, microsoft, onnx};

const EXACT: &str = "The integer sums are exact.";

pub const OPS: &[Op] = &[
    onnx("QuantizeLinear", 10..=28, linear::quantize).limits("To integers of 4, 8 or 16 bits."),
    onnx("DequantizeLinear", 10..=28, linear::dequantize)
        .limits("From integers of 4 to 32 bits. Large constants stay quantized in memory."),
    onnx("DynamicQuantizeLinear", 11..=11, linear::quantize_dynamically),
    onnx("MatMulInteger", 10..=10, products::matmul_integer).limits(EXACT),
    onnx("QLinearMatMul", 10..=21, products::matmul).limits(EXACT),
    onnx("ConvInteger", 10..=10, products::conv_integer).limits(EXACT),
    onnx("QLinearConv", 10..=10, products::conv).limits(EXACT),
    microsoft("QuantizeLinear", linear::quantize),
    microsoft("DequantizeLinear", linear::dequantize),
    microsoft("MatMulIntegerToFloat", products::matmul_to_float).limits(EXACT),
    microsoft("DynamicQuantizeMatMul", products::dynamic_matmul).limits(EXACT),
    microsoft("QGemm", products::gemm).limits(EXACT),
    microsoft("QLinearAdd", |node| pairs::binary(node, pairs::ADD)),
    microsoft("QLinearMul", |node| pairs::binary(node, pairs::multiply)),
    microsoft("QLinearSigmoid", elementwise::sigmoid),
    microsoft("QLinearLeakyRelu", elementwise::leaky_relu),
    microsoft("QLinearGlobalAveragePool", pool::global_average),
    microsoft("QLinearAveragePool", pool::average).limits("Not `ceil_mode` with `count_include_pad`."),
    microsoft("QLinearSoftmax", elementwise::softmax),
    microsoft("QLinearWhere", elementwise::choose),
    microsoft("QLinearConcat", elementwise::concat),
    microsoft("MatMulNBits", blockwise::matmul).limits(
        "Blocks of 16, and `g_idx`, are dequantized on each run. No `g_idx` with packed zero points.",
    ),
    microsoft("GatherBlockQuantized", blockwise::gather).limits(super::gather::CHECKED),
    microsoft("MatMulBnb4", blockwise::matmul_with_code_book)
        .limits("Dequantized on each run. `transB` must be 1."),
    fused("QuantizeMatrix", loaded::quantize),
    fused("LoadedProduct", loaded::product),
    fused("LoadedRows", loaded::rows),
    fused("QuantizedLinear", packed::dequantized_product),
];
