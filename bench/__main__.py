"""Times rapt beside its peers and the machine's ceilings, checking each result first."""

import argparse
import dataclasses
import json
import platform
import sys
from pathlib import Path

import torch

from bench import ceilings, report, sweep
from bench.measure import PEERS, Entry, Result, first_line, measure
from bench.rows import CPU_ROWS, GPU_ROWS, Row, parse_shape

SHAPE_HELP = """your own shape in place of the rows, such as batch=4,sq=1,skv=8192; may be repeated.
Names: batch, sq, skv, heads, kv_heads, d, dv, dtype, causal, capacity, page_size, num_splits,
batch_invariant, kernel; for 8 bits q and kv (fp8 or mxfp8), element, v_blocks (dv or tokens)"""


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    peers = "; ".join(f"{device}: {', '.join(names)}" for device, names in PEERS.items())
    parser.add_argument("--device", choices=list(PEERS), default=device)
    parser.add_argument("--rows", help="names or their first letters, such as P1,D (default: all)")
    parser.add_argument("--shape", action="append", default=[], help=SHAPE_HELP)
    parser.add_argument("--sweep", type=int, default=0, metavar="N", help="N random shapes")
    parser.add_argument("--seed", type=int, default=0, help="of the random shapes (default: 0)")
    parser.add_argument("--peers", help=f"some of ({peers}), or none (default: all)")
    parser.add_argument("--kernel", help="force one of rapt's kernels")
    parser.add_argument("--quick", action="store_true", help="rapt alone: no ceilings, 5 rounds")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    return parser


def choose_rows(arguments: argparse.Namespace) -> list[Row]:
    standard = GPU_ROWS if arguments.device == "cuda" else CPU_ROWS
    rows = [] if arguments.rows or arguments.shape or arguments.sweep else list(standard)
    for name in arguments.rows.upper().split(",") if arguments.rows else []:
        if not (matches := [row for row in standard if row.name.startswith(name)]):
            known = ", ".join(row.name for row in standard)
            raise ValueError(f"no row {name} on {arguments.device}; there are {known}")
        rows += matches
    rows += [parse_shape(text) for text in arguments.shape]
    if arguments.sweep < 0:
        raise ValueError(f"--sweep is a count of shapes, got {arguments.sweep}")
    rows += sweep.sample_rows(arguments.device, arguments.sweep, arguments.seed)
    forced = {"kernel": arguments.kernel} if arguments.kernel else {}
    return [dataclasses.replace(row, options=row.options | forced) for row in rows]


def choose_peers(arguments: argparse.Namespace) -> list[str]:
    known = list(PEERS[arguments.device])
    if arguments.peers is None:
        return [] if arguments.quick else known
    names = [name for name in arguments.peers.split(",") if name != "none"]
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"no peer {unknown[0]} on {arguments.device}; there are {known}")
    return names


def describe_machine(device: str) -> str:
    if device == "cuda":
        hardware = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    else:
        instructions = torch.backends.cpu.get_cpu_capability()
        hardware = f"{platform.machine()} {instructions}, {torch.get_num_threads()} threads"
    return f"{hardware}, PyTorch {torch.__version__}"


def main() -> int:
    parser = make_parser()
    arguments = parser.parse_args()
    device, rounds = arguments.device, 5 if arguments.quick else 11
    if arguments.sweep:
        rounds = sweep.RANGES[device].rounds
    try:
        rows, peers = choose_rows(arguments), choose_peers(arguments)
    except ValueError as error:
        parser.error(str(error))
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no CUDA device")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"--json: there is no folder {arguments.json.parent}")

    machine = describe_machine(device)
    print(machine, flush=True)
    best = None
    if not arguments.quick:
        try:
            best = ceilings.measure_gpu(rounds) if device == "cuda" else ceilings.measure_cpu()
            print(report.describe_ceilings(best, device), flush=True)
        except Exception as error:
            print(f"Ceilings not measured: {first_line(error)}", flush=True)

    results = []
    for row in rows:
        try:
            results.append(measure(row, device, peers, rounds, best, not arguments.sweep))
            if device == "cuda":
                torch.cuda.empty_cache()
        except Exception as error:
            results.append(Result(row.name, {"rapt": Entry(False, failure=first_line(error))}))
        print(report.describe(results[-1], device), flush=True)
    if arguments.sweep:
        print(sweep.summarise(results, device))
    if arguments.json:
        record = {"machine": machine, "ceilings": best, "rows": results}
        arguments.json.write_text(json.dumps(record, indent=1, default=dataclasses.asdict) + "\n")
    return int(any(result.failed for result in results))


if __name__ == "__main__":
    sys.exit(main())
