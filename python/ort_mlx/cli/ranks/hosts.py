"""Reads MLX's hostfile, and works out what MLX needs to know on each rank."""

import contextlib
import ipaddress
import itertools
import json
import socket
from pathlib import Path
from typing import Any, NamedTuple

from ..._texts import decoded

# As `mlx.launch` has it.
_FIRST_PORT = 32323
_THIS_MACHINE = ("127.0.0.1", "localhost", "::1")
_BACKENDS = ("ring", "jaccl", "jaccl-ring")
_FORM = 'expected a list of hosts such as {"ssh": "name", "ips": ["10.0.0.1"]}'


class Host(NamedTuple):
    name: str
    is_local: bool


class Job(NamedTuple):
    hosts: list[Host]
    variables: dict[str, str]
    # By the variable that names each.
    files: dict[str, Any]


def _free_ports(addresses: list[str]) -> list[int]:
    with contextlib.ExitStack() as held:
        family = {4: socket.AF_INET, 6: socket.AF_INET6}
        sockets = [
            held.enter_context(socket.socket(family[ipaddress.ip_address(it).version])) for it in addresses
        ]
        for it, address in zip(sockets, addresses):
            try:
                it.bind((address, 0))
            except OSError:
                raise ValueError(
                    f"{address} is not this machine's; run the command on the first host"
                ) from None
        return [it.getsockname()[1] for it in sockets]


def _job(entries: list[dict[str, Any]], backend: str, variables: dict[str, str]) -> Job:
    hosts = [Host(it["ssh"], rank == 0 or it["ssh"] in _THIS_MACHINE) for rank, it in enumerate(entries)]
    free = _free_ports([ip for host, it in zip(hosts, entries) if host.is_local for ip in it.get("ips", [])])
    ports = iter(free) if all(it.is_local for it in hosts) else itertools.count(_FIRST_PORT)
    if backend == "ring":
        return Job(
            hosts,
            variables,
            {"MLX_HOSTFILE": [[f"{ip}:{next(ports)}" for ip in it["ips"]] for it in entries]},
        )
    variables = variables | {"MLX_JACCL_COORDINATOR": f"{entries[0]['ips'][0]}:{next(ports)}"}
    variables |= {"MLX_JACCL_RING": "1"} if backend == "jaccl-ring" else {}
    return Job(hosts, variables, {"MLX_IBV_DEVICES": [it["rdma"] for it in entries]})


def on_this_machine(ranks: int) -> Job:
    if not 1 <= ranks <= 64:
        raise ValueError(f"--ranks is {ranks}, expected 1 to 64")
    return _job([{"ssh": "localhost", "ips": ["127.0.0.1"]}] * ranks, "ring", {})


def _check(entry: Any, rank: int, entries: list[Any], backend: str) -> None:
    if not (
        isinstance(entry, dict)
        and isinstance(entry.get("ssh"), str)
        and isinstance(entry.get("ips", []), list)
    ):
        raise ValueError(f"host {rank} is {json.dumps(entry)}, {_FORM}")
    ips = [ipaddress.ip_address(str(it)) for it in entry.get("ips", [])]
    if backend == "ring" and len(ips) != max(len(entries[0].get("ips", [])), 1):
        raise ValueError(f"host {rank} has {len(ips)} ips, expected as many for each host, and one or more")
    if backend != "ring" and not (len(entry.get("rdma") or []) == len(entries) and (ips or rank)):
        raise ValueError(f'host {rank} lacks "ips" or "rdma", expected what mlx.distributed_config writes')


def from_hostfile(path: Path) -> Job:
    text = decoded(path.read_bytes(), str(path))
    try:
        content = json.loads(text)
        content = content if isinstance(content, dict) else {"hosts": content}
        entries, backend = content.get("hosts"), content.get("backend") or "ring"
        if not (isinstance(entries, list) and entries):
            raise ValueError(f"it has no hosts, {_FORM}")
        if backend not in _BACKENDS:
            raise ValueError(f"the backend is {backend!r}, expected {', '.join(_BACKENDS)}")
        for rank, entry in enumerate(entries):
            _check(entry, rank, entries, backend)
        return _job(entries, backend, dict(str(it).partition("=")[::2] for it in content.get("envs") or []))
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
