"""Reads the weights of a PyTorch export under their names in PyTorch."""

import numpy as np
import onnx
from onnx import numpy_helper

Stored = dict[str, np.ndarray]


def read(path: str) -> Stored:
    """An export names each bias and not its matrix, so a matrix is named after the bias that follows it."""
    graph = onnx.load(path).graph
    weights = {it.name.removesuffix("_merged_0"): numpy_helper.to_array(it) for it in graph.initializer}
    # A merged decoder's first step uses every weight.
    nodes = next((it.g.node for it in graph.node[0].attribute if it.name == "else_branch"), graph.node)
    readers, layer = {name: node for node in nodes for name in node.input}, ""
    for node in nodes:
        matrix = (
            weights.pop(node.input[1].removesuffix("_merged_0"), None) if node.op_type == "MatMul" else None
        )
        if matrix is None:
            continue
        bias = next((it for it in readers[node.output[0]].input if ".bias" in it), None)
        # Only Whisper's keys lack a bias, and they come after its queries.
        layer = bias.partition(".bias")[0] if bias else layer.replace("q_proj", "k_proj")
        weights[f"{layer}.weight"] = matrix.T
        weights.setdefault(f"{layer}.bias", np.zeros_like(matrix[0]))
    return weights


def join(weights: Stored, names: list[str], joined: str) -> None:
    """Makes one layer of several that share their input, in every block that has them."""
    for block in [
        key.removesuffix(f"{names[0]}.bias") for key in weights if key.endswith(f"{names[0]}.bias")
    ]:
        for part in ("weight", "bias"):
            parts = [weights.pop(f"{block}{name}.{part}") for name in names]
            weights[f"{block}{joined}.{part}"] = np.concatenate(parts)


def channels_last(filters: np.ndarray) -> np.ndarray:
    return np.moveaxis(filters, 1, -1)
