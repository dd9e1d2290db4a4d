"""Runs the `ort-mlx` command as a user does."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import openai
import ort_mlx

ORT_MLX = [sys.executable, "-m", "ort_mlx"]
# The tests of these commands are about what MLX computes, so no call is small.
ON_MLX = ["-o", f"device={ort_mlx.get_device()[:3]}"]


def task(*arguments, given=b"", status=0, **environment):
    result = subprocess.run(
        [*ORT_MLX, *map(str, arguments), *ON_MLX],
        input=given,
        capture_output=True,
        env=os.environ | environment,
    )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert result.returncode == status, result.stdout + result.stderr
    return result


def refusal(*arguments, **settings):
    """The one line of an error."""
    result = task(*arguments, status=2, **settings)
    assert re.fullmatch(r"ort-mlx: [^\n]+\n", result.stderr) and not result.stdout, result
    return result.stderr


@contextlib.contextmanager
def serving(*arguments, key=None, program=ORT_MLX, environment=None):
    """A client of a new server, which must log no fault."""
    command = [
        *program,
        "serve",
        *map(str, arguments),
        "--port",
        "0",
        *["--api-key", key] * bool(key),
        *ON_MLX,
    ]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, stderr=log, env=environment) as server,
    ):
        read = Path(log.name).read_text
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+/v1", read())):
                assert server.poll() is None, read()
                time.sleep(0.1)
            with openai.OpenAI(
                base_url=url[0], api_key=key or "unused", max_retries=0, timeout=300
            ) as client:
                client.process = server.pid
                yield client
        finally:
            server.terminate()
        assert "Traceback" not in read(), read()
