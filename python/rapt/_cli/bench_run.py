"""One run of the benchmark, as the command line's arguments describe it."""

import argparse
import dataclasses

import torch

import rapt
from rapt._cli import info, terminal
from rapt._core.parsing import parse_list
from rapt.bench import ceilings, report, sweep
from rapt.bench.footprint import require_room
from rapt.bench.measure import PEERS, UNQUANTIZED, first_line, measure
from rapt.bench.results import Ceilings, Entry, Record, Result, select
from rapt.bench.rows import CLIFF_ROWS, CPU_ROWS, GPU_ROWS, Row
from rapt.bench.shapes import parse_shape
from rapt.bench.torch_peers import compile_cudnn_kernels

MOST_SWEPT = 100_000


def choose_rows(arguments: argparse.Namespace, shapes: list[Row]) -> list[Row]:
    standard = GPU_ROWS if arguments.device == "cuda" else CPU_ROWS
    rows = [] if arguments.rows or arguments.shape or arguments.sweep else list(standard)
    if arguments.rows:
        by_name = {row.name: row for row in (*standard, *CLIFF_ROWS)}
        rows += select(by_name, arguments.rows, f"on {arguments.device}")
    rows += shapes
    if arguments.sweep > MOST_SWEPT:
        raise ValueError(f"--sweep is {arguments.sweep}; it needs at most {MOST_SWEPT} shapes")
    if arguments.family and not arguments.sweep:
        raise ValueError("--family needs --sweep")
    family = arguments.family or "general"
    rows += sweep.sample_rows(arguments.device, arguments.sweep, arguments.seed, family)
    known = list(rapt.kernels())
    repacked = [f"repack+{name}" for name in known if not name.startswith("cpu_")]
    if arguments.kernel and arguments.kernel not in known + repacked:
        raise ValueError(f"--kernel is {arguments.kernel!r}; it needs one of {', '.join(known)}")
    forced = {"kernel": arguments.kernel} if arguments.kernel else {}
    return [dataclasses.replace(row, options=row.options | forced) for row in rows]


def choose_peers(arguments: argparse.Namespace) -> list[str]:
    known = list(PEERS[arguments.device])
    if arguments.peers is None and arguments.family == "8-bit":
        return [UNQUANTIZED]
    if arguments.peers is None:
        return [] if arguments.quick else known
    groups: dict[str, list[str]] = {"all": known, "none": []}
    words = parse_list(arguments.peers)
    names = list(dict.fromkeys(name for word in words for name in groups.get(word, [word])))
    known.append(UNQUANTIZED)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no peer {unknown[0]} on {arguments.device}; there are {known}")
    return names


def describe_machine(device: str) -> str:
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    else:
        instructions = torch.backends.cpu.get_cpu_capability()
        hardware = f"{info.describe_cpu(torch.get_num_threads())}, {instructions}"
    return f"{hardware}, PyTorch {torch.__version__}"


class Run:
    def __init__(self, arguments: argparse.Namespace) -> None:
        """Raises ValueError for arguments that cannot be served."""
        has_gpu = torch.cuda.is_available()
        self.device = arguments.device = arguments.device or ("cuda" if has_gpu else "cpu")
        shapes = [parse_shape(" ".join(words)) for words in arguments.shape]
        self.rows, self.peers = choose_rows(arguments, shapes), choose_peers(arguments)
        if self.device == "cuda" and not has_gpu:
            raise ValueError("PyTorch finds no CUDA device")
        for row in shapes:
            require_room(row, self.device)
        self.quick, self.sweep = arguments.quick, bool(arguments.sweep)
        self.rounds = 5 if self.quick else 11

    def measure(self) -> Record:
        """Prints each result as it comes."""
        machine = describe_machine(self.device)
        print(machine, flush=True)
        if "cudnn" in self.peers:
            compile_cudnn_kernels(self.rows)
        record = Record(machine, None if self.quick else self.measure_ceilings(), [])
        for row in terminal.progress(self.rows, lambda row: row.name):
            record.rows.append(self.measure_row(row, record.ceilings))
            print(report.describe(record.rows[-1], self.device), flush=True)
        if self.sweep:
            print(sweep.summarise(record.rows, self.device))
        return record

    def measure_ceilings(self) -> Ceilings | None:
        on_gpu = self.device == "cuda"
        try:
            best = ceilings.measure_gpu(self.rounds) if on_gpu else ceilings.measure_cpu()
        except Exception as error:
            print(f"Ceilings not measured: {first_line(error)}", flush=True)
            return None
        print(report.describe_ceilings(best, self.device), flush=True)
        return best

    def measure_row(self, row: Row, best: Ceilings | None) -> Result:
        def race(rounds: int) -> Result:
            return measure(row, self.device, self.peers, rounds, best, self.sweep)

        try:
            result = sweep.measure_shape(race, self.device) if self.sweep else race(self.rounds)
            if self.device == "cuda":
                torch.cuda.empty_cache()
        except Exception as error:
            return Result(row.name, {"rapt": Entry(False, failure=first_line(error))})
        return result
