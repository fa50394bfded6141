"""What the tests of the cuDNN kernel share."""

import contextlib

import pytest

import rapt


def needs_cudnn():
    if "cudnn" not in rapt.kernels():
        pytest.skip("no cudnn kernel; test_canary fails if there should be one")


@contextlib.contextmanager
def building(plans):
    before = rapt.cudnn_plans_built()
    yield
    assert rapt.cudnn_plans_built() - before == plans
