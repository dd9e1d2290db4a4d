"""The device begins on a long graph's first layers while the others are built."""

import numpy as np
import ort_mlx
from harness import assert_same, check_error, normal, on_cpu, on_mlx, parse
from ort_mlx.cli import report

LAYERS, WIDTH = 600, 16


def deep(end=f"y = Identity(x{LAYERS})"):
    layers = "\n".join(f"p{n} = MatMul(x{n}, w) x{n + 1} = Neg(p{n})" for n in range(LAYERS))
    return parse(
        f"g (int64[N] ids, float[R,C] other) => (y) {{ x0 = Gather(table, ids) {layers} {end} }}",
        table=normal(10, WIDTH),
        w=np.roll(np.eye(WIDTH, dtype="f4"), 1, 0),
    )


def feed(rows=3):
    return {"ids": np.arange(rows) % 10, "other": normal(rows, WIDTH)}


def test_it_is_started_twice_and_waited_for_once():
    ours, given = on_mlx(model := deep(), device="cpu"), feed()
    with report.collecting(count=True) as events:
        got = ours.run(None, given)
    assert_same(got, on_cpu(model).run(None, given))
    products = [it["primitives"]["Matmul"] for it in report.of_kind(events, "evaluation")]
    assert len(products) == 3 and sum(products) == LAYERS and products == sorted(products)
    assert len(report.of_kind(events, "wait")) == 1


def test_what_was_started_is_not_kept_to_the_end():
    ours, rows = on_mlx(deep(), device="cpu"), 4096
    ours.run(None, feed(rows))
    # A sixth of the layers is started early, with two results each.
    assert ort_mlx.memory()[-1]["working_peak"] < LAYERS / 4 * rows * WIDTH * 4


def test_an_index_is_checked_before_anything_starts():
    ours = on_mlx(deep())
    with report.collecting(count=True) as events:
        check_error(ours, feed() | {"ids": np.array([0, 1, 1 << 40])}, "Gather", str(1 << 40))
    assert not report.of_kind(events, "evaluation")


def test_the_session_works_after_a_late_step_has_failed():
    model = deep(f"y = Add(x{LAYERS}, other)")
    ours, given = on_mlx(model), feed()
    check_error(ours, given | {"other": normal(2, WIDTH)}, "Add")
    assert_same(ours.run(None, given), on_cpu(model).run(None, given))
