"""Sending PyTorch's own attention calls to rapt."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch

from rapt._sdpa import scaled_dot_product_attention

_OPERATOR = "scaled_dot_product_attention"
_lock = threading.Lock()
_open_blocks = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def route() -> Iterator[None]:
    """Inside it, `torch.nn.functional.scaled_dot_product_attention` is rapt's, in every thread.

    It nests, and also serves as a decorator.
    """
    global _open_blocks
    with _lock:
        if _open_blocks == 0:
            _install()
        _open_blocks += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks -= 1
            if _open_blocks == 0:
                _undo.close()


def _kernel(query: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    # PyTorch caches what it traces of its own operator, so a trace must not outlive the block.
    if type(query) not in (torch.Tensor, torch.nn.Parameter):
        return getattr(torch.ops.aten, _OPERATOR).default.decompose(query, *arguments, **options)
    return scaled_dot_product_attention(query, *arguments, **options)


def _install() -> None:
    """Uses no TorchFunctionMode, which would slow every other operation of the model."""
    functional = torch.nn.functional
    _undo.callback(setattr, functional, _OPERATOR, getattr(functional, _OPERATOR))
    setattr(functional, _OPERATOR, scaled_dot_product_attention)

    # For callers that took the function earlier, as by `from torch.nn.functional import ...`.
    overrides = torch.library.Library("aten", "IMPL")
    _undo.callback(overrides._destroy)
    for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
        overrides.impl(_OPERATOR, _kernel, key)

    # The fused path of nn.MultiheadAttention and nn.Transformer has attention of its own.
    _undo.callback(
        torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
    )
    torch.backends.mha.set_fastpath_enabled(False)
