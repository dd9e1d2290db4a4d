"""The checks on kernel text notice what they are there for. These run only with --host-kernels."""

import kernel_cases as cases
import numpy as np
import pytest
from harness import assert_same, i64, on_mlx
from ort_mlx.cli import doctor, self_tests

pytestmark = pytest.mark.host_kernels
BARRIER = "threadgroup_barrier(metal::mem_flags::mem_threadgroup);"


def attention(queries=35, keys=41, head=32, **options):
    feed, _ = cases.attention_case(0, (1, 1, 1, queries, keys, head, head), **options)
    return cases.model_of("AttentionGrad", feed, "abc", is_causal=options.get("causal", False)), feed


def scan(*shape, dtype="f4"):
    feed = {"x": np.ones(shape, dtype), "axis": i64(0)}
    return cases.model_of("CumSum", feed, "y"), feed


def quantize(size=300):
    feed = {"x": np.ones(size, "f4")}
    return cases.model_of("BlockwiseQuantize", feed, "qso"), feed


def rotate():
    return cases.prompt_case((1, 3, 2, 1, 16, 8), "f4", True, False)[:2]


def residual():
    return cases.residual_case([2, 131], "f4")[:2]


def run(model, feed):
    return on_mlx(model, compile="never").run(None, feed)


MUTATIONS = [
    (attention, f"{BARRIER}\n  for (int first", "for (int first", "a race"),
    (attention, f"  }}\n  {BARRIER}\n}}", "}}", "a race"),
    (attention, f"{BARRIER}\n    for (int first", "for (int first", "key_gradient: a race"),
    (attention, f"{BARRIER}\n  }}\n}}", "}}", "key_gradient: a race"),
    (attention, "row >= matrix.rows || ", "", "a read out of bounds"),
    (attention, "if (row < key_count)", "", "a write out of bounds"),
    (attention, "for (int start = 0;", "if (row > 3) for (int start = 0;", "only some threads reach"),
    (attention, "key_tile[TILE * (HEAD + GAP)]", "key_tile[8 * TILE * (HEAD + GAP)]", "THREADGROUP_MEMORY"),
    (lambda: scan(131), "first + i < end ?", "true ?", "a read out of bounds"),
    (lambda: scan(131), "if (task >= scan.outer * scan.runs) return;", "", "a read out of bounds"),
    (lambda: scan(7, 3), "!TOTALS && first + i < end", "!TOTALS", "a write out of bounds"),
    (quantize, "if (i < count) to[i]", "to[i]", "a write out of bounds"),
    (quantize, "thread_index_in_simdgroup == 0", "thread_index_in_simdgroup < 2", "a second write to scales"),
    (quantize, "if (thread_index_in_simdgroup == 0)", "if (false)", "scales is never written"),
    (quantize, "const float wanted", "const double wanted", "double"),
    (quantize, "(const device packed_float4*)", "(const constant packed_float4*)", "address space"),
    (rotate, "if (sequence >= sequences) return;", "", "a read out of bounds"),
    (residual, BARRIER, "", "a race"),
    (residual, "GROUP : at;", "GROUP : width;", "a read out of bounds"),
    # A mask of under eight elements is in constant memory.
    (
        lambda: attention(2, 3, mask="bool"),
        "const float factor",
        "const device bool* m = mask; const float factor",
        "address space|__constant",
    ),
]


@pytest.mark.parametrize(("case", "old", "new", "finding"), MUTATIONS)
def test_a_spoiled_kernel_fails_a_check(host_runner, case, old, new, finding):
    model, feed = case()
    run(model, feed)
    assert not host_runner.findings
    host_runner.mutation = old, new
    with pytest.raises(Exception, match=r"the host run of \w+ failed"):
        run(model, feed)
    assert any(it in host_runner.findings[0] for it in finding.split("|")), host_runner.findings[0]


@pytest.mark.parametrize(
    ("head", "old", "new"), [(88, "- delta)", "+ delta)"), (96, "Block keys", "Blok keys")]
)
def test_a_kernel_that_fails_its_first_use_is_replaced(host_runner, capfd, head, old, new):
    """Once for wrong values and once for text that does not compile. No other test uses these head sizes."""
    host_runner.mutation = old, new
    feed, want = cases.attention_case(0, (1, 1, 1, 5, 6, head, head))
    session = on_mlx(cases.model_of("AttentionGrad", feed, "abc"), log_level=2)
    for _ in range(3):
        assert_same(session.run(None, feed), [it.astype("f4") for it in want])
    assert capfd.readouterr().err.count("failed its first-use check") == 1


def test_a_new_shape_compiles_nothing(host_runner):
    for make, sizes in [
        (attention, [(35, 41), (1, 1), (70, 3)]),
        (scan, [(300, 3), (2, 2), (65, 9)]),
        (quantize, [(300,), (1,)]),
    ]:
        sources = []
        for size in sizes:
            host_runner.launches.clear()
            run(*make(*size))
            sources.append({it.source for it in host_runner.launches})
        assert all(later and later <= sources[0] for later in sources[1:])


@pytest.mark.parametrize(("options", "most"), [({}, 8), ({"mask": "additive"}, 8), ({"causal": True}, 5)])
def test_values_read_for_each_pair_of_query_and_key(host_runner, options, most):
    length = 256
    run(*attention(length, length, 64, **options))
    reads = {it.kernel: round(it.values_read / length**2, 2) for it in host_runner.launches[-3:]}
    print(options, reads)
    assert len(reads) == 3 and all(1 < it <= most for it in reads.values())


@pytest.mark.parametrize("kernel", self_tests.KERNELS)
def test_the_doctors_self_test_launches_its_kernel(host_runner, kernel):
    assert doctor._test(self_tests.KERNELS[kernel], {"compile": "never"}) == "ok"
    wanted = kernel.replace("attention_gradient", "attention_key_gradient")
    assert any(wanted in it.kernel for it in host_runner.launches) and not host_runner.findings
