"""Talk with a language model."""

import argparse
import contextlib
import importlib
import sys

from . import replies

_HELP = "q quits, r starts a new conversation, and Ctrl-C stops a reply."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    replies.add_arguments(parser, max_tokens=1024)


def run(args: argparse.Namespace) -> None:
    (model, answer), messages, is_typed = replies.load(args), replies.opening(args), sys.stdin.isatty()
    if not model.tokenizer.chat_template:
        raise ValueError(f"{args.model} has no chat template; `ort-mlx generate` continues a text with it")
    if is_typed:
        # Importing it gives `input` its editing keys and history.
        importlib.import_module("readline")
        print(_HELP, file=sys.stderr)
    with contextlib.suppress(EOFError):
        while (line := input(">> " * is_typed).strip()) != "q":
            if line == "r":
                messages = replies.opening(args)
            elif line == "h":
                print(_HELP, file=sys.stderr)
            elif line:
                question = {"role": "user", "content": line}
                try:
                    messages += [question, {"role": "assistant", "content": answer([*messages, question])}]
                except (KeyboardInterrupt, ValueError) as error:
                    if not is_typed:
                        raise
                    print(f"\n({str(error) or 'stopped'}; that turn is dropped)", file=sys.stderr)
