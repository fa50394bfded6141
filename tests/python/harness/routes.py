"""The ways in which one call can reach a result: each kernel and format, and each front end."""

import contextlib
import inspect
import math
from dataclasses import dataclass

import pytest
import torch

import rapt
from harness.checks import assert_right, attend, data_of
from harness.front_ends import FRONT_ENDS, TAKE_8_BITS, needs
from harness.kernels import CUDNN, FLOAT32, HOPPER_FLOAT32, KERNELS, SM120, Kernel, marks_of
from harness.memory import poison_next_allocations
from harness.quantized import TOKEN_AXES, check_quantized, values_of


class Route:
    """`attend` takes the arguments of `rapt.attention`, and gives (out, lse or None)."""

    def check(self, q, k, v, **options):
        out, lse = self.attend(q, k, v, **options)
        assert_right(out, lse, q, k, v, **options)
        return out, lse


@dataclass(frozen=True)
class Forced(Route):
    kernel: Kernel

    @property
    def name(self):
        return self.kernel.name

    @property
    def device(self):
        return self.kernel.device

    def takes(self, **wanted):
        return self.kernel.takes(**wanted)

    @contextlib.contextmanager
    def skipping_what_it_declines(self):
        try:
            yield
        except NotImplementedError as refusal:
            if self.kernel != CUDNN and "only with unmodified scores" not in str(refusal):
                raise
            pytest.skip(str(refusal))

    def attend(self, q, k, v, **options):
        with self.skipping_what_it_declines():
            return attend(self.kernel, q, k, v, **options)


@dataclass(frozen=True)
class Narrowed(Forced):
    """A kernel whose q, k and v are rounded to `format` on their way in.

    Attention is linear in V, so `attend` adds up calls over what each rounding has left of it.
    A result that was worked out by hand then still holds.
    """

    format: str
    along_tokens: bool = False
    MOST_TERMS = 4

    @property
    def name(self):
        return f"{self.kernel.name}-{self.format}{'_along_tokens' * self.along_tokens}"

    def takes(self, *, dtype=torch.float16, **wanted):
        return dtype == torch.float16 and self.kernel.takes(dtype=torch.bfloat16, **wanted)

    def narrow(self, x, axis=-1):
        if self.format == "bfloat16":
            return x.bfloat16()
        if self.format == "mxfp8":
            return rapt.quantize(x, "mxfp8", block_axis=axis)
        largest = x.nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0
        scale = 2.0 ** math.ceil(math.log2(max(largest / 448, 1)))
        bits = (x / scale).to(torch.float8_e4m3fn)
        return rapt.Quantized(bits, torch.tensor(scale, device=x.device), "fp8")

    def narrow_values(self, v, options):
        return self.narrow(
            v, TOKEN_AXES[options.get("layout", "bhsd")] if self.along_tokens else -1
        )

    def attend(self, q, k, v, **options):
        queries, keys, rest, total = self.narrow(q), self.narrow(k), v.float(), 0
        for _ in range(self.MOST_TERMS):
            term = self.narrow_values(rest, options)
            out, lse = super().attend(queries, keys, term, **options, out_dtype=torch.float32)
            total, rest = total + out, rest - values_of(term)
            if not rest.nan_to_num(0).any():
                break
        return total.to(q.dtype), lse

    def check(self, q, k, v, **options):
        inputs = self.narrow(q), self.narrow(k), self.narrow_values(v, options)
        precision = torch.float8_e4m3fn if self.along_tokens else None
        with self.skipping_what_it_declines():
            check_quantized(
                self.kernel, inputs, map(values_of, inputs), precision=precision, **options
            )


@dataclass(frozen=True)
class Widened(Forced):
    """A kernel whose q, k and v become float32 on their way in, which changes no value."""

    @property
    def name(self):
        return f"{self.kernel.name}-float32"

    def takes(self, *, dtype=torch.float32, **wanted):
        return self.kernel.takes(dtype=dtype, **wanted)

    def attend(self, q, k, v, **options):
        return super().attend(q.float(), k.float(), v.float(), **options)

    def check(self, q, k, v, **options):
        return super().check(q.float(), k.float(), v.float(), **options)


@dataclass(frozen=True)
class FrontEnd(Route):
    """A front end on its default dispatch. A test that it cannot express is skipped."""

    front_end: str
    device: str

    @property
    def name(self):
        return f"{self.front_end}-{self.device}"

    def takes(self, **_):
        return True

    def attend(self, q, k, v, **options):
        function = FRONT_ENDS[self.front_end]
        given = {name: value for name, value in options.items() if value is not None}
        given = {name: value for name, value in given.items() if not is_default(name, value)}
        known = inspect.signature(function).parameters
        unknown = [] if "options" in known else sorted(given.keys() - known.keys())
        needs(not unknown, " or ".join(unknown))
        needs(self.front_end in TAKE_8_BITS or not isinstance(v, rapt.Quantized), "8 bits")
        poison_next_allocations(self.device, data_of(q).numel() * data_of(q).element_size())
        return function(q, k, v, **given)


def is_default(name, value):
    default = inspect.signature(rapt.attention).parameters[name].default
    return not torch.is_tensor(value) and value == default


FORCED = [Forced(kernel) for kernel in KERNELS]
WITH_CUDNN = [*FORCED, Forced(CUDNN)]
IN_BFLOAT16 = [Narrowed(kernel, "bfloat16") for kernel in KERNELS]
IN_8_BITS = [
    *(Narrowed(each, format) for each in KERNELS if each.eight_bits for format in ("fp8", "mxfp8")),
    Narrowed(SM120, "mxfp8"),
    Narrowed(SM120, "mxfp8", along_tokens=True),
]
IN_FLOAT32 = [Widened(FLOAT32), Widened(HOPPER_FLOAT32)]
KERNEL_ROUTES = [*WITH_CUDNN, *IN_BFLOAT16, *IN_FLOAT32, *IN_8_BITS]
FRONT_END_ROUTES = [FrontEnd(name, device) for device in ("cpu", "cuda") for name in FRONT_ENDS]
# These hand a kernel the caller's own memory, with its strides.
DIRECT_ROUTES = [*WITH_CUDNN, *FRONT_END_ROUTES]


def on_routes(routes=(*KERNEL_ROUTES, *FRONT_END_ROUTES), device=None, **wanted):
    """Runs a test's `route` over those that take a problem with these needs."""

    def marks(route):
        if isinstance(route, Forced):
            return marks_of(route.kernel)
        return [pytest.mark.gpu] * (route.device == "cuda")

    chosen = [each for each in routes if each.takes(**wanted) and device in (None, each.device)]
    return pytest.mark.parametrize(
        "route", [pytest.param(each, id=each.name, marks=marks(each)) for each in chosen]
    )
