"""Which calls of PyTorch's `scaled_dot_product_attention` rapt can take over."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function

from rapt import _native
from rapt._integrations.sdpa import is_causal_bias
from rapt._torch.private import (
    STAND_IN_TYPES,
    constant_when_compiled,
    is_traced,
    is_transformed,
    may_have_tangents,
)
from rapt._torch.tensors import autocast

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_MOST_HEAD_SIZE = 1024
_MOST_SCALE = torch.finfo(torch.float32).max


@constant_when_compiled
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()


@constant_when_compiled
def _has_kernels(device_type: str) -> bool:
    on_cpu = device_type == "cpu"
    return (on_cpu or device_type == "cuda") and any(
        name.startswith("cpu_") == on_cpu for name in _native.kernels()
    )


def _is_plain(tensors: tuple[Any, ...], types: tuple[type, ...]) -> bool:
    for each in tensors:
        if type(each) not in types or each.is_nested or each.layout != torch.strided:
            return False
    return not may_have_tangents()


def _with_mask(query: Any, key: Any, value: Any, mask: Any) -> tuple[Any, ...]:
    return (
        (query, key, value) if mask is None or is_causal_bias(mask) else (query, key, value, mask)
    )


def can_try(
    query: Any = None,
    key: Any = None,
    value: Any = None,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    *_others: Any,
    **_named_others: Any,
) -> bool:
    """Whether an eager call has plain tensors, and nothing else needs to see it."""
    tensors = _with_mask(query, key, value, attn_mask)
    if has_torch_function(tensors) or is_traced() or not _is_plain(tensors, _PLAIN_TYPES):
        return False
    return not dropout_p and (query.is_cpu or query.is_cuda)


def _broadcasts_to(shape: Any, whole: Any) -> bool:
    pairs = zip(shape[::-1], whole[::-1], strict=False)
    return len(shape) <= len(whole) and all(extent == 1 or extent == full for extent, full in pairs)


def can_compile(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> bool:
    """Whether rapt will accept a call, which a compiled graph cannot find out by trying."""
    if dropout_p or _is_exporting() or is_transformed():
        return False
    if not _is_plain(_with_mask(query, key, value, attn_mask), _PLAIN_TYPES + STAND_IN_TYPES):
        return False
    mask = None if is_causal_bias(attn_mask) else attn_mask
    q, k, v, mask = autocast(query, key, value, mask)
    if not _has_kernels(q.device.type) or min(q.dim(), k.dim(), v.dim()) < 2:
        return False
    if mask is not None and not (
        mask.device == q.device
        and mask.dtype in (torch.bool, torch.float32, q.dtype)
        and _broadcasts_to(mask.shape[-2:], (q.shape[-2], k.shape[-2]))
        and any(_broadcasts_to(mask.shape[:-2], each.shape[:-2]) for each in (q, k))
    ):
        return False
    return (
        q.dtype in _FLOAT_TYPES
        and q.dtype == k.dtype == v.dtype
        and q.device == k.device == v.device
        and 0 < q.shape[-1] == k.shape[-1] <= _MOST_HEAD_SIZE
        and 0 < v.shape[-1] <= _MOST_HEAD_SIZE
        and k.shape[-2] == v.shape[-2]
        and (scale is None or -_MOST_SCALE <= scale <= _MOST_SCALE)
    )
