"""Calls of the binding that PyTorch must see, because it traces them or records gradients."""

from collections.abc import Callable
from typing import Any

import torch

from rapt import _native
from rapt._core.scaled import Scaled
from rapt._torch.inference_only import forward_only, note_writes
from rapt._torch.ops import trace_append, trace_attention, trace_merge, trace_step_cache
from rapt._torch.private import is_traced
from rapt._torch.recording import record

_OPERATORS: dict[str, Callable[..., Any]] = {
    "attention": trace_attention,
    "merge": trace_merge,
    "append": trace_append,
    "step_cache": trace_step_cache,
}


def _leaves(given: Any) -> list[Any]:
    if isinstance(given, Scaled):
        return [given.data, given.scale]
    if isinstance(given, dict):
        return _leaves(list(given.values()))
    if isinstance(given, (list, tuple)):
        return [leaf for each in given for leaf in _leaves(each)]
    return [given]


def _written(name: str, arguments: tuple[Any, ...]) -> dict[str, Any]:
    """What a call writes in place, by name."""
    if name in ("append", "step_cache"):
        caches = {"k_cache": arguments[0][0], "v_cache": arguments[0][1]}
        return {name: cache for name, cache in caches.items() if cache is not None}
    out = None
    if name == "attention":
        out = arguments[-1].get("out")
    elif name == "merge":
        out = arguments[-1]
    return {} if out is None else {"out": out}


def _run_eagerly(name: str, arguments: tuple[Any, ...]) -> Any:
    inputs = _leaves(arguments)
    written = {
        argument: each.data if isinstance(each, Scaled) else each
        for argument, each in _written(name, arguments).items()
    }
    note_writes(written, inputs)
    result = getattr(_native, name)(*arguments)
    if "out" not in written:
        return forward_only(result, *inputs)
    return (result[0], forward_only(result[1], *inputs)) if isinstance(result, tuple) else result


def _leader(arguments: tuple[Any, ...]) -> Any:
    """The tensor whose kind the results take."""
    first = arguments[0]
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    return first.data if isinstance(first, Scaled) else first


def watched_call(name: str, arguments: tuple[Any, ...]) -> Any:
    if not is_traced():
        return _run_eagerly(name, arguments)
    has_torch_results = isinstance(_leader(arguments), torch.Tensor)
    if name in _OPERATORS and has_torch_results and not torch.jit.is_tracing():
        return _OPERATORS[name](*arguments)
    if torch.compiler.is_dynamo_compiling():
        return _run_eagerly(name, arguments)  # which breaks the graph
    if not has_torch_results:
        raise TypeError(
            f"{name}'s first argument is a {type(_leader(arguments)).__name__}; it needs a PyTorch "
            "tensor, like the others, while PyTorch traces the call"
        )
    if written := _written(name, arguments):
        raise NotImplementedError(
            f"torch.jit.trace would drop rapt's write to {' and '.join(written)}; "
            "it needs torch.export or torch.compile"
        )
    return record(name, arguments)
