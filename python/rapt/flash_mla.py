"""The latent attention of FlashMLA, on the CPU or a GPU, for any head count and page size.

An LSE is a natural log that leaves out the sink, and is +inf for a query that sees no key.
"""

import math
from typing import Any

import torch
from torch import Tensor

import rapt
from rapt._integrations import mla_cache
from rapt._integrations.mla_cache import Cache, require_shape
from rapt._torch.inference_only import forward_only
from rapt._torch.tensors import accumulator_type, as_tensor, require_tensor, require_tensors

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

# The LSE of n scores times this, divided by it, is within log(n) / 2^20 of their maximum.
_SHARPNESS = 2.0**20
_FEW_COLUMNS = 64


class FlashMLASchedMeta:
    """Holds nothing: rapt's kernels schedule themselves, so one serves calls of any lengths."""


def get_mla_metadata(*_shapes: Any, **_hints: Any) -> tuple[FlashMLASchedMeta, None]:
    """Gives a valid `tile_scheduler_metadata` and `num_splits`."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | None,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attends to a paged cache whose first `head_dim_v` columns are the values.

    Args:
        q: (batch, queries, heads, dim).
        k_cache: (pages, page size, KV heads, dim). With `is_fp8_kvcache` its last axis is a
            record's bytes: 656 for a dim of 576, and 584 or 528 for 512.
        block_table, cache_seqlens: Each sequence's pages and keys. `indices` stands in for both.
        indices: (batch, queries, n): slots of the cache, page * page size + row, or -1 for none.
        attn_sink: (heads,): one more logit in each query's denominator.
        extra_k_cache, extra_indices_in_kvcache: A second cache, and lists of its slots.
        topk_length, extra_topk_length: (batch,): how many entries of each list count.

    Returns:
        The output, and the LSE of (batch, heads, queries).
    """
    require_tensors(q=q, k_cache=k_cache)
    require_shape("q", q, batch=None, queries=None, heads=None, dim=None)
    cache = Cache("k_cache", k_cache, q, head_dim_v, is_fp8_kvcache)
    out, sink = _read_out(out, q, head_dim_v), _read_sink(attn_sink, q)
    options = {"scale": softmax_scale, "batch_invariant": enable_batch_invariant}
    _require_with("indices", indices, topk_length=topk_length, extra_k_cache=extra_k_cache)
    _require_with(
        "extra_k_cache", extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache, extra_topk_length=extra_topk_length,
    )  # fmt: skip
    if indices is None:
        if block_table is None or cache_seqlens is None:
            raise ValueError("without indices, the call needs block_table and cache_seqlens")
        options |= {"page_table": block_table, "kv_lens": cache_seqlens, "causal": causal}
        lse = _attend(q, [(cache, options)], sink, out)
    else:
        if causal:
            raise ValueError("causal is True; with indices it needs False")
        listed = [(cache, _read_lists(q, "indices", indices, "topk_length", topk_length))]
        if extra_k_cache is not None:
            listed.append((
                Cache("extra_k_cache", extra_k_cache, q, head_dim_v, is_fp8_kvcache),
                _read_lists(
                    q, "extra_indices_in_kvcache", extra_indices_in_kvcache, "extra_topk_length",
                    extra_topk_length,
                ),
            ))  # fmt: skip
        if not out.is_contiguous():
            raise ValueError(f"out has strides {out.stride()}; it needs to be contiguous")
        parts = [each.at_slots(slots.flatten(0, 1), options) for each, slots in listed]
        lse = _attend(q.flatten(0, 1)[:, None], parts, sink, out.flatten(0, 1)[:, None])
        lse = lse.view(q.shape[:3]).transpose(1, 2)
    return forward_only((out, lse), q, k_cache, extra_k_cache, attn_sink)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    return_max_logits: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Attends each query to the keys that its list names. Their first `d_v` columns are the values.

    Args:
        q, kv: (queries, heads, dim) and (keys, 1, dim).
        indices: (queries, 1, n). An entry below 0, or past the keys, names none.
        attn_sink: (heads,): one more logit in each query's denominator.
        topk_length: (queries,): how many entries of each list count.
        return_max_logits: They take a second pass over the listed keys. False gives None for them.

    Returns:
        The output; and the largest scaled score and the LSE, each of (queries, heads).
    """
    require_tensors(q=q, kv=kv)
    require_shape("q", q, queries=None, heads=None, dim=None)
    require_shape("kv", kv, keys=None, kv_heads=1, dim=q.shape[-1])
    if sm_scale is None:
        raise TypeError("sm_scale is None; it needs a number")
    cache = Cache("kv", kv[None], q, d_v, False)
    out, sink = _read_out(out, q, d_v), _read_sink(attn_sink, q)
    rows = q[:, None]  # each query is a sequence
    slots = _read_lists(rows, "indices", indices, "topk_length", topk_length)[:, 0]
    cache, options = cache.at_slots(slots, {"scale": sm_scale})
    lse = _attend(rows, [(cache, options)], sink, out[:, None])[..., 0]
    max_logits = None
    if return_max_logits:
        options.update(scale=sm_scale * _SHARPNESS, layout="bshd", return_lse=True)
        _, sharp = rapt.attention(rows, cache.pages, cache.pages[..., :_FEW_COLUMNS], **options)
        max_logits = sharp[..., 0] / _SHARPNESS
    return forward_only((out, max_logits, lse), q, kv, attn_sink)


def _require_with(needed: str, given: Any, **dependents: Any) -> None:
    for name, dependent in dependents.items():
        if given is None and dependent is not None:
            raise ValueError(f"{name} is given; it needs {needed}")


def _read_out(out: Tensor | None, q: Tensor, v_dim: int) -> Tensor:
    shape = (*q.shape[:-1], v_dim)
    if out is None:
        return q.new_empty(shape)
    require_tensor("out", out)
    if out.shape != shape or out.device != q.device:
        raise ValueError(
            f"out has shape {tuple(out.shape)} on {out.device}; it needs {shape} on {q.device}"
        )
    if out.dtype != q.dtype:
        raise TypeError(f"out has type {out.dtype}; it needs q's, {q.dtype}")
    return out


def _read_sink(sink: Tensor | None, q: Tensor) -> Tensor | None:
    if sink is None:
        return None
    sink = as_tensor(sink, q, torch.float32)
    require_shape("attn_sink", sink, heads=q.shape[-2])
    return sink


def _read_integers(name: str, given: Any, q: Tensor, **axes: int | None) -> Tensor:
    if given is None:
        raise ValueError(f"{name} is None; it needs ({', '.join(axes)})")
    tensor: Tensor = as_tensor(given, q)
    require_shape(name, tensor, **axes)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has type {tensor.dtype}; it needs int32 or int64")
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}; it needs q's device, {q.device}")
    return tensor


def _read_lists(q: Tensor, name: str, given: Any, lengths_name: str, lengths: Any) -> Tensor:
    """(batch, queries, n), with -1 past each list's length."""
    slots = _read_integers(name, given, q, batch=q.shape[0], queries=q.shape[1], topk=None)
    if lengths is None:
        return slots
    lengths = _read_integers(lengths_name, lengths, q, batch=q.shape[0])
    places = torch.arange(slots.shape[-1], device=q.device)
    return torch.where(places < lengths[:, None, None], slots, -1)


@torch.no_grad()
def _attend(q: Tensor, parts: list[mla_cache.Part], sink: Tensor | None, out: Tensor) -> Tensor:
    """Writes `out`, which is rounded once, and gives the LSE of (batch, heads, queries)."""
    is_whole = len(parts) == 1 and sink is None
    outs = [out if is_whole else out.new_empty(out.shape, dtype=accumulator_type(q)) for _ in parts]
    lses = [
        cache.attend(q, into, options) for (cache, options), into in zip(parts, outs, strict=True)
    ]
    total, lse = rapt.merge(outs, lses, layout="bshd") if len(parts) > 1 else (outs[0], lses[0])
    if sink is not None:
        # The kernels' own sink would join the LSE, from which it cannot be taken out again.
        largest = torch.finfo(lse.dtype).max
        share = torch.sigmoid(lse.transpose(1, 2) - sink.to(lse.dtype).clamp(-largest, largest))
        torch.mul(total, share[..., None], out=out)
    elif not is_whole:
        out.copy_(total)
    return lse.nan_to_num(math.nan, math.inf, math.inf)
