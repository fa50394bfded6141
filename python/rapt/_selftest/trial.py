"""Tries one kernel against the default. As a program, it prints JSON before and after each case.

A trial adds long calls to the usual cases, since faults of scheduling show only after many waves.
"""

import functools
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import rapt
from rapt._core import nvidia
from rapt._selftest import cases, check
from rapt._selftest.inputs import Inputs

TURNS = 5
CALLS_IN_TURN = 10


class RecyclingGpu(nvidia.Gpu):
    """Keeps freed memory, since the driver takes longer over a workspace than a call does."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._sizes: dict[int, int] = {}  # by address
        self._spare: list[int] = []

    def allocate(self, size: int) -> int:
        for address in self._spare:
            if self._sizes[address] == size:
                self._spare.remove(address)
                return address
        address = super().allocate(size)
        self._sizes[address] = size
        return address

    def free(self, address: int) -> None:
        self._spare.append(address)


def microseconds_of(calls: list[Callable[[], Any]], gpu: nvidia.Gpu | None) -> list[float]:
    """They take turns, so that a change of clock speed falls on each alike."""

    def turn(call: Callable[[], Any]) -> float:
        started = time.perf_counter()
        for _ in range(CALLS_IN_TURN if gpu else 1):
            call()
        if gpu:
            gpu.wait()
        return (time.perf_counter() - started) * 1e6 / (CALLS_IN_TURN if gpu else 1)

    _warm_up, *turns = ([turn(call) for call in calls] for _ in range(TURNS + 1))
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def try_case(case: cases.Case, kernel: str, gpu: nvidia.Gpu | None) -> dict[str, Any]:
    """What `check.check` gives. A case that passes also has the "times" of it and the "default"."""
    inputs = Inputs(case)
    arguments = check.placed(inputs, gpu)
    forced = functools.partial(rapt.attention, **arguments, kernel=kernel)
    try:
        first = [array.copy() for array in check.fetched(forced())]
    except NotImplementedError as reason:
        return {"refusal": str(reason)}

    # float64 on the host would take minutes. The usual cases hold these kernels to it.
    wide = np.empty(arguments["out"].shape, np.float32)
    widened: dict[str, Any] = {
        "out": check.to_gpu(wide, gpu) if gpu else wide,
        "out_dtype": "float32",
    }
    general = "cuda_general" if gpu else "cpu_portable_prefill"
    exact = rapt.attention(**arguments | widened, kernel=general)
    expected = inputs.sequences_of(*check.fetched(exact))
    verdict = check.judge(case, inputs.sequences_of(*first), expected)
    if "fault" in verdict:
        return verdict
    times = microseconds_of([forced, functools.partial(rapt.attention, **arguments)], gpu)
    if any(a.tobytes() != b.tobytes() for a, b in zip(first, check.fetched(forced()), strict=True)):
        return {"fault": "the same call gave other bits the next time"}
    return verdict | {"times": times, "default": rapt.explain(**arguments).kernel}


def main(device: str, kernel: str) -> None:
    os.environ.pop("RAPT_PREFER", None)  # or the kernel might be its own default
    check.main(device, kernel)
    gpu = None if device == "cpu" else RecyclingGpu(int(device.removeprefix("cuda:")))
    if gpu:
        check.load_cudnn_if_present()
    for name, case in cases.trial_cases(on_gpu=bool(gpu)).items():
        check.report(name, functools.partial(try_case, case, kernel, gpu))


if __name__ == "__main__":
    main(*sys.argv[1:])
