"""Transcribe an audio file (WAV, FLAC, Ogg or MP3) with Whisper on MLX, in pieces of 30 seconds."""

import argparse
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import numpy as np
import onnx
import onnxruntime as ort
import ort_mlx
import soundfile
import soxr
from huggingface_hub import hf_hub_download
from transformers import WhisperProcessor

DEFAULT_MODEL = "Xenova/whisper-tiny"


def without_attention_maps(path: str) -> bytes:
    """A provider must compute every output of a model, and the maps rule out fused attention."""
    model = onnx.load(path)
    for output in [it for it in model.graph.output if "attentions" in it.name]:
        model.graph.output.remove(output)
    return model.SerializeToString()


class Whisper:
    def __init__(self, name: str, open_session: Callable[[bytes], ort.InferenceSession]) -> None:
        def file(path: str) -> str:
            return os.path.join(name, path) if os.path.isdir(name) else hf_hub_download(name, path)

        self.processor = WhisperProcessor.from_pretrained(name)
        self.settings = json.loads(Path(file("generation_config.json")).read_text())
        self.encoder = open_session(without_attention_maps(file("onnx/encoder_model.onnx")))
        self.decoder = open_session(without_attention_maps(file("onnx/decoder_model_merged.onnx")))

    def step(self, feed: dict[str, np.ndarray], tokens: list[int]) -> np.ndarray:
        """Returns the next token's logits, and leaves the cache in `feed`."""
        feed["input_ids"] = np.array([tokens], np.int64)
        results = dict(zip((it.name for it in self.decoder.get_outputs()), self.decoder.run(None, feed)))
        for name, value in results.items():
            # The cross-attention cache is computed once. Later steps return placeholders for it.
            if name.startswith("present") and not (feed["use_cache_branch"][0] and ".encoder." in name):
                feed[name.replace("present", "past_key_values")] = value
        feed["use_cache_branch"] = np.array([True])
        return results["logits"][0, -1]

    def transcribe_piece(self, audio: np.ndarray, rate: int) -> str:
        features = self.processor(audio, sampling_rate=rate, return_tensors="np")["input_features"]
        pasts = [it for it in self.decoder.get_inputs() if it.name.startswith("past_key_values")]
        feed = {it.name: np.zeros((1, it.shape[1], 0, it.shape[3]), np.float32) for it in pasts}
        feed["encoder_hidden_states"] = self.encoder.run(None, {"input_features": features})[0]
        feed["use_cache_branch"] = np.array([False])

        settings, prompt = self.settings, []
        logits = self.step(feed, [settings["decoder_start_token_id"]])
        if settings.get("is_multilingual"):
            prompt = [
                max(settings["lang_to_id"].values(), key=logits.__getitem__),
                settings["task_to_id"]["transcribe"],
            ]
        # With a cache, older exports take one token at a time.
        for token in [*prompt, settings["no_timestamps_token_id"]]:
            logits = self.step(feed, [token])
        logits[settings["begin_suppress_tokens"]] = -np.inf
        tokens = []
        while len(tokens) < settings["max_length"] // 2:
            logits[settings["suppress_tokens"]] = -np.inf
            if (token := int(logits[: settings["eos_token_id"] + 1].argmax())) == settings["eos_token_id"]:
                break
            tokens.append(token)
            logits = self.step(feed, [token])
        return self.processor.tokenizer.decode(tokens).strip()

    def transcribe(self, path: str) -> str:
        extractor = self.processor.feature_extractor
        audio, rate = soundfile.read(path, dtype="float32", always_2d=True)
        audio, piece = soxr.resample(audio.mean(axis=1), rate, extractor.sampling_rate), extractor.n_samples
        starts = range(0, len(audio), piece)
        return " ".join(
            self.transcribe_piece(audio[at : at + piece], extractor.sampling_rate) for at in starts
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio")
    parser.add_argument(
        "--model", default=DEFAULT_MODEL, help="a Hugging Face model or a folder, laid out as the default"
    )
    parser.add_argument("--precision", default="model", choices=["model", "fp16", "bf16"])
    args = parser.parse_args()
    try:
        soundfile.info(args.audio)
    except soundfile.SoundFileError as error:
        sys.exit(str(error))
    print(
        Whisper(args.model, functools.partial(ort_mlx.session, precision=args.precision)).transcribe(
            args.audio
        )
    )


if __name__ == "__main__":
    main()
