"""Checks many generated problems against float64. A failure prints the command that repeats it."""

import argparse
import collections
import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import sys
import time

import pytest
import torch
from harness import prefix_draws
from harness.kernels import CUDNN, kernel_named
from harness.randomised import (
    DEFAULT,
    FORMATS,
    PLAIN,
    check_random_case,
    draw_random_case,
    kernels_for,
    reproducer,
)
from harness.sparse_draws import FAMILIES

import rapt

HANG_SECONDS = 120
CUDNN_ONE_IN = 101  # each of its shapes costs a compilation
FAILED, DECLINED = "failed", "declined"


def kernels_of(device, family):
    kernels = [each for each in map(kernel_named, rapt.kernels()) if each.device == device]
    return [each.name for each in kernels if family == PLAIN or each in kernels_for(device, family)]


def drawn_for(seed, options):
    return options.device, kernel_of(seed, options), seed, options.size, options.family


def kernel_of(seed, options):
    if options.kernel:
        return options.kernel
    if CUDNN.name in options.kernels and seed % CUDNN_ONE_IN == 0:
        return CUDNN.name
    choices = [*(name for name in options.kernels if name != CUDNN.name), DEFAULT]
    return choices[seed % len(choices)]


def outcome_of(seed, options):
    """What became of a case, and whether it had 8-bit inputs."""
    try:
        result = check_random_case(*drawn_for(seed, options))
    except pytest.fail.Exception as failure:
        print(f"FAILED {failure}", flush=True)
        return FAILED, False
    return (DECLINED, False) if result is None else (result[0].name, any(result[1].forms))


def work(options, parent):
    """Answers each seed with its outcome. A hang ends the process."""
    torch.set_num_threads(1)
    while (seed := parent.recv()) is not None:
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        outcome = outcome_of(seed, options)
        if outcome[0] == FAILED and options.device == "cuda":
            torch.cuda.synchronize()  # raises if the context is lost
        parent.send(outcome)


def outcomes(options):
    """Hands the seeds to worker processes, and replaces a worker that dies."""
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["torch", "pytest"])
    deadline = time.monotonic() + options.seconds
    seeds = iter(range(options.first, options.first + options.count))
    busy = {}

    def employ(worker=None):
        seed = next(seeds, None) if time.monotonic() < deadline else None
        if worker is None and seed is not None:
            worker, its_end = processes.Pipe()
            processes.Process(target=work, args=(options, its_end)).start()
            its_end.close()
        if worker is not None:
            worker.send(seed)
        if seed is not None:
            busy[worker] = seed

    for _ in range(options.workers):
        employ()
    while busy:
        for worker in multiprocessing.connection.wait(list(busy)):
            seed = busy.pop(worker)
            try:
                yield worker.recv()
            except (EOFError, ConnectionError):
                drawn = drawn_for(seed, options)
                case = draw_random_case(*drawn)[1]
                print(f"FAILED the process died || {case} || {reproducer(*drawn)}", flush=True)
                yield FAILED, False
                worker = None
            employ(worker)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--count", type=int, default=5000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--kernel", help=f"one kernel, or {DEFAULT}; otherwise they take turns")
    parser.add_argument("--size", choices=["light", "full"], default="light")
    parser.add_argument(
        "--family", choices=[PLAIN, FORMATS, *FAMILIES, prefix_draws.FAMILY], default=PLAIN
    )
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no case later")
    options = parser.parse_args()
    options.kernels = kernels_of(options.device, options.family)
    if not options.kernels:
        parser.error("there is no GPU, or this build of rapt has no kernel for it")
    if options.kernel not in (None, DEFAULT, *options.kernels):
        parser.error(
            f"--kernel is {options.kernel}; it needs {DEFAULT} or one of {options.kernels}"
        )
    return options


def main():
    options, started = parse_options(), time.monotonic()
    counts, narrow = collections.Counter(), collections.Counter()
    for name, eight_bits in outcomes(options):
        counts[name] += 1
        narrow[name] += eight_bits
    ran = [name for name in counts if name not in (FAILED, DECLINED)]
    for name in dict.fromkeys([*options.kernels, *ran]):
        print(f"{name:24} {counts[name]:7} cases, {narrow[name]:6} of them with 8-bit inputs")
    unreached = options.count - counts.total()
    print(
        f"{sum(counts[name] for name in ran)} of {options.count} passed in "
        f"{time.monotonic() - started:.0f} s; {counts[FAILED]} failed, "
        f"{counts[DECLINED]} were declined, and time ran out for {unreached}"
    )
    return 1 if counts[FAILED] or unreached else 0


if __name__ == "__main__":
    sys.exit(main())
