import collections
import contextlib
import ctypes
import os
import signal

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import ort_mlx
import pytest
from ort_mlx.cli import report

pytest.register_assert_rewrite("harness")


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="also run the slow tier: real models and fresh installs"
    )
    parser.addoption(
        "--host-kernels", action="store_true", help="run kernel text on the host; needs a debug build"
    )
    parser.addoption(
        "--in-place", action="store_true", help="read inputs in place, as Metal does; needs a debug build"
    )
    parser.addoption("--seeds", type=int, help="cases for each property (default 25, or 400 with --full)")


def pytest_configure(config):
    # A background job ignores Ctrl-C, and so would the commands that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line("markers", "host_kernels: runs only with --host-kernels")
    config.addinivalue_line("markers", "in_place: runs only with --in-place")
    if config.getoption("in_place"):
        ctypes.CDLL(ort_mlx.get_library_path()).ort_mlx_lend_inputs()


def pytest_collection_modifyitems(config, items):
    for marker in ("full", "host_kernels", "in_place"):
        if not config.getoption(marker):
            items[:] = [item for item in items if not item.get_closest_marker(marker)]


def pytest_terminal_summary(terminalreporter):
    """Sums what the generated tests counted."""
    totals = collections.Counter()
    for result in terminalreporter.stats.get("passed", []):
        totals.update(dict(result.user_properties))
    for what, count in totals.items():
        terminalreporter.write_line(f"{count:,} {what}")


@pytest.fixture(autouse=True)
def same_draws():
    """A test's data must not depend on the tests that ran before it."""
    from harness import restart_draws  # Only now are its assertions rewritten.

    restart_draws()


@pytest.fixture(scope="session")
def installed_runner(request, tmp_path_factory):
    if request.config.getoption("host_kernels"):
        from kernel_checks import Runner

        return Runner(tmp_path_factory.mktemp("kernels"))
    return None


@pytest.fixture
def host_runner(installed_runner):
    if installed_runner:
        installed_runner.findings, installed_runner.launches, installed_runner.mutation = [], [], None
    return installed_runner


@pytest.fixture
def seeds(request):
    return range(request.config.getoption("--seeds") or (400 if request.config.getoption("--full") else 25))


@pytest.fixture
def graphs():
    """Gives the event of each graph that this thread has made, and not just replayed, since its last call."""
    with contextlib.ExitStack() as stack:
        events = stack.enter_context(report.collecting())

        def take():
            nonlocal events
            stack.close()
            made, events = report.of_kind(events, "graph"), stack.enter_context(report.collecting())
            return made

        yield take


@pytest.fixture
def run(host_runner, capfd, graphs):
    """Runs a model, and asserts that our kernels did the work wherever they can."""
    from harness import on_mlx

    sessions, launches_kernels = {}, host_runner is not None or ort_mlx.get_device() != "cpu"

    def run(model, feed, launches):
        if id(model) not in sessions:
            sessions[id(model)] = model, on_mlx(model, 2, compile="never" if host_runner else "always")
        capfd.readouterr()
        graphs()
        results, log = sessions[id(model)][1].run(None, feed), capfd.readouterr().err
        assert not host_runner or not host_runner.findings, host_runner.findings[0]
        assert "first-use check" not in log
        assert {it["launches"] for it in graphs()} <= {launches * launches_kernels}
        return results

    return run
