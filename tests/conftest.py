import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import pytest

pytest.register_assert_rewrite("harness")


def pytest_addoption(parser):
    parser.addoption(
        "--full", action="store_true", help="also run the slow tier: real models and fresh installs"
    )
    parser.addoption("--seeds", type=int, help="cases for each property (default 25, or 400 with --full)")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        items[:] = [item for item in items if "full" not in item.keywords]


@pytest.fixture
def seeds(request):
    return range(request.config.getoption("--seeds") or (400 if request.config.getoption("--full") else 25))
