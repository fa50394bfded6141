"""Gives each kernel a process of its own, so that a crash or a hang is laid at its door alone."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import rapt
from rapt import _native

# A driver may first have to compile every kernel for a GPU that is newer than the build.
MOST_SECONDS = 600
MOST_TRIAL_SECONDS = 240

# The kernels that run only when they are asked for, and the chips that each is meant for.
OPT_IN_KERNELS = {"sm100_prefill": "sm_10", "sm120_prefill": "sm_12"}


@dataclass
class Timing:
    case: str
    microseconds: float
    default_microseconds: float
    default_kernel: str


@dataclass
class Report:
    device: str
    kernel: str
    is_trial: bool = False
    passed: int = 0
    declined: int = 0
    worst_share: float = 0.0  # of its bound, among the cases that passed
    first_refusal: str = ""
    faults: list[str] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)


def checked_kernels() -> list[str]:
    """This machine's kernels, and repacking before the first of its GPU prefills."""
    names = list(rapt.kernels())
    prefills = [name for name in ("sm90_prefill", "sm80_prefill") if name in names]
    return names + [f"repack+{name}" for name in prefills[:1]]


def is_opt_in_on(kernel: str, architecture: str) -> bool:
    return OPT_IN_KERNELS.get(kernel) == architecture[:-1]


def run_check(device: str, kernel: str, is_trial: bool) -> tuple[bytes, str | None]:
    """What the check printed, and why it ended early if it did."""
    program, seconds = ("trial", MOST_TRIAL_SECONDS) if is_trial else ("check", MOST_SECONDS)
    command = [sys.executable, "-P", "-m", f"rapt._selftest.{program}", device, kernel]
    paths = [str(Path(_native.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    # The reference's BLAS threads would spin against rapt's own.
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command, env=os.environ | settings, capture_output=True, timeout=seconds
        )
    except subprocess.TimeoutExpired as late:
        return late.stdout or b"", f"it had not ended after {seconds} s"
    if done.returncode < 0:
        return done.stdout, f"it crashed: {signal.strsignal(-done.returncode)}"
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return done.stdout, f"it stopped: {last_words}" if done.returncode else None


def run_isolated(device: str, kernel: str, is_trial: bool) -> Report:
    printed, early_end = run_check(device, kernel, is_trial)
    report, case = Report(device, kernel, is_trial), "before the first case"
    # Libraries may log to the same stream.
    for event in (json.loads(line) for line in printed.splitlines() if line.startswith(b'{"')):
        case = event.get("case", case)
        if "times" in event:
            own, default = event["times"]
            report.timings.append(Timing(case, own, default, event["default"]))
        if "share" in event:
            report.passed += 1
            report.worst_share = max(report.worst_share, event["share"])
        elif "refusal" in event:
            report.declined += 1
            report.first_refusal = report.first_refusal or event["refusal"]
        elif "fault" in event:
            report.faults.append(f"{case}: {event['fault']}")
    if early_end:
        report.faults.insert(0, f"{case}: {early_end}")
    return report
