from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption("--wheel", type=Path, help="the wheel that test_wheel.py installs")


@pytest.fixture(scope="session")
def wheel(request):
    path = request.config.getoption("--wheel")
    assert path, "--wheel must name a wheel; `make check-wheel` builds one"
    return path.resolve()
