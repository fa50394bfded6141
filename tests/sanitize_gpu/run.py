"""Runs every family of GPU code under compute-sanitizer's tools, in parallel processes."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from calls import HELPERS

from rapt._selftest.runner import checked_kernels

# The slowest first. racecheck also gets the most processes.
SHARDS = {"racecheck": 2, "memcheck": 1, "initcheck": 1, "synccheck": 1}
FLAGS = {
    "memcheck": ["--padding", "4096"],  # or an access past one tensor could land in the next
    "racecheck": ["--racecheck-num-workers", "2"],  # the other cores have processes of their own
}
# One lane releases a stage for its warp, which racecheck cannot follow. --families still runs it.
LEFT_OUT = {("racecheck", "sm90_latent")}
NO_TOOL = "none"
CALLS = Path(__file__).with_name("calls.py")


def families_of(device):
    on_cpu = device == "cpu"
    names = [name for name in checked_kernels() if name.startswith("cpu_") == on_cpu]
    if not names:
        sys.exit("There is no GPU, or this build of rapt has no kernel for it.")
    return [*(name for name in names if name != "cudnn"), HELPERS]


def sanitizer_command(tool):
    if tool == NO_TOOL:
        return []
    toolkit = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    program = shutil.which("compute-sanitizer") or shutil.which(f"{toolkit}/bin/compute-sanitizer")
    if program is None:
        sys.exit("compute-sanitizer is neither on PATH nor in $CUDA_HOME/bin.")
    return [
        program, "--tool", tool, "--error-exitcode", "1", "--print-limit", "40",
        "--show-backtrace", "device", *FLAGS.get(tool, []),
    ]  # fmt: skip


def run_job(options, job):
    """Whether the job was clean."""
    tool, family, shard, shards = job
    log = options.logs / f"{tool}-{family}-{shard}.log"
    program = [sys.executable, CALLS, options.device, family, str(shard), str(shards)]
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "RAPT_NUM_THREADS": "1"}
    started = time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(
            [*sanitizer_command(tool), *program],
            stdout=file, stderr=subprocess.STDOUT, env=environment, start_new_session=True,
        )  # fmt: skip
        try:
            verdict = "FAILED" if process.wait(options.timeout) else "clean"
        except subprocess.TimeoutExpired:
            verdict = "TIMED OUT"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    lines = log.read_text(errors="replace").splitlines()
    right, declined = lines.count("result: right"), lines.count("result: declined")
    verdict = "RAN NOTHING" if verdict == "clean" and not right else verdict
    summary = next((line.strip("= ") for line in reversed(lines) if "SUMMARY" in line), "")
    print(
        f"{tool:9} {family:20} {verdict:9} {right:2} right, {declined} declined, "
        f"{time.monotonic() - started:3.0f} s  {summary}  {log if verdict != 'clean' else ''}",
        flush=True,
    )
    return verdict == "clean"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tools", nargs="+", choices=[*SHARDS, NO_TOOL], default=list(SHARDS))
    parser.add_argument("--families", nargs="+", help=f"kernels, or {HELPERS}; by default all")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: no tool")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each process")
    parser.add_argument("--logs", type=Path, default=Path("build/sanitize-gpu"))
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)
    families = options.families or families_of(options.device)
    jobs = []
    for tool in [NO_TOOL] if options.device == "cpu" else options.tools:
        shards = SHARDS.get(tool, 1)
        for family in families:
            if (tool, family) in LEFT_OUT and not options.families:
                print(f"{tool:9} {family:20} left out")
            else:
                jobs += [(tool, family, shard, shards) for shard in range(shards)]
    with ThreadPoolExecutor(options.workers) as pool:
        clean = list(pool.map(partial(run_job, options), jobs))
    print(f"{sum(clean)} of {len(clean)} processes were clean")
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
