"""PyTorch's attention: its inputs, its reference, its own samples, and its tracers."""

import functools
import importlib.util
import sys
import types
import unittest

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace  # newer versions have no public name for it
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention

from harness.checks import BOUNDS
from harness.simple import normal


def upcast(given):
    return given.double() if torch.is_tensor(given) and given.is_floating_point() else given


def assert_as_math(got, *arguments, **options):
    """Against PyTorch's math backend in float64."""
    with sdpa_kernel(SDPBackend.MATH):
        wide = {name: upcast(given) for name, given in options.items()}
        want = pytorch_attention(*map(upcast, arguments), **wide)
    assert got.shape == want.shape
    assert (got - want).norm() <= BOUNDS[got.dtype] * want.norm()


def qkv(device, queries=5, keys=7, dtype=torch.float16):
    shapes = [(2, 4, queries, 32), (2, 4, keys, 32), (2, 4, keys, 32)]
    return [normal(device, *shape, dtype=dtype, seed=seed) for seed, shape in enumerate(shapes)]


@functools.cache
def op_info():
    # PyTorch's test package wants this only as the base of a class that is not used here.
    if "expecttest" not in sys.modules and not importlib.util.find_spec("expecttest"):
        sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    # Importing that package forbids setting backend flags, which later tests may do.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def _compile(function, _inputs):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager")


def _vmap(function, _inputs):
    def run(*inputs):
        results = torch.vmap(function, randomness="different")(
            *(torch.stack([torch.zeros_like(each), each]) for each in inputs)
        )
        return results[1]

    return run


# Each takes a function and example inputs, and gives what runs in its place.
TRACERS = {
    "jit_trace": lambda f, inputs: jit_trace(Wrapped(f), inputs, check_trace=False),
    "make_fx": lambda f, inputs: make_fx(Wrapped(f))(*inputs),
    "pre_dispatch": lambda f, inputs: make_fx(Wrapped(f), pre_dispatch=True)(*inputs),
    "export": lambda f, inputs: torch.export.export(Wrapped(f), inputs, strict=False).module(),
    "strict_export": lambda f, inputs: torch.export.export(
        Wrapped(f), inputs, strict=True
    ).module(),
    "compile": _compile,
    "vmap": _vmap,
    "functionalize": lambda f, _inputs: torch.func.functionalize(f),
}
