"""ONNX models, and sessions of them that record where each node ran.

A target is "cpu", "cuda", "beside" or "mock". With "cuda" the plugin brings its own GPU, and with
"beside" it runs inside ONNX Runtime's CUDA provider. "mock" is "cuda" over a device in host memory.
"""

import contextlib
import ctypes
import json
import re
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper

import rapt.ort
from harness.checks import BOUNDS
from harness.reference import reference

MOCK_LIBRARY = Path(rapt.__file__).parents[2] / "tests/ort/librapt_ort_mock.so"
NVIDIA = 0x10DE
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
HAS_CUDA_PROVIDER = CUDA in onnxruntime.get_available_providers()
# With TF32, the provider's float32 products are too coarse to compare with.
EXACT_CUDA = [(CUDA, {"use_tf32": 0})]

# A process can register only one of the two kinds of GPU.
MOCK = pytest.param(
    "mock", marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real GPU")
)
only_with_own_gpu = pytest.mark.skipif(HAS_CUDA_PROVIDER, reason="this is onnxruntime-gpu")
only_beside_cuda = pytest.mark.skipif(not HAS_CUDA_PROVIDER, reason="it needs onnxruntime-gpu")
GPU_TARGETS = [MOCK, pytest.param("cuda", marks=[pytest.mark.gpu, only_with_own_gpu])]
BESIDE = pytest.param("beside", marks=[pytest.mark.gpu, only_beside_cuda])
on_routes = pytest.mark.parametrize("target", ["cpu", *GPU_TARGETS, BESIDE])
on_targets = pytest.mark.parametrize("target", ["cpu", *GPU_TARGETS])
on_gpu_targets = pytest.mark.parametrize("target", GPU_TARGETS)


@contextlib.contextmanager
def device_of(target):
    """The device to ask `rapt.ort` for, inside this context."""
    if target != "mock":
        yield "cuda" if target == "beside" else target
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


def run_in_place(session, target, feeds, shared):
    """`shared` gives outputs the inputs whose memory they are to have."""
    binding, held = session.io_binding(), {}
    for name, array in feeds.items():
        if name not in shared.values():
            held[name] = to_value(array)
            binding.bind_ortvalue_input(name, held[name])
    for output in (each.name for each in session.get_outputs()):
        if (name := shared.get(output)) is None:
            binding.bind_output(output)
        elif target == "beside":
            array = feeds[name]
            held[name] = torch.from_numpy(array.view(np.uint8)).cuda()
            place = "cuda", 0, onnx_type(array), array.shape, held[name].data_ptr()
            binding.bind_input(name, *place)
            binding.bind_output(output, *place)
            torch.cuda.synchronize()
        else:
            held[name] = value_on(target, feeds[name])
            binding.bind_ortvalue_input(name, held[name])
            binding.bind_ortvalue_output(output, held[name])
    session.run_with_iobinding(binding)
    binding.synchronize_outputs()

    def result(output, value):
        if target == "beside" and (name := shared.get(output.name)):
            return held[name].cpu().numpy().view(feeds[name].dtype)
        return to_array(value)

    return list(map(result, session.get_outputs(), binding.get_outputs()))


def session_options(threads=2):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


def without_rapt(model, target="cpu"):
    source = model if isinstance(model, Path) else model.SerializeToString()
    providers = EXACT_CUDA if target == "beside" else [CPU]
    return onnxruntime.InferenceSession(source, session_options(), providers, enable_fallback=False)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


class Profiled:
    """A session. After the `with`, `placed` has the (operator, provider) of each node that ran."""

    def __init__(self, model, target, **provider_options):
        self.folder = tempfile.TemporaryDirectory()
        options = session_options()
        options.enable_profiling = True
        options.profile_file_prefix = f"{self.folder.name}/profile"
        source = model if isinstance(model, bytes | Path) else model.SerializeToString()
        providers = EXACT_CUDA if target == "beside" else None
        with device_of(target) as device:
            self.session = rapt.ort.session(
                source, options, providers, provider_options, device=device
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        events = json.loads(Path(self.session.end_profiling()).read_text())
        self.folder.cleanup()
        nodes = [each["args"] for each in events if each["name"].endswith("_kernel_time")]
        self.placed = [(each["op_name"], each["provider"]) for each in nodes]
        if CUDA in self.session.get_providers() and self.session._model_bytes:
            # The profile names the provider that rapt's custom operators run inside.
            loaded = all_nodes(onnx.load_model_from_string(self.session._model_bytes).graph)
            ours = {(node.op_type, CUDA) for node in loaded if node.domain == "ai.rapt"}
            self.placed = [(x[0], rapt.ort.PROVIDER) if x in ours else x for x in self.placed]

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
    return re.findall(r"runs on rapt kernel ([\w+]+)", capfd.readouterr().err)


def assert_tuned_kernels_ran(kernels, on_gpu):
    """For a group of random cases, which has both single queries and prompts."""
    assert all(name.startswith("cpu_") != on_gpu for name in kernels), kernels
    tuned = {"decode", "prefill", *["short", "float32"] * on_gpu}
    assert len(tuned & {name.rpartition("_")[2] for name in kernels}) >= 2, kernels


def normal(seed, dtype, *shape):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def attention64(q, k, v, **options):
    """`rapt.attention`'s meaning in float64, for head-major arrays."""
    tensors = (torch.from_numpy(array.astype(np.float64)) for array in (q, k, v))
    return torch.stack([each.out for each in reference(*tensors, **options)]).numpy()


def assert_close(got, want, note="", allowance=1):
    """Within `allowance` times the bound of `got`'s type."""
    assert got.shape == want.shape, f"shape {got.shape}, not {want.shape} {note}"
    bound = allowance * BOUNDS[getattr(torch, got.dtype.name)]
    want = want.astype(np.float64)
    difference = np.abs(got.astype(np.float64) - want)
    # np.linalg.norm would wake BLAS's threads, which then spin.
    error, size = (np.sqrt(np.square(each).sum()) for each in (difference, want))
    assert error <= bound * size, (
        f"error {error:.2e} of {size:.2e} is over {bound:.0e}; worst at "
        f"{list(map(int, np.unravel_index(difference.argmax(), want.shape)))} {note}"
    )
