"""Batches without padding, whose sequences lie back to back: those of continuous batching too."""

from typing import Any

import torch

import rapt
from rapt._integrations.transformers_masks import Options

_POSITIONS = frozenset({"causal", "window", "q_offset"})


def prefix_sums_in(arguments: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor] | None:
    of_queries, of_keys = arguments.get("cu_seq_lens_q"), arguments.get("cu_seq_lens_k")
    if of_queries is None and of_keys is None:
        return None
    if not isinstance(of_queries, torch.Tensor) or not isinstance(of_keys, torch.Tensor):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k need to be given together, as tensors")
    return of_queries, of_keys


def can_pack(options: Options) -> bool:
    """Whether these say only how far a query sees, which holds inside each sequence."""
    return all(name in _POSITIONS for name in options)


def with_sequences_as_ranges(
    options: Options, sums: tuple[torch.Tensor, torch.Tensor], shape: tuple[int, int, int]
) -> Options:
    """Keeps each query of a (B, Sq, Skv) batch to its own sequence, beside what `options` hide."""
    batch, queries, keys = shape
    of_queries, of_keys = sums
    rows = torch.arange(batch * queries, device=of_queries.device).view(batch, queries)
    # A query of no sequence gets an empty range, at one end of the keys.
    ends = torch.searchsorted(of_queries, rows, right=True)
    bounds = torch.stack([ends - 1, ends], -1).clamp(0, len(of_keys) - 1)
    ranges = of_keys[bounds] - keys * torch.arange(batch, device=rows.device)[:, None, None]
    if (given := options.get("key_ranges")) is not None:
        begin, end = torch.maximum(ranges, given)[..., 0], torch.minimum(ranges, given)[..., 1]
        ranges = torch.stack([begin, end], -1)
    return options | {"key_ranges": ranges}


def attend_packed(
    operands: list[torch.Tensor],
    sums: tuple[torch.Tensor, torch.Tensor],
    arguments: dict[str, Any],
    options: Options,
) -> torch.Tensor:
    """The operands are (B, S, H, D). With a block table, the keys are only the new ones."""
    q, k, v = (each.flatten(0, 1) for each in operands)
    options = options | {"layout": "thd", "q_offset": None, "cu_seqlens_q": sums[0]}
    if arguments.get("block_table") is None:
        out = rapt.attention(q, k, v, cu_seqlens_kv=sums[1], **options)
    else:
        pools = arguments["k_cache"], arguments["v_cache"]
        out = _attend_to_pages(q, (k, v), pools, sums[1], arguments["block_table"], options)
    return out.unflatten(0, operands[0].shape[:2])


# A compiled graph cannot write to two inputs that are views of one buffer.
@torch.compiler.disable
def _attend_to_pages(
    q: torch.Tensor,
    new: tuple[torch.Tensor, torch.Tensor],
    pools: tuple[torch.Tensor, torch.Tensor],
    key_sums: torch.Tensor,
    table: torch.Tensor,
    options: Options,
) -> torch.Tensor:
    query_sums, lengths = options["cu_seqlens_q"], key_sums.diff()
    places = {"kv_lens": lengths - query_sums.diff(), "cu_seqlens": query_sums, "page_table": table}
    # The two pools overlap, a page apart, which one call would refuse.
    for pool, tokens in zip(pools, new, strict=True):
        rapt.append(pool, None, tokens.to(pool.dtype), None, layout="thd", **places)
    return rapt.attention(
        q.to(pools[0].dtype), *pools, kv_lens=lengths, page_table=table, **options
    )
