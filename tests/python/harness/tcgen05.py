"""PTX on the CPU, through the model of tcgen05 in tests/tcgen05."""

import ctypes
import functools
import os
import re
from ctypes import c_bool, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

import pytest
import torch

import rapt

MODES = ("at_once", "late", "random")
BUILT = Path(rapt.__file__).parents[2] / "tests" / "tcgen05"
# The fields of `Facts`, in its order.
FACTS = (
    "lbo_bit", "sbo_bit", "swizzle_128", "swizzle_64", "swizzle_32", "swizzle_from_bit",
    "core_rows", "a_type_bit", "b_type_bit", "a_major_bit", "b_major_bit", "a_scale_byte_bit",
    "b_scale_byte_bit", "bfloat16", "e5m2", "first_element_bit", "scale_bias", "scale_lane_bit",
    "scale_column_bit", "adds_if",
)  # fmt: skip


class Fault(RuntimeError):
    """What the model or the interpreter holds against a kernel."""


def load(name):
    if not (BUILT / name).exists():
        pytest.skip(f"this build has no {name}")
    return ctypes.CDLL(str(BUILT / name))


@functools.cache
def interpreter():
    library = load("libtcgen05_interpreter.so")
    library.tcgen05_run.restype = library.tcgen05_last_ptx.restype = c_char_p
    library.tcgen05_has_run.restype = library.tcgen05_encode_tensor_map.restype = c_bool
    return library


def array(kind, values):
    return (kind * len(values))(*values)


def configure(*, lenient=False, misreading=None, dropped=()):
    facts = (c_uint32 * 64)()
    assert interpreter().tcgen05_facts(facts) == len(FACTS)
    for name, value in (misreading or {}).items():
        facts[FACTS.index(name)] = value
    lines = array(c_uint32, dropped)
    interpreter().tcgen05_configure(c_bool(lenient), facts, lines, c_size_t(len(lines)))


def completing(mode, seed=0):
    """Sets when operations complete, for the model on either device."""
    return mock.patch.dict(os.environ, RAPT_MODEL_MODE=mode, RAPT_MODEL_SEED=str(seed))


def tensor_map(tensor, box, swizzle_bytes):
    """The bytes of a map for TMA. `box` is outermost first, as a shape is."""
    made, size = ctypes.create_string_buffer(128), tensor.element_size()
    strides = [stride * size for stride in tensor.stride()[-2::-1]]
    assert interpreter().tcgen05_encode_tensor_map(
        made, c_void_p(tensor.data_ptr()), size, tensor.ndim, array(c_uint64, tensor.shape[::-1]),
        array(c_uint64, strides), array(c_uint32, box[::-1]), swizzle_bytes,
    )  # fmt: skip
    return made


def run(ptx, arguments, *, threads, shared_bytes, **settings):
    """One block of the only kernel in `ptx`. An argument is a tensor, an integer or a map."""
    configure(**settings)
    values = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments]
    values = [c_uint64(each) if isinstance(each, int) else each for each in values]
    pointers = array(c_void_p, [ctypes.addressof(each) for each in values])
    entry = re.search(r"\.entry (\w+)", ptx)[1].encode()
    if fault := interpreter().tcgen05_run(ptx.encode(), entry, 1, threads, shared_bytes, pointers):
        raise Fault(fault.decode())
