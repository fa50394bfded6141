"""Checks every kernel that this machine can run against float64."""

import argparse
import contextlib
import statistics

import rapt
from rapt._cli import info, terminal
from rapt._core import nvidia
from rapt._core.cudnn import load_cudnn
from rapt._core.parsing import parse_list, parse_name
from rapt._selftest.runner import Report, checked_kernels, is_opt_in_on, run_isolated

SHOWN_FAULTS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=parse_name, help="cpu, cuda or cuda:N (default: all)")
    parser.add_argument(
        "--kernel", action="extend", nargs="+", default=[], help="only these (default: all)"
    )
    parser.add_argument(
        "--trial",
        action="store_true",
        help="also check long calls, and time them against the default (default: opt-in kernels)",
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


def is_opt_in(device: str, kernel: str) -> bool:
    if device == "cpu":
        return False
    return is_opt_in_on(kernel, nvidia.Gpu(int(device.removeprefix("cuda:"))).architecture)


def print_trial(report: Report) -> None:
    kernel, timings = report.kernel, report.timings
    print(f"\nThe trial of {kernel} on {report.device}")
    if report.faults:
        print("It FAILED. Do not name it in RAPT_PREFER or kernel=.")
        return
    if not timings:
        print("It declined every long call, so it is not proven.")
        return
    gains = [each.default_microseconds / each.microseconds for each in timings]
    rows = [
        [each.case, each.default_kernel, f"{each.default_microseconds:.0f}",
         f"{each.microseconds:.0f}", f"{gain:.2f}x"]
        for each, gain in zip(timings, gains, strict=True)
    ]  # fmt: skip
    terminal.print_table(["Call", "Default", "Its us", f"{kernel} us", "Speed"], rows, words=2)
    print(
        f"It passed, and was faster than the default on {sum(gain > 1 for gain in gains)} of "
        f"{len(gains)} calls: {statistics.geometric_mean(gains):.2f}x in the mean."
    )
    print(f"To turn it on for every call that it can serve: export RAPT_PREFER={kernel}")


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

    # An unproven kernel comes last, in case it leaves its GPU unusable.
    runs.sort(key=lambda each: is_opt_in(*each))
    reports = [
        run_isolated(*each, is_trial=arguments.trial or is_opt_in(*each))
        for each in terminal.progress(runs, " ".join)
    ]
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
    for report in reports:
        if report.is_trial:
            print_trial(report)
    failed = sum(len(report.faults) for report in reports)
    print(f"{sum(report.passed for report in reports)} passed, {failed} failed")
    return int(failed > 0)
