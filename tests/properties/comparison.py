"""Runs a drawn node on both providers, through new values and shapes."""

import numpy as np
from harness import assert_same, i64, magnitude, on_cpu, on_mlx
from onnx import helper, numpy_helper

from .draw import PROPERTIES, Draw

# (shapes, values): one set of shapes is built directly, compiled and replayed. Another comes back after
# others, so it is recorded and replayed before it is compiled.
RUNS = [(0, 0), (0, 1), (0, 2), (1, 3), (2, 6), (1, 4), (0, 5), (1, 7), (1, 8)]


def feed_through_views(model, feed, rng):
    """Puts a node before some inputs, so that the op meets strided views, channels-last values and
    parameters that the device computed. Returns what turns a feed into the new model's."""
    changes = {}
    for name, value in feed.items():
        views = ["none", "none", "transposed", "reversed"] if value.ndim else ["none"]
        if value.dtype == np.float32 and 3 <= value.ndim <= 5 and np.isfinite(value).all():
            views += ["channels last"] * 2
        view = rng.choice(views)
        if view == "none":
            continue
        if view == "transposed":
            node, changes[name] = helper.make_node("Transpose", [name], [f"{name}_view"]), np.transpose
        elif view == "channels last":
            node = helper.make_node("MaxPool", [name], [f"{name}_view"], kernel_shape=[1] * (value.ndim - 2))
        elif model.opset_import[0].version >= 11:
            bounds = {f"{name}_{n}": i64([bound]) for n, bound in enumerate([-1, -(2**62), -1, -1])}
            model.graph.initializer.extend(numpy_helper.from_array(v, key) for key, v in bounds.items())
            node, changes[name] = (
                helper.make_node("Slice", [name, *bounds], [f"{name}_view"]),
                lambda x: x[..., ::-1],
            )
        else:
            continue
        tested = model.graph.node[-1]
        tested.input[list(tested.input).index(name)] = node.output[0]
        model.graph.node.insert(0, node)
    return lambda feed: {name: changes[name](x).copy() if name in changes else x for name, x in feed.items()}


def compare(generate, tolerance, seed, **options):
    """Returns how many runs were compared: the CPU provider lacks some types and refuses some shapes."""
    nodes = [generate(Draw(seed, *run)) for run in RUNS]
    model = nodes[0].model()
    try:
        reference = on_cpu(model)
    except Exception:  # noqa: BLE001
        return 0
    viewed = feed_through_views(model, nodes[0].feed(), np.random.default_rng(seed))
    runs, node = [], nodes[0]
    try:
        ours = on_mlx(model, **options)
        for node in nodes:
            try:
                want = reference.run(None, node.feed())
            except Exception:  # noqa: BLE001
                continue
            runs.append((node, ours.run(None, viewed(node.feed())), want))
        # One run's few values may all be sums that nearly cancel, so an output's scale is that of all runs.
        scales = [max(map(magnitude, output)) for output in zip(*(run[2] for run in runs))]
        for node, got, want in runs:  # noqa: B007
            assert_same(got, want, tolerance, scales)
    except Exception as error:
        raise AssertionError(f"seed {seed}: {node}\n    {' '.join(str(error).split())[:400]}") from error
    return len(runs)


def compare_seeds(name, seeds, **options):
    """Returns how many runs were compared for each seed."""
    failures, compared = [], []
    for seed in seeds:
        try:
            compared.append(compare(*PROPERTIES[name], seed, **options))
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures, "\n".join([f"{len(failures)} of {len(seeds)} seeds failed", *failures[:5]])
    return compared
