"""The KV cache of FlashAttention 2 and 3: finding a sequence's keys, and appending to them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import rapt
from rapt import _native
from rapt._api.calls import call
from rapt._integrations.flash import (
    FLOAT8,
    INTEGERS,
    Descales,
    Names,
    Options,
    attend,
    operands,
    read_chunk,
    reword,
)
from rapt._integrations.flash_chunks import chunk_ranges
from rapt._torch.inference_only import forward_only
from rapt._torch.private import is_traced
from rapt._torch.tensors import as_tensor

_CACHES = {"k": "k_cache", "v": "v_cache"}


class NewTokens(NamedTuple):
    """What a call appends to its cache, and how it rotates that and its queries."""

    k: Tensor | None
    v: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_interleaved: bool
    rotary_seqlens: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None


def _pick_rows(table: Tensor, indices: Tensor) -> Tensor:
    """A row that does not exist gets no pages. Indexing would wrap, or lose a GPU's context."""
    if table.dim() != 2 or (len(indices) > 0 and len(table) == 0):
        raise ValueError(f"the page table has shape {tuple(table.shape)}; it needs rows of pages")
    rows = indices.clamp(0, len(table) - 1)
    return torch.where((rows == indices)[:, None], table[rows], -1)


def cache_options(
    k_cache: Tensor,
    batch: int,
    cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None,
    page_table: Tensor | None,
    packed: bool = False,
) -> Options:
    """Where each sequence's keys are. A row of a dense cache is picked as one large page."""
    if k_cache.dim() != 4:
        raise ValueError(f"the keys have shape {tuple(k_cache.shape)}; they need four axes")
    page_table = as_tensor(page_table, k_cache)
    if cache_batch_idx is not None:
        cache_batch_idx = as_tensor(cache_batch_idx, k_cache)
        if cache_batch_idx.shape != (batch,):
            raise ValueError(
                f"cache_batch_idx has shape {tuple(cache_batch_idx.shape)}; it needs ({batch},)"
            )
        if cache_batch_idx.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"cache_batch_idx is {cache_batch_idx.dtype}; it needs int32 or int64")
        if page_table is None:
            page_table = cache_batch_idx[:, None]
        else:
            page_table = _pick_rows(page_table, cache_batch_idx)
    elif page_table is None and packed:
        if k_cache.shape[0] != batch:
            raise ValueError(f"the keys have a batch of {k_cache.shape[0]}; they need {batch}")
        page_table = torch.arange(batch, dtype=torch.int32, device=k_cache.device)[:, None]
    if cache_seqlens is None and page_table is not None:
        cache_seqlens = page_table.shape[-1] * k_cache.shape[1]
    if isinstance(cache_seqlens, INTEGERS):
        cache_seqlens = k_cache.new_full((batch,), cache_seqlens, dtype=torch.int32)
    return {"kv_lens": cache_seqlens, "page_table": page_table}


def cache_names(table_name: str, table: Tensor | None, cache_batch_idx: Tensor | None) -> Names:
    """What `flash_attn_with_kvcache` calls the arguments that rapt's errors name."""
    if cache_batch_idx is not None:
        table_name = "cache_batch_idx" if table is None else f"{table_name}[cache_batch_idx]"
    return {
        "kv_lens": "cache_seqlens", "kv_starts": "cache_leftpad", "page_table": table_name,
        "cu_seqlens": "cu_seqlens_k_new", "rotary_positions": "rotary_seqlens",
    }  # fmt: skip


def _check_new_tokens(new: NewTokens, has_lengths: bool) -> None:
    if new.k is None:
        for name in ("v", "rotary_cos", "rotary_sin"):
            if getattr(new, name) is not None:
                raise ValueError(f"{name} is given; it needs k, the new keys")
    elif new.v is None or not has_lengths:
        raise ValueError("k is given; it needs v and cache_seqlens")


def _check_leftpad(leftpad: Tensor | None) -> None:
    """Only attention reads it, by when the cache has been written."""
    if leftpad is not None and leftpad.is_cpu and (leftpad < 0).any():
        index = int(leftpad.argmin())
        raise ValueError(f"cache_leftpad[{index}] is {int(leftpad[index])}; it needs 0 or more")


def _as_halves(k_cache: Tensor, v_cache: Tensor, new: NewTokens) -> list[Tensor]:
    """8-bit tokens are appended as they are, so they are copied two elements at a time."""
    tensors = []
    for name, cache, tokens in (("k", k_cache, new.k), ("v", v_cache, new.v)):
        assert tokens is not None
        if tokens.dtype != cache.dtype or cache.dtype not in FLOAT8:
            raise TypeError(f"{name} and {name}_cache need one float8 type, beside a float8 cache")
        if cache.stride(-1) != 1 or cache.shape[-1] % 2:
            raise ValueError(f"{name}_cache needs contiguous rows of an even size, to get float8")
        tensors += [cache.view(torch.float16), tokens.contiguous().view(torch.float16)]
    return [*tensors[::2], *tensors[1::2]]


def attend_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    new: NewTokens,
    has_lengths: bool,
    options: Options,
    names: Names,
    descales: Descales | None = None,
    chunk: int = 0,
) -> Any:
    """Appends any new tokens in one launch, and attends."""
    _check_new_tokens(new, has_lengths)
    if new.k is None:
        return attend(q, k_cache, v_cache, options, descales, names | _CACHES, chunk)
    try:
        return _append_and_attend(q, k_cache, v_cache, new, options, descales, read_chunk(chunk))
    except (TypeError, ValueError) as error:
        reword(error, names)
        raise


def _append_and_attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    new: NewTokens,
    options: Options,
    descales: Descales | None,
    chunk: int,
) -> Any:
    queries, keys, values = operands(q, k_cache, v_cache, descales)
    if not is_traced():
        _native.explain(queries, keys, values, options)  # fails before any write
        _check_leftpad(as_tensor(options["kv_starts"], q))
    moved: Sequence[Any] = (k_cache, v_cache, new.k, new.v)
    rotates = new.rotary_cos is not None
    if k_cache.dtype in FLOAT8 and not rotates:
        moved = _as_halves(k_cache, v_cache, new)
    sees_all_keys = not options["causal"] and options["window"] == (-1, -1) and chunk <= 0
    options["kv_lens"], rotated = call("step_cache", (
        *moved, options["kv_lens"], "bshd", new.cu_seqlens_k_new, options["page_table"],
        new.rotary_cos, new.rotary_sin, new.rotary_seqlens if rotates else None,
        q if rotates else None, options.get("cu_seqlens_q") if rotates else None,
        new.rotary_interleaved, sees_all_keys,
    ))  # fmt: skip
    if chunk > 0:
        options["key_ranges"] = chunk_ranges(q, k_cache, options, chunk)
    if rotates:
        queries = operands(rotated, k_cache, v_cache, descales)[0]
    result = rapt.attention(queries, keys, values, **options)
    return forward_only(result, new.k, new.v)  # which reach it through the caches
