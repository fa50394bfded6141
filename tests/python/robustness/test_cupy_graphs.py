"""Memory that a CuPy graph uses stays whole while the graph lives, and no longer."""

import ctypes
import gc
import time
import types
import weakref

import pytest
import torch
from harness.sdpa import assert_as_math
from harness.simple import normal

import rapt
from rapt._core import cuda_graphs


@pytest.fixture
def cupy():
    module = pytest.importorskip("cupy")
    with module.cuda.using_allocator(module.cuda.MemoryPool().malloc):
        yield module


def operands_for(cupy):
    shapes = [(2, 8, 1, 128), (2, 8, 4096, 128), (2, 8, 4096, 128)]
    tensors = [normal("cpu", *shape, seed=seed) for seed, shape in enumerate(shapes)]
    arrays = [cupy.asarray(each.numpy()) for each in tensors]
    cupy.cuda.runtime.deviceSynchronize()
    return tensors, arrays


def capture(stream, call):
    stream.begin_capture()
    try:
        result = call()
    finally:
        graph = stream.end_capture()
    return graph, result


@pytest.mark.gpu
def test_a_replay_writes_to_no_later_array(cupy):
    tensors, arrays = operands_for(cupy)
    explanation = rapt.explain(*arrays, num_splits=16)
    assert explanation.kernel == "sm80_decode" and explanation.workspace_bytes > 0
    with cupy.cuda.Stream(non_blocking=True) as stream:
        rapt.attention(*arrays, num_splits=16, return_lse=True)
        # The LSE is dropped, so that only the graph needs it.
        graph, out = capture(
            stream, lambda: rapt.attention(*arrays, num_splits=16, return_lse=True)[0]
        )
        rapt.attention(*arrays)  # a later call must not take the memory back
        sizes = [explanation.workspace_bytes] * 4 + [4096] * 256 + [512] * 64
        later = [cupy.empty(size, cupy.uint8) for size in sizes]
        for each in later:
            cupy.cuda.runtime.memsetAsync(each.data.ptr, 7, each.nbytes, stream.ptr)
        graph.launch(stream)
        stream.synchronize()
        assert all((each.get() == 7).all() for each in later)
        assert_as_math(torch.from_numpy(out.get()), *tensors)


@pytest.mark.gpu
def test_the_memory_comes_back_once_the_graph_is_gone(cupy):
    _, arrays = operands_for(cupy)
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.Stream(non_blocking=True) as stream, cupy.cuda.using_allocator(pool.malloc):
        rapt.attention(*arrays, num_splits=16)
        graph = capture(stream, lambda: rapt.attention(*arrays, num_splits=16))[0]
        graph.launch(stream)
        stream.synchronize()
        assert pool.used_bytes() > 0
        del graph
        gc.collect()
        deadline = time.monotonic() + 10  # the driver reports it from a thread of its own
        while pool.used_bytes() > 0 and time.monotonic() < deadline:
            rapt.attention(*arrays)
            stream.synchronize()
        assert pool.used_bytes() == 0


@pytest.mark.gpu
def test_a_list_cannot_be_captured(cupy):
    _, arrays = operands_for(cupy)

    def call():
        rapt.attention(*arrays)
        with pytest.raises(ValueError, match="kv_lens is a list"):
            rapt.attention(*arrays, kv_lens=[5, 9])

    with cupy.cuda.Stream(non_blocking=True) as stream:
        rapt.attention(*arrays)
        capture(stream, call)


def test_a_loan_ends_when_the_driver_destroys_its_object(monkeypatch):
    """With a stand-in for the driver, so that it runs without a GPU."""
    destructors = []

    def driver(function, *arguments):
        if function == "cuStreamGetCaptureInfo_v2":
            arguments[1]._obj.value, arguments[2]._obj.value = 1, 2**63
        elif function == "cuUserObjectCreate":
            destroy = ctypes.cast(arguments[2], ctypes.CFUNCTYPE(None, ctypes.c_void_p))
            destructors.append(types.MethodType(destroy, arguments[1]))

    monkeypatch.setattr(cuda_graphs, "call_driver", driver)
    watched = []
    for _ in range(2):
        memory = torch.empty(1)
        watched.append(weakref.ref(memory))
        cuda_graphs.lend(5, [memory])
    del memory
    cuda_graphs.take_back()
    assert len(destructors) == 1 and all(each() is not None for each in watched)
    destructors[0]()
    cuda_graphs.take_back()
    assert all(each() is None for each in watched)
