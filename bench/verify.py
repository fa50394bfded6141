"""Holds a result to float64 on sampled rows, before it is timed."""

import math
import random

import torch

from bench.rows import Row
from bench.workload import Workload

BOUNDS = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 5e-3}
EIGHT_BIT_BOUND = 4e-2


def bound_of(row: Row) -> float:
    """A query that is not quantised keeps its own bound over an 8-bit cache."""
    return EIGHT_BIT_BOUND if row.formats.q else BOUNDS[row.dtype]


def sample(count: int, extra: int) -> list[int]:
    """The first, the last and a few others."""
    return sorted({0, count - 1, *random.Random(0).choices(range(count), k=extra)})


def exact_rows(work: Workload, index: int, rows: list[int], causal: bool) -> torch.Tensor:
    row, inputs = work.row, work.first_values
    q = work.queries_of(inputs.q, index)[rows].double().unflatten(1, (row.kv_heads, -1))
    k, v = (work.keys_of(tensor, index).double() for tensor in (inputs.k, inputs.v))
    scores = torch.einsum("qhgd,khd->hgqk", q, k) / math.sqrt(row.dim)
    if causal:
        position = work.integers(rows)[:, None] + row.kv_lens[index] - row.q_lens[index]
        scores.masked_fill_(torch.arange(len(k), device=k.device) > position, -math.inf)
    if work.mask is not None and work.mask.dtype == torch.bool:
        scores.masked_fill_(~work.mask[rows], -math.inf)
    elif work.mask is not None:
        scores += work.mask[rows]
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1).nan_to_num(0), v).flatten(1, 2)


def relative_error(work: Workload, out: torch.Tensor, causal: bool) -> float:
    """The worst sampled query's error over all its heads, for a result of the first input set."""
    errors = []
    for index in sample(work.row.batch, 2):
        rows = sample(work.row.q_lens[index], 6)
        want = exact_rows(work, index, rows, causal).flatten(1)
        got = work.queries_of(out, index)[rows].flatten(1)
        errors.append((got - want).norm(dim=1) / want.norm(dim=1).clamp(min=1e-30))
    return float(torch.cat(errors).max())
