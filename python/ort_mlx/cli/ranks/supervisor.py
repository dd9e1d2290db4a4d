"""Starts the ranks, and ends them all when one is lost. MLX itself would wait for it for ever.

Each rank has a pipe for orders, and one for reports: empty lines as a sign of life, and lines of JSON.
"""

import contextlib
import json
import os
import select
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from typing import IO

from .hosts import Host, Job

SECONDS_TO_JOIN, SECONDS_OF_SILENCE = 45, 15
_TICK = 0.25
# When one rank dies, its neighbours' errors may arrive first.
_TICKS_FOR_THE_CAUSE = 3
_RANK = [sys.executable, "-P", "-m", "ort_mlx.cli.ranks.rank"]


@dataclass
class _Rank:
    number: int
    host: Host
    process: "subprocess.Popen[bytes]"
    reports: IO[bytes]
    has_joined: bool = False
    silent_ticks: int = 0
    error: str | None = None
    unread: bytes = field(default=b"", repr=False)

    def __str__(self) -> str:
        return f"rank {self.number} on {self.host.name}"

    def listen(self) -> None:
        self.silent_ticks += 1
        while select.select([self.reports], [], [], 0)[0] and (
            more := os.read(self.reports.fileno(), 1 << 16)
        ):
            *lines, self.unread = (self.unread + more).split(b"\n")
            self.silent_ticks = 0
            # A remote shell may greet first.
            for report in (json.loads(it) for it in lines if it.startswith(b'{"ort-mlx"')):
                self.has_joined, self.error = True, report["ort-mlx"]


def _start_follower(host: Host) -> "subprocess.Popen[bytes]":
    command = [*_RANK, "0", "1"]
    if not host.is_local:
        command = ["ssh", "-T", "-o", "BatchMode=yes", "--", host.name, shlex.join(command)]
    # Ctrl-C is for the first rank alone.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _start(job: Job, arguments: list[str], ranks: list[_Rank]) -> None:
    def orders(number: int, **more: object) -> bytes:
        variables = job.variables | {"MLX_RANK": str(number)}
        return json.dumps({"variables": variables, "files": job.files, **more}).encode() + b"\n"

    with contextlib.ExitStack() as handed_over:
        pipes = []
        for number, host in enumerate(job.hosts[1:], 1):
            process = _start_follower(host)
            assert process.stdin and process.stdout
            ranks.append(_Rank(number, host, process, process.stdout))
            pipes.append(process.stdin.fileno())
            handed_over.callback(process.stdin.close)
            with contextlib.suppress(BrokenPipeError):
                os.write(pipes[-1], orders(number))
        (orders_in, orders_out), (reports_in, reports_out) = os.pipe(), os.pipe()
        for it in orders_in, orders_out, reports_out:
            handed_over.callback(os.close, it)
        first = subprocess.Popen(
            [*_RANK, str(orders_in), str(reports_out)], pass_fds=[orders_in, reports_out, *pipes]
        )
        ranks.insert(0, _Rank(0, job.hosts[0], first, os.fdopen(reports_in, "rb")))
        os.write(orders_out, orders(0, arguments=arguments, followers=pipes))


def _pass_signals_to(first: "subprocess.Popen[bytes]", passed: list[int]) -> None:
    def handle(number: int, _: object) -> None:
        passed.append(-number)
        # A terminal gives Ctrl-C to both of us.
        in_front = any(os.isatty(it) and os.tcgetpgrp(it) == os.getpgrp() for it in range(3))
        if not (number == signal.SIGINT and in_front):
            first.send_signal(number)

    for it in signal.SIGINT, signal.SIGTERM:
        signal.signal(it, handle)


def _cause(ranks: list[_Rank], ticks: int, passed: list[int]) -> str | None:
    """Why the job must end, if it must."""
    for it in ranks:
        it.listen()
    for it in ranks:
        status = it.process.poll()
        if status and not it.error and (it.number or (status < 0 and status not in passed)):
            how = (
                f"was killed by {signal.Signals(-status).name}"
                if status < 0
                else f"ended with status {status}"
            )
            return f"{it} {how}{'' if it.has_joined else ' before it had joined'}"
    # A rank's own error says more than another's lost connection.
    if failed := sorted((it for it in ranks if it.error), key=lambda it: "[ring]" in str(it.error)):
        return f"{failed[0]}: {failed[0].error}" if failed[0].number else failed[0].error
    if silent := [it for it in ranks if it.has_joined and it.silent_ticks * _TICK > SECONDS_OF_SILENCE]:
        return f"{silent[0]} has not answered for {SECONDS_OF_SILENCE} seconds"
    if ticks * _TICK > SECONDS_TO_JOIN and (late := [it for it in ranks if not it.has_joined]):
        missing = max(late, key=lambda it: it.silent_ticks)
        if missing.silent_ticks * _TICK > SECONDS_OF_SILENCE:
            return f"{missing} has not started within {SECONDS_TO_JOIN} seconds"
        return f"the ranks have not reached each other within {SECONDS_TO_JOIN} seconds; check the addresses"
    return None


def supervise(job: Job, arguments: list[str]) -> int:
    """Returns the status of the command, which the first rank runs."""
    # Time is counted in ticks, which stop while the job is suspended.
    ranks, passed, ticks = list[_Rank](), list[int](), 0
    try:
        _start(job, arguments, ranks)
        _pass_signals_to(ranks[0].process, passed)
        while True:
            status, cause = ranks[0].process.poll(), _cause(ranks, ticks := ticks + 1, passed)
            if status is not None and (status == 0 or status in passed or status > 128):
                return status if status >= 0 else 128 - status
            if cause or status is not None:
                time.sleep(_TICKS_FOR_THE_CAUSE * _TICK)
                raise RuntimeError(
                    _cause(ranks, ticks, passed) or cause or f"{ranks[0]} ended with status {status}"
                )
            with contextlib.suppress(subprocess.TimeoutExpired):
                ranks[0].process.wait(_TICK)
    finally:
        # A remote rank ends itself once its reports go nowhere.
        for it in ranks:
            it.process.kill()
        for it in ranks:
            it.process.wait()
