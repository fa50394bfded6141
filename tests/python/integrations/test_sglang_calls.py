"""rapt.flash_attn3, called as SGLang 1.0 calls FlashAttention 3: with pages of one token."""

import math

import pytest
import torch
from harness.checks import assert_right
from harness.inputs import integers
from harness.simple import normal

from rapt.flash_attn3 import flash_attn_varlen_func, flash_attn_with_kvcache

HEADS = 4


def step(device):
    """A chunk of five queries and a decode: SGLang's arguments, and rapt's for the reference."""
    table = torch.randperm(40, generator=torch.Generator().manual_seed(0)).view(2, 20)
    table, lens = table.to(device, torch.int32), integers([12, 20], device)
    sums = integers([0, 5, 6], device)
    given = {
        "page_table": table, "cache_seqlens": lens, "cu_seqlens_q": sums, "max_seqlen_q": 5,
        "cu_seqlens_k_new": integers([0, 12, 32], device), "softmax_scale": 0.1, "causal": True,
        "softcap": 0.0, "num_splits": 0, "ver": 3, "attention_chunk": None,
        "return_softmax_lse": True,
    }  # fmt: skip
    options = {"layout": "thd", "scale": 0.1, "causal": True}
    return given, options | {"page_table": table, "kv_lens": lens, "cu_seqlens_q": sums}


def halves(device, *shapes):
    return [normal(device, *each, dtype=torch.bfloat16, seed=n) for n, each in enumerate(shapes)]


def test_a_step_with_sinks_a_window_and_out(device):
    given, options = step(device)
    q, k, v, sinks = halves(device, (6, HEADS, 64), (40, 1, 2, 64), (40, 1, 2, 64), (HEADS,))
    out = torch.full_like(q, math.nan)
    got, lse, *_ = flash_attn_with_kvcache(
        q=q, k_cache=k, v_cache=v, window_size=(7, 0), sinks=sinks, out=out, **given
    )
    assert got is out
    assert_right(out, lse, q, k, v, window=(7, 0), sinks=sinks, **options)


@pytest.mark.parametrize("only_qv", [False, True])
def test_a_latent_step(device, only_qv):
    given, options = step(device)
    q, qv, cache = halves(device, (6, HEADS, 64), (6, HEADS, 256), (40, 1, 1, 320))
    v, k = cache.split([256, 64], -1)
    operands = {"q": None, "k_cache": None} if only_qv else {"q": q, "k_cache": k}
    out, lse, *_ = flash_attn_with_kvcache(v_cache=v, qv=qv, only_qv=only_qv, **operands, **given)
    assert_right(out, lse, q * (not only_qv), k, v, qv=qv, **options)


@pytest.mark.parametrize("keys", ["packed", "paged"])
@pytest.mark.parametrize("dense_queries", [False, True])
def test_varlen(device, keys, dense_queries):
    _, options = step(device)
    options["cu_seqlens_q"] = integers([0, 3, 6], device)
    q, k, v, sinks = halves(device, (6, HEADS, 64), (40, 1, 2, 64), (40, 1, 2, 64), (HEADS,))
    given = {"cu_seqlens_k": None, "page_table": options["page_table"]}
    if keys == "packed":
        k, v, sums = k[:, 0], v[:, 0], integers([0, 20, 40], device)
        options |= {"page_table": None, "cu_seqlens_kv": sums}
        given = {"cu_seqlens_k": sums}
    shape = (2, 3, HEADS, 64) if dense_queries else q.shape
    out = q.new_full(shape, math.nan)
    got, lse, *_ = flash_attn_varlen_func(
        q=q.view(shape), k=k, v=v, cu_seqlens_q=None if dense_queries else options["cu_seqlens_q"],
        seqused_k=options["kv_lens"], softmax_scale=0.1, causal=True, return_softmax_lse=True,
        sinks=sinks, out=out, ver=3, **given,
    )  # fmt: skip
    assert got is out
    lse = lse.transpose(0, 1).flatten(1) if dense_queries else lse
    assert_right(out.view_as(q), lse, q, k, v, sinks=sinks, **options)


def test_errors():
    x = torch.zeros(1, 1, 1, 8)
    with pytest.raises(ValueError, match="ver is 2"):
        flash_attn_with_kvcache(x, x, x, ver=2)
    with pytest.raises(TypeError, match="qv is"):
        flash_attn_with_kvcache(x, x, x, only_qv=True)
    with pytest.raises(ValueError, match="k is given; with only_qv"):
        flash_attn_with_kvcache(x, x, x, x, x, qv=x, only_qv=True)
