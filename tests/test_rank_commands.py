"""The commands with `--ranks` and `--hostfile`, and how they end when a rank is lost."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from chat_models import Babbler
from commands import ON_MLX, ORT_MLX, refusal, serving, task
from ort_mlx.cli.ranks import hosts, supervisor


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return Babbler(tmp_path_factory.mktemp("model"))


def hostfile(folder, *names, **more):
    entries = [
        {"ssh": it, "ips": [f"127.0.0.{1 + n * (sys.platform == 'linux')}"]} for n, it in enumerate(names)
    ]
    (path := folder / "hosts.json").write_text("\ufeff" + json.dumps({"hosts": entries, **more}))
    return path


def with_ssh(folder, script):
    """A stand-in that gets the remote command as its last argument."""
    (ssh := folder / "ssh").write_text(f"#!/bin/sh\nfor last; do :; done\n{script}\n")
    ssh.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


def test_chat_goes_on_from_each_ranks_cache(model):
    said = task(
        "chat", model.folder, "-m", 6, "--ranks", 2, "--split", "pipeline", "--verbose", given=b"ab\ncd\n"
    )
    first = model.after("u:ab\na:", 6)
    assert said.stdout == f"{first}\n{model.after(f'u:ab{chr(10)}a:{first}{chr(10)}u:cd{chr(10)}a:', 6)}\n"
    assert "12 of them cached" in said.stderr


def test_a_hostfile_starts_other_hosts_through_ssh(model, tmp_path):
    ssh = with_ssh(tmp_path, 'echo "$@" > "$0.log"; echo Welcome; sh -c "$last"')
    said = task(
        "generate",
        model.folder,
        "-p",
        "a; $(b)",
        "-m",
        6,
        "--hostfile",
        hostfile(tmp_path, "me", "far"),
        **ssh,
    )
    assert said.stdout == model.after("u:a; $(b)\na:", 6) + "\n"
    assert "-- far " in (log := (tmp_path / "ssh.log").read_text()) and "$(b)" not in log


def test_the_server_batches_on_all_ranks_and_idles_without_work(model):
    with serving(model.folder, "--ranks", 2) as client:

        def ask(text):
            messages = [{"role": "user", "content": text}]
            reply = client.chat.completions.create(model="", messages=messages, max_tokens=4 + len(text) % 9)
            return reply.choices[0].message.content

        texts = ["ab" * n for n in (1, 40, 3, 50, 5, 41)] * 2
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(ask, texts)) == [
                model.after(f"u:{it}\na:", 4 + len(it) % 9) for it in texts
            ]
        ranks = psutil.Process(client.process).children()
        addresses = {it.laddr.ip for rank in ranks for it in rank.net_connections()}
        before = [sum(it.cpu_times()[:2]) for it in ranks]
        time.sleep(1)
        assert len(ranks) == 2 and addresses == {"127.0.0.1"}
        assert all(sum(it.cpu_times()[:2]) - was < 0.3 for it, was in zip(ranks, before))
    assert not psutil.wait_procs(ranks, 5)[1]


@contextlib.contextmanager
def generating(model, tmp_path, is_loading):
    """Gives the command, and its ranks in order. All of them must have ended afterwards."""
    folder = model.folder
    if is_loading:
        # The ranks wait in the middle of loading for this file.
        (folder := tmp_path / "model").mkdir()
        for it in model.folder.iterdir():
            (folder / it.name).symlink_to(it)
        os.mkfifo(tmp_path / "pause")
        wait = "import ort_mlx._model_file as m\n"
        wait += f"m.ModelFile.sampled_digest = lambda _: open({str(tmp_path / 'pause')!r}).read()"
        (tmp_path / "sitecustomize.py").write_text(wait)
    command = [
        *ORT_MLX,
        "generate",
        folder,
        "-p",
        "a",
        "-m",
        "-1",
        "--temp",
        "1",
        "--ranks",
        "3",
        "--split",
        "pipeline",
        *ON_MLX,
    ]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, env=variables) as job:
        try:
            with open(tmp_path / "pause", "w") if is_loading else contextlib.nullcontext(job.stdout.read(1)):
                *followers, first = sorted(psutil.Process(job.pid).children(), key=lambda it: it.pid)
                yield job, (ranks := [first, *followers])
                job.wait(30)
                alive = psutil.wait_procs(ranks, 3)[1]
                assert all(it.status() == psutil.STATUS_ZOMBIE for it in alive)
        finally:
            job.kill()


@pytest.mark.parametrize(("is_loading", "victim"), [(True, 1), (False, 2), (False, 0)])
def test_killing_a_rank_ends_the_others_with_its_name(model, tmp_path, is_loading, victim):
    with generating(model, tmp_path, is_loading) as (job, ranks):
        ranks[victim].kill()
        assert job.wait(5) == 2
        assert (
            job.stderr.read()
            .decode()
            .endswith(f"ort-mlx: rank {victim} on localhost was killed by SIGKILL\n")
        )


@pytest.mark.full
def test_a_rank_that_stands_still_ends_the_job(model, tmp_path):
    with generating(model, tmp_path, False) as (job, ranks):
        ranks[1].suspend()
        assert (
            job.wait(25) == 2 and b"rank 1 on localhost has not answered for 15 seconds" in job.stderr.read()
        )


@pytest.mark.parametrize(("how", "status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_the_ranks_end_with_the_command(model, tmp_path, how, status):
    with generating(model, tmp_path, False) as (job, _):
        job.send_signal(how)
        assert job.wait(10) == status


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("exit 255", "rank 1 on far ended with status 255 before it had joined"),
        ("exec sleep 60", "rank 1 on far has not started within 3 seconds"),
    ],
)
def test_a_missing_host_is_named(model, tmp_path, monkeypatch, script, message):
    monkeypatch.setenv("PATH", with_ssh(tmp_path, script)["PATH"])
    monkeypatch.setattr(supervisor, "SECONDS_TO_JOIN", 3)
    monkeypatch.setattr(supervisor, "SECONDS_OF_SILENCE", 2)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    with pytest.raises(RuntimeError, match=message):
        supervisor.supervise(
            hosts.from_hostfile(hostfile(tmp_path, "me", "far")), ["generate", str(model.folder), "-p", "a"]
        )


def test_an_error_on_every_rank_is_said_once(model):
    assert "no layer divides among 3 ranks" in refusal(
        "generate", model.folder, "-p", "a", "--ranks", 3, "--split", "tensor"
    )
    assert "--ranks is 0" in refusal("generate", model.folder, "-p", "a", "--ranks", 0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[", "hosts.json: Expecting value"),
        ("[]", "it has no hosts"),
        ('[{"ips": ["127.0.0.1"]}]', "host 0 is .*expected a list of hosts"),
        ('[{"ssh": "a", "ips": ["127.0.0.1"]}, {"ssh": "b"}]', "host 1 has 0 ips"),
        ('[{"ssh": "a", "ips": ["mac.local"]}]', "'mac.local' does not appear to be an IP"),
        (
            '[{"ssh": "a", "ips": ["192.0.2.1"]}]',
            "192.0.2.1 is not this machine's; run the command on the first host",
        ),
        ('{"backend": "mpi", "hosts": [1]}', "the backend is 'mpi', expected ring, jaccl"),
        ('{"backend": "jaccl", "hosts": [{"ssh": "a", "ips": ["127.0.0.1"]}]}', 'lacks "ips" or "rdma"'),
    ],
)
def test_a_bad_hostfile_is_explained(tmp_path, content, message):
    (tmp_path / "hosts.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        hosts.from_hostfile(tmp_path / "hosts.json")


def test_a_jaccl_hostfile_gives_what_mlxs_launcher_gives(tmp_path):
    entries = [
        {"ssh": "a", "ips": ["127.0.0.1"], "rdma": [None, "rdma_en2"]},
        {"ssh": "b", "rdma": ["rdma_en3", None]},
    ]
    (tmp_path / "hosts").write_text(json.dumps({"backend": "jaccl", "envs": ["A=b=c"], "hosts": entries}))
    job = hosts.from_hostfile(tmp_path / "hosts")
    assert job.variables == {"A": "b=c", "MLX_JACCL_COORDINATOR": "127.0.0.1:32323"}
    assert job.files == {"MLX_IBV_DEVICES": [[None, "rdma_en2"], ["rdma_en3", None]]}


def test_check_shows_the_split(model):
    def plan(*flags):
        return json.loads(task("check", model.folder, "--json", "--ranks", *flags).stdout)

    tensor, pipeline = plan(2), plan(3)
    assert (tensor["split"], pipeline["split"]) == ("tensor", "pipeline") and "2 heads" in pipeline[
        "obstacle"
    ]
    # Three layers of 128 float32 values, each with a sum and with keys and values.
    one = tensor["ranks"][0]
    assert (one["sums"], one["sent_bytes_for_a_token"], one["cache_bytes_for_a_token"]) == (3, 1536, 1536)
    assert sum(it["cache_bytes_for_a_token"] for it in pipeline["ranks"]) == 3072
    assert [it["sent_bytes_for_a_token"] > 0 for it in pipeline["ranks"]] == [True, True, False]
    assert "as a pipeline" in task("check", model.folder, "--ranks", 3).stdout
