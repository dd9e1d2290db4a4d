"""Time `ort-mlx serve` and `mlx_lm.server` on a 4-bit Llama with drawn weights, taking turns.

Replies are streamed. They are sampled, since greedy ones would repeat themselves and flatter our speculation.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import drawn_text
import engines
import httpx
import llama_graph
import ort_mlx
from native import llama

# Drawn weights have near ties, which rounding decides. By chance, one prompt in 49,152 would agree.
COMPARED_PROMPTS, LEAST_AGREEING = 16, 12


class Reply(NamedTuple):
    text: str
    tokens: int
    # Of the prompt, those that no cache had.
    read_tokens: int


@contextlib.contextmanager
def serving(*arguments: object) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", *map(str, arguments), "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", timeout=600, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with contextlib.suppress(httpx.ConnectError):
                    client.get("/models")
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                sys.exit(log.read())
            yield client
        finally:
            server.terminate()


def ask(client: httpx.Client, turns: list[str], tokens: int, temperature: float = 1) -> Reply:
    messages = [{"role": ("user", "assistant")[n % 2], "content": it} for n, it in enumerate(turns)]
    body = {"model": "default_model", "messages": messages, "max_tokens": tokens, "temperature": temperature}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with client.stream("POST", "/chat/completions", json=body) as answer:
        lines = answer.raise_for_status().iter_lines()
        *pieces, last = [json.loads(it.removeprefix("data: ")) for it in lines if it.startswith("data: {")]
    text, usage = "".join(it["choices"][0]["delta"].get("content") or "" for it in pieces), last["usage"]
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return Reply(text, usage["completion_tokens"], usage["prompt_tokens"] - cached)


def require_same_answers(servers: list[httpx.Client], length: int) -> None:
    prompts = [[drawn_text.text(length)] for _ in range(COMPARED_PROMPTS)]
    agreeing = sum(len({ask(it, prompt, 1, 0).text.strip() for it in servers}) == 1 for prompt in prompts)
    if agreeing < LEAST_AGREEING:
        sys.exit(f"the servers chose the same token for {agreeing} of {COMPARED_PROMPTS} prompts")


def tokens_a_second(client: httpx.Client, clients: int, args: argparse.Namespace) -> float:
    prompts, start = [[drawn_text.text(args.prompt)] for _ in range(clients)], time.perf_counter()
    with ThreadPoolExecutor(clients) as threads:
        tokens = sum(it.tokens for it in threads.map(partial(ask, client, tokens=args.reply), prompts))
    return tokens / (time.perf_counter() - start)


def second_turn(client: httpx.Client, args: argparse.Namespace) -> tuple[int, float]:
    """The tokens that it computes of a long conversation with 20 new ones, and its milliseconds."""
    first = drawn_text.text(args.conversation)
    answer = " " + ask(client, [first], 8).text.strip()
    start, reply = time.perf_counter(), ask(client, [first, answer, drawn_text.text(18)], 1)
    return reply.read_tokens, (time.perf_counter() - start) * 1e3


def in_turns(servers: list[httpx.Client], measure: Callable, rounds: int) -> list[list]:
    """The first round warms up."""
    figures: dict[httpx.Client, list] = {it: [] for it in servers}
    for turn in range(rounds + 1):
        for server in servers[:: -1 if turn % 2 else 1]:
            figures[server].append(measure(server))
    return [it[1:] for it in figures.values()]


def row(work: str, sides: list[list[float]]) -> None:
    ours, theirs = map(statistics.median, sides)
    cells = (f"{statistics.median(it):,.0f} ({min(it):,.0f} to {max(it):,.0f})" for it in sides)
    print(f"| {work} | {' | '.join(cells)} | {ours / theirs:.2f} |", flush=True)


@contextlib.contextmanager
def both_servers(name: str) -> Iterator[list[httpx.Client]]:
    with tempfile.TemporaryDirectory() as scratch:
        matrices = llama_graph.draw_matrices(size := llama_graph.ARCHITECTURES[name])
        ours, theirs = llama_graph.save(size, matrices, Path(scratch)), Path(scratch, "mlx")
        engines.generating_model(ours)
        for folder in ours, llama.save(size, matrices, theirs):
            drawn_text.save_tokenizer(folder)
        with (
            serving("ort_mlx", "serve", ours) as one,
            serving("mlx_lm", "server", "--model", theirs) as other,
        ):
            yield [one, other]


def compare(name: str, servers: list[httpx.Client], args: argparse.Namespace) -> None:
    require_same_answers(servers, args.prompt)
    for clients in args.clients:
        speeds = in_turns(servers, partial(tokens_a_second, clients=clients, args=args), args.rounds)
        row(f"{name}, tokens a second, {clients} at once", speeds)
    turns = in_turns(servers, partial(second_turn, args=args), args.rounds)
    for column, what in enumerate(["tokens computed", "milliseconds"]):
        row(f"{name}, {what} for a second turn", [[it[column] for it in side] for side in turns])


def parse_arguments(given: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["135M", "1.7B"], choices=llama_graph.ARCHITECTURES)
    parser.add_argument("--clients", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--prompt", type=int, default=128, help="tokens")
    parser.add_argument("--reply", type=int, default=128, help="tokens")
    parser.add_argument("--conversation", type=int, default=2000, help="tokens before the second turn")
    parser.add_argument("--rounds", type=int, default=5)
    return parser.parse_args(given)


def main() -> None:
    args = parse_arguments()
    print(f"{ort_mlx.get_device()}\nMedian (least to most)\n")
    print("| Work | ort-mlx | mlx-lm | ort-mlx / mlx-lm |\n|---|---|---|---|", flush=True)
    for name in args.models:
        with both_servers(name) as servers:
            compare(name, servers, args)


if __name__ == "__main__":
    main()
