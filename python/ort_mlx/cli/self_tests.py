"""A small graph for each op family and for each kernel of our own, in ONNX's text form.

Each reads the inputs of `SIGNATURE` and makes `y`. `i[...]` and `f[...]` stand for int64 and float vectors.
"""

SIGNATURE = "float[2,4,6,8] x, float[2,36,64] t, float[64,64] m, float[4,4,3,3] k, float[2,3000] long"

_HEADS = "h = Reshape(t, i[2, 1, 36, 64])"
_BYTES = "a = Abs(m) s = Mul(a, f[50]) bytes = Cast <to = 2> (s)"

FAMILIES = {
    "activation": "a = Gelu(x) b = Softplus(a) y = HardSwish(b)",
    "arithmetic": "a = Mul(x, x) b = Sub(a, x) c = Max(b, x) y = Div(c, f[3])",
    "attention": f"{_HEADS} y = Attention <is_causal = 1> (h, h, h)",
    "attention with a cache": """q = Slice(t, i[0], i[1], i[1]) past = Reshape(t, i[2, 1, 36, 64])
        last = Cast <to = 6> (i[20, 7]) total = Constant <value = int32 {21}> ()
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1>
        (q, q, q, past, past, last, total)""",
    "cast": "a = Mul(x, f[9]) b = Cast <to = 7> (a) c = Cast <to = 10> (b) y = Cast <to = 1> (c)",
    "control": """n = Constant <value_int = 3> ()
        y = Loop(n, "", m) <body = b (int64 turn, bool go, float[64,64] v)
        => (bool on, float[64,64] w) { on = Identity(go) w = Cos(v) }>""",
    "conv": "y = Conv <pads = [1, 0, 1, 2]> (x, k)",
    "conv_transpose": "y = ConvTranspose <strides = [2, 3]> (x, k)",
    "detection": """boxes = Reshape(x, i[1, 96, 4]) all = Reshape(x, i[1, 4, 96])
        y = NonMaxSuppression(boxes, all, i[9], f[0.4])""",
    "encoder": "g = ReduceMax <keepdims = 0> (m, i[0]) y = com.microsoft.SkipLayerNormalization(t, t, g, g)",
    "experts": """w = Reshape(long, i[-1]) part = Slice(w, i[0], i[192]) e = Reshape(part, i[3, 8, 8])
        rows = Reshape(x, i[48, 8]) router = Slice(rows, i[0], i[3], i[1])
        y = com.microsoft.MoE <k = 2> (rows, router, e, "", e)""",
    "filter": "a = Greater(x, f[0]) y = NonZero(a)",
    "gates": "g = ReduceMax <keepdims = 0> (m, i[0]) y = com.microsoft.GatedRMSNorm(t, g, t)",
    "gather": """a = Gather <axis = 2> (x, i[5, -1, 0]) n = ArgMax <axis = 3> (a)
        y = GatherElements <axis = 3> (a, n)""",
    "generate": "n = ArgMax <axis = 1> (m) y = OneHot(n, i[64], f[0, 2])",
    "group_norm": "y = InstanceNormalization(x, f[1, 2, 3, 4], f[0, 1, 0, -1])",
    "logic": "a = Less(x, f[0.5]) b = Greater(x, f[-0.5]) c = Xor(a, b) y = Where(c, x, f[7])",
    "loss": "n = ArgMin <axis = 1, keepdims = 0> (m) y = SoftmaxCrossEntropyLoss(m, n)",
    "math": "a = Exp(x) b = Sqrt(a) c = Sin(b) y = Erf(c)",
    "matmul": "a = MatMul(t, m) b = Flatten <axis = 2> (a) y = Gemm <transB = 1> (b, m)",
    "movement": """a = Transpose <perm = [0, 1, 3, 2]> (x) b = Slice(a, i[-1], i[-9], i[2], i[-2])
        c = Concat <axis = 1> (b, b) y = DepthToSpace <blocksize = 2> (c)""",
    "norm": "g = ReduceMax <keepdims = 0> (m, i[0]) a = LayerNormalization(t, g) y = RMSNormalization(a, g)",
    "pad": 'y = Pad <mode = "reflect"> (x, i[0, 0, 1, 2, 0, 0, 3, 1])',
    "pool": """a = MaxPool <kernel_shape = [3, 2], ceil_mode = 1> (x)
        y = AveragePool <kernel_shape = [2, 2]> (a)""",
    "quantized": f"{_BYTES} y = MatMulInteger(bytes, bytes)",
    "quantized in blocks": f"""{_BYTES} b = Reshape(bytes, i[128, 2, 16])
        scales = Slice(long, i[0], i[128], i[1])
        flat = Reshape(scales, i[-1])
        y = com.microsoft.MatMulNBits <K = 64, N = 128, bits = 4, block_size = 32> (t, b, flat)""",
    "random": "a = RandomUniformLike(long) b = ReduceMean(a) c = Mul(b, f[10]) y = Round(c)",
    "ranking": "values, y = TopK(long, i[5])",
    "recurrent": """a = Reshape(m, i[1, 128, 32]) s = Reshape(t, i[4, 36, 32])
        y = LSTM <hidden_size = 32> (s, a, a)""",
    "reduce": "a = ReduceSum(x, i[1, 3]) y = ReduceLogSumExp(a, i[0])",
    "regions": """boxes = Reshape(f[0, 0, 7, 5, 1, 2, 2, 3], i[2, 4])
        y = RoiAlign <output_height = 2, output_width = 2> (x, boxes, i[1, 0])""",
    "reshape": "a = Flatten <axis = 2> (x) b = Unsqueeze(a, i[0]) dims = Shape(x) y = Reshape(b, dims)",
    "resize": 'y = Resize <mode = "cubic"> (x, "", f[1, 1, 1.5, 2])',
    "rotary": "c = Slice(t, i[0], i[32], i[2]) s = Sin(c) y = RotaryEmbedding <num_heads = 1> (t, c, s)",
    "sample": "grid = Reshape(x, i[2, 12, 8, 2]) y = GridSample(x, grid)",
    "scan": """a = Slice(long, i[0], i[9], i[1]) n = Cast <to = 11> (a) axis = Constant <value_int = 1>
        () y = CumSum(n, axis)""",
    "scatter": """n = ArgMax <axis = 1> (m) v = ReduceMin(m, i[1])
        y = ScatterElements <reduction = "add"> (m, n, v)""",
    "sequence": "a = SplitToSequence <axis = 1> (x) y = ConcatFromSequence <axis = 3> (a)",
    "signal": "a = Reshape(long, i[20, 300, 1]) y = DFT(a)",
    "softmax": "a = Softmax <axis = 1> (x) y = LogSoftmax(a)",
    "stateful": """s = Transpose <perm = [0, 2, 1]> (t) a = Slice(m, i[0], i[3], i[1]) w = Unsqueeze(a, i[1])
        y, state = com.microsoft.CausalConvWithState(s, w)""",
}

KERNELS = {
    "scan_rows": "axis = Constant <value_int = 1> () y = CumSum(long, axis)",
    "scan_columns": """a = Transpose(long) axis = Constant <value_int = 0> () y = CumSum <reverse = 1>
        (a, axis)""",
    "blockwise_quantize": "y, scales, offsets = ort_mlx.BlockwiseQuantize(long)",
    "blockwise_dequantize": "q, s, o = ort_mlx.BlockwiseQuantize(long) y = ort_mlx.BlockwiseDequantize(q, s)",
    "attention_gradient": f"""{_HEADS} v = Cos(h) r = Attention(h, h, v)
        a, b, c = ort_mlx.AttentionGrad(h, h, v, r, v) y = Concat <axis = 0> (a, b, c)""",
    "rotate_heads": """q = Reshape(t, i[1, 24, 192]) a = Slice(m, i[0], i[32], i[1]) c = Cos(a) s = Sin(a)
        last = Cast <to = 6> (i[23]) total = Constant <value = int32 {24}> ()
        y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 1, kv_num_heads = 1, do_rotary = 1>
        (q, "", "", "", "", last, total, c, s)""",
    "add_and_normalize": """a = Reshape(t, i[2, 9, 256]) b = Cos(a) g = ReduceMax <keepdims = 0> (a, i[0, 1])
        n, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(a, b, g) y = Add(n, sum)""",
    "recurrence": """a = Reshape(k, i[2, 18, 4]) w = Slice(a, i[0], i[12], i[1]) s = Reshape(x, i[16, 6, 4])
        y = GRU <hidden_size = 4, direction = "bidirectional"> (s, w, w)""",
    "causal_conv": """s = Transpose <perm = [0, 2, 1]> (t) a = Slice(m, i[0], i[4], i[1])
        w = Unsqueeze(a, i[1]) y, state = com.microsoft.CausalConvWithState <activation = "silu"> (s, w)""",
    "group_moments": """a = Transpose <perm = [0, 2, 1]> (t) g = ReduceMax <keepdims = 0> (m, i[0])
        y = GroupNormalization <num_groups = 8> (a, g, g)""",
    "byte_fit": "y, scale, zero = DynamicQuantizeLinear(long)",
    "byte_product": f"{_BYTES} y = MatMulInteger(bytes, bytes)",
    "resample": 'y = Resize <mode = "linear"> (x, "", f[1, 1, 2, 0.6])',
    "grid_sample": """grid = Reshape(x, i[2, 12, 8, 2])
        y = GridSample <mode = "cubic", padding_mode = "reflection"> (x, grid)""",
    "linear_attention": """s = Mul(t, f[0.1]) a = Slice(t, i[0], i[2], i[2]) b = Sigmoid(a) d = Neg(b)
        y, state = com.microsoft.LinearAttention <q_num_heads = 2, kv_num_heads = 2> (t, s, t, "", d, b)""",
}
