"""What `generate` and `chat` have in common: their settings, and printing a reply as it comes."""

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

from .._library import get_device
from ..generation import Model, generate
from . import ranks, sources
from .result import for_terminal


def add_arguments(parser: argparse.ArgumentParser, max_tokens: int) -> None:
    sources.add_arguments(parser)
    ranks.add_arguments(parser)
    add = parser.add_argument
    add("--system-prompt", metavar="TEXT")
    add(
        "-m",
        "--max-tokens",
        type=int,
        default=max_tokens,
        metavar="N",
        help=f"of a reply; {max_tokens}, or -1 for no limit",
    )
    add("--temp", type=float, default=0, help="the temperature; 0 takes the best token")
    add("--top-p", type=float, default=1)
    add("--top-k", type=int, default=0)
    add("--min-p", type=float, default=0)
    add("--repetition-penalty", type=float, default=1)
    add("--seed", type=int)
    add("--draft-model", metavar="MODEL", help="a smaller model that guesses ahead")
    add("--verbose", action="store_true", help="print counts and speeds on standard error")


def opening(args: argparse.Namespace) -> list[dict[str, str]]:
    return [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []


def load(args: argparse.Namespace) -> tuple[Model, Callable[[Any], str]]:
    """The model, and a function that prints and returns its reply to a prompt."""
    model = sources.language_model(args.model, sources.locate(args.model, "text"), args)
    settings = {key: getattr(args, key) for key in ("top_p", "top_k", "min_p", "repetition_penalty", "seed")}
    settings |= {"temperature": args.temp, "max_tokens": None if args.max_tokens == -1 else args.max_tokens}
    if args.draft_model:
        settings["draft"] = sources.locate(args.draft_model, "text").for_generating(args)

    def answer(prompt: Any) -> str:
        times = [time.perf_counter()]
        with generate(model, prompt, **settings) as reply:
            for token in reply:
                print(for_terminal(token.text), end="", flush=True)
                times.append(time.perf_counter())
        print(flush=True)
        if reply.finish_reason == "length" and sys.stderr.isatty():
            print(f"(cut off after {len(times) - 1} tokens; see --max-tokens)", file=sys.stderr)
        if args.verbose and len(times) > 2:
            print(
                f"prompt: {reply.prompt_tokens} tokens, {reply.reused_tokens} of them cached, "
                f"in {times[1] - times[0]:.2f} s; "
                f"reply: {len(times) - 1} tokens, {(len(times) - 2) / (times[-1] - times[1]):.1f} a second; "
                f"device: {get_device()}",
                file=sys.stderr,
            )
        return reply.text()

    return model, answer
