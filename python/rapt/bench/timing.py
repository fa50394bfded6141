"""Turns calls into timers, and races timers against each other. All times are seconds a call."""

import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from rapt._torch.private import spin_gpu

Call = Callable[[], Any]
Timer = Callable[[], float]

# The rest lets a GPU's clocks recover, and the last contender's CPU threads stop spinning.
REST_SECONDS = {"cuda": 0.01, "cpu": 0.1}
BRIEF_REST_SECONDS = {"cuda": 0.002, "cpu": 0.1}
HOPELESS = 2  # times the fastest contender's time
LEAST_GRAPH_CALLS = 4
MATMUL_WEIGHTS = (32, 2048, 2048)  # in rotation, so that they are cold with or without the call
MATMUL_ROWS = 16
GRAPH_SECONDS = 1e-3
CPU_TURN_SECONDS = 0.03
CPU_STATISTICS = Path("/proc/stat")
STOLEN_FIELD = 7
MOST_STOLEN_SHARE = 0.05
PATIENCE_FOR_EACH_ROUND = 0.1
HOST_CALLS = 200


def rotation(calls: Sequence[Call], least: float) -> list[Call]:
    """Whole passes over the input sets, making at least `least` calls."""
    return list(calls) * max(1, -int(-least // len(calls)))


@cache
def capture_stream() -> torch.cuda.Stream:
    """Always the same, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream()


def replay_timer(turn: Sequence[Call]) -> Timer:
    graph, stream = torch.cuda.CUDAGraph(), capture_stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        turn[0]()
        stream.synchronize()
        graph.capture_begin()
        try:
            # The graph has the addresses of what the calls hold and return, so both must last.
            results = [(call, call()) for call in turn]
        finally:
            graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def timer() -> float:
        # Keeps the GPU busy while the host submits the graph.
        spin_gpu(400_000)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / len(results)

    return timer


def graph_timer(calls: Sequence[Call], rough_seconds: float) -> Timer:
    """Short calls get a longer graph, so that the graph's own launch does not count."""
    least = max(LEAST_GRAPH_CALLS, min(GRAPH_SECONDS / rough_seconds, HOST_CALLS))
    return replay_timer(rotation(calls, least))


@cache
def matmuls() -> list[Call]:
    weights = torch.randn(MATMUL_WEIGHTS, dtype=torch.bfloat16, device="cuda")
    rows, out = weights.new_ones(2, MATMUL_ROWS, weights.shape[-1])
    return [partial(torch.mm, rows, each.T, out=out) for each in weights]


@cache
def matmul_timer(count: int) -> Timer:
    return replay_timer(rotation(matmuls(), count)[:count])


def after_matmul_timer(calls: Sequence[Call], _rough_seconds: float = 0) -> Timer:
    """What a call adds to the matmul before it, as in a model, where no call follows another."""

    def layer(matmul: Call, call: Call) -> Any:
        matmul()
        return call()

    turn = rotation(calls, len(matmuls()))
    pairs = zip(rotation(matmuls(), len(turn)), turn, strict=False)
    both, alone = replay_timer([partial(layer, *pair) for pair in pairs]), matmul_timer(len(turn))
    return lambda: both() - alone()


def wall_timer(turn: Sequence[Call]) -> Timer:
    def timer() -> float:
        start = time.perf_counter()
        for call in turn:
            call()
        return (time.perf_counter() - start) / len(turn)

    return timer


def stolen_seconds() -> dict[str, float]:
    """How long a virtual machine's host has kept each CPU waiting, where the system says."""
    lines = CPU_STATISTICS.read_text().splitlines() if os.access(CPU_STATISTICS, os.R_OK) else []
    return {
        name: int(ticks[STOLEN_FIELD]) / os.sysconf("SC_CLK_TCK")
        for name, *ticks in map(str.split, lines)
        if re.fullmatch(r"cpu\d+", name)
    }


def cpu_turn(calls: Sequence[Call]) -> tuple[float, float]:
    """The largest share of the turn that the host stole from a CPU, and the seconds a call."""
    before, start, made = stolen_seconds(), time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < CPU_TURN_SECONDS or not made:
        for call in calls:
            call()
        made += len(calls)
    stolen = [total - before.get(cpu, total) for cpu, total in stolen_seconds().items()]
    return max(stolen, default=0) / seconds, seconds / made


def cpu_timer(calls: Sequence[Call], rounds: int = 1) -> Timer:
    """A turn that the host disturbed is taken again. The least disturbed counts, however slow.

    A race of many rounds has to tell close times apart, so it waits longer for a quiet turn.
    """

    def timer() -> float:
        deadline = time.perf_counter() + rounds * PATIENCE_FOR_EACH_ROUND
        turns = [cpu_turn(calls)]
        while turns[-1][0] > MOST_STOLEN_SHARE and time.perf_counter() < deadline:
            time.sleep(REST_SECONDS["cpu"])
            turns.append(cpu_turn(calls))
        return min(turns, key=lambda turn: turn[0])[1]

    return timer


def host_timer(calls: Sequence[Call]) -> Timer:
    """Times submitting GPU work; the race's rest lets the queue drain."""
    return wall_timer(rotation(calls[:1], HOST_CALLS))


def race(
    timers: dict[str, Timer], device: str, rounds: int, brief: bool = False
) -> dict[str, float]:
    """The median of each timer, taken in turn after one round of warm-up.

    A brief race rests less, and takes no third turn of a contender that is hopelessly behind.
    """
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for index in range(rounds + 1):
        for name, timer in timers.items():
            if device == "cuda":
                torch.cuda.synchronize()
            time.sleep((BRIEF_REST_SECONDS if brief else REST_SECONDS)[device])
            samples[name].append(timer())
        if brief and index == 1 and timers:
            bar = HOPELESS * min(max(times) for times in samples.values())
            timers = {name: timer for name, timer in timers.items() if min(samples[name]) < bar}
    return {name: statistics.median(times[1:]) for name, times in samples.items()}
