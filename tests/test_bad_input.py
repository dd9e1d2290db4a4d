"""Valid nodes with one thing spoiled give a result or a clear error, and never an internal one."""

import numpy as np
import pytest
from harness import Const, on_mlx
from properties import PROPERTIES, Draw

HOSTILE = [0, -1, 1, 2, 3, -7, 11, 2**31, -(2**31) - 1, 2**40, 2**63 - 1, -(2**63)]


def spoil_array(x, rng):
    change = rng.integers(4)
    if change == 0 and x.size and x.dtype.kind in "if":
        x = x.copy()
        choices = HOSTILE if x.dtype.kind == "i" else [np.nan, np.inf, -np.inf, 0, -1, 1e30]
        x.flat[rng.integers(x.size)] = np.array(choices[rng.integers(len(choices))]).astype(x.dtype)
        return x
    shape = list(x.shape)
    if change == 1 or not shape:
        shape.insert(rng.integers(len(shape) + 1), rng.integers(3))
    elif change == 2:
        del shape[rng.integers(len(shape))]
    else:
        shape[rng.integers(len(shape))] = rng.integers(4)
    return np.resize(x, shape) if x.size else np.zeros(shape, x.dtype)


def spoil(node, rng):
    numeric = [key for key, it in node.attributes.items() if np.asarray(it).dtype.kind == "i"]
    if numeric and rng.integers(3) == 0:
        key, value = rng.choice(numeric), HOSTILE[rng.integers(len(HOSTILE))]
        old = node.attributes[key]
        node.attributes[key] = [*old[rng.integers(2) : -1], value] if isinstance(old, list) else value
        return
    inputs, at = list(node.inputs), rng.choice([n for n, it in enumerate(node.inputs) if it is not None])
    stored = isinstance(inputs[at], Const)
    inputs[at] = spoil_array(np.asarray(inputs[at].value if stored else inputs[at]), rng)
    inputs[at] = Const(inputs[at]) if stored else inputs[at]
    node.inputs = inputs


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", PROPERTIES)
def test_a_spoiled_node(name, seeds, record_property):
    faults, reached = [], 0
    for seed in range(2 * len(seeds)):
        node = PROPERTIES[name][0](Draw(seed, 0, 0))
        spoil(node, np.random.default_rng(seed))
        print(seed, node, flush=True)
        model = node.model()
        # Without ranks, ONNX Runtime's own checks let more through to us.
        for declared in model.graph.input:
            declared.type.tensor_type.ClearField("shape")
        try:
            session = on_mlx(model)
            reached += 1
            for _ in range(2):
                session.run(None, node.feed())
        except Exception as error:  # noqa: BLE001
            if "internal error" in str(error):
                faults.append(f"seed {seed}: {node}\n    {str(error).partition('ort-mlx: ')[2]}")
    if faults:
        pytest.fail("\n".join([f"{len(faults)} internal errors", *faults[:3]]), pytrace=False)
    assert reached >= len(seeds) / 2, "most cases were refused before they reached the provider"
    record_property("spoiled models that loaded on MLX", reached)
