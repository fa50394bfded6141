"""Checks every kernel that this machine can run against float64."""

import argparse
import contextlib

import rapt
from rapt._cli import info, terminal
from rapt._core import nvidia
from rapt._core.cudnn import load_cudnn
from rapt._core.parsing import parse_list, parse_name
from rapt._selftest.runner import Report, checked_kernels, run_isolated

SHOWN_FAULTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=parse_name, help="cpu, cuda or cuda:N (default: all)")
    parser.add_argument(
        "--kernel", action="extend", nargs="+", default=[], help="only these (default: all)"
    )


def find_devices(wanted: str | None) -> dict[str, str]:
    """The description of each device to test, by its name."""
    devices = {"cpu": info.describe_cpu(rapt.num_threads())}
    if wanted == "cpu":
        return devices
    with contextlib.suppress(OSError):
        devices |= {f"cuda:{gpu.index}": str(gpu) for gpu in nvidia.find_gpus()}
        load_cudnn()
    chosen = {
        name: text for name, text in devices.items() if wanted in (None, name, name.split(":")[0])
    }
    if not chosen:
        raise ValueError(f"--device is {wanted!r}; this machine has {', '.join(devices)}")
    return chosen


def choose_runs(devices: list[str], wanted: list[str] | None) -> list[tuple[str, str]]:
    runs = [
        (device, kernel)
        for device in devices
        for kernel in checked_kernels()
        if kernel.startswith("cpu_") == (device == "cpu")
    ]
    if not runs:
        raise ValueError("this build of rapt has no kernel for this GPU; see `rapt info`")
    known = dict.fromkeys(kernel for _, kernel in runs)
    for name in wanted or []:
        if name not in known:
            raise ValueError(f"--kernel is {name!r}; it needs one of {', '.join(known)}")
    return [(device, kernel) for device, kernel in runs if kernel in (wanted or known)]


def row_of(report: Report) -> list[str]:
    result = "FAILED" if report.faults else "ok" if report.passed else "not run"
    counts = (report.passed, len(report.faults), report.declined)
    worst = f"{report.worst_share:.0%}" if report.passed else "-"
    return [report.device, report.kernel, result, *map(str, counts), worst]


def run(arguments: argparse.Namespace) -> int:
    # An empty list is refused by its name, so that it cannot pass for a test of some kernel.
    kernels = parse_list(" ".join(arguments.kernel)) or arguments.kernel
    try:
        devices = find_devices(arguments.device)
        runs = choose_runs(list(devices), kernels)
    except ValueError as error:
        arguments.refuse(str(error))
    print(f"rapt {rapt.__version__}")
    for name, text in devices.items():
        untested = not kernels and all(device != name for device, _ in runs)
        print(f"{name}: {text}" + untested * ". NOT TESTED: this build has no kernel for it")

    reports = [run_isolated(*each) for each in terminal.progress(runs, " ".join)]
    # One of two unlike GPUs may decline a kernel, but some device must run it.
    ran = {report.kernel for report in reports if report.passed}
    for report in reports:
        if report.kernel not in ran and not report.faults:
            report.faults.append(f"it declined every case: {report.first_refusal}")

    headings = ["Device", "Kernel", "Result", "Passed", "Failed", "Declined", "Error / bound"]
    terminal.print_table(headings, [row_of(report) for report in reports], words=3)
    for report in reports:
        for fault in report.faults[:SHOWN_FAULTS]:
            print(f"{report.kernel} on {report.device}: {fault}")
    failed = sum(len(report.faults) for report in reports)
    print(f"{sum(report.passed for report in reports)} passed, {failed} failed")
    return int(failed > 0)
