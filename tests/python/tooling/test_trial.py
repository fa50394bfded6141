"""`rapt selftest`'s trial of a kernel against the default."""

import re

import pytest
from harness.command_line import counts_of, run_rapt
from harness.kernels import kernel_named, marks_of

from rapt._selftest import cases, runner

TRIED, OTHER = "cpu_portable_decode", "cpu_portable_prefill"
SETTING = f"export RAPT_PREFER={TRIED}"
# One usual case and two long ones, in the second of which the kernel may go wrong.
PRELUDE = f"""
import itertools, os, time, rapt
from rapt._cli import selftest
from rapt._selftest import cases, runner
first_case, attention, calls = next(cases.all_cases()), rapt.attention, itertools.count()
cases.all_cases = lambda: [first_case]
cases.trial_cases = lambda on_gpu: {{{{
    "one": cases.Case(((9, 40),)), "two": cases.Case(((9, 40),), sinks=True)
}}}}
selftest.is_opt_in = lambda device, kernel: kernel == "{TRIED}"
def broken(**arguments):
    out, lse = attention(**arguments)
    if arguments.get("kernel") == "{TRIED}" and arguments["sinks"] is not None:
        {{}}
    return out, lse
rapt.attention = broken
"""


def run_trial(fault, more=""):
    done = run_rapt("selftest", "--kernel", TRIED, OTHER, prelude=PRELUDE.format(fault) + more)
    assert counts_of(OTHER, done.stdout) == ("ok", 1, 0, 0), done.stdout + done.stderr
    assert done.stdout.index(OTHER) < done.stdout.index(TRIED), "an opt-in kernel runs last"
    return done


def test_a_right_kernel_is_timed_and_its_setting_printed(monkeypatch):
    monkeypatch.setenv("RAPT_PREFER", "cpu_portable_decode")
    done = run_trial("pass")
    assert done.returncode == 0 and SETTING in done.stdout
    assert counts_of(TRIED, done.stdout) == ("ok", 3, 0, 0)
    rows = re.findall(r"^(\w+) +(cpu_\w+) +\d+ +\d+ +[\d.]+x$", done.stdout, re.MULTILINE)
    assert [name for name, _ in rows] == ["one", "two"]
    assert TRIED not in dict(rows).values(), "the default is what runs without RAPT_PREFER"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("out[0, 8, 3] += 0.5", "two: the error of"),
        ("lse[0, 0, 0] += 1e-5 * next(calls)", "two: the same call gave other bits"),
        ("os.abort()", "two: it crashed"),
        ("raise RuntimeError('an illegal address')", "two: it stopped: RuntimeError: an illegal"),
    ],
)
def test_a_kernel_that_fails_a_long_call_gets_no_setting(fault, message):
    done = run_trial(fault)
    assert done.returncode == 1 and message in done.stdout
    assert "It FAILED" in done.stdout and SETTING not in done.stdout


def test_a_kernel_that_hangs_is_ended():
    done = run_trial("time.sleep(1000)", "runner.MOST_TRIAL_SECONDS = 3")
    assert done.returncode == 1 and "it had not ended after 3 s" in done.stdout
    assert SETTING not in done.stdout


@pytest.mark.parametrize(
    ("kernel", "chips"),
    [("sm100_prefill", [100, 103]), ("sm120_prefill", [120, 121]), ("sm80_prefill", [])],
)
def test_an_opt_in_kernel_is_tried_on_its_own_chips(kernel, chips):
    every_chip = [80, 89, 90, 100, 103, 110, 120, 121]
    assert [chip for chip in every_chip if runner.is_opt_in_on(kernel, f"sm_{chip}")] == chips


@pytest.mark.parametrize(
    "kernel", [OTHER, pytest.param("sm80_prefill", marks=marks_of(kernel_named("sm80_prefill")))]
)
def test_any_kernel_can_be_given_the_real_trial(kernel):
    prelude = "from rapt._selftest import cases\ncases.all_cases = list"
    done = run_rapt("selftest", "--trial", "--kernel", kernel, prelude=prelude)
    assert counts_of(kernel, done.stdout) == ("ok", len(cases.trial_cases(False)), 0, 0)
    assert f"export RAPT_PREFER={kernel}" in done.stdout
