"""Attention for transformer inference, on CPUs and NVIDIA GPUs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import rapt
from rapt._cli import bench, info, onnx, selftest

COMMANDS = {"info": info, "selftest": selftest, "bench": bench, "onnx": onnx}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="rapt", description=__doc__)
    parser.add_argument("--version", action="version", version=f"rapt {rapt.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run, refuse=command.error)
    return parser


def main(words: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(words)
    try:
        return int(arguments.run(arguments))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
