"""PyTorch's `scaled_dot_product_attention`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.overrides import handle_torch_function, has_torch_function

import rapt
from rapt._torch.inference_only import refuse_dropout
from rapt._torch.private import attention_builtin, is_traced
from rapt._torch.tensors import autocast, require_tensor


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, for inference.

    Args:
        query, key, value: (..., L, E), (..., S, E) and (..., S, Ev). The leading axes broadcast.
        attn_mask: Broadcasts to (..., L, S). True attends; a float is added to the score. It may
            be `causal_upper_left` or `causal_lower_right` of `torch.nn.attention.bias`.
        dropout_p: Must be 0.
        is_causal: Query i sees keys 0 to i, whatever the lengths.
        scale: By default 1 / sqrt(E).
        enable_gqa: The heads of key and value, on axis -3, need only divide those of query.

    Raises:
        NotImplementedError: For dropout or a nested tensor, and in a backward pass.
    """
    given = (query, key, value, attn_mask)
    if has_torch_function(given) and any(isinstance(each, Proxy) for each in given):
        return handle_torch_function(
            scaled_dot_product_attention, given, *given, dropout_p, is_causal, scale, enable_gqa
        )
    if dropout_p:
        refuse_dropout("dropout_p", dropout_p)
    for name, each in (("query", query), ("key", key), ("value", value)):
        require_tensor(name, each)
        if each.is_nested:
            raise NotImplementedError(f'{name} is nested; rapt.attention packs with layout="thd"')
    if is_traced() and (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()):
        # These graphs are made to run where rapt is not.
        return attention_builtin(*given, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa)
    mask, q_offset = attn_mask, 0
    if is_causal_bias(mask):
        mask, is_causal, q_offset = None, True, _offset_of(mask, query, key)
    query, key, value, mask = autocast(query, key, value, mask)

    q, k, v, leading = query, key, value, None
    if not _is_engine_shaped(q.shape, k.shape, v.shape, enable_gqa):
        q, k, v, mask, leading = _to_four_axes(q, k, v, mask, enable_gqa)
    options: dict[str, Any]
    options = {"mask": mask, "causal": is_causal, "q_offset": q_offset, "scale": scale}
    if q.is_contiguous() or q.stride(1) > q.stride(2):
        out = rapt.attention(q, k, v, **options)
    else:
        # Stored like the query, as by PyTorch's fused kernels, so that joining the heads is free.
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = rapt.attention(q, k, v, layout="bshd", **options).transpose(1, 2)
    return out if leading is None else out.view(*leading, *out.shape[2:])


def is_causal_bias(mask: Any) -> bool:
    """Goes by name, since importing the class takes seconds."""
    return mask is not None and type(mask).__name__ == "CausalBias"


def _offset_of(bias: Any, query: Tensor, key: Tensor) -> int:
    """Like PyTorch, this takes a square bias for a top-left one of any size."""
    if bias.variant.name != "LOWER_RIGHT" or bias.seq_len_q == bias.seq_len_kv:
        return 0
    offset: int = bias.seq_len_kv - bias.seq_len_q
    if min(query.dim(), key.dim()) > 1 and offset != key.shape[-2] - query.shape[-2]:
        raise ValueError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}); it needs "
            f"the lengths of query and key, ({query.shape[-2]}, {key.shape[-2]})"
        )
    return offset


def _is_engine_shaped(q: torch.Size, k: torch.Size, v: torch.Size, grouped: bool) -> bool:
    if not (len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]):
        return False
    return q[1] == k[1] or k[1] == 1 or grouped


def _to_four_axes(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, list[int]]:
    """Broadcasts the leading axes, which it returns, and folds all but the last into a batch."""
    if min(q.dim(), k.dim(), v.dim()) < (3 if grouped else 2):
        raise ValueError(f"{_shapes(q, k, v)}; each needs two axes, or three with enable_gqa")
    rank = max(q.dim(), k.dim(), v.dim())
    padded = [[1] * (max(rank, 4) - each.dim()) + list(each.shape[:-2]) for each in (q, k, v)]
    q_heads, k_heads, v_heads = (shape[-1] for shape in padded)
    if grouped:
        if min(k_heads, v_heads) == 0 or q_heads % k_heads or q_heads % v_heads:
            raise ValueError(
                f"{_shapes(q, k, v)}; the heads of query need to be a multiple of both"
            )
        padded = [[*shape[:-1], q_heads] for shape in padded]

    leading = []
    for extents in zip(*padded, strict=True):
        others = [extent for extent in extents if extent != 1]
        if any(extent != others[0] for extent in others):
            raise ValueError(
                f"{_shapes(q, k, v)}; their leading axes need to broadcast, "
                "or enable_gqa=True if only their heads differ"
            )
        leading.append(others[0] if others else 1)
    *batch, heads = leading

    kv_heads = k_heads if v_heads in (1, k_heads) else v_heads if k_heads == 1 else heads
    q, k, v = _fold(q, batch, heads), _fold(k, batch, kv_heads), _fold(v, batch, kv_heads)
    if mask is not None and len(batch) > 1:
        require_tensor("attn_mask", mask)
        mask = _fold_mask(mask, batch) if mask.dim() > 3 else mask
    return q, k, v, mask, leading[len(leading) - (rank - 2) :]


def _shapes(q: Tensor, k: Tensor, v: Tensor) -> str:
    return f"query, key and value have shapes {tuple(q.shape)}, {tuple(k.shape)}, {tuple(v.shape)}"


def _fold(tensor: Tensor, batch: list[int], heads: int) -> Tensor:
    if tensor.dim() > 2 and tensor.shape[-3] not in (1, heads):
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    rest = (heads, *tensor.shape[-2:])
    return tensor.expand(*batch, *rest).reshape(math.prod(batch), *rest)


def _fold_mask(mask: Tensor, batch: list[int]) -> Tensor:
    own = list(mask.shape[:-3])
    aligned = zip(own[::-1], batch[::-1], strict=False)
    if len(own) > len(batch) or any(extent not in (1, whole) for extent, whole in aligned):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}; "
            f"its axes before the heads need to broadcast to {tuple(batch)}"
        )
    return _fold(mask, batch, mask.shape[-3])
