"""FlashMLA, and the whole FlashAttention-3 that vLLM ships. Their planning is not timed."""

from functools import partial
from types import ModuleType
from typing import Any

import torch

from rapt._integrations.mla_records import LATENT_DIM, ROTARY_DIM
from rapt.bench.contenders import (
    Contender,
    DeclinedError,
    aligning,
    fa3_descales,
    fa3_sizes,
    import_first,
)
from rapt.bench.workload import Inputs, Workload

PAGE_SIZE = 64  # FlashMLA's only one
LIST_STEP = 128  # its lists are a multiple of this
PREFILL_HEADS = (8, 16, 32, 64, 128)
DECODE_HEADS = (64, 128)


def pool_of(work: Workload, cache: torch.Tensor) -> torch.Tensor:
    """Every slot of a cache with one KV head, as (slots, 1, width)."""
    return work.token_major(cache).flatten(0, 1)


def listed_slots(work: Workload) -> torch.Tensor:
    """(B, Sq, n): the lists as slots of the pool, with -1 for none."""
    row = work.row
    if row.kv_heads != 1 or row.index_block != (1, 1) or row.packed:
        raise DeclinedError("takes lists only of single keys, for one KV head")
    assert work.indices is not None
    keys = work.indices[:, 0].long()
    page_size, table = row.page_size or row.capacity or row.kv_lens[0], work.page_table
    if table is None:
        table = torch.arange(row.batch, device=work.device)[:, None]
    pages = table.gather(1, keys.clamp(min=0).flatten(1) // page_size).view_as(keys)
    return torch.where(keys < 0, -1, pages * page_size + keys % page_size).int()


def padded_queries(work: Workload, counts: tuple[int, ...]) -> list[torch.Tensor]:
    """With as many more heads as the next count needs, as vLLM gives them."""
    heads = work.row.heads
    if heads > counts[-1]:
        raise DeclinedError(f"takes lists for at most {counts[-1]} heads")
    spare = min(count for count in counts if count >= heads) - heads
    queries = (work.token_major(each.q) for each in work.sets)
    return [torch.nn.functional.pad(q, (0, 0, 0, spare)).contiguous() for q in queries]


def flash_mla_contender(work: Workload) -> Contender:
    module, row = import_first("flash_mla"), work.row
    sizes_fit = row.v_dim == LATENT_DIM and row.dim - row.v_dim in (0, ROTARY_DIM)
    if not (row.v_inside_k and sizes_fit and row.kv_heads == 1) or row.packed or row.mask:
        raise DeclinedError("takes only a latent cache of 576 or 512, dense queries and no mask")
    if row.windowed:
        raise DeclinedError("takes no window")
    if row.formats.q or (row.formats.kv and not row.listed):
        raise DeclinedError("takes 8 bits only as records, with lists")
    calls = sparse_calls(module, work) if row.listed else dense_calls(module, work)

    def as_out(result: tuple[torch.Tensor, ...]) -> torch.Tensor:
        out = result[0].view(row.batch, row.q_lens[0], -1, row.v_dim)
        return work.token_major(out[:, :, : row.heads])

    return Contender(calls, row.causal, as_out)


def dense_calls(module: ModuleType, work: Workload) -> list[Any]:
    # At another head size it ends the process.
    if work.row.page_size != PAGE_SIZE or work.row.dim != LATENT_DIM + ROTARY_DIM:
        raise DeclinedError(f"without lists, needs pages of {PAGE_SIZE} and a head size of 576")
    plan = module.get_mla_metadata()[0]  # which the first call fills
    rest = (work.page_table, work.options["kv_lens"], LATENT_DIM, plan)
    attend = partial(module.flash_mla_with_kvcache, causal=work.row.causal)
    return [
        partial(attend, work.token_major(each.q), work.token_major(each.k), *rest)
        for each in work.sets
    ]


def sparse_calls(module: ModuleType, work: Workload) -> list[Any]:
    row, slots = work.row, listed_slots(work)
    pools = [pool_of(work, each.k) for each in work.sets]
    if row.listed % LIST_STEP or row.dtype != torch.bfloat16:
        raise DeclinedError(f"takes lists in steps of {LIST_STEP}, and only with bfloat16")
    if not row.formats.kv:
        lists, scale = slots.flatten(0, 1)[:, None], row.dim**-0.5
        return [
            partial(module.flash_mla_sparse_fwd, q.flatten(0, 1), pool, lists, scale)
            for q, pool in zip(padded_queries(work, PREFILL_HEADS), pools, strict=True)
        ]
    if len(pools[0]) % PAGE_SIZE:
        raise DeclinedError(f"needs records in whole pages of {PAGE_SIZE}")
    plan = module.get_mla_metadata()[0]
    attend = partial(module.flash_mla_with_kvcache, is_fp8_kvcache=True, indices=slots)
    return [
        partial(attend, q, pool.unflatten(0, (-1, PAGE_SIZE)), None, None, LATENT_DIM, plan)
        for q, pool in zip(padded_queries(work, DECODE_HEADS), pools, strict=True)
    ]


def fa3_lengths(work: Workload) -> dict[str, Any]:
    """With lists each query is a sequence, and its list a table of pages of 1."""
    row = work.row
    if row.listed:
        table = listed_slots(work).flatten(0, 1)
        return {
            "cu_seqlens_q": work.integers(list(range(len(table) + 1))), "max_seqlen_q": 1,
            "seqused_k": (table >= 0).sum(1, dtype=torch.int32), "max_seqlen_k": row.listed,
            "block_table": table.clamp(min=0),
        }  # fmt: skip
    lengths = {"cu_seqlens_q": work.integers(work.q_starts), "max_seqlen_q": max(row.q_lens)}
    lengths["max_seqlen_k"] = row.capacity or max(row.kv_lens)
    if work.page_table is not None and row.page_size:
        lengths["block_table"] = work.page_table
        lengths["max_seqlen_k"] = work.page_table.shape[1] * row.page_size
    elif row.packed:
        return lengths | {"cu_seqlens_k": work.options["cu_seqlens_kv"]}
    return lengths | {"seqused_k": work.integers(row.kv_lens)}


def fa3_operands(work: Workload, inputs: Inputs, has_qv: bool) -> dict[str, Any]:
    row = work.row
    q, k, v = (x.data if row.quantized else x for x in (inputs.q, inputs.k, inputs.v))
    q = q if row.packed else work.token_major(q).flatten(0, 1)
    if row.listed:
        k, v = (pool_of(work, x)[:, None] for x in (k, v))
    elif k.dim() == 4:
        k, v = work.token_major(k), work.token_major(v)
    if not has_qv:
        return {"q": q, "k": k, "v": v, **fa3_descales(work, inputs)}
    return {"q": q[..., row.v_dim :], "k": k[..., row.v_dim :], "v": v, "q_v": q[..., : row.v_dim]}


def vllm_fa3_contender(work: Workload) -> Contender:
    fa3 = import_first("vllm_fa3.flash_attn_interface", "vllm.vllm_flash_attn.flash_attn_interface")
    row = work.row
    has_qv = row.v_inside_k and row.dim - row.v_dim == ROTARY_DIM and row.v_dim in (256, 512)
    sizes = fa3_sizes(row)
    if has_qv:
        sizes = (ROTARY_DIM, row.v_dim)
    elif max(sizes) > 256:
        raise DeclinedError("takes head sizes above 256 only as q_v")
    options = fa3_lengths(work)
    options.update(causal=row.causal, window_size=row.window, softmax_scale=row.dim**-0.5)
    sets = [fa3_operands(work, each, has_qv) for each in work.sets]
    if "seqused_k" in options:
        k = sets[0]["k"]
        options["scheduler_metadata"] = fa3.get_scheduler_metadata(
            len(options["seqused_k"]), options["max_seqlen_q"], options["max_seqlen_k"], row.heads,
            row.kv_heads, sizes[0], options["seqused_k"], qkv_dtype=k.dtype, headdim_v=sizes[1],
            cu_seqlens_q=options["cu_seqlens_q"], causal=row.causal, window_size=row.window,
            page_size=k.shape[1] if "block_table" in options else None,
        )  # fmt: skip

    def as_out(out: torch.Tensor) -> torch.Tensor:
        return out if row.packed else work.token_major(out.unflatten(0, (row.batch, -1)))

    attend = aligning(partial(fa3.flash_attn_varlen_func, fa_version=3, **options), row, sizes)
    return Contender([partial(attend, **operands) for operands in sets], row.causal, as_out)
