"""ONNX models, and sessions of them that record where each node ran.

A target is "cpu", "cuda", or "mock": the plugin's GPU route over a device in host memory.
"""

import contextlib
import ctypes
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import helper

import rapt.ort
from harness.checks import BOUNDS
from harness.reference import reference

MOCK_LIBRARY = Path(rapt.__file__).parents[2] / "tests/ort/librapt_ort_mock.so"
NVIDIA = 0x10DE

# A process can register only one of the two kinds of GPU.
MOCK = pytest.param(
    "mock", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
)
GPU_TARGETS = [MOCK, pytest.param("cuda", marks=pytest.mark.gpu)]
on_targets = pytest.mark.parametrize("target", ["cpu", *GPU_TARGETS])
on_gpu_targets = pytest.mark.parametrize("target", GPU_TARGETS)


@contextlib.contextmanager
def device_of(target):
    """The device to ask `rapt.ort` for, inside this context."""
    if target != "mock":
        yield target
        return
    with mock.patch("rapt.ort._plugin._LIBRARY", MOCK_LIBRARY):
        yield "cuda"


def onnx_type(array):
    return helper.np_dtype_to_tensor_dtype(array.dtype)


def declare(name, like, shaped=True):
    return helper.make_tensor_value_info(name, onnx_type(like), like.shape if shaped else None)


def make_model(nodes, feeds, outputs, opset=24, **graph):
    """`outputs` gives each name an array of its type."""
    inputs = [declare(name, array) for name, array in feeds.items()]
    results = [declare(name, like, shaped=False) for name, like in outputs.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    body = helper.make_graph(nodes, "test", inputs, results, **graph)
    return helper.make_model(body, opset_imports=opsets, ir_version=11)


def to_value(array):
    """ONNX Runtime takes NumPy's own types alone, so others pass as integers."""
    bits = np.array(array, order="C").view(f"u{array.itemsize}")
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx_type(array))


def empty_value(target, like):
    place = ("cpu",) if target == "cpu" else ("gpu", 0, NVIDIA)
    allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type
    return allocate(like.shape, onnx_type(like), *place)


def value_on(target, array):
    if target == "cpu":
        return to_value(array)
    value = empty_value(target, array)
    onnxruntime.copy_tensors([to_value(array)], [value])
    return value


def to_array(value):
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size == 0:
        return array
    on_host = value
    if value.device_name() != "cpu":
        on_host = empty_value("cpu", array)
        onnxruntime.copy_tensors([value], [on_host])
    ctypes.memmove(array.ctypes.data, on_host.data_ptr(), array.nbytes)
    return array


def run(session, feeds):
    values = {name: to_value(array) for name, array in feeds.items()}
    return [to_array(value) for value in session.run_with_ort_values(None, values)]


def session_options(threads=2):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def without_rapt(model):
    source = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(source, session_options(), ["CPUExecutionProvider"])


class Profiled:
    """A session. After the `with`, `placed` has the (operator, provider) of each node that ran."""

    def __init__(self, model, target, **provider_options):
        self.folder = tempfile.TemporaryDirectory()
        options = session_options()
        options.enable_profiling = True
        options.profile_file_prefix = f"{self.folder.name}/profile"
        source = model if isinstance(model, bytes | Path) else model.SerializeToString()
        with device_of(target) as device:
            self.session = rapt.ort.session(
                source, device=device, options=options, provider_options=provider_options
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        events = json.loads(Path(self.session.end_profiling()).read_text())
        self.folder.cleanup()
        nodes = [each["args"] for each in events if each["name"].endswith("_kernel_time")]
        self.placed = [(each["op_name"], each["provider"]) for each in nodes]

    def run(self, feeds):
        return run(self.session, feeds)

    def on_rapt(self):
        return [name for name, provider in self.placed if provider == rapt.ort.PROVIDER]


def run_on_rapt(model, feeds, target, operator="Attention", **provider_options):
    """The outputs of a model whose one node must run on rapt."""
    with Profiled(model, target, **provider_options) as profiled:
        outputs = profiled.run(feeds)
    assert profiled.placed == [(operator, rapt.ort.PROVIDER)]
    return outputs


def logged_kernels(capfd):
    return re.findall(r"runs on rapt kernel (\w+)", capfd.readouterr().err)


def normal(seed, dtype, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def attention64(q, k, v, **options):
    """`rapt.attention`'s meaning in float64, for head-major arrays."""
    tensors = (torch.from_numpy(array.astype(np.float64)) for array in (q, k, v))
    return torch.stack([each.out for each in reference(*tensors, **options)]).numpy()


def assert_close(got, want, note=""):
    """Within the bound of `got`'s type."""
    assert got.shape == want.shape, f"shape {got.shape}, not {want.shape} {note}"
    bound = BOUNDS[getattr(torch, got.dtype.name)]
    want = want.astype(np.float64)
    difference = np.abs(got.astype(np.float64) - want)
    error, size = np.linalg.norm(difference), np.linalg.norm(want)
    assert error <= bound * size, (
        f"error {error:.2e} of {size:.2e} is over {bound:.0e}; worst at "
        f"{list(map(int, np.unravel_index(difference.argmax(), want.shape)))} {note}"
    )
