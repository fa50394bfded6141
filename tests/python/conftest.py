"""Runs tests on each device, and decides what happens to GPU tests where there is no GPU."""

import faulthandler
import functools
import os
import sys

import pytest
import torch

import rapt

GPU_HANG_SECONDS = 60

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reports its use unless told not to


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests at scale")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs at scale, and only with --slow")
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    # PyTorch's threads spin at barriers, which on a busy machine is many times slower than one.
    torch.set_num_threads(1)


@functools.cache
def why_no_gpu():
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA device"
    if all(name.startswith("cpu_") for name in rapt.kernels()):
        return "this build of rapt has no kernel for this GPU"
    return None


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("it runs only with --slow")
    if item.get_closest_marker("gpu") and (reason := why_no_gpu()):
        if os.environ.get("RAPT_REQUIRE_GPU") == "1":
            pytest.fail(f"RAPT_REQUIRE_GPU=1, but {reason}", pytrace=False)
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Skips a test of each kernel from where it gives an argument that this one lacks."""
    given = item.callspec.params if hasattr(item, "callspec") else {}
    kernel = given.get("kernel") or getattr(given.get("route"), "kernel", None)
    try:
        return (yield)
    except (NotImplementedError, pytest.fail.Exception) as error:
        for name in getattr(kernel, "lacks", ()):
            if f"{kernel.name} cannot serve this call: it does not serve {name}" in str(error):
                pytest.skip(f"{kernel.name} does not serve {name}")
        raise


@pytest.fixture(autouse=True)
def contain_gpu_faults(request):
    """Ends a process whose GPU hangs or is lost; pytest-xdist then starts a fresh worker."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)
        pytest.exit("an earlier test lost the CUDA context", returncode=1)
    faulthandler.dump_traceback_later(GPU_HANG_SECONDS, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


@pytest.fixture(autouse=True)
def use_every_core():
    """Otherwise rapt would follow the one thread that PyTorch is given above."""
    rapt.set_num_threads(0)
    rapt.set_num_threads(rapt.num_threads())


@pytest.fixture
def rapt_calls(monkeypatch):
    """The options of every call to `rapt.attention`, which still runs."""
    calls, attention = [], rapt.attention

    def record(q, k, v, **options):
        calls.append(options)
        return attention(q, k, v, **options)

    monkeypatch.setattr(rapt, "attention", record)
    return calls


@pytest.fixture
def rapt_kernels(monkeypatch):
    """The kernel of every call to `rapt.attention`, which still runs."""
    kernels, attention = [], rapt.attention

    def record(q, k, v, **options):
        kernels.append(rapt.explain(q, k, v, **options).kernel)
        return attention(q, k, v, **options)

    monkeypatch.setattr(rapt, "attention", record)
    return kernels
