"""Calls captured in a CUDA graph."""

import torch

import rapt
from harness.memory import poison


def capture(kernel, q, k, v, **options):
    """Returns a function that replays the call into poisoned results."""
    options |= {"kernel": kernel.name, "return_lse": True}
    assert rapt.explain(q, k, v, **options).kernel == kernel.name
    rapt.attention(q, k, v, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, lse = rapt.attention(q, k, v, **options)

    def replay():
        poison(out)
        poison(lse)
        graph.replay()
        return out, lse

    return replay
