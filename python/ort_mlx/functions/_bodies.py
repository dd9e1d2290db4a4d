"""The functions' bodies in standard ONNX, as text. They compute in float32."""

DOMAIN, VERSION, LEAST_OPSET = "ort_mlx", 1, 15
BOOLEAN_MASK, ADDITIVE_MASK = "boolean_mask", "additive_mask"
NAMES = ("AttentionGrad", "BlockwiseQuantize", "BlockwiseDequantize")

_NUMBERS = """
    zero = Constant <value_float = 0.0> ()
    one = Constant <value_float = 1.0> ()
    infinity = Div(one, zero)
    last = Constant <value_ints = [-1]> ()
"""

_MASKING = {
    "": "masked = Identity(scores)",
    BOOLEAN_MASK: "masked = Where(mask, scores, hidden)",
    ADDITIVE_MASK: "bias = Cast <to = 1> (mask)  masked = Add(scores, bias)",
}


def _greatest_of_last_axis(x: str, opset: int) -> str:
    return f"ReduceMax({x}, last)" if opset >= 18 else f"ReduceMax <axes = [-1]> ({x})"


def _attention_gradient(overload: str, opset: int) -> str:
    return f"""
    AttentionGrad <scale: float = 0.0, is_causal: int = 0>
    (Q, K, V, Y, dY{", mask" * bool(overload)}) => (dQ, dK, dV) {{
        {_NUMBERS}
        hidden = Neg(infinity)
        query_shape = Shape(Q)
        key_heads = Shape <end = 2> (K)
        key_head_count = Shape <start = 1, end = 2> (K)
        heads = Shape <start = 1, end = 2> (Q)
        queries = Shape <start = 2, end = 3> (Q)
        keys = Shape <start = 2, end = 3> (K)
        head = Shape <start = 3> (Q)
        value_head = Shape <start = 3> (V)
        query_rows = Shape <end = 3> (Q)

        # The queries that share a key head become rows of one product.
        group = Div(heads, key_head_count)
        rows = Mul(group, queries)
        grouped_query = Concat <axis = 0> (key_heads, rows, head)
        grouped_result = Concat <axis = 0> (key_heads, rows, value_head)
        grouped_scores = Concat <axis = 0> (key_heads, rows, keys)
        scores_shape = Concat <axis = 0> (query_rows, keys)
        wide_query = Cast <to = 1> (Q)
        wide_result = Cast <to = 1> (Y)
        wide_slope = Cast <to = 1> (dY)
        key = Cast <to = 1> (K)
        value = Cast <to = 1> (V)
        query = Reshape <allowzero = 1> (wide_query, grouped_query)
        result = Reshape <allowzero = 1> (wide_result, grouped_result)
        slope = Reshape <allowzero = 1> (wide_slope, grouped_result)

        given_scale = Constant <value_float: float = @scale> ()
        head_size = Cast <to = 1> (head)
        root = Sqrt(head_size)
        default_scale = Div(one, root)
        has_no_scale = Equal(given_scale, zero)
        factor = Where(has_no_scale, default_scale, given_scale)
        turned_key = Transpose <perm = [0, 1, 3, 2]> (key)
        products = MatMul(query, turned_key)
        scaled = Mul(products, factor)
        scores = Reshape <allowzero = 1> (scaled, scores_shape)
        {_MASKING[overload]}

        causal_number = Constant <value_int: int = @is_causal> ()
        causal = Cast <to = 9> (causal_number)
        first = Constant <value_int = 0> ()
        step = Constant <value_int = 1> ()
        query_count = Squeeze(queries)
        key_count = Squeeze(keys)
        query_places = Range(first, query_count, step)
        key_places = Range(first, key_count, step)
        query_column = Unsqueeze(query_places, last)
        ahead = Greater(key_places, query_column)
        unseen = And(ahead, causal)
        seen = Where(unseen, hidden, masked)

        logits = Reshape <allowzero = 1> (seen, grouped_scores)
        greatest = {_greatest_of_last_axis("logits", opset)}
        has_no_key = Equal(greatest, hidden)
        safe_logits = Where(has_no_key, zero, logits)
        shares = Softmax <axis = -1> (safe_logits)
        weights = Where(has_no_key, zero, shares)
        terms = Mul(slope, result)
        sums = ReduceSum(terms, last)
        delta = Where(has_no_key, zero, sums)
        turned_value = Transpose <perm = [0, 1, 3, 2]> (value)
        by_weight = MatMul(slope, turned_value)
        centred = Sub(by_weight, delta)
        by_logit = Mul(weights, centred)
        by_score = Mul(by_logit, factor)

        by_grouped_query = MatMul(by_score, key)
        by_query = Reshape <allowzero = 1> (by_grouped_query, query_shape)
        turned_by_score = Transpose <perm = [0, 1, 3, 2]> (by_score)
        by_key = MatMul(turned_by_score, query)
        turned_weights = Transpose <perm = [0, 1, 3, 2]> (weights)
        by_value = MatMul(turned_weights, slope)
        dQ = CastLike(by_query, Q)
        dK = CastLike(by_key, K)
        dV = CastLike(by_value, V)
    }}"""


def _in_blocks(x: str) -> str:
    """Makes `values`, [blocks, 256], and what `_shaped_as_the_input` needs."""
    return f"""
        {_NUMBERS}
        start = Constant <value_ints = [0]> ()
        block = Constant <value_ints = [256]> ()
        almost_a_block = Constant <value_ints = [255]> ()
        dims = Shape({x})
        count = Size({x})
        size = Reshape(count, last)
        rounded_up = Add(size, almost_a_block)
        blocks = Div(rounded_up, block)
        padded_size = Mul(blocks, block)
        missing = Sub(padded_size, size)
        pads = Concat <axis = 0> (start, missing)
        blocks_shape = Concat <axis = 0> (blocks, block)
        wide = Cast <to = 1> ({x})
        flat = Reshape <allowzero = 1> (wide, size)
        padded = Pad(flat, pads)
        values = Reshape <allowzero = 1> (padded, blocks_shape)
    """


def _shaped_as_the_input(x: str) -> str:
    return f"""
        flat_result = Reshape <allowzero = 1> ({x}, padded_size)
        cut = Slice(flat_result, start, size)
        shaped = Reshape <allowzero = 1> (cut, dims)
    """


def _quantize(opset: int) -> str:
    return f"""
    BlockwiseQuantize (x) => (q, scales, offsets) {{
        {_in_blocks("x")}
        half = Constant <value_float = 0.5> ()
        highest = Constant <value_float = 127.0> ()
        lowest = Constant <value_float = -127.0> ()
        least_scale = Constant <value_float = 5.9604645e-8> ()
        greatest_scale = Constant <value_float = 65504.0> ()
        smallest_normal = Constant <value_float = 1.17549436e-38> ()
        magnitudes = Abs(values)
        is_finite = Less(magnitudes, infinity)
        finite = Where(is_finite, magnitudes, zero)
        peaks = {_greatest_of_last_axis("finite", opset)}
        exact_scales = Div(peaks, highest)
        bounded_scales = Clip(exact_scales, least_scale, greatest_scale)
        is_zero = Less(peaks, smallest_normal)
        wanted_scales = Where(is_zero, one, bounded_scales)
        flat_scales = Reshape <allowzero = 1> (wanted_scales, blocks)
        scales = Cast <to = 10> (flat_scales)
        stored_scales = Cast <to = 1> (scales)
        divisors = Unsqueeze(stored_scales, last)

        ratios = Div(values, divisors)
        is_nan = IsNaN(ratios)
        numbers = Where(is_nan, zero, ratios)
        bounded = Clip(numbers, lowest, highest)
        distances = Abs(bounded)
        whole = Floor(distances)
        fractions = Sub(distances, whole)
        stays = Less(fractions, half)
        next = Add(whole, one)
        nearest = Where(stays, whole, next)
        signs = Sign(bounded)
        rounded = Mul(nearest, signs)
        {_shaped_as_the_input("rounded")}
        q = Cast <to = 3> (shaped)
        zeros = Expand(zero, blocks)
        offsets = Cast <to = 10> (zeros)
    }}"""


def _dequantize() -> str:
    return f"""
    BlockwiseDequantize (q, scales) => (y) {{
        {_in_blocks("q")}
        wide_scales = Cast <to = 1> (scales)
        one_for_each_block = Reshape <allowzero = 1> (wide_scales, blocks)
        factors = Unsqueeze(one_for_each_block, last)
        products = Mul(values, factors)
        {_shaped_as_the_input("products")}
        y = Identity(shaped)
    }}"""


def definition(name: str, overload: str, opset: int) -> str:
    if overload not in (_MASKING if name == "AttentionGrad" else [""]):
        raise ValueError(f'{DOMAIN}.{name} has no overload "{overload}"')
    bodies = (_attention_gradient(overload, opset), _quantize(opset), _dequantize())
    return f'<domain: "{DOMAIN}", opset_import: ["" : {opset}]> {bodies[NAMES.index(name)]}'
