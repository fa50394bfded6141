"""The meaning of `rapt.attention`, in float64, one sequence at a time. It shares no rapt code."""

import itertools
import math
from dataclasses import dataclass

import torch


@dataclass
class Expected:
    """One sequence's result. Its rows are `rows` of batch entry `outer` in the heads-first view."""

    outer: int
    rows: slice
    out: torch.Tensor  # (Hq, rows, Dv)
    lse: torch.Tensor  # (Hq, rows)
    typical: torch.Tensor  # (Hq, rows): a row's norm if its terms neither cancel nor line up


def heads_first(tensor, layout):
    """A (outer, heads, tokens, dim) view of a tensor or pool in any layout."""
    if tensor.dim() == 3:
        tensor = tensor[None]
    return tensor if layout == "bhsd" else tensor.transpose(1, 2)


def as_list(values):
    return values.tolist() if hasattr(values, "tolist") else values


def locate(tensor, packed, lens, prefix_sums):
    """(outer index, first row, length) of each sequence of a heads-first tensor."""
    lens, prefix_sums = as_list(lens), as_list(prefix_sums)
    if not packed:
        lens = [tensor.shape[2]] * tensor.shape[0] if lens is None else lens
        return [(index, 0, length) for index, length in enumerate(lens)]
    if prefix_sums is None:
        return [(0, sum(lens[:index]), length) for index, length in enumerate(lens)]
    if lens is None:
        lens = [end - start for start, end in itertools.pairwise(prefix_sums)]
    return [(0, start, length) for start, length in zip(prefix_sums, lens, strict=False)]


def gather_pages(pool, pages, length):
    if length == 0 or len(pool) == 0:
        return pool.new_zeros(pool.shape[1], length, pool.shape[3])
    used = pages[: math.ceil(length / pool.shape[2])].long().clamp(min=0)
    return pool[used].transpose(0, 1).flatten(1, 2)[:, :length]


def mask_of_sequence(mask, index, queries, keys):
    mask = mask[(None,) * (4 - mask.dim())]
    return mask[index if len(mask) > 1 else 0, :, :queries, :keys]


def of_queries(tensor, outer, rows):
    """(H or 1, queries, n): each query's list or range, from a broadcast (B, H, lists, n)."""
    tensor = tensor[(None,) * (4 - tensor.dim())]
    own = tensor[outer if len(tensor) > 1 else 0].long()
    return own[:, rows if own.shape[1] != 1 else 0 * rows]


def listed(lists, width, keys):
    """(H or 1, queries, keys): whether the query's list names the key."""
    entries = math.ceil(keys / width)
    named = torch.zeros(*lists.shape[:2], entries + 1, dtype=torch.bool, device=lists.device)
    named.scatter_(2, lists.masked_fill((lists < 0) | (lists > entries), entries), True)
    return named[..., torch.arange(keys, device=lists.device) // width]


def attend_sequence(
    q, k, v, *, scale, offset, start, causal, window, softcap, slopes, mask, sinks,
    qv=None, named=None, ranges=None,
):  # fmt: skip
    """q is (Hq, Sq, D), and k and v (Hkv, Skv, ...). Returns out, lse and the typical norms.

    `named` is what `listed` gives, and `ranges` is (Sq, 2).
    """
    heads, queries, dim = q.shape
    kv_heads, keys, v_dim = v.shape
    stacked = heads // kv_heads * queries
    position = torch.arange(queries, device=q.device)[:, None] + offset
    key = torch.arange(keys, device=q.device)[None, :]

    visible = (key >= start).expand(queries, keys)
    if causal:
        visible = visible & (key <= position)
    if window[0] >= 0:
        visible = visible & (key >= position - window[0])
    if window[1] >= 0:
        visible = visible & (key <= position + window[1])
    if ranges is not None:
        visible = visible & (key >= ranges[:, :1]) & (key < ranges[:, 1:])
    if named is not None:
        visible = visible & named
    v = torch.where(visible.any(-2)[..., None], v.double(), 0)
    if named is not None and len(named) > 1:
        visible = visible.repeat_interleave(heads // kv_heads, 0)

    scores = q.double().reshape(kv_heads, stacked, dim) @ k.double().mT
    if qv is not None:
        scores += qv.double().reshape(kv_heads, stacked, v_dim) @ v.mT
    scores = scores.reshape(heads, queries, keys).mul_(scale)
    if softcap:
        scores = scores.div_(softcap).tanh_().mul_(softcap)
    if slopes is not None:
        # Softmax ignores a row's common distance, which would cost even float64 its low bits.
        distance = (position - key).abs()
        common = (position - position.clamp(0, max(keys - 1, 0))).abs()
        scores -= slopes.double()[:, None, None] * (distance - common)
        shift = -slopes.double()[:, None] * common[:, 0]
    else:
        shift = 0.0
    if mask is not None and mask.dtype == torch.bool:
        visible = visible & mask
    elif mask is not None:
        visible = visible & (mask != -math.inf)
        scores += mask
    scores.masked_fill_(~visible, -math.inf)

    top = scores.amax(-1) if keys else scores.new_full((heads, queries), -math.inf)
    empty = top == -math.inf
    weights = scores.sub_(top.masked_fill(empty, 0)[..., None]).exp_()
    total = weights.sum(-1)
    lse = top + shift + total.log()
    factor = 1 / total
    if sinks is not None:
        sink = sinks.double()[:, None]
        factor = factor * torch.sigmoid(lse - sink)
        lse = torch.logaddexp(lse, sink)
    weights = weights.mul_(factor.masked_fill(empty, 0)[..., None]).reshape(kv_heads, stacked, keys)
    out = (weights @ v).reshape(heads, queries, v_dim).masked_fill(empty[..., None], 0)
    typical = (weights.square_() @ v.square().sum(-1, keepdim=True)).sqrt()
    return out, lse, typical.reshape(heads, queries)


def pad_rows(out, lse, typical, rows, sinks):
    """Dense rows past the query count are rows with no visible key."""
    spare = rows - lse.shape[1]
    if spare == 0:
        return out, lse, typical
    pad = torch.nn.functional.pad
    lse = pad(lse, (0, spare), value=-math.inf)
    if sinks is not None:
        lse[:, -spare:] = sinks[:, None]
    return pad(out, (0, 0, 0, spare)), lse, pad(typical, (0, spare))


def reference(
    q, k, v, *, layout="bhsd", scale=None, causal=False, window=(-1, -1), q_offset=None,
    softcap=0.0, mask=None, alibi_slopes=None, sinks=None, q_lens=None, kv_lens=None,
    kv_starts=None, cu_seqlens_q=None, cu_seqlens_kv=None, page_table=None,
    qv=None, indices=None, index_block=(1, 1), key_ranges=None,
    num_splits=None, batch_invariant=False, out_dtype=None, shared_prefix=None,
):  # fmt: skip
    """An `Expected` for each sequence. The last four arguments do not change the meaning."""
    del num_splits, batch_invariant, out_dtype, shared_prefix
    packed = layout == "thd"
    q, k, v = (heads_first(tensor, layout) for tensor in (q, k, v))
    query_places = locate(q, packed, q_lens, cu_seqlens_q)
    key_places = locate(k, packed and page_table is None, kv_lens, cu_seqlens_kv)
    starts, offsets = as_list(kv_starts), as_list(q_offset)
    if scale is None:
        scale = max(q.shape[3] + (0 if qv is None else v.shape[3]), 1) ** -0.5

    results = []
    for index, (outer, first, queries) in enumerate(query_places):
        key_outer, first_key, keys = key_places[index]
        if page_table is None:
            own = [tensor[key_outer, :, first_key : first_key + keys] for tensor in (k, v)]
        else:
            own = [gather_pages(pool, page_table[index], keys) for pool in (k, v)]
        offset = offsets[index] if isinstance(offsets, list) else offsets
        per_sequence_slopes = alibi_slopes is not None and alibi_slopes.dim() == 2
        rows, more = torch.arange(first, first + queries, device=q.device), {}
        if qv is not None:
            more["qv"] = heads_first(qv, layout)[outer, :, first : first + queries]
        if indices is not None:
            lists = of_queries(indices, outer, rows // index_block[0])
            more["named"] = listed(lists, index_block[1], keys)
        if key_ranges is not None:
            ranges = key_ranges[(None,) * (3 - key_ranges.dim())]
            more["ranges"] = of_queries(ranges[:, None], outer, rows)[0]
        result = attend_sequence(
            q[outer, :, first : first + queries],
            *own,
            scale=scale,
            offset=keys - queries if offset is None else offset,
            start=0 if starts is None else starts[index],
            causal=causal,
            window=window,
            softcap=softcap,
            slopes=alibi_slopes[index] if per_sequence_slopes else alibi_slopes,
            mask=None if mask is None else mask_of_sequence(mask, index, queries, keys),
            sinks=sinks,
            **more,
        )
        rows = queries if packed else q.shape[2]
        results.append(Expected(outer, slice(first, first + rows), *pad_rows(*result, rows, sinks)))
    return results
