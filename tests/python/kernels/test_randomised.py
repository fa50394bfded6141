"""Seeded random cases across every option and format, on every kernel, against float64."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness.kernels import KERNELS, SM100, SM120, kernel_params
from harness.randomised import DEFAULT, check_random_case

import rapt

SEEDS = range(int(os.environ.get("RAPT_TEST_SEEDS", "250")))


@pytest.mark.parametrize("kernel", kernel_params([*KERNELS, SM100, SM120]))
@pytest.mark.parametrize("seed", SEEDS)
def test_forced(kernel, seed):
    assert check_random_case(kernel.device, kernel.name, seed)[0] == kernel


@pytest.mark.parametrize("seed", SEEDS)
def test_default_dispatch(device, seed):
    assert check_random_case(device, DEFAULT, seed)[0].device == device


def test_the_long_mode_counts_what_each_kernel_took():
    script = Path(__file__).parents[1] / "long_crosses.py"
    command = [sys.executable, script, "--count", "60", "--first", "1000", "--workers", "1"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "60 of 60 passed" in done.stdout
    assert all(name in done.stdout for name in rapt.kernels() if name.startswith("cpu_"))


def test_a_failure_ends_in_the_command_that_reproduces_it(monkeypatch):
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda *x, **y: attention(*x, **y | {"scale": 9.0}))
    with pytest.raises(pytest.fail.Exception) as failure:
        for seed in range(20):
            check_random_case("cpu", DEFAULT, seed, "light")
    (line,) = str(failure.value).splitlines()
    assert line.endswith(f"--device cpu --kernel default --size light --first {seed} --count 1")
