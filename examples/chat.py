"""Chat with a language model on MLX, printing each word as it comes."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import ort_mlx

BUILT_MODELS = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "ort-mlx"


def genai_folder(model: str) -> Path:
    """A Hugging Face model is quantized to 4 bits, with float16 around them, on its first use."""
    for folder in (Path(model), built := BUILT_MODELS / model.strip("/").replace("/", "--")):
        if (folder / "genai_config.json").is_file():
            return folder
    from huggingface_hub import snapshot_download

    print(f"Converting {model} into {built}", file=sys.stderr)
    weights = (
        model
        if Path(model).is_dir()
        else snapshot_download(
            model, allow_patterns=["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]
        )
    )
    BUILT_MODELS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=BUILT_MODELS) as scratch:
        builder = [
            sys.executable,
            "-m",
            "onnxruntime_genai.models.builder",
            "-i",
            weights,
            "-o",
            f"{scratch}/model",
            "-c",
            scratch,
        ]
        options = ["-p", "int4", "-e", "webgpu", "--extra_options", "hf_token=false", "prune_lm_head=true"]
        subprocess.run([*builder, *options], check=True, stdout=subprocess.DEVNULL)
        return Path(scratch, "model").rename(built)


def typed_questions() -> Iterator[str]:
    try:
        while question := input("> "):
            yield question
    except (EOFError, KeyboardInterrupt):
        print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", nargs="*", help="asked in turn; without any, type them")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a Hugging Face model, or a folder with genai_config.json",
    )
    parser.add_argument("--max-length", type=int, default=4096, help="tokens in the whole conversation")
    parser.add_argument("--max-answer", type=int, default=512, help="tokens in one answer")
    args = parser.parse_args()

    model, messages = ort_mlx.load_model(genai_folder(args.model)), []
    for question in args.questions or typed_questions():
        messages.append({"role": "user", "content": question})
        reply, times = ort_mlx.generate(model, messages, max_tokens=args.max_answer), []
        if (room := args.max_length - reply.prompt_tokens) <= 0:
            sys.exit(f"The conversation has {reply.prompt_tokens} tokens, too many for --max-length.")
        with reply:
            for _, token in zip(range(room), reply):
                print(token.text, end="", flush=True)
                times.append(time.perf_counter())
        print(flush=True)
        messages.append({"role": "assistant", "content": reply.text()})
        if len(times) > 1:
            speed = (len(times) - 1) / (times[-1] - times[0])
            print(f"({speed:.1f} tokens a second on {ort_mlx.get_device()})", file=sys.stderr)


if __name__ == "__main__":
    main()
