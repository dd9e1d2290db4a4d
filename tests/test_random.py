"""Random ops draw from the right distribution, anew on each run, and repeatably with a seed."""

import numpy as np
import pytest
from harness import Node, f32, on_mlx, parse

COUNT = 20_000
# Each with the mean and the deviation of its values.
DRAWS = [
    (lambda seed: Node("RandomUniform", shape=[COUNT], low=1.0, high=3.0, seed=seed), 2, 3**-0.5),
    (lambda seed: Node("RandomUniformLike", np.zeros(COUNT, "f2"), seed=seed), 0.5, 12**-0.5),
    (lambda seed: Node("RandomNormal", shape=[COUNT], mean=-1.0, scale=2.0, dtype=11, seed=seed), -1, 2),
    (lambda seed: Node("RandomNormalLike", np.zeros(COUNT, "i4"), dtype=1, seed=seed), 0, 1),
    (lambda seed: Node("Bernoulli", np.full(COUNT, 0.2, "f4"), seed=seed), 0.2, 0.4),
    (
        lambda seed: Node("Multinomial", np.log(f32([[0.25, 1e-30, 0.75]])), sample_size=COUNT, seed=seed),
        1.5,
        0.75**0.5,
    ),
    (
        lambda seed: Node("Dropout", np.ones(COUNT, "f4"), f32(0.2), np.array(True), seed=seed and int(seed)),
        1,
        0.5,
    ),
]


def series(node):
    session = on_mlx(node.model())
    return [session.run(None, node.feed())[0].astype("f8") for _ in range(4)]


@pytest.mark.parametrize(("node", "mean", "deviation"), DRAWS, ids=[row[0](None).op for row in DRAWS])
def test_draws(node, mean, deviation):
    runs = series(node(7.0))
    for run in runs:
        assert (run.mean(), run.std()) == pytest.approx((mean, deviation), abs=5 * deviation / COUNT**0.5)
    assert len({run.tobytes() for run in runs}) == len(runs)
    np.testing.assert_array_equal(series(node(7.0)), runs)
    assert not np.array_equal(series(node(8.0))[0], runs[0])
    assert not np.array_equal(series(node(None))[0], series(node(None))[0])


def test_two_equal_nodes_draw_different_values():
    model = parse(
        "g () => (a, b) { a = RandomUniform <shape = [50]> () b = RandomUniform <shape = [50]> () }"
    )
    assert not np.array_equal(*on_mlx(model).run(None, {}))
