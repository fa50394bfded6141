"""The forward calls of FlashAttention 3, on the CPU or a GPU.

Causality and windows are anchored at the bottom right. A row with no visible key gives zeros and
an LSE of -inf. float8 inputs take float32 descales of (batch, KV heads), and give bfloat16.
`pack_gqa`, `sm_margin`, `scheduler_metadata`, `deterministic` and the `max_seqlen` arguments change
nothing. The arguments that can only be named are those that SGLang adds.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._integrations import flash
from rapt._integrations.flash_cache import NewTokens, attend_cache, cache_names, cache_options
from rapt._torch.tensors import require_tensors

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def _sglang_options(sinks: Tensor | None, out: Tensor | None, ver: int) -> flash.Options:
    if ver not in (3, 4):
        raise ValueError(f"ver is {ver!r:.80}; it needs 3 or 4, which give the same")
    if out is None:
        return {"sinks": sinks}
    require_tensors(out=out)
    return {"sinks": sinks, "out": out, "out_dtype": out.dtype}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over (batch, seqlen, heads, dim) tensors.

    Returns:
        The output; or with `return_attn_probs`, (output, LSE of (batch, heads, seqlen)).
    """
    options = flash.score_options(softmax_scale, causal, window_size, softcap, return_attn_probs)
    options |= flash.qv_option(qv, q_descale)
    options["num_splits"] = num_splits if num_splits > 1 else None
    return flash.attend(q, k, v, options, (q_descale, k_descale, v_descale), chunk=attention_chunk)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func`, with qkv of (batch, seqlen, 3, heads, dim).

    With `num_heads_q`, qkv may be (batch, seqlen, heads, dim), holding the heads of q, k and v.
    """
    require_tensors(qkv=qkv)
    if qkv.dim() == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if kv_heads < 1 or odd or num_heads_q < 1:
            raise ValueError(
                f"num_heads_q is {num_heads_q}; of the {qkv.shape[2]} heads of qkv, "
                "it needs to leave as many for k as for v"
            )
        q, k, v = qkv.split([num_heads_q, kv_heads, kv_heads], 2)
    else:
        q, k, v = flash.unstack("qkv", qkv, 3, rank=5)
        if num_heads_q not in (None, q.shape[2]):
            raise ValueError(f"num_heads_q is {num_heads_q}; qkv has {q.shape[2]} heads of q")
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    page_table: Tensor | None = None,
    only_qv: bool = False,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    ver: int = 3,
) -> Any:
    """Attention over packed (total, heads, dim) tensors. A side with no prefix sums is dense.

    Only the first `seqused_q` and `seqused_k` tokens of each sequence count. Other rows give zeros.

    Returns:
        The output; or with `return_attn_probs`, (output, LSE of (heads, total)).
        `return_softmax_lse` is SGLang's name for that flag.
    """
    if only_qv:
        require_tensors(qv=qv)
        q, k, k_descale, qv = qv, v, v_descale, None
    return_lse = return_attn_probs or return_softmax_lse
    options = flash.score_options(softmax_scale, causal, window_size, softcap, return_lse)
    options |= flash.qv_option(qv, q_descale) | _sglang_options(sinks, out, ver)
    options["num_splits"] = num_splits if num_splits > 1 else None
    require_tensors(q=q, k=k)
    options |= {"q_lens": seqused_q, "kv_lens": seqused_k, "cu_seqlens_kv": cu_seqlens_k}
    options["page_table"] = page_table
    descales = (q_descale, k_descale, v_descale)
    if cu_seqlens_q is not None:
        options |= {"layout": "thd", "cu_seqlens_q": cu_seqlens_q}
        if cu_seqlens_k is None:
            batch = k.shape[0] if page_table is None else len(page_table)
            options |= cache_options(k, batch, seqused_k, None, page_table, packed=True)
    elif cu_seqlens_k is not None:
        return _attend_dense_to_packed(q, k, v, qv, options, descales, attention_chunk)
    return flash.attend(q, k, v, options, descales, chunk=attention_chunk)


def _attend_dense_to_packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Tensor | None,
    options: flash.Options,
    descales: flash.Descales,
    chunk: int,
) -> Any:
    if q.dim() != 4:
        raise ValueError(f"q has shape {tuple(q.shape)}; without cu_seqlens_q it needs four axes")
    rows = q.shape[:2]
    starts = torch.arange(rows[0] + 1, device=q.device) * rows[1]
    options |= {"layout": "thd", "cu_seqlens_q": starts}
    if qv is not None:
        if qv.shape[:-1] != q.shape[:-1]:
            raise ValueError(f"qv has shape {tuple(qv.shape)}; it needs q's, with v's head size")
        options |= flash.qv_option(qv.flatten(0, 1), descales[0])
    given = options.pop("out", None)
    if given is not None and given.shape != (shape := (*q.shape[:-1], v.shape[-1])):
        raise ValueError(f"out has shape {tuple(given.shape)}; it needs {shape}")
    result = flash.attend(q.flatten(0, 1), k, v, options, descales, chunk=chunk)
    out, lse = result if options["return_lse"] else (result, None)
    out = out.unflatten(0, rows) if given is None else given.copy_(out.unflatten(0, rows))
    if lse is not None:
        lse = lse.unflatten(1, rows).transpose(0, 1).contiguous()
    return out if lse is None else (out, lse)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Combines results over disjoint keys.

    Args:
        out_partial, lse_partial: (splits, batch, seqlen, heads, dim), and the same without dim.
        out: Where to write the result.
        out_dtype: The result's type, by default that of `out_partial`.

    Returns:
        The output, and the LSE of (batch, seqlen, heads).
    """
    require_tensors(out_partial=out_partial, lse_partial=lse_partial)
    if out_partial.dim() != 5 or lse_partial.shape != out_partial.shape[:4]:
        raise ValueError(
            f"out_partial and lse_partial have shapes {tuple(out_partial.shape)} and "
            f"{tuple(lse_partial.shape)}; they need (splits, batch, seqlen, heads, dim), "
            "and the same without dim"
        )
    dtype = out_dtype or out_partial.dtype
    is_float = isinstance(dtype, torch.dtype) and dtype.is_floating_point
    if not is_float or (out is not None and out.dtype != dtype):
        raise TypeError(f"out_dtype is {dtype}; it needs a float type, and that of any out")
    if out is not None and out.shape != out_partial.shape[1:]:
        raise ValueError(
            f"out has shape {tuple(out.shape)}; it needs {tuple(out_partial.shape[1:])}"
        )
    total, lse = rapt.merge(out_partial, lse_partial.transpose(2, 3), layout="bshd")
    return total.to(dtype) if out is None else out.copy_(total), lse.transpose(1, 2)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Any = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    only_qv: bool = False,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    ver: int = 3,
    max_seqlen_k: int | None = None,
) -> Any:
    """Writes k and v into the caches after `cache_seqlens` tokens, and attends to the caches.

    New keys are rotated from position `rotary_seqlens` on, which is `cache_seqlens` by default. So
    are the queries if the call is causal or has a window or chunks; otherwise all of them take that
    first position. `cache_seqlens` counts `cache_leftpad` in, and is left as it is. `cu_seqlens_q`
    and `cu_seqlens_k_new` say that q, and k and v, are packed.

    Returns:
        The output; or with `return_softmax_lse`, (output, LSE, empty, empty). FlashAttention gives
        its scratch memory in the last two.
    """
    if only_qv:
        if k is not None:
            raise ValueError("k is given; with only_qv it needs to be left out")
        require_tensors(qv=qv)
        q, k_cache, k_descale, qv = qv, v_cache, v_descale, None
    options = flash.score_options(softmax_scale, causal, window_size, softcap, return_softmax_lse)
    options |= flash.qv_option(qv, q_descale) | _sglang_options(sinks, out, ver)
    require_tensors(q=q, k_cache=k_cache)
    batch, packed = q.shape[0], False
    if cu_seqlens_q is not None:
        options |= {"layout": "thd", "cu_seqlens_q": cu_seqlens_q}
        batch, packed = len(cu_seqlens_q) - 1, True
    options |= cache_options(k_cache, batch, cache_seqlens, cache_batch_idx, page_table, packed)
    options["kv_starts"] = cache_leftpad
    options["num_splits"] = num_splits if num_splits > 0 else None
    new = NewTokens(
        k, v, rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens, cu_seqlens_k_new
    )
    descales = (q_descale, k_descale, v_descale)
    names = cache_names("page_table", page_table, cache_batch_idx)
    result = attend_cache(
        q,
        k_cache,
        v_cache,
        new,
        cache_seqlens is not None,
        options,
        names,
        descales,
        0 if attention_chunk is None else attention_chunk,
    )
    if not return_softmax_lse:
        return result
    nothing = result[1].new_empty(0)
    return *result, nothing, nothing


def get_scheduler_metadata(*_shapes: Any, **_hints: Any) -> None:
    """Gives None, a valid `scheduler_metadata`: rapt's kernels schedule themselves."""
