"""Shows the devices, instruction sets and kernels, and the cuDNN and ONNX Runtime found."""

import argparse
import platform
import re
from collections.abc import Callable
from pathlib import Path

import rapt
from rapt import _native
from rapt._core import nvidia
from rapt._core.cudnn import load_cudnn
from rapt.ort import _plugin

PACKAGE = Path(_native.__file__).parent


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cmake-dir", action="store_true", help="print only rapt_DIR, for find_package(rapt)"
    )


def describe_cpu(threads: int) -> str:
    listing = Path("/proc/cpuinfo")
    model = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text())
    name = f"{model[1]}, " if model else ""
    return f"{name}{platform.machine()}, {threads} threads"


def describe_gpus() -> dict[str, str]:
    try:
        gpus = {f"GPU {gpu.index}": str(gpu) for gpu in nvidia.find_gpus()}
        return gpus | {"Driver": f"serves CUDA {nvidia.driver_version()}"}
    except OSError as error:
        return {"GPU": f"not found: {error}"}


def found(look: Callable[[], str]) -> str:
    try:
        return look()
    except (ImportError, OSError) as error:
        return f"not found: {error}"


def run(arguments: argparse.Namespace) -> int:
    if arguments.cmake_dir:
        if not (PACKAGE / "cmake").is_dir():
            arguments.refuse(f"{PACKAGE} is a build folder; only an installed rapt has CMake files")
        print(PACKAGE / "cmake")
        return 0

    cudnn = found(load_cudnn)  # before the kernels, which then include `cudnn`
    kernels = rapt.kernels()
    on_cpu = [name for name in kernels if name.startswith("cpu_")]
    built = ", ".join(f"sm_{name}" for name in _native.cuda_architectures().split())
    facts = {
        "rapt": f"{rapt.__version__} in {PACKAGE}, on Python {platform.python_version()}",
        "CPU": describe_cpu(rapt.num_threads()),
        "Instruction sets": ", ".join(dict.fromkeys(name.split("_")[1] for name in on_cpu)),
        "CPU kernels": ", ".join(on_cpu),
        **describe_gpus(),
        "GPU code": built or "none: this build is for the CPU only",
        "GPU kernels": ", ".join(name for name in kernels if name not in on_cpu) or "none",
        "cuDNN": cudnn,
        "ONNX Runtime": found(lambda: _plugin.runtime().__version__),
        "Its plugin": found(_plugin.library_path),
    }
    for name, fact in facts.items():
        print(f"{name:<18}{fact}")
    return 0
