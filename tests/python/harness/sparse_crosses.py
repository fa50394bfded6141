"""Runs each generated latent or sparse problem on every kernel of a device that serves it."""

import collections

import pytest

import rapt
from harness.checks import reported_in_one_line
from harness.kernels import KERNELS
from harness.randomised import Trial, cpu_threads, kernels_for, reproducer
from harness.sparse_draws import draw_sparse_case

SEEDS_PER_TEST = 50
FIRST_SEEDS = range(0, 500, SEEDS_PER_TEST)


def check_on_each_kernel(case, device, home=None):
    """Holds each kernel that takes the case to float64, and gives those kernels."""
    with reported_in_one_line(case):
        trial = Trial(case, device, home)
        kernels = [each for each in KERNELS if each.device == device and trial.suits(each)]
        assert kernels, "no kernel takes this"
    for kernel in kernels:
        with reported_in_one_line(f"{kernel.name}: {case}"), cpu_threads(case.threads or 2):
            assert trial.check(kernel) == kernel
    return kernels


def check_crosses(family, device, first_seed):
    """The kernels take turns to have a case drawn for them, and must take most of their own."""
    targets = [each for each in kernels_for(device, family) if each.name in rapt.kernels()]
    drawn, taken, failures = collections.Counter(), collections.Counter(), []
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        target = targets[seed % len(targets)]
        try:
            case = draw_sparse_case(family, target, seed)
            taken[target.name] += target in check_on_each_kernel(case, device, "cpu")
            drawn[target.name] += 1
        except pytest.fail.Exception as failure:
            failures.append(
                f"{failure} || {reproducer(device, target.name, seed, 'light', family)}"
            )
    if failures:
        pytest.fail(f"{len(failures)} cases failed:\n" + "\n".join(failures[:8]), pytrace=False)
    for name, count in drawn.items():
        least = count if name.startswith(("cpu_", "cuda_")) else count / 2
        assert taken[name] >= least, f"{name} took {taken[name]} of its {count} cases"
