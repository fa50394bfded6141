"""rapt and the peers that take PyTorch tensors, each as a list of ready calls."""

import importlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import rapt
from rapt._integrations.mla_records import LATENT_DIM, v32_views
from rapt.bench.formats import RECORDS
from rapt.bench.rows import FP8, Options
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


def rapt_contender(work: Workload, variant: Options) -> Contender:
    options = work.options | variant
    calls = []
    for inputs in work.sets:
        named = rapt_operands(work, inputs) | options
        calls.append(partial(rapt.attention, *(named.pop(name) for name in "qkv"), **named))
    kernel = rapt.explain(*calls[0].args, **calls[0].keywords).kernel
    return Contender(list(calls), work.row.causal, kernel=kernel)


def exact_tensors(work: Workload) -> list[list[torch.Tensor]]:
    """Head-major q, k and v of each set, cut to the valid keys, for peers that take no lengths."""
    if work.row.quantized:
        raise DeclinedError("takes no 8-bit inputs")
    if work.row.listed:
        raise DeclinedError("takes no lists")
    if not work.row.uniform:
        raise DeclinedError("needs a dense batch of equal lengths")
    keys = work.row.kv_lens[0]
    return [
        [work.head_major(each.q), *(work.head_major(x)[:, :, :keys] for x in (each.k, each.v))]
        for each in work.sets
    ]


def top_left_causal(work: Workload) -> bool:
    """Peers that anchor causality at the top left run a chunk over a cache unmasked."""
    return work.row.causal and work.row.q_lens == work.row.kv_lens


@contextmanager
def only_backend(backend: SDPBackend) -> Iterator[None]:
    with warnings.catch_warnings(), sdpa_kernel(backend):
        warnings.simplefilter("ignore")  # a refusal warns once for every other backend
        yield


def sdpa_contender(work: Workload, backend: SDPBackend | None = None) -> Contender:
    row, causal = work.row, top_left_causal(work)
    if backend == SDPBackend.FLASH_ATTENTION and (row.mask or row.dim != row.v_dim):
        raise DeclinedError("takes no mask, and one head size")
    if backend is not None and row.dim > 256:
        raise DeclinedError("takes head sizes up to 256")
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention,
        attn_mask=None if work.mask is None else work.mask[None, None],
        is_causal=causal,
        enable_gqa=row.heads != row.kv_heads,
    )
    return Contender(
        [partial(attend, *tensors) for tensors in exact_tensors(work)],
        causal,
        as_out=work.head_major,
        context=nullcontext if backend is None else partial(only_backend, backend),
    )


def efficient_contender(work: Workload) -> Contender:
    """It lacks grouped heads, so a group's queries are stacked, or if causal its keys copied."""
    row, causal = work.row, top_left_causal(work)
    if row.mask or (max(row.dim, row.v_dim) <= 256 and row.dtype.itemsize == 2):
        raise DeclinedError("is raced only where FlashAttention lacks the head size or the type")
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
    calls: list[Callable[[], Any]] = []
    for q, k, v in exact_tensors(work):
        if causal:
            k, v = (x.repeat_interleave(row.heads // row.kv_heads, 1) for x in (k, v))
        calls.append(partial(attend, q.reshape(*k.shape[:2], -1, row.dim), k, v))
    return Contender(
        calls,
        causal,
        as_out=lambda out: work.head_major(out.reshape(row.batch, row.heads, -1, row.v_dim)),
        context=partial(only_backend, SDPBackend.EFFICIENT_ATTENTION),
    )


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


def fa3_call(attend: Callable[..., Any], work: Workload, inputs: Inputs) -> Callable[[], Any]:
    tensors = (x.data if work.row.quantized else x for x in (inputs.q, inputs.k, inputs.v))
    return partial(attend, *tensors, **fa3_descales(work, inputs))


def fa3_contender(work: Workload) -> Contender:
    fa3, row, options = import_first(*FA3_MODULES), work.row, work.options
    if row.mask or row.listed:
        raise DeclinedError("takes no mask or lists")
    if row.dim > 256:
        raise DeclinedError("takes a q and k of head sizes up to 256")
    if row.quantized and row.formats != FP8:
        raise DeclinedError("takes 8 bits only as FP8 e4m3 in all of q, k and v")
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
    attend = partial(attend, causal=row.causal, num_splits=0)
    return Contender(
        [fa3_call(attend, work, each) for each in work.sets],
        row.causal,
        as_out=lambda result: result[0] if isinstance(result, tuple) else result,
    )
