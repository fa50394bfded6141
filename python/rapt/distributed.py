"""Attention over keys that are sharded across the ranks of a `torch.distributed` group."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

import rapt
from rapt._torch.inference_only import forward_only
from rapt._torch.tensors import accumulator_type, as_tensor, require_tensor, result_type

__all__ = ["attention"]

_ALIGNMENT = 4  # elements, so that every rank's part starts on 16 bytes


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    group: Any = None,
    layout: str = "bhsd",
    causal: bool = False,
    window: Sequence[int] | None = (-1, -1),
    q_offset: Any = None,
    sinks: Any = None,
    return_lse: bool = False,
    out_dtype: Any = None,
    **options: Any,
) -> Any:
    """`rapt.attention` over every rank's keys. All ranks call it, and all get the whole result.

    Args:
        q: The same on every rank.
        k, v: This rank's run of each sequence's keys, in rank order. It may be empty.
        group: A process group, by default the world.
        q_offset: Counts from the first key of the first rank. By default a sequence's last query
            has the position of the last key of all.
        options: The others of `rapt.attention` but `out`. Those that describe keys (`kv_lens`,
            `kv_starts`, `cu_seqlens_kv`, `page_table`, `indices`, `key_ranges`, `shared_prefix`,
            the columns of `mask`) describe this rank's, and count from its first.
    """
    queries, keys, _ = (_data_of(*named) for named in (("q", q), ("k", k), ("v", v)))
    if options.get("out") is not None:
        raise NotImplementedError("out is not served by rapt.distributed.attention")
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not a member of group; only its members may call")
    dtype = result_type(queries, queries is not q, out_dtype)
    # Parts stay wide, so that the result is rounded once.
    wide = accumulator_type(queries)
    options |= {"layout": layout, "causal": causal, "window": window, "out_dtype": wide}
    # Bad arguments fail on every rank that has them, and before anything is sent.
    rapt.explain(q, k, v, q_offset=q_offset, sinks=sinks, **options)

    windowed = window is not None and tuple(window) != (-1, -1)
    if causal or windowed or options.get("alibi_slopes") is not None:
        options["q_offset"] = _local_offsets(queries, keys, q_offset, options, group, rank)
    mine = rapt.attention(q, k, v, sinks=sinks if rank == 0 else None, return_lse=True, **options)
    parts = _gather_results(mine[0].detach(), mine[1].detach(), group)
    out, lse = rapt.merge(*parts, layout=layout)
    result = (out.to(dtype), lse) if return_lse else out.to(dtype)
    return forward_only(result, *mine, sinks)


def _data_of(name: str, operand: Any) -> torch.Tensor:
    data = operand.data if isinstance(operand, rapt.Quantized) else operand
    require_tensor(name, data)
    return data


def _gather(mine: torch.Tensor, group: Any) -> torch.Tensor:
    everyone = mine.new_empty(dist.get_world_size(group), *mine.shape)
    dist.all_gather(list(everyone), mine, group=group)
    return everyone


def _lengths(tensor: torch.Tensor, layout: str, lens: Any, prefix_sums: Any) -> torch.Tensor:
    if lens is not None:
        return as_tensor(lens, tensor).long()
    if prefix_sums is not None:
        return as_tensor(prefix_sums, tensor).diff().long()
    tokens = tensor.shape[2 if layout == "bhsd" else 1]
    return torch.full((len(tensor),), tokens, dtype=torch.int64, device=tensor.device)


def _local_offsets(
    q: torch.Tensor, k: torch.Tensor, q_offset: Any, options: dict[str, Any], group: Any, rank: int
) -> torch.Tensor:
    """The queries' offsets from this rank's first key. The lengths stay on the device."""
    layout = options["layout"]
    mine = _lengths(k, layout, options.get("kv_lens"), options.get("cu_seqlens_kv"))
    lengths = _gather(mine.contiguous(), group)
    if q_offset is None:
        queries = _lengths(q, layout, options.get("q_lens"), options.get("cu_seqlens_q"))
        return lengths[rank:].sum(0) - queries
    offset = q_offset if isinstance(q_offset, int) else as_tensor(q_offset, q)
    return offset - lengths[:rank].sum(0)


def _gather_results(
    out: torch.Tensor, lse: torch.Tensor, group: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """Every rank's output and LSE, stacked. Both travel in one message."""
    sizes = [out.numel(), lse.numel()]
    sizes.append(-sum(sizes) % _ALIGNMENT)
    message = torch.cat([out.view(-1), lse.view(-1), out.new_empty(sizes[2])])
    outs, lses, _ = _gather(message, group).split(sizes, 1)
    return outs.view(len(outs), *out.shape), lses.view(len(lses), *lse.shape)
