"""What a run of each benchmark costs, counted on the CPU device so that all machines agree."""

from typing import NamedTuple

import corpus
import onnxruntime as ort
import ort_mlx
import pytest
from harness import CORPUS, placement
from ort_mlx.cli import report
from workloads import WORKLOADS, clip, denoising, latents, noise, phonemes, prompt, sentences


class Counts(NamedTuple):
    partitions: int
    evaluations: int
    waits: int
    # With views, and before a GPU joins elementwise ones. Attention and norms count as their parts.
    primitives: int
    attention_fused_on_metal: int
    attention_unfused_on_metal: int


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full, id=values[0])


def quick(*values):
    return pytest.param(*values, id=values[0])


# A decoder's figures are for a prompt and one more token.
CASES = [
    quick("minilm", sentences(2, 16), Counts(1, 1, 1, 349, 6, 0)),
    quick("smollm2", prompt(2, 2), Counts(1, 6, 2, 7144, 60, 0)),
    quick("piper", phonemes(8), Counts(1, 8, 11, 2542, 0, 0)),
    quick("silero-vad", {"pieces": noise(1, 1, 576)}, Counts(1, 1, 1, 57, 0, 0)),
    full("vit", {"pixel_values": noise(1, 3, 224, 224)}, Counts(1, 1, 1, 620, 12, 0)),
    full("resnet50", {"pixel_values": noise(1, 3, 64, 64)}, Counts(1, 1, 1, 188, 0, 0)),
    full("whisper-encoder", {"input_features": noise(1, 80, 3000)}, Counts(1, 1, 1, 229, 4, 0)),
    full("whisper", clip(2), Counts(2, 5, 3, 917, 20, 0)),
    full("sd-unet", denoising(1, 8), Counts(1, 1, 1, 4931, 32, 0)),
    full("sd-vae", latents(4), Counts(1, 1, 1, 1189, 0, 1)),
    full("detector", {"images": noise(1, 3, 320, 320)}, Counts(1, 3, 3, 355, 0, 0)),
    full("distilgpt2", prompt(4, 2), Counts(1, 6, 2, 1095, 12, 0)),
]


def models_of(workload, scratch):
    """Downloads what the slow tier has not fetched."""
    if all((CORPUS / name).is_dir() for name in workload.sources):
        return workload.models(CORPUS, scratch)
    for model in corpus.MODELS:
        if model.name in workload.sources:
            (scratch / model.name).mkdir()
            model.build(scratch / model.name / "model.onnx")
    return workload.models(scratch, scratch)


def test_every_benchmark_is_counted():
    assert {case.id for case in CASES} == set(WORKLOADS)


@pytest.mark.parametrize(("name", "feed", "expected"), CASES)
def test_counts(name, feed, expected, tmp_path):
    workload, sessions = WORKLOADS[name], []
    for model in models_of(workload, tmp_path):
        options = ort.SessionOptions()
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        sessions.append(ort_mlx.session(model, options, device="cpu", **workload.options))
    run = workload.drive(*sessions)
    with report.collecting() as events:
        run(feed)
    graphs = report.of_kind(events, "graph")
    run(feed)
    with report.collecting(count=True) as events:
        run(feed)
    evaluations = report.of_kind(events, "evaluation")
    counted = Counts(
        sum(len(placement(session)[0]) for session in sessions),
        len(evaluations),
        len(report.of_kind(events, "wait")),
        sum(sum(it["primitives"].values()) for it in evaluations),
        *(sum(it[name] for it in graphs) for name in Counts._fields[4:]),
    )
    assert counted == expected, str(counted)
