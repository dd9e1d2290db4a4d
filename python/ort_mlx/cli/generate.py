"""Print a language model's reply to one prompt."""

import argparse
import sys

from .._texts import decoded
from . import replies


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-p", "--prompt", required=True, metavar="TEXT", help="- reads it from standard input"
    )
    parser.add_argument("--ignore-chat-template", action="store_true", help="continue the text as it is")
    replies.add_arguments(parser, max_tokens=100)


def run(args: argparse.Namespace) -> None:
    text = decoded(sys.stdin.buffer.read(), "standard input") if args.prompt == "-" else args.prompt
    model, answer = replies.load(args)
    if model.tokenizer.chat_template and not args.ignore_chat_template:
        answer([*replies.opening(args), {"role": "user", "content": text}])
    elif args.system_prompt:
        raise ValueError("--system-prompt needs a chat template, and none is in use")
    else:
        answer(text)
