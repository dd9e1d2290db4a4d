"""Time a token of a 4-bit Llama with drawn weights on several processes of this machine, here and in mlx-lm.

Both use MLX's ring on loopback, and mlx-lm its own tensor parallel Llama. The logits of several steps are
compared first. The traffic is what the loopback interface counts, for all ranks and with TCP's headers.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("MLX_ENABLE_TF32", "0")

import decode
import llama_graph
import mlx.core as mx
import numpy as np
import ort_mlx
import psutil
from families import require_same_logits
from native import llama
from ort_mlx.cli.ranks import hosts
from own_loop import OwnLoop


def loopback_bytes() -> int:
    return sum(
        it.bytes_sent for name, it in psutil.net_io_counters(pernic=True).items() if name.startswith("lo")
    )


def bytes_for_a_token(loop: OwnLoop, prompt: np.ndarray, tokens: int) -> float:
    next(reply := loop.reply(prompt, tokens + 1))
    before = loopback_bytes()
    reply.tokens()
    return (loopback_bytes() - before) / tokens


def one_rank(folder: Path, args: argparse.Namespace) -> None:
    size = llama_graph.ARCHITECTURES[args.model]
    loops = {way: OwnLoop(ort_mlx.load_model(folder, split=way)) for way in ("tensor", "pipeline")}
    os.environ["MLX_HOSTFILE"] = str(folder / "theirs")
    native = llama.Generator.of(size, llama_graph.draw_matrices(size))
    native.model.shard(mx.distributed.init(strict=True, backend="ring"))
    mx.eval(native.model.parameters())
    prompt = np.random.default_rng(0).integers(0, llama_graph.VOCABULARY, args.context)
    for loop in loops.values():
        require_same_logits(prompt, loop, native)
    print(f"{ort_mlx.get_device()}, {args.ranks} ranks")
    print("Milliseconds a token: median (10th to 90th percentile)\n")
    print("| Split | ort-mlx | mlx-lm, tensor parallel | Speed of ort-mlx |\n|---|---|---|---|")
    ours = {way: functools.partial(it.step_seconds, prompt, args.tokens) for way, it in loops.items()}
    decode.report_all(ours, functools.partial(native.step_seconds, args.context, args.tokens), args.rounds)
    for way, loop in loops.items():
        print(
            f"\n{way}: {bytes_for_a_token(loop, prompt, args.tokens) / 2**10:.1f} KiB of traffic for a token"
        )


def launch(folder: Path, args: argparse.Namespace) -> None:
    size = llama_graph.ARCHITECTURES[args.model]
    addresses = hosts.on_this_machine(2 * args.ranks).files["MLX_HOSTFILE"]
    llama_graph.save(size, llama_graph.draw_matrices(size), folder)
    for name, own in {"ours": addresses[::2], "theirs": addresses[1::2]}.items():
        (folder / name).write_text(json.dumps(own))
    with contextlib.ExitStack() as running:
        for rank in range(args.ranks):
            variables = os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(folder / "ours")}
            output = subprocess.DEVNULL if rank else None
            running.callback(subprocess.Popen([sys.executable, *sys.argv], env=variables, stdout=output).kill)
        if any(os.wait()[1] for _ in range(args.ranks)):
            sys.exit("a rank has failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="1.7B", choices=llama_graph.ARCHITECTURES)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=16, help="timed tokens in a round")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if "MLX_RANK" in os.environ:
        return one_rank(Path(os.environ["MLX_HOSTFILE"]).parent, args)
    with tempfile.TemporaryDirectory() as scratch:
        launch(Path(scratch), args)


if __name__ == "__main__":
    main()
