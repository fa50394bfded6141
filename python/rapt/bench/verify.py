"""Holds a result to float64 on sampled rows, before it is timed."""

import random

import torch

from rapt._core.reference import BOUNDS, exact_attention
from rapt.bench.footprint import CHECKED_QUERIES
from rapt.bench.rows import Row
from rapt.bench.workload import Workload


def bound_of(row: Row) -> float:
    """A query that is not quantised keeps its own bound over an 8-bit cache."""
    return BOUNDS["8-bit" if row.formats.q else row.dtype_name]


def sample(count: int, extra: int) -> list[int]:
    """The first, the last and a few others."""
    return sorted({0, count - 1, *random.Random(0).choices(range(count), k=extra)})


def listed_mask(row: Row, lists: torch.Tensor, rows: list[int], length: int) -> torch.Tensor:
    """(heads, rows, keys), from one sequence's lists."""
    list_rows, keys = row.index_block
    entries = lists[:, [each // list_rows for each in rows]].long()
    # The last column takes the entries that name nothing.
    named = entries.new_zeros(*entries.shape[:2], length + 1, dtype=torch.bool)
    named.scatter_(2, torch.where(entries < 0, length, entries), True)
    by_key = named[..., torch.arange(length, device=lists.device) // keys]
    return by_key.repeat_interleave(row.heads // row.kv_heads, 0)


def exact_rows(work: Workload, index: int, rows: list[int], causal: bool) -> torch.Tensor:
    row, inputs = work.row, work.first_values
    q = work.queries_of(inputs.q, index)[rows].double()
    k, v = work.exact_keys_and_values(index)
    positions = work.integers(rows)[:, None] + row.kv_lens[index] - row.q_lens[index]
    distance = positions - torch.arange(len(k), device=k.device)
    if (mask := work.mask_of(index)) is not None:
        mask = mask[:, rows]
    if work.indices is not None:
        mask = listed_mask(row, work.indices[index], rows, len(k))
    return exact_attention(torch, q, k, v, distance, causal=causal, window=row.window, mask=mask)[0]


def relative_error(work: Workload, out: torch.Tensor, causal: bool) -> float:
    """The worst sampled query's error over all its heads, for a result of the first input set."""
    errors = []
    asking = [index for index, queries in enumerate(work.row.q_lens) if queries]
    for index in (asking[place] for place in sample(len(asking), 2)):
        rows = sample(work.row.q_lens[index], CHECKED_QUERIES - 2)
        want = exact_rows(work, index, rows, causal).flatten(1)
        got = work.queries_of(out, index)[rows].flatten(1)
        errors.append((got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30))
    return float(torch.cat(errors).max())
