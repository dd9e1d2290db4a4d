import numpy as np
from harness import Const, Node, f32, i64

from .draw import generator


def window(g, rank, dilated=True, most=3):
    kernel, auto_pad = g.ints(rank, 1, most), g.pick(None, None, "VALID", "SAME_UPPER", "SAME_LOWER")
    return {
        "kernel_shape": kernel,
        "strides": g.pick(None, g.ints(rank, 1, 3), g.ints(rank, 1, 8)),
        "dilations": g.pick(None, g.ints(rank, 1, 2)) if dilated and auto_pad in (None, "VALID") else None,
        "pads": None if auto_pad else [g.int(0, size - 1) for size in kernel * 2],
        "auto_pad": auto_pad,
    }


@generator()
def conv(g):
    rank, groups, dtype = g.int(1, 3), g.int(1, 3), g.pick("f4", "f4", "f2")
    attributes, inputs, filters = window(g, rank), g.int(1, 3), groups * g.int(1, 3)
    x, bias = (
        g.tensor([g.dim(0, 2), groups * inputs, *g.shape(rank, 5, 8)], dtype),
        g.pick(None, g.weight([filters], dtype)),
    )
    weights = g.weight([filters, inputs, *attributes["kernel_shape"]], dtype)
    if dtype == "f4" and g.flag():
        name, parameters = g.pick(
            ("Relu", None),
            ("Sigmoid", None),
            ("LeakyRelu", [0.1]),
            ("Clip", [-1.0, 0.5]),
            ("HardSigmoid", [0.2, 0.4]),
        )
        return Node(
            "ms.FusedConv",
            x,
            weights,
            bias,
            group=groups,
            activation=name,
            activation_params=parameters,
            **attributes,
        )
    return Node("Conv", x, weights, bias, group=groups, **attributes)


@generator()
def conv_transpose(g):
    rank, groups, inputs, per_group = g.int(1, 3), g.int(1, 3), g.int(1, 2), g.int(1, 2)
    attributes, sized = window(g, rank, most=4), g.int(0, 3) == 0
    dims, strides = g.ints(rank, 3, 4) if sized else g.shape(rank, 3, 5), attributes["strides"] or [1] * rank
    attributes["output_padding"] = g.pick(None, [g.int(0, stride - 1) for stride in strides])
    if sized:
        attributes["output_shape"] = [
            (dim - 1) * s + k - g.int(0, 2) for dim, s, k in zip(dims, strides, attributes["kernel_shape"])
        ]
    x, weights = (
        g.tensor([g.dim(1, 2), groups * inputs, *dims]),
        g.weight([groups * inputs, per_group, *attributes["kernel_shape"]]),
    )
    return Node(
        "ConvTranspose", x, weights, g.pick(None, g.weight([groups * per_group])), group=groups, **attributes
    )


@generator()
def window_wider_than_its_input(g):
    """As in an atrous pyramid on a small image, or a causal convolution on a short clip."""
    rank, groups = g.int(1, 3), g.int(1, 2)
    kernel, dilations = g.ints(rank, 1, 4), g.pick([1] * rank, g.ints(rank, 1, 6))
    spans = [(size - 1) * step for size, step in zip(kernel, dilations)]
    before = [g.pick(0, span // 2, span, span + 3) for span in spans]
    after = [max(span - pad, 0) + g.pick(0, 0, 2) for span, pad in zip(spans, before)]
    x = g.tensor([g.dim(1, 2), 2 * groups, *g.shape(rank, 1, 3)])
    common = {"kernel_shape": kernel, "strides": g.pick(None, g.ints(rank, 1, 4)), "dilations": dilations}
    weights, crops = g.weight([2 * groups, 2, *kernel]), [g.int(0, span // 2) for span in spans * 2]
    undilated = common | {"dilations": None, "pads": [size - 1 for size in kernel * 2], "ceil_mode": g.flag()}
    return g.pick(
        *[Node("Conv", x, weights, group=groups, pads=before + after, **common)] * 2,
        Node("ConvTranspose", x, weights, group=groups, pads=crops, **common),
        g.pick(
            Node("MaxPool", x, **undilated), Node("AveragePool", x, count_include_pad=g.flag(), **undilated)
        ),
    )


@generator()
def pool(g):
    rank, long = g.int(1, 3), g.int(0, 4) == 0
    rank = 1 if long else rank
    x = g.tensor([g.dim(0, 2), g.dim(1, 3), *(g.shape(1, 24, 30) if long else g.shape(rank, 5, 8))])
    common = window(g, rank, most=12 if long else 3) | {"ceil_mode": g.flag()}
    return g.pick(
        Node("MaxPool", (x * 9).astype(g.pick("f4", "f2", "f8", "i1")), **common),
        Node("MaxPool", x.round(), storage_order=g.flag(), outputs=2, **common),
        Node("AveragePool", x, count_include_pad=g.flag(), **common),
        Node("LpPool", x, p=g.int(1, 3), **common),
        Node(g.pick("GlobalMaxPool", "GlobalAveragePool"), x),
        Node("GlobalLpPool", x, p=g.int(1, 3), opset=21),
    )


@generator()
def max_unpool(g):
    x = g.tensor(g.shape(g.int(3, 4), 1, 3))
    indices = g.values.permutation(x.size * 2 ** (x.ndim - 2))[: x.size].reshape(x.shape)
    return Node("MaxUnpool", x, indices, kernel_shape=[2] * (x.ndim - 2), strides=[2] * (x.ndim - 2))


@generator()
def columns_to_image(g):
    image, block, strides, dilations, pads = (
        g.shape(2, 5, 7),
        g.shape(2, 1, 3),
        g.ints(2, 1, 2),
        g.ints(2, 1, 2),
        g.ints(4, 0, 2),
    )
    places = [
        (image[n] + pads[n] + pads[n + 2] - dilations[n] * (block[n] - 1) - 1) // strides[n] + 1
        for n in range(2)
    ]
    x = g.tensor([g.dim(1, 2), g.dim(1, 2) * int(np.prod(block)), int(np.prod(places))])
    return Node("Col2Im", x, i64(image), i64(block), strides=strides, dilations=dilations, pads=pads)


@generator()
def resize(g):
    mode = g.pick("nearest", "linear", "cubic")
    mappings = [
        "half_pixel",
        "half_pixel_symmetric",
        "pytorch_half_pixel",
        "align_corners",
        "asymmetric",
        "tf_crop_and_resize",
    ]
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": g.pick(*mappings),
        "extrapolation_value": 7.0,
    }
    attributes["nearest_mode"] = g.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    if mode != "nearest":
        attributes["antialias"] = g.flag()
    if mode == "cubic":
        attributes |= {"cubic_coeff_a": g.pick(-0.75, -0.5), "exclude_outside": g.flag()}
    rank = 2 if mode == "cubic" else g.int(2, 3)
    x = g.tensor([*g.shape(2, 1, 2), *g.shape(rank, 3, 8)], g.pick("f4", "u1") if mode == "nearest" else "f4")
    region = f32([*[g.pick(0.1, -0.2)] * rank, *[g.pick(0.83, 1.3)] * rank])
    scales, sizes = (
        f32([[0.4, 0.5, 0.75, 1.3, 2, 3][g.free(0, 5)] for _ in range(rank)]),
        i64(g.shape(rank, 1, 12)),
    )
    axes, policy = list(range(2, 2 + rank)), g.pick("stretch", "stretch", "not_larger", "not_smaller")
    # ONNX's shape inference accepts `axes` only beside stored sizes.
    stored = Const(i64(g.ints(rank, 1, 12)))
    whole_region = f32([0, 0, *region[:rank], 1, 1, *region[rank:]])
    return g.pick(
        Node("Resize", x, whole_region, f32([1, 1, *scales]), **attributes),
        Node("Resize", x, whole_region, None, i64([*x.shape[:2], *sizes]), **attributes),
        Node("Resize", x, region, None, stored, axes=axes, keep_aspect_ratio_policy=policy, **attributes),
    )


@generator()
def old_resize(g):
    x, mode = g.tensor([1, 2, *g.shape(2, 2, 6)]), g.pick("nearest", "linear")
    larger, smaller = [1.0, 1.0, g.pick(1.0, 1.5, 2.0), g.pick(2.0, 3.0)], f32([1, 1, 0.6, 0.5])
    return g.pick(
        Node("Upsample", x, opset=7, scales=larger, mode=mode),
        Node("Upsample", x, f32(larger), opset=9, mode=mode),
        Node("Resize", x, g.pick(f32(larger), smaller), opset=10, mode=mode),
        Node(
            "Resize", x, f32([]), f32(larger), opset=11, coordinate_transformation_mode="tf_half_pixel_for_nn"
        ),
    )


@generator()
def grid_sample(g):
    mode, batch = g.pick("linear", "nearest", "cubic"), g.dim(1, 2)
    rank = 2 if mode == "cubic" else g.int(2, 3)
    x, grid = (
        g.tensor([batch, g.dim(1, 3), *g.shape(rank, 2)]),
        g.tensor([batch, *g.shape(rank, 1, 3), rank], low=-1.7, high=1.7),
    )
    return Node(
        "GridSample",
        x,
        grid,
        mode=mode,
        padding_mode=g.pick("zeros", "border", "reflection"),
        align_corners=g.flag(),
    )


@generator()
def affine_grid(g):
    rank, batch = g.int(2, 3), g.dim(1, 3)
    return Node(
        "AffineGrid",
        g.tensor([batch, rank, rank + 1]),
        i64([batch, 2, *g.shape(rank, 1)]),
        align_corners=g.flag(),
    )


@generator()
def roi_align(g):
    x, count = g.tensor([g.dim(1, 2), g.dim(1, 3), *g.shape(2, 3, 9)]), g.dim()
    corner = g.tensor([count, 2], low=-2, high=6)
    regions = np.concatenate([corner, corner + g.tensor([count, 2], low=0.1, high=6)], 1)
    sizes = {
        "output_height": g.int(1, 3),
        "output_width": g.int(1, 3),
        "sampling_ratio": g.int(0, 2),
        "spatial_scale": g.pick(1.0, 0.5),
    }
    shift = g.pick("half_pixel", "output_half_pixel")
    return Node(
        "RoiAlign",
        x,
        regions,
        g.tensor([count], "i8", 0, len(x) - 1),
        opset=21,
        mode=g.pick("avg", "max"),
        coordinate_transformation_mode=shift,
        **sizes,
    )


@generator()
def max_roi_pool(g):
    x, count = g.tensor([g.dim(1, 2), g.dim(1, 3), *g.shape(2, 3, 9)]), g.dim(1)
    images, corner = (
        g.tensor([count, 1], "i4", 0, len(x) - 1).astype("f4"),
        g.tensor([count, 2], low=-2, high=6),
    )
    regions = np.concatenate([images, corner, corner + g.tensor([count, 2], low=0, high=9)], 1)
    return Node(
        "MaxRoiPool", x, regions, opset=21, pooled_shape=g.ints(2, 1, 3), spatial_scale=g.pick(1.0, 0.5)
    )


@generator()
def deform_conv(g):
    groups, offset_groups, kernel, strides, pads = (
        g.int(1, 2),
        g.int(1, 2),
        g.ints(2, 1, 3),
        g.ints(2, 1, 2),
        g.ints(4, 0, 1),
    )
    x = g.tensor([g.dim(1, 2), 4, *g.shape(2, 3)])
    output = [(x.shape[2 + n] + pads[n] + pads[n + 2] - kernel[n]) // strides[n] + 1 for n in range(2)]
    offsets, mask = (g.tensor([len(x), offset_groups * kernel[0] * kernel[1] * n, *output]) for n in (2, 1))
    inputs = x, g.weight([2, 4 // groups, *kernel]), offsets, g.pick(None, g.weight([2])), g.pick(None, mask)
    return Node("DeformConv", *inputs, group=groups, offset_group=offset_groups, strides=strides, pads=pads)
