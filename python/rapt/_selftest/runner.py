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


@dataclass
class Report:
    device: str
    kernel: str
    passed: int = 0
    declined: int = 0
    worst_share: float = 0.0  # of its bound, among the cases that passed
    first_refusal: str = ""
    faults: list[str] = field(default_factory=list)


def checked_kernels() -> list[str]:
    """This machine's kernels, and repacking before the first of its GPU prefills."""
    names = list(rapt.kernels())
    prefills = [name for name in ("sm90_prefill", "sm80_prefill") if name in names]
    return names + [f"repack+{name}" for name in prefills[:1]]


def run_check(device: str, kernel: str) -> tuple[bytes, str | None]:
    """What the check printed, and why it ended early if it did."""
    command = [sys.executable, "-P", "-m", "rapt._selftest.check", device, kernel]
    paths = [str(Path(_native.__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    # The reference's BLAS threads would spin against rapt's own.
    settings = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OPENBLAS_NUM_THREADS": "1"}
    try:
        done = subprocess.run(
            command, env=os.environ | settings, capture_output=True, timeout=MOST_SECONDS
        )
    except subprocess.TimeoutExpired as late:
        return late.stdout or b"", f"it had not ended after {MOST_SECONDS} s"
    if done.returncode < 0:
        return done.stdout, f"it crashed: {signal.strsignal(-done.returncode)}"
    last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return done.stdout, f"it stopped: {last_words}" if done.returncode else None


def run_isolated(device: str, kernel: str) -> Report:
    printed, early_end = run_check(device, kernel)
    report, case = Report(device, kernel), "before the first case"
    # Libraries may log to the same stream.
    for event in (json.loads(line) for line in printed.splitlines() if line.startswith(b'{"')):
        case = event.get("case", case)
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
