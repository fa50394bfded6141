"""rapt and FlashAttention-3 as lists of ready calls, and what all peers share."""

import importlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch

import rapt
from rapt._integrations.mla_records import LATENT_DIM, v32_views
from rapt.bench.formats import RECORDS
from rapt.bench.rows import FP8, Options, Row
from rapt.bench.workload import Inputs, Workload

FA3_MODULES = ("flash_attn_interface", "flash_attn_3.flash_attn_interface", "fa3_fwd_interface")


class DeclinedError(Exception):
    """A peer does not offer this case."""


@dataclass
class Contender:
    calls: list[Callable[[], Any]]  # one for each input set
    causal: bool
    as_out: Callable[[Any], torch.Tensor] = lambda result: result  # into the workload's layout
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered round the calls
    kernel: str | None = None


def rapt_operands(work: Workload, inputs: Inputs) -> dict[str, Any]:
    if work.row.formats.kv != RECORDS:
        return vars(inputs)
    latent, rotary = v32_views(inputs.k)
    qv, q = inputs.q.tensor_split([LATENT_DIM], -1)
    return {"q": q, "k": rotary, "v": latent, "qv": qv}


def contender_for(operands: Iterable[dict[str, Any]], options: Options, causal: bool) -> Contender:
    calls = []
    for each in operands:
        named = each | options
        calls.append(partial(rapt.attention, *(named.pop(name) for name in "qkv"), **named))
    kernel = rapt.explain(*calls[0].args, **calls[0].keywords).kernel
    return Contender(list(calls), causal, kernel=kernel)


def rapt_contender(work: Workload, variant: Options) -> Contender:
    operands = (rapt_operands(work, inputs) for inputs in work.sets)
    return contender_for(operands, work.options | variant, work.row.causal)


def unquantized_contender(work: Workload) -> Contender:
    """rapt itself, on the values of the 8-bit inputs in the row's own type."""
    if not work.row.quantized or work.row.formats.kv == RECORDS:
        raise DeclinedError("needs a row in FP8 or MXFP8")

    def widen(x: Any) -> Any:
        return x if torch.is_tensor(x) else x.dequantize().to(work.row.dtype)

    operands = ({name: widen(x) for name, x in vars(inputs).items()} for inputs in work.sets)
    return contender_for(operands, work.options | {"kernel": None}, work.row.causal)


def aligned_sizes(row: Row, unequal: bool) -> tuple[int, int]:
    """The next head sizes whose rows are a multiple of 16 bytes, as fused peers need."""
    step = 16 if row.quantized else 16 // row.dtype.itemsize
    dim, v_dim = (-(-size // step) * step for size in (row.dim, row.v_dim))
    return (dim, v_dim) if unequal else (max(dim, v_dim),) * 2


def aligning(attend: Callable[..., Any], row: Row, sizes: tuple[int, int]) -> Callable[..., Any]:
    """Pads or transposes q, k and v where it must, inside the call, and cuts the result."""

    def align(x: torch.Tensor, size: int) -> torch.Tensor:
        x = x if x.stride(-1) == 1 else x.contiguous()
        return x if x.shape[-1] == size else torch.nn.functional.pad(x, (0, size - x.shape[-1]))

    def call(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **rest: Any) -> Any:
        result = attend(align(q, sizes[0]), align(k, sizes[0]), align(v, sizes[1]), **rest)
        return (result[0] if isinstance(result, tuple) else result)[..., : row.v_dim]

    return call


def import_first(*names: str) -> ModuleType:
    for name in names:
        try:
            return importlib.import_module(name)
        except ImportError:
            continue
    raise DeclinedError("not installed")


def fa3_descales(work: Workload, inputs: Inputs) -> dict[str, torch.Tensor]:
    return {
        f"{name}_descale": x.scale.expand(work.row.batch, work.row.kv_heads).contiguous()
        for name, x in vars(inputs).items()
        if work.row.quantized
    }


def fa3_sizes(row: Row) -> tuple[int, int]:
    """Declines what no build of FlashAttention-3 takes."""
    if row.mask or row.dtype.itemsize != 2:
        raise DeclinedError("takes no mask, and no float32 or float64")
    if row.quantized and (row.formats != FP8 or row.listed):
        raise DeclinedError("takes 8 bits only as FP8 e4m3 in all of q, k and v")
    return aligned_sizes(row, unequal=128 < row.dim <= 192 and 96 < row.v_dim <= 128)


def fa3_call(attend: Callable[..., Any], work: Workload, inputs: Inputs) -> Callable[[], Any]:
    tensors = (x.data if work.row.quantized else x for x in (inputs.q, inputs.k, inputs.v))
    return partial(attend, *tensors, **fa3_descales(work, inputs))


def fa3_contender(work: Workload) -> Contender:
    fa3, row, options = import_first(*FA3_MODULES), work.row, work.options
    sizes = fa3_sizes(row)
    if row.listed or max(sizes) > 256:
        raise DeclinedError("takes no lists, and head sizes up to 256")
    packed_queries = {"cu_seqlens_q": options.get("cu_seqlens_q"), "max_seqlen_q": max(row.q_lens)}
    if "kv_lens" in options:
        attend = partial(
            fa3.flash_attn_with_kvcache,
            cache_seqlens=options["kv_lens"],
            page_table=work.page_table,
            **(packed_queries if row.packed else {}),
        )
    elif row.packed:
        attend = partial(
            fa3.flash_attn_varlen_func,
            cu_seqlens_k=options["cu_seqlens_kv"],
            max_seqlen_k=max(row.kv_lens),
            **packed_queries,
        )
    else:
        attend = partial(fa3.flash_attn_func)
    # A split count of 0 lets it choose.
    attend = partial(
        attend, causal=row.causal, window_size=row.window, softmax_scale=row.dim**-0.5, num_splits=0
    )
    calls = [fa3_call(aligning(attend, row, sizes), work, each) for each in work.sets]
    return Contender(calls, row.causal)
