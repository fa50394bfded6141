"""Sending PyTorch's own attention calls to rapt."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.compiler import config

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
    # torch.compile would not notice the block's end, so it traces PyTorch's own attention.
    if type(query) not in (torch.Tensor, torch.nn.Parameter):
        return getattr(torch.ops.aten, _OPERATOR).default.decompose(query, *arguments, **options)
    return scaled_dot_product_attention(query, *arguments, **options)


def _replace(owner: Any, name: str, value: Any) -> None:
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _route_causal_biases(bias_type: Any, original: Any) -> None:
    """A bias knows attention by the name that is replaced, and would make the result a bias too."""
    hook = vars(bias_type)["__torch_function__"]

    def dispatch(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is original:
            return scaled_dot_product_attention(*args, **(kwargs or {}))
        return hook.__func__(cls, function, types, args, kwargs)

    _undo.callback(setattr, bias_type, "__torch_function__", hook)
    bias_type.__torch_function__ = classmethod(dispatch)


def _install() -> None:
    """Uses no TorchFunctionMode, which would slow every other operation of the model."""
    # Importing the biases takes seconds, so it is left to the programs that use them.
    if biases := sys.modules.get("torch.nn.attention.bias"):
        _route_causal_biases(biases.CausalBias, getattr(torch.nn.functional, _OPERATOR))
    _replace(torch.nn.functional, _OPERATOR, scaled_dot_product_attention)

    # For callers that took the function earlier, as by `from torch.nn.functional import ...`.
    overrides = torch.library.Library("aten", "IMPL")
    _undo.callback(overrides._destroy)
    for key in ("CPU", "CUDA", "AutogradCPU", "AutogradCUDA"):
        overrides.impl(_OPERATOR, _kernel, key)

    # The fused path of nn.MultiheadAttention and nn.Transformer has attention of its own.
    mha = torch.backends.mha
    _undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)
    # Compiled code is cached on disk by graphs in which those modules look the same either way.
    _replace(config, "cache_key_tag", config.cache_key_tag + "rapt")
