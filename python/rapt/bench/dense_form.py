"""A row for peers that take no lengths and no window, and anchor causality at the top left."""

import math
from dataclasses import dataclass

import torch

from rapt.bench.contenders import DeclinedError
from rapt.bench.workload import Workload

# From here on causality hides so little that a peer may run unmasked.
UNMASKED_KEYS_PER_QUERY = 16
BIAS_ALIGNMENT = 16


@dataclass
class DenseForm:
    sets: list[list[torch.Tensor]]  # head-major q, k and v, cut to the keys that some query sees
    bias: torch.Tensor | None  # says what the cut and `is_causal` do not
    is_causal: bool
    causal: bool  # whether the result is a causal one


def require_plain(work: Workload) -> None:
    if work.row.quantized or work.row.listed:
        raise DeclinedError("takes no 8-bit inputs and no lists")


def as_bias(work: Workload, masks: list[torch.Tensor]) -> torch.Tensor | None:
    """Their sum as floats, with aligned rows, so that no call has to convert or pad it."""
    if not masks:
        return None
    *outer, keys = torch.broadcast_tensors(*masks)[0].shape
    width = -(-keys // BIAS_ALIGNMENT) * BIAS_ALIGNMENT
    bias = torch.zeros(*outer, width, dtype=work.row.dtype, device=work.device)[..., :keys]
    for mask in masks:
        bias = bias.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else bias.add_(mask)
    return bias


def dense_form(work: Workload) -> DenseForm:
    row = work.row
    require_plain(work)
    if row.packed or row.page_size:
        raise DeclinedError("needs a dense batch")
    queries, least, keys = row.q_lens[0], min(row.kv_lens), max(row.kv_lens)
    first = max(0, least - queries - row.reach[0])
    lengths = work.integers([keys] if row.equal_lengths else row.kv_lens).view(-1, 1, 1, 1)
    masks = [] if work.mask is None else [work.mask[..., first:]]
    if not row.equal_lengths:
        masks.append(torch.arange(first, keys, device=work.device) < lengths)
    is_causal = row.causal and queries == keys and not (masks or row.windowed)
    hides_little = queries == 1 or least >= UNMASKED_KEYS_PER_QUERY * queries
    if row.windowed:
        spelled_out = queries > 1 or not row.equal_lengths
    else:
        spelled_out = row.causal and not (is_causal or hides_little)
    if spelled_out:
        masks.append(work.within_reach(work.distances(queries, keys - first) + lengths - keys))
    sets = [
        [work.head_major(each.q), *(work.head_major(x)[:, :, first:keys] for x in (each.k, each.v))]
        for each in work.sets
    ]
    causal = row.causal and (is_causal or spelled_out or queries == 1)
    return DenseForm(sets, as_bias(work, masks), is_causal, causal)
