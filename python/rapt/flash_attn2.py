"""The forward calls of FlashAttention 2, on the CPU or a GPU.

Causality and windows are anchored at the bottom right. A row with no visible key gives zeros and
an LSE of +inf. `deterministic` and the `max_seqlen` arguments change nothing.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rapt._integrations import flash
from rapt._integrations.flash_cache import NewTokens, attend_cache, cache_names, cache_options
from rapt._torch.inference_only import refuse_dropout
from rapt._torch.tensors import as_tensor, require_tensors

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_NAMES = {"page_table": "block_table", "kv_lens": "cu_seqlens_k.diff()"}


def _with_empty_rows_positive(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return out, torch.nan_to_num(lse, nan=math.nan, posinf=math.inf, neginf=math.inf)


def _attend(q: Tensor, k: Tensor, v: Tensor, dropout_p: float, options: flash.Options) -> Any:
    if dropout_p:
        refuse_dropout("dropout_p", dropout_p)
    result = flash.attend(q, k, v, options, names=_NAMES)
    if not options["return_lse"]:
        return result
    # Without dropout, FlashAttention's probabilities are empty too.
    return *_with_empty_rows_positive(*result), q.new_empty(0)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, seqlen, heads, dim) tensors.

    Returns:
        The output; or with `return_attn_probs`, (output, LSE of (batch, heads, seqlen), empty).
    """
    options = flash.score_options(softmax_scale, causal, window_size, softcap, return_attn_probs)
    options["alibi_slopes"] = alibi_slopes
    return _attend(q, k, v, dropout_p, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with kv of (batch, seqlen, 2, heads, dim)."""
    k, v = flash.unstack("kv", kv, 2, rank=5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with qkv of (batch, seqlen, 3, heads, dim)."""
    q, k, v = flash.unstack("qkv", qkv, 3, rank=5)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention over packed (total, heads, dim) tensors. With `block_table`, k and v are pools.

    Returns:
        The output; or with `return_attn_probs`, (output, LSE of (heads, total), empty).
    """
    options = flash.score_options(softmax_scale, causal, window_size, softcap, return_attn_probs)
    options |= {"layout": "thd", "cu_seqlens_q": cu_seqlens_q, "alibi_slopes": alibi_slopes}
    if block_table is None:
        options["cu_seqlens_kv"] = cu_seqlens_k
    elif cu_seqlens_k is None:
        raise ValueError("block_table is given; it needs cu_seqlens_k")
    else:
        options |= {"page_table": block_table, "kv_lens": as_tensor(cu_seqlens_k, k).diff()}
    return _attend(q, k, v, dropout_p, options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with kv of (total, 2, heads, dim)."""
    k, v = flash.unstack("kv", kv, 2, rank=4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func`, with qkv of (total, 3, heads, dim)."""
    q, k, v = flash.unstack("qkv", qkv, 3, rank=4)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches after `cache_seqlens` tokens, and attends to the caches.

    New keys are rotated from position `cache_seqlens` on. So are the queries if the call is causal
    or has a window; otherwise all of them take that first position. `cache_seqlens` counts
    `cache_leftpad` in, and is left as it is.

    Returns:
        The output; or with `return_softmax_lse`, (output, LSE of (batch, heads, seqlen)).
    """
    options = flash.score_options(softmax_scale, causal, window_size, softcap, return_softmax_lse)
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    if cache_batch_idx is None and block_table is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    options |= cache_options(k_cache, q.shape[0], cache_seqlens, cache_batch_idx, block_table)
    options["kv_starts"] = cache_leftpad
    options["alibi_slopes"] = alibi_slopes
    options["num_splits"] = num_splits if num_splits > 0 else None
    new = NewTokens(k, v, rotary_cos, rotary_sin, rotary_interleaved)
    names = cache_names("block_table", block_table, cache_batch_idx)
    result = attend_cache(q, k_cache, v_cache, new, cache_seqlens is not None, options, names)
    return _with_empty_rows_positive(*result) if return_softmax_lse else result
