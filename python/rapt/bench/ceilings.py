"""What the machine can do at best, measured in the same run as the rows."""

import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch

from rapt._torch.private import scaled_mm
from rapt.bench.results import Ceilings
from rapt.bench.timing import graph_timer, race


def measure_gpu(rounds: int) -> Ceilings:
    size = 8192
    a, b = torch.randn(2, size, size, dtype=torch.bfloat16, device="cuda")
    data = torch.randn(2**28, device="cuda")
    timers = {
        "matmul": graph_timer([partial(torch.matmul, a, b.T)], 1),
        "read": graph_timer([data.sum], 1),
    }
    if torch.cuda.get_device_capability() >= (8, 9):
        a8, b8, one = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), data.new_ones(())
        multiply = partial(scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
        timers["fp8"] = graph_timer([partial(multiply, a8, b8.T, one, one)], 1)
    seconds = race(timers, "cuda", rounds)
    flops = 2 * size**3
    fp8_flops = flops / seconds["fp8"] if "fp8" in seconds else 0
    return Ceilings(flops / seconds["matmul"], data.nbytes / seconds["read"], fp8_flops=fp8_flops)


def measure_cpu() -> Ceilings:
    source = Path(__file__).with_name("cpu_ceilings.cpp")
    flags = ["-std=c++20", "-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "ceilings"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", program], check=True)
        printed = subprocess.check_output([program, str(torch.get_num_threads())], text=True)
    fma, dots, reads = map(float, printed.split())
    return Ceilings(fma, reads, dots)
