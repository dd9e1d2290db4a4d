"""What GroupQueryAttention can do besides attending: norms of each head, and a cache of integers."""

import numpy as np
import onnxruntime as ort
import pytest
from harness import RUNTIME, Const, Node, assert_same, check, check_error, normal, on_cpu, on_mlx

pytestmark = pytest.mark.skipif(RUNTIME < (1, 30), reason="the inputs are newer")

HEADS, KEY_HEADS, HEAD = 4, 2, 32
ANGLES = np.arange(40)[:, None] * 0.7 ** np.arange(HEAD // 2)


def attention(parts, past, earlier, extra=(), packed=False, **attributes):
    (batch, new, _), dtype = parts[0].shape, parts[0].dtype
    return Node(
        "ms.GroupQueryAttention",
        *([np.concatenate(parts, 2), None, None] if packed else parts),
        *past,
        np.full(batch, earlier + new - 1, "i4"),
        np.array(earlier + new, "i4"),
        *(Const(it(ANGLES).astype(dtype)) for it in (np.cos, np.sin)),
        *([None] * 3 + list(extra) if extra else []),
        num_heads=HEADS,
        kv_num_heads=KEY_HEADS,
        outputs=3,
        **{"do_rotary": 1} | attributes,
    )


def projections(batch, new, dtype="f4", std=1):
    return [normal(batch, new, count * HEAD, dtype=dtype, std=std) for count in (HEADS, KEY_HEADS, KEY_HEADS)]


def normalized(x, gain, epsilon):
    heads = x.astype("f8").reshape(*x.shape[:2], -1, HEAD)
    y = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * gain
    return y.reshape(x.shape).astype(x.dtype)


@pytest.mark.parametrize(("dtype", "std"), [("f4", 0.1), ("f2", 2000)])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("attributes", [{}, {"do_rotary": 0}, {"qk_norm_epsilon": 0.01}])
@pytest.mark.parametrize(("batch", "new", "earlier"), [(2, 9, 0), (2, 1, 5), (1, 3, 5)])
def test_norms_come_before_the_rotation(dtype, std, packed, attributes, batch, new, earlier):
    """The CPU provider has no kernel for them, so it gets inputs that are normalized already."""
    parts, gains = projections(batch, new, dtype, std), normal(2, HEAD, dtype=dtype, mean=1, std=0.3)
    past = normal(2, batch, KEY_HEADS, earlier, HEAD, dtype=dtype)
    node = attention(parts, past, earlier, [None, None, *map(Const, gains)], packed, **attributes)
    ready = [normalized(*it, attributes.get("qk_norm_epsilon", 1e-6)) for it in zip(parts, gains)]
    plain = attention([*ready, parts[2]], past, earlier, do_rotary=attributes.get("do_rotary", 1))
    session, want = on_mlx(node.model()), on_cpu(plain.model()).run(None, plain.feed())
    for got in [session.run(None, node.feed()) for _ in range(3)]:
        assert_same(got, want)


def test_a_norm_weight_of_the_wrong_size_is_refused():
    node = attention(
        projections(1, 2), normal(2, 1, KEY_HEADS, 0, HEAD), 0, [None, None, normal(HEAD), normal(HEAD + 1)]
    )
    check_error(on_mlx(node.model()), node.feed(), 'GroupQueryAttention "node"', f"[{HEAD + 1}]", f"[{HEAD}]")


def quantized(bits, granularity, new, earlier, capacity):
    rng = np.random.default_rng(0)
    past = rng.integers(0, 256, (2, 1, KEY_HEADS, capacity, HEAD * bits // 8)).astype(
        "u1" if bits == 4 else "i1"
    )
    count = KEY_HEADS * HEAD if granularity == "PER_CHANNEL" else 1
    scales = (rng.uniform(1, 3, (2, count)) / 2 ** (bits - 1)).astype("f4")
    kinds = {"k_quant_type": granularity, "v_quant_type": granularity, "kv_cache_bit_width": bits}
    return attention(projections(1, new), past, earlier, list(map(Const, scales)), **kinds)


each_cache = pytest.mark.parametrize(
    ("bits", "granularity"), [(bits, it) for bits in (4, 8) for it in ("PER_TENSOR", "PER_CHANNEL")]
)


@each_cache
@pytest.mark.parametrize(("new", "earlier"), [(9, 0), (1, 5), (3, 5)])
def test_a_quantized_cache(bits, granularity, new, earlier):
    node = quantized(bits, granularity, new, earlier, earlier)
    check(node.model(), node.feed())


@each_cache
@pytest.mark.parametrize("mode", ["host", "device"])
def test_a_quantized_cache_in_a_shared_buffer(bits, granularity, mode):
    def generate(session):
        caches, results = [steps[0].feed()[name].copy() for name in ("x3", "x4")], []
        for step in steps:
            binding = session.io_binding()
            for name, value in step.feed().items():
                binding.bind_cpu_input(name, value)
            binding.bind_output("y0")
            for n, value in enumerate(map(ort.OrtValue.ortvalue_from_numpy, caches)):
                binding.bind_ortvalue_input(f"x{3 + n}", value)
                binding.bind_ortvalue_output(f"y{1 + n}", value)
            session.run_with_iobinding(binding)
            results.append(binding.get_outputs()[0].numpy())
        return results + [it[:, :, :10] for it in caches]

    steps = [quantized(bits, granularity, *it, 16) for it in [(5, 0), (1, 5), (1, 6), (1, 7), (2, 8)]]
    assert_same(generate(on_mlx(steps[0].model(), kv_cache=mode)), generate(on_cpu(steps[0].model())))
