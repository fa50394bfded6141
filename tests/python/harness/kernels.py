"""Which kernels exist and what each must take, as pytest parameters."""

import math
from dataclasses import dataclass, replace

import pytest
import torch

import rapt

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)


@dataclass(frozen=True)
class Kernel:
    name: str
    device: str
    dtypes: tuple = FLOATS
    tensor_cores: bool = False  # needs aligned rows, and head sizes in eights up to `most_dim`
    narrow_loads: bool = False  # but it takes 16-bit rows of any alignment and size
    strided_rows: bool = True  # and of those, also rows that are not contiguous
    batch_invariant: bool = True
    eight_bits: bool = True
    most_dim: int = 256
    widest: int = 1024  # the head size of a kernel that takes any alignment
    options: tuple = ("qv", "indices", "key_ranges")  # those that not every kernel serves
    lacks: tuple = ()  # "page_table" and "num_splits" above 1, if it declines them

    @property
    def decodes(self):
        return self.name.endswith("_decode")

    def takes(
        self, *, dtype=torch.float16, dims=(64,), aligned=True, contiguous=None,
        batch_invariant=False, options=(),
    ):  # fmt: skip
        fits_tensor_cores = aligned and all(dim % 8 == 0 and dim <= self.most_dim for dim in dims)
        narrow = self.narrow_loads and bool(aligned or contiguous or self.strided_rows)
        fits_tensor_cores |= narrow and all(0 < dim <= self.most_dim for dim in dims)
        if "qv" in options:
            fits_tensor_cores &= sum(math.ceil(dim / 64) for dim in dims) <= self.most_dim / 64
        slices = [math.ceil(dim / 128) for dim in dims]
        too_wide = 128 * (sum if "qv" in options else max)(slices) > self.widest
        return (
            dtype in self.dtypes
            and not (too_wide and self.widest < 1024)
            and set(options) <= set(self.options)
            and (fits_tensor_cores or not self.tensor_cores)
            and (self.batch_invariant or not batch_invariant)
        )


def cpu_kernel(name):
    if "bf16" in name:
        return Kernel(name, "cpu", (torch.bfloat16,), eight_bits=False)
    return Kernel(name, "cpu")


def short_kernel(name, **limits):
    return Kernel(
        name, "cuda", HALVES, tensor_cores=True, batch_invariant=False, eight_bits=False,
        options=(), lacks=("page_table", "num_splits"), **limits,
    )  # fmt: skip


SHORT_KERNELS = [
    short_kernel("sm90_short", most_dim=128),
    short_kernel("sm80_short", narrow_loads=True, strided_rows=False),
]
# It is the default only for float32, but it widens the other types.
FLOAT32 = Kernel("sm80_float32", "cuda", (*HALVES, torch.float32), widest=640)
HOPPER_FLOAT32 = Kernel(
    "sm90_float32", "cuda", (torch.float32,), eight_bits=False, widest=256,
    options=("key_ranges",),
)  # fmt: skip
KERNELS = [
    *(cpu_kernel(name) for name in rapt.kernels() if name.startswith("cpu_")),
    *SHORT_KERNELS,
    Kernel("sm80_decode", "cuda", HALVES, tensor_cores=True, narrow_loads=True, options=()),
    Kernel("sm90_prefill", "cuda", HALVES, tensor_cores=True, options=("indices", "key_ranges")),
    Kernel("sm90_latent", "cuda", HALVES, tensor_cores=True, eight_bits=False, most_dim=576),
    Kernel("sm80_prefill", "cuda", HALVES, tensor_cores=True, options=("key_ranges",)),
    Kernel("sm80_latent", "cuda", HALVES, tensor_cores=True, eight_bits=False, most_dim=576),
    HOPPER_FLOAT32,
    FLOAT32,
    Kernel("cuda_general", "cuda"),
]
# It declines most options and compiles for each shape, so test_cudnn*.py have most of its tests.
CUDNN = Kernel(
    "cudnn", "cuda", HALVES, tensor_cores=True, batch_invariant=False, eight_bits=False, options=()
)
# It takes only MXFP8, so the tests that have float inputs leave it out.
SM120 = Kernel("sm120_prefill", "cuda", (torch.bfloat16,), tensor_cores=True, options=())
# It has no score modifiers, and only a test build has it on Hopper, so it has tests of its own.
SM100 = Kernel("sm100_prefill", "cuda", HALVES, tensor_cores=True, most_dim=192, options=())
# Decode and a prefill together. It takes only batches that may hold both, which test_steps.py has.
MIXED_STEP = Kernel("mixed_step", "cuda", HALVES, tensor_cores=True, options=())
ALL_KERNELS = (*KERNELS, CUDNN, SM100, SM120, MIXED_STEP)


REPACK = "repack+"  # before a kernel's name, where it runs on copies of the operands


def kernel_named(name):
    if name.startswith(REPACK):
        return replace(kernel_named(name.removeprefix(REPACK)), name=name)
    return next(kernel for kernel in ALL_KERNELS if kernel.name == name)


def marks_of(kernel):
    if kernel.device == "cpu":
        return []
    available = rapt.kernels()
    other_gpu = "cuda_general" in available and kernel.name not in available
    return [pytest.mark.gpu, pytest.mark.skipif(other_gpu, reason=f"no {kernel.name} on this GPU")]


def kernel_params(kernels):
    return [pytest.param(each, id=each.name, marks=marks_of(each)) for each in kernels]


def on_kernels(device=None, *, tensor_cores=False, eight_bits=False, **needs):
    """Runs a test's `kernel` over all that take a problem with these needs."""
    chosen = [each for each in KERNELS if each.takes(**needs) and device in (None, each.device)]
    chosen = [each for each in chosen if each.tensor_cores or not tensor_cores]
    chosen = [each for each in chosen if each.eight_bits or not eight_bits]
    return pytest.mark.parametrize("kernel", kernel_params(chosen))
