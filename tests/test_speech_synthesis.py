"""Kokoro feeds the phases of near-zero bins, which are rounding noise, into later layers. So two correct runs
give different waveforms of the same sound, and their spectrograms are compared."""

import numpy as np
import onnx
import onnxruntime as ort
import ort_mlx
import pytest
from harness import CORPUS, placement, session_options
from onnx import TensorProto, helper
from ort_mlx.cli.model import on_cpu

pytestmark = pytest.mark.full

FOLDER = CORPUS / "kokoro"
RATE, WINDOW, HOP, BANDS = 24_000, 1024, 256, 80


def log_mel(waveform):
    """In decibels, down to 80 below the loudest."""
    from transformers import audio_utils

    bands = audio_utils.mel_filter_bank(WINDOW // 2 + 1, BANDS, 0, RATE / 2, RATE)
    window = audio_utils.window_function(WINDOW)
    return audio_utils.spectrogram(
        waveform.ravel(), window, WINDOW, HOP, power=2, mel_filters=bands, log_mel="dB", db_range=80
    )


def distance(one, other):
    assert one.shape == other.shape
    return np.abs(log_mel(one) - log_mel(other)).mean()


def with_float64_transform(path):
    model, nodes = onnx.load(path), []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type == "STFT":
            for index in 0, 2:
                narrow, node.input[index] = node.input[index], f"wide {index}"
                nodes.insert(-1, helper.make_node("Cast", [narrow], [f"wide {index}"], to=TensorProto.DOUBLE))
            nodes.append(helper.make_node("Cast", ["wide bins"], node.output, to=TensorProto.FLOAT))
            node.output[0] = "wide bins"
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def test_kokoro_sounds_as_on_the_cpu_provider():
    path, options = FOLDER / "model.onnx", ort.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    ours = ort_mlx.session(path, options)
    partitions, left = placement(ours)
    assert (len(partitions), left) == (1, [])
    plain = ort.InferenceSession(path, session_options())
    variants = [on_cpu(it) for it in (path, with_float64_transform(path))]
    for file in "feeds_0.npz", "feeds_1.npz":
        feed = dict(np.load(FOLDER / file))
        want, *others = (it.run(None, feed)[0] for it in (plain, ours, *variants))
        away, optimized, widened = (distance(it, want) for it in others)
        print(f"{away:.2f} dB from the CPU provider; optimized, {optimized:.2f}; in float64, {widened:.2f}")
        # The wrong sign of one bin's phase would be as far away as the whole spread.
        assert away <= max(optimized, widened) / 2
