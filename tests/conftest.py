import collections
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest

pytest.register_assert_rewrite("harness")


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="also run the slow tier: real models and fresh installs"
    )
    parser.addoption(
        "--host-kernels", action="store_true", help="run kernel text on the host; needs a debug build"
    )
    parser.addoption("--seeds", type=int, help="cases for each property (default 25, or 400 with --full)")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    config.addinivalue_line("markers", "host_kernels: runs only with --host-kernels")


def pytest_collection_modifyitems(config, items):
    for marker in ("full", "host_kernels"):
        if not config.getoption(marker):
            items[:] = [item for item in items if marker not in item.keywords]


def pytest_terminal_summary(terminalreporter):
    """Sums what the generated tests counted."""
    totals = collections.Counter()
    for report in terminalreporter.stats.get("passed", []):
        totals.update(dict(report.user_properties))
    for what, count in totals.items():
        terminalreporter.write_line(f"{count:,} {what}")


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
