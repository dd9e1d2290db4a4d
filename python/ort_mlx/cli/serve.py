"""Serve chat completions, embeddings and transcriptions as OpenAI's API does."""

import argparse
import ipaddress
import os
import socket
import sys

from .._embedding import Embedder
from .._imports import require
from ..generation import Model
from . import ranks, sources
from .result import printable

_KEY = "ORT_MLX_API_KEY"
_SECONDS_TO_FINISH = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    sources.add_arguments(parser, "+")
    ranks.add_arguments(parser)
    parser.add_argument(
        "--host", default="127.0.0.1", help="the address to listen on; by default this machine alone"
    )
    parser.add_argument("--port", type=int, default=8080, help="8080, or 0 for any free one")
    parser.add_argument(
        "--api-key", default=os.environ.get(_KEY), metavar="KEY", help=f"that clients must send; also {_KEY}"
    )
    parser.add_argument(
        "--max-batch", type=int, default=16, metavar="N", help="replies that are written at once"
    )


def _load(args: argparse.Namespace) -> dict[str, Model | Embedder]:
    """Only the first language model is split among ranks."""
    found = {it: sources.locate(it) for it in args.model}
    first = next((name for name, it in found.items() if it.kind == "text"), None)
    if args.load_split and not first:
        raise ValueError("there is no language model, expected one to split among the ranks")

    def load(name: str, source: sources.Source) -> Model | Embedder:
        if name == first:
            return sources.language_model(name, source, args, args.max_batch)
        return (
            source.for_embedding(args)
            if source.kind == "embedding"
            else source.for_generating(args, args.max_batch)
        )

    return {name: load(name, it) for name, it in found.items()}


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=1024
        )
    except (OSError, OverflowError) as error:
        raise OSError(f"cannot listen on port {port} of {host}: {error}") from None


def run(args: argparse.Namespace) -> None:
    if "" in (args.api_key, args.host):
        raise ValueError(f"the {'host' if args.host == '' else 'API key'} is empty, expected a value")
    uvicorn, application = require("uvicorn", "serve"), require("ort_mlx.server", "serve").application
    # Before loading, which may take minutes.
    with _listen(args.host, args.port) as listener:
        (host, port), models = listener.getsockname()[:2], _load(args)
        is_local = ipaddress.ip_address(host).is_loopback
        host = f"[{host}]" if ":" in host else host
        app = application(models, args.api_key, ["localhost", host] if is_local else None, args.max_batch)
        if not is_local and not args.api_key:
            print("ort-mlx: without --api-key, anyone who can reach this port may use it", file=sys.stderr)
        print(
            f"ort-mlx: serving {printable(', '.join(models))} at http://{host}:{port}/v1",
            file=sys.stderr,
            flush=True,
        )
        settings = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_FINISH)
        uvicorn.Server(settings).run([listener])
