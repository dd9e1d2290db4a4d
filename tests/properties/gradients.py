"""Compares a drawn node's gradients with finite differences on the CPU provider."""

import numpy as np
import ort_mlx
from harness import Const, on_cpu

from .draw import PROPERTIES, Draw

# For a step, and for the share of the terms' size by which a gradient may differ.
STEPS, TOLERANCES = {"float32": 2e-3, "float64": 1e-5}, {"float32": 1e-2, "float64": 1e-4}


def difference_along(total, x, direction):
    """`None` at a jump or a kink, or where rounding decides: two steps and the two sides must agree."""
    step, here = STEPS[x.dtype.name], total(x)
    sides = [
        (total((x + it * direction).astype(x.dtype)) - here) / it for it in step * np.array([1, -1, 3, -3])
    ]
    near, far = np.mean(sides[:2]), np.mean(sides[2:])
    is_smooth = abs(near - far) <= 2e-3 * abs(near) and abs(sides[0] - sides[1]) <= 2e-2 * abs(near)
    return near if is_smooth and np.isfinite(near) else None


def compare(generate, seed, refusals, **options):
    """Returns how many nonzero gradients were compared. `refusals` gets each that has none."""
    node, rng = generate(Draw(seed, 0, 0)), np.random.default_rng(seed)
    given = [it.value if isinstance(it, Const) else it for it in node.inputs]
    floats = {
        f"x{n}": it for n, it in enumerate(given) if it is not None and it.dtype.name in STEPS and it.size
    }
    model, feed, compared = node.model(), node.feed(), 0
    node.inputs = [floats.get(f"x{n}", it) for n, it in enumerate(node.inputs)]
    try:
        reference = on_cpu(node.model())
        outputs = dict(zip((it.name for it in reference.get_outputs()), reference.run(None, node.feed())))
    except Exception:  # noqa: BLE001
        return 0
    for output, y in outputs.items():
        if not (isinstance(y, np.ndarray) and y.dtype.name in STEPS and np.isfinite(y).all()):
            continue
        slope = rng.standard_normal(y.shape).astype("f4")
        for name, x in floats.items():

            def total(moved, name=name, output=output, slope=slope):
                try:
                    return (
                        reference.run([output], node.feed() | {name: np.asarray(moved)})[0]
                        * slope.astype("f8")
                    ).sum()
                except Exception:  # noqa: BLE001
                    return np.nan

            direction = rng.standard_normal(x.shape) * np.where(
                np.isfinite(x), np.minimum(np.abs(x) + 0.05, 1), 0
            )
            want = difference_along(total, x, direction)
            try:
                differentiate = ort_mlx.gradient(model, output, name, **options)
            except ValueError as error:
                assert "does not depend" not in str(error) or not want, f"{output} depends on {name}"
                refusals.update([(node.op, name)] * ("has no gradient by" in str(error)))
                continue
            for _ in range(2):
                terms = differentiate(feed, slope)[1][name] * direction
                limit = TOLERANCES[min(x.dtype.name, y.dtype.name)] * (np.linalg.norm(terms) + abs(want or 0))
                assert want is None or abs(terms.sum() - want) <= limit + 1e-4 * (y.dtype == "f4"), (
                    f"{output} by {name} is {terms.sum():.5g}, expected {want:.5g}"
                )
            compared += bool(want)
    return compared


def compare_gradients(name, seeds, refusals, **options):
    failures, compared, generate = [], 0, PROPERTIES[name][0]
    for seed in seeds:
        try:
            with np.errstate(all="ignore"):
                compared += compare(generate, seed, refusals, **options)
        except Exception as error:  # noqa: BLE001
            cause = " ".join(str(error).split())[:200]
            failures.append(f"seed {seed}: {generate(Draw(seed, 0, 0))}\n    {cause}")
    assert not failures, "\n".join([f"{len(failures)} of {len(seeds)} seeds failed", *failures[:5]])
    return compared
