"""Times rapt beside its peers and the machine's ceilings, checking each result first."""

import argparse
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rapt._cli import terminal
from rapt._core.parsing import parse_count, parse_name
from rapt.bench import report
from rapt.bench.results import Record, select

SHAPE_HELP = """your own shape in place of the rows, such as batch=4,sq=1,skv=8192; may be repeated.
Names: batch, sq, skv, heads, kv_heads, d, dv, dtype, causal, window, mask, capacity, page_size,
token_innermost, num_splits, batch_invariant, kernel, after_matmul; least_sq and least_skv for
ragged lengths; for a step packed, decodes, decode_skv, least_decode_skv, empty, spare_rows and
shared_prefix; for 8 bits q and kv (fp8 or mxfp8), element, v_blocks (dv or tokens); latent for v
inside k, and kv=records; listed and block for lists"""
FAMILIES = ("general", "latent", "8-bit")
PICTURES = (".png", ".svg", ".pdf")
MEASURING = ("device", "shape", "sweep", "seed", "family", "peers", "kernel", "quick")


class Words(argparse.Action):
    """Joins what the shell cut at its spaces, as in `--rows P1, D`, and what a repeat adds."""

    def __call__(self, _parser: Any, arguments: Any, words: Any, _flag: Any = None) -> None:
        setattr(
            arguments, self.dest, " ".join([getattr(arguments, self.dest) or "", *words]).strip()
        )


def file_path(text: str) -> Path:
    """A shell leaves the tilde in `--json=~/results.json`."""
    return Path(os.path.expanduser(text))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    words: dict[str, Any] = {"action": Words, "nargs": "+"}
    file: dict[str, Any] = {"type": file_path, "metavar": "FILE"}
    add("--device", type=parse_name, choices=["cuda", "cpu"], help="default: cuda, if there is one")
    add("--rows", **words, help="names or their first letters, such as P1,D (default: all)")
    add("--shape", action="append", nargs="+", default=[], help=SHAPE_HELP)
    add("--sweep", metavar="N", help="N random shapes")
    add("--seed", type=int, default=0, help="of the random shapes (default: 0)")
    add("--family", type=parse_name, choices=FAMILIES, help="of the random shapes")
    add("--peers", **words, help="such as cudnn,fa3 or torch,ort; all (the default) or none")
    add("--kernel", type=parse_name, help="force one of rapt's kernels")
    add("--quick", action="store_true", help="rapt alone: no ceilings, 5 rounds")
    add("--json", **file, help="also write the results here")
    add("--plot", **file, help=f"also draw them, as {', '.join(PICTURES)}")
    add("--load", **file, help="time nothing, and show what --json wrote")


def require(package: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ValueError(f"{purpose} needs {package}; rapt-attention[bench] installs it")


def check_outputs(arguments: argparse.Namespace) -> None:
    """Before the run, so that its minutes are not lost."""
    for flag, path in (("--json", arguments.json), ("--plot", arguments.plot)):
        if path and not path.parent.is_dir():
            raise ValueError(f"{flag}: there is no folder {path.parent}")
        if path and (
            path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)
        ):
            raise ValueError(f"{flag}: {path} cannot be written")
    if arguments.plot:
        if arguments.plot.suffix.lower() not in PICTURES:
            raise ValueError(
                f"--plot is {arguments.plot}; it needs to end in {', '.join(PICTURES)}"
            )
        require("matplotlib", "--plot (or, later and elsewhere, --load with --plot)")


def load(arguments: argparse.Namespace) -> Record:
    if given := [name for name in MEASURING if getattr(arguments, name)]:
        raise ValueError(f"--load times nothing, so it takes no --{given[0]}")
    record = Record.load(arguments.load)
    if arguments.rows:
        by_name = {result.row: result for result in record.rows}
        record.rows = select(by_name, arguments.rows, f"in {arguments.load}")
    return record


def prepare(arguments: argparse.Namespace) -> Callable[[], Record]:
    check_outputs(arguments)
    arguments.sweep = parse_count("--sweep", arguments.sweep or "0")
    if arguments.load:
        record = load(arguments)
        print(record.machine)
        return lambda: record
    require("torch", "rapt bench")
    from rapt._cli.bench_run import Run

    return Run(arguments).measure


def run(arguments: argparse.Namespace) -> int:
    try:
        get_record = prepare(arguments)
    except (ValueError, OSError) as error:
        arguments.refuse(str(error))
    record = get_record()
    if arguments.json:
        record.save(arguments.json)
    if arguments.plot:
        from rapt.bench import plot

        plot.draw(record).savefig(arguments.plot)
    if not arguments.sweep:  # which has a summary of its own
        print()
        terminal.print_table(*report.tabulate(record), words=2)
    return int(any(result.failed for result in record.rows))
