"""What the suite times: each model's files, the loop around it, and its inputs."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import drivers
import numpy as np
from drivers import Feed, Run

CORPUS = Path(os.environ.get("MLX_EP_CORPUS", "~/.cache/mlx-ep-corpus")).expanduser()
WHISPER_START = 50258


@dataclass
class Workload:
    # Folders of the corpus.
    sources: list[str]
    cases: dict[str, Callable[[], Feed]]
    drive: Callable[..., Run] = drivers.once
    # The module of `native` that holds the hand-written version.
    native: str = ""
    drops_maps: bool = False
    # As a share of the largest value on the CPU provider.
    tolerance: float = 1e-3
    times_loading: bool = True
    options: dict[str, str] = field(default_factory=dict)

    def models(self, corpus: Path, scratch: Path) -> list[str]:
        paths = [str(corpus / name / "model.onnx") for name in self.sources]
        if self.drops_maps:
            return [without_maps(path, scratch / f"{name}.onnx") for path, name in zip(paths, self.sources)]
        return paths


class DrawnLlama(Workload):
    def models(self, corpus: Path, scratch: Path) -> list[str]:
        import llama_graph

        size, path = llama_graph.ARCHITECTURES["135M"], scratch / "llama.onnx"
        path.write_bytes(llama_graph.build(size, llama_graph.draw_matrices(size)))
        return [str(path)]


def without_maps(path: str, copy: Path) -> str:
    """A provider must compute every output, and the attention maps rule out fused attention."""
    import onnx

    model = onnx.load(path)
    for output in [it for it in model.graph.output if "attentions" in it.name]:
        model.graph.output.remove(output)
    onnx.save(model, copy)
    return str(copy)


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def ids(batch: int, length: int, vocabulary: int = 30000) -> np.ndarray:
    return np.random.default_rng(0).integers(0, vocabulary, (batch, length))


def sentences(batch: int, length: int) -> Feed:
    words = ids(batch, length)
    return {"input_ids": words, "attention_mask": np.ones_like(words), "token_type_ids": np.zeros_like(words)}


def phonemes(length: int) -> Feed:
    """Both noise scales are zero, so that the engines can be compared."""
    return {"input": ids(1, length, 60), "input_lengths": np.int64([length]), "scales": np.float32([0, 1, 0])}


def batches(name: str, *shape: int, sizes: tuple[int, ...] = (1, 32)) -> dict[str, Callable[[], Feed]]:
    return {f"batch {size}": lambda size=size: {name: noise(size, *shape)} for size in sizes}


def clip(tokens: int) -> Feed:
    return {
        "input_features": noise(1, 80, 3000),
        "input_ids": np.int64([[WHISPER_START]]),
        "tokens": np.array(tokens),
    }


def denoising(batch: int, side: int) -> Feed:
    sample, text = noise(batch, 4, side, side).astype("f2"), noise(batch, 77, 768).astype("f2")
    return {"sample": sample, "timestep": np.float16([500]), "encoder_hidden_states": text}


def latents(side: int) -> Feed:
    return {"latents": noise(1, 4, side, side).astype("f2")}


def prompt(length: int, tokens: int) -> Feed:
    return {"input_ids": ids(1, length), "tokens": np.array(tokens)}


GENERATION = {"prompt of 128": lambda: prompt(128, 1), "the same and 32 tokens": lambda: prompt(128, 33)}
WORKLOADS = {
    "minilm": Workload(
        ["minilm"],
        {f"{b} x {n}": lambda b=b, n=n: sentences(b, n) for b, n in [(1, 128), (32, 128), (32, 512)]},
        native="minilm",
    ),
    "vit": Workload(["vit-opset23"], batches("pixel_values", 3, 224, 224), native="vit"),
    "resnet50": Workload(["resnet50"], batches("pixel_values", 3, 224, 224), native="resnet50"),
    "whisper-encoder": Workload(
        ["whisper-encoder"],
        batches("input_features", 80, 3000, sizes=(1, 8)),
        native="whisper_encoder",
        drops_maps=True,
    ),
    "whisper": Workload(
        ["whisper-encoder", "whisper-decoder"],
        {"30 s, 32 tokens": lambda: clip(32)},
        drivers.transcribe,
        native="whisper",
        drops_maps=True,
    ),
    "distilgpt2": Workload(
        ["distilgpt2"],
        GENERATION,
        drivers.generate,
    ),
    "smollm2": DrawnLlama(
        [],
        GENERATION,
        drivers.generate_in_place,
        native="llama",
        tolerance=0.05,
        options={"kv_cache": "device"},
    ),
    "sd-unet": Workload(
        ["sd-unet-fp16"],
        {"2 x 64 x 64": lambda: denoising(2, 64)},
        native="unet",
        tolerance=0.02,
        times_loading=False,
    ),
    "sd-vae": Workload(
        ["sd-vae-fp16"], {"512 x 512": lambda: latents(64)}, tolerance=0.02, times_loading=False
    ),
    "detector": Workload(["detector"], batches("images", 3, 640, 640, sizes=(1,))),
    "piper": Workload(["piper"], {f"{n} phonemes": lambda n=n: phonemes(n) for n in (32, 256)}),
    "silero-vad": Workload(
        ["silero-vad"], {"1 s in 32 calls": lambda: {"pieces": noise(32, 1, 576)}}, drivers.detect_speech
    ),
}
