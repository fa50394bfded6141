"""Seeded random crosses of every option, on every kernel, against float64."""

import os

import pytest
from harness.cases import draw_case
from harness.checks import attend, check, reported_in_one_line
from harness.inputs import build
from harness.kernels import KERNELS, kernel_named, on_kernels
from harness.memory import same_bits

import rapt

SEEDS = range(int(os.environ.get("RAPT_TEST_SEEDS", "150")))


@on_kernels()
@pytest.mark.parametrize("seed", SEEDS)
def test_forced(kernel, seed):
    case = draw_case(kernel, seed)
    with reported_in_one_line(case):
        check(kernel, **build(case, kernel.device), out_style=case.out_style)


@pytest.mark.parametrize("seed", SEEDS)
def test_default_dispatch(device, seed):
    kernels = [kernel for kernel in KERNELS if kernel.device == device]
    case = draw_case(kernels[seed % len(kernels)], -1 - seed)
    with reported_in_one_line(case):
        arguments = build(case, device)
        chosen = kernel_named(rapt.explain(**arguments).kernel)
    with reported_in_one_line(f"{chosen.name} {case}"):
        assert chosen.device == device
        if any(kernel.tensor_cores and kernel.takes(**case.needs) for kernel in kernels):
            assert chosen.tensor_cores, "a tuned kernel takes this"
        out, _ = check(None, **arguments, out_style=case.out_style)
        forced, _ = attend(chosen, **arguments, out_style=case.out_style)
        assert same_bits(out, forced), "the kernel that explain names gives other bits"
