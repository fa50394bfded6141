"""What the machine can do at best, measured in the same run as the rows."""

import os
import subprocess
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from bench.timing import graph_timer, race
from bench.workload import Workload


@dataclass(frozen=True)
class Ceilings:
    flops: float  # cuBLAS in bfloat16 on a GPU; float32 FMA on a CPU
    read_bytes: float
    bf16_dot_flops: float = 0  # on a CPU that has the instruction
    fp8_flops: float = 0  # cuBLAS, on a GPU that has FP8 tensor cores

    def seconds(self, work: Workload) -> float:
        """Whichever of arithmetic and reading takes longer."""
        row = work.row
        fp8 = self.fp8_flops if row.formats.q and row.formats.kv else 0
        dots = self.bf16_dot_flops if row.dtype == torch.bfloat16 else 0
        return max(work.flops / (fp8 or dots or self.flops), work.bytes / self.read_bytes)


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
        multiply = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=True)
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
