"""Calls captured in a CUDA graph."""

import contextlib
import warnings

import torch

import rapt
from harness.memory import poison


def capture(kernel, q, k, v, **options):
    """Returns a function that replays the call into poisoned results."""
    options |= {"kernel": kernel.name, "return_lse": True}
    assert rapt.explain(q, k, v, **options).kernel == kernel.name
    return capture_any(lambda: rapt.attention(q, k, v, **options))


@contextlib.contextmanager
def no_waiting():
    """Fails a PyTorch operation that waits for the GPU."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture_any(call):
    """Returns a function that replays `call` into poisoned results. Capturing fails on a wait."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()

    def replay(inputs_kept_alive=call):
        for result in results if isinstance(results, tuple) else [results]:
            if result is not None:
                poison(result)
        graph.replay()
        return results

    return replay
