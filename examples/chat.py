"""Chat with a language model on MLX through onnxruntime-genai, printing each word as it comes."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime_genai as og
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


class Conversation:
    def __init__(self, model: og.Model, max_length: int) -> None:
        self.tokenizer, self.messages, self.max_length = og.Tokenizer(model), [], max_length
        settings = og.GeneratorParams(model)
        settings.set_search_options(max_length=max_length)
        self.generator = og.Generator(model, settings)

    def reply(self, question: str, most_tokens: int) -> Iterator[str]:
        self.messages.append({"role": "user", "content": question})
        prompt = self.tokenizer.encode(self.tokenizer.apply_chat_template(json.dumps(self.messages)))
        if len(prompt) >= self.max_length:
            sys.exit(f"The conversation has {len(prompt)} tokens; raise --max-length from {self.max_length}.")
        # The cache keeps what the earlier turns have in common with this prompt.
        if self.generator.token_count():
            pairs = zip(self.generator.get_sequence(0)[:-1], prompt[:-1])
            self.generator.rewind_to(len(list(itertools.takewhile(lambda it: it[0] == it[1], pairs))))
        self.generator.append_tokens(prompt[self.generator.token_count() :])
        stream, answer = self.tokenizer.create_stream(), {"role": "assistant", "content": ""}
        self.messages.append(answer)
        for _ in range(most_tokens):
            self.generator.generate_next_token()
            if self.generator.is_done():
                return
            answer["content"] += (text := stream.decode(self.generator.get_next_tokens()[0]))
            yield text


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

    conversation = Conversation(ort_mlx.genai_model(genai_folder(args.model)), args.max_length)
    for question in args.questions or typed_questions():
        times = []
        for text in conversation.reply(question, args.max_answer):
            print(text, end="", flush=True)
            times.append(time.perf_counter())
        print(flush=True)
        if len(times) > 1:
            speed = (len(times) - 1) / (times[-1] - times[0])
            print(f"({speed:.1f} tokens a second on {ort_mlx.get_device()})", file=sys.stderr)


if __name__ == "__main__":
    main()
