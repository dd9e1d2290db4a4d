"""Runs a function of a test module on several ranks, with the variables that `mlx.launch` sets."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import ort_mlx
from harness import assert_same
from ort_mlx.cli.ranks import hosts
from small_decoders import load


def on_ranks(count, function, *arguments, seconds=240):
    """Returns each rank's result. The arguments are given as text."""
    call = f"m.{function.__name__}(*sys.argv[1:])"
    code = f"import json, sys, {function.__module__} as m; print(json.dumps({call}))"
    with tempfile.TemporaryDirectory() as scratch:
        (hostfile := Path(scratch, "hosts")).write_text(
            json.dumps(hosts.on_this_machine(count).files["MLX_HOSTFILE"])
        )
        logs, ranks = [Path(scratch, str(it)) for it in range(count)], []
        for rank, log in enumerate(logs):
            variables = {
                "MLX_RANK": str(rank),
                "MLX_HOSTFILE": str(hostfile),
                "PYTHONPATH": os.pathsep.join(sys.path),
            }
            with log.open("w") as file:
                command = [sys.executable, "-c", code, *map(str, arguments)]
                ranks.append(subprocess.Popen(command, stdout=file, env=os.environ | variables))
        deadline = time.monotonic() + seconds
        while (
            None in (statuses := [it.poll() for it in ranks])
            and not any(statuses)
            and time.monotonic() < deadline
        ):
            time.sleep(0.1)
        for it in ranks:
            it.kill()
            it.wait()
        assert statuses == [0] * count
        return [json.loads(it.read_text().splitlines()[-1]) for it in logs]


def rank():
    return int(os.environ["MLX_RANK"])


def reply(model, prompt, count=5, **settings):
    return ort_mlx.generate(model, prompt, max_tokens=count, end_tokens=[], logits=True, **settings)


def assert_one_process_agrees(folder, way, tolerance, prompts, count=5):
    """In a batch and then from the kept cache, with the same tokens fed. Returns the largest difference."""
    split = load(folder, split=way, prefill_piece=8)
    made = [list(it) for it in [reply(split, it, count) for it in prompts]] + [
        list(reply(split, prompts[0], count))
    ]
    if rank():
        return 0
    whole, shares = load(folder), []
    for prompt, tokens in zip([*prompts, prompts[0]], made):
        for at, token in enumerate(tokens):
            want = next(reply(whole, [*prompt, *(it.id for it in tokens[:at])], 1)).logits
            assert_same([token.logits], [want], tolerance)
            shares.append(float(np.abs(token.logits - want).max() / np.abs(want).max()))
    return max(shares)
