"""PyTorch's kernels and cuDNN, each through the call that suits the row best."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from rapt._torch.private import efficient_attention, flash_attention
from rapt.bench.contenders import Contender, DeclinedError, aligned_sizes, aligning
from rapt.bench.dense_form import as_bias, dense_form, require_plain
from rapt.bench.rows import Row
from rapt.bench.workload import Inputs, Workload

COMPILING_THREADS = 12
BOTTOM_RIGHT = 2  # the memory-efficient kernel's number for that causality


@contextmanager
def only_backend(backend: SDPBackend) -> Iterator[None]:
    with warnings.catch_warnings(), sdpa_kernel(backend):
        warnings.simplefilter("ignore")  # a refusal warns once for every other backend
        try:
            yield
        except RuntimeError as error:
            if "No available kernel" not in str(error):
                raise
            raise DeclinedError("has no kernel for this shape") from None


def dense_contender(work: Workload, backend: SDPBackend | None, stacks: bool) -> Contender:
    """With `stacks`, a group's queries become one head's if they all see the same keys."""
    row, form = work.row, dense_form(work)
    same_keys = not form.is_causal and (form.bias is None or form.bias.shape[1:3] == (1, 1))
    sets, grouped = form.sets, row.heads != row.kv_heads
    if stacks and same_keys:
        sets = [[q.reshape(*k.shape[:2], -1, row.dim), k, v] for q, k, v in sets]
        grouped = False
    elif grouped and backend == SDPBackend.EFFICIENT_ATTENTION:  # which lacks grouped heads
        group, grouped = row.heads // row.kv_heads, False
        sets = [[q, *(x.repeat_interleave(group, 1) for x in kv)] for q, *kv in sets]
    attend: Callable[..., Any] = partial(
        scaled_dot_product_attention,
        attn_mask=form.bias, is_causal=form.is_causal, scale=row.dim**-0.5, enable_gqa=grouped,
    )  # fmt: skip
    if backend not in (None, SDPBackend.MATH):
        attend = aligning(attend, row, aligned_sizes(row, unequal=True))
    contender = Contender(
        [partial(attend, *tensors) for tensors in sets],
        form.causal,
        as_out=lambda out: work.head_major(out.reshape(row.batch, row.heads, -1, row.v_dim)),
    )
    return replace(contender, context=partial(only_backend, backend)) if backend else contender


def packed_lengths(work: Workload) -> tuple[torch.Tensor, torch.Tensor, int, int]:
    require_plain(work)
    if work.row.page_size or work.row.mask:
        raise DeclinedError("takes no pages, and no mask in this form")
    starts = (work.integers(work.q_starts), work.integers(work.kv_starts))
    return *starts, max(work.row.q_lens), max(work.row.kv_lens)


def suits_flash(row: Row) -> bool:
    return row.dtype.itemsize == 2 and max(row.dim, row.v_dim) <= 256


def require_16_bits(work: Workload) -> None:
    if not suits_flash(work.row):
        raise DeclinedError("takes 16-bit types, and head sizes up to 256")


def cudnn_contender(work: Workload) -> Contender:
    """PyTorch's call of its packed form cannot be captured in a graph."""
    require_16_bits(work)
    return dense_contender(work, SDPBackend.CUDNN_ATTENTION, stacks=False)


def compile_cudnn_kernels(rows: list[Row]) -> None:
    """Each takes most of a second. Made side by side, they wait in the driver's cache on disk."""

    def run_once(row: Row) -> None:
        with suppress(Exception):  # which the row's own turn reports
            cudnn_contender(Workload(row, "cuda", sets=1)).calls[0]()

    dense = [
        row for row in rows if not (row.packed or row.page_size or row.quantized or row.listed)
    ]
    with only_backend(SDPBackend.CUDNN_ATTENTION), ThreadPoolExecutor(COMPILING_THREADS) as pool:
        list(pool.map(run_once, [row for row in dense if suits_flash(row)]))


def flash_contender(work: Workload) -> Contender:
    """A dense cache of ragged lengths is a packed batch with gaps."""
    row, keys = work.row, max(work.row.kv_lens)
    require_16_bits(work)
    q_starts, kv_starts, *most = packed_lengths(work)
    starts: tuple[torch.Tensor | None, ...] = (q_starts, kv_starts)
    options: dict[str, Any] = {"scale": row.dim**-0.5}
    if row.windowed:
        options |= {"window_size_left": row.window[0], "window_size_right": row.window[1]}
    sets = [[each.q, each.k, each.v] for each in work.sets]
    if not row.packed and row.equal_lengths:
        starts, sets = (None, None), [[q, k[:, :keys], v[:, :keys]] for q, k, v in sets]
    elif not row.packed:
        slots = [index * (row.capacity or keys) for index in range(row.batch + 1)]
        starts, sets = (
            (q_starts, work.integers(slots)),
            [[x.flatten(0, 1) for x in s] for s in sets],
        )
        options["seqused_k"] = work.options["kv_lens"]

    def attend(*qkv: torch.Tensor) -> Any:
        return flash_attention(*qkv, *starts, *most, 0.0, row.causal, False, **options)

    aligned = aligning(attend, row, aligned_sizes(row, unequal=False))
    shape = (*work.sets[0].q.shape[:-1], row.v_dim)
    calls: list[Callable[[], Any]] = [partial(aligned, *tensors) for tensors in sets]
    return Contender(calls, row.causal, as_out=lambda out: out.reshape(shape))


def efficient_contender(work: Workload) -> Contender:
    row = work.row
    if row.dtype == torch.float64:
        raise DeclinedError("takes no float64")
    if not row.packed:
        return dense_contender(work, SDPBackend.EFFICIENT_ATTENTION, stacks=True)
    lengths = packed_lengths(work)
    if row.windowed and not row.causal:
        raise DeclinedError("takes only a causal window")
    options = {"scale": row.dim**-0.5, "window_size": row.window[0] + 1 if row.windowed else None}

    def attend(*qkv: torch.Tensor) -> Any:
        return efficient_attention(*qkv, None, *lengths, 0.0, BOTTOM_RIGHT * row.causal, **options)

    def ungrouped(x: torch.Tensor) -> torch.Tensor:
        group = row.heads // x.shape[1]
        return (x.repeat_interleave(group, 1) if group > 1 else x)[None]

    aligned = aligning(attend, row, aligned_sizes(row, unequal=True))
    return Contender(
        [partial(aligned, *map(ungrouped, vars(each).values())) for each in work.sets],
        row.causal,
        as_out=lambda out: out[0],
    )


def math_contender(work: Workload) -> Contender:
    if work.row.dtype != torch.float64:
        raise DeclinedError("is raced only in float64, which no fused peer takes")
    return dense_contender(work, SDPBackend.MATH, stacks=True)


def cpu_contender(work: Workload) -> Contender:
    return dense_contender(work, None, stacks=False)


def loop_contender(work: Workload) -> Contender:
    """One call for each sequence, which first gathers its pages."""
    row = work.row
    require_plain(work)
    if row.equal_lengths and not (row.packed or row.page_size):
        raise DeclinedError("is raced only where lengths differ, or on packed or paged inputs")

    def options_of(index: int) -> dict[str, Any]:
        queries, keys, mask = row.q_lens[index], row.kv_lens[index], work.mask_of(index)
        masks = [] if mask is None else [mask[None]]
        is_causal = row.causal and queries == keys and not (masks or row.windowed)
        if row.windowed or (row.causal and queries > 1 and not is_causal):
            masks.append(work.within_reach(work.distances(queries, keys))[None, None])
        return {"attn_mask": as_bias(work, masks), "is_causal": is_causal, "enable_gqa": True}

    sequences = {index: options_of(index) for index, count in enumerate(row.q_lens) if count}

    def attend(inputs: Inputs) -> list[torch.Tensor]:
        results = []
        for index, options in sequences.items():
            q, k, v = work.queries_of(inputs.q, index), inputs.k, inputs.v
            tensors = (q, work.keys_of(k, index), work.keys_of(v, index))
            head_major = (x.transpose(0, 1)[None] for x in tensors)
            results.append(scaled_dot_product_attention(*head_major, **options))
        return results

    def as_out(results: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(results, 2)[0].transpose(0, 1) if row.packed else torch.cat(results)

    return Contender([partial(attend, each) for each in work.sets], row.causal, as_out)
