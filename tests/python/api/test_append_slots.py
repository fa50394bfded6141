"""rapt.append at slots, and into a latent cache, against a pool written by indexing."""

import random

import pytest
import torch
from harness.inputs import integers
from harness.kernels import FLOATS
from harness.memory import ALIGNED_STYLES, UNALIGNED_STYLES, Guarded, restrided, same_bits
from harness.reference import heads_first

import rapt

E4M3 = torch.float8_e4m3fn


@pytest.mark.parametrize("first_seed", range(0, 500, 25))
def test_random_cases(device, first_seed):
    for seed in range(first_seed, first_seed + 25):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        layout, dtype = rng.choice(["bhsd", "bshd", "thd"]), rng.choice(FLOATS)
        styles = 3 * ALIGNED_STYLES + UNALIGNED_STYLES
        pages, page_size, heads = rng.randint(1, 9), rng.choice([1, 3, 16]), rng.randint(1, 3)
        axes = (pages, heads, page_size) if layout == "bhsd" else (pages, page_size, heads)
        dims, style = rng.choice([(64, 64), (192, 128), (1, 46), (576,), (3,)]), rng.choice(styles)
        got, want = ([Guarded((*axes, dim), dtype, device, style) for dim in dims] for _ in "ab")

        slots = rng.sample(range(pages * page_size), rng.randint(0, min(pages * page_size, 20)))
        slots += rng.choices([-1, -page_size, -(2**31)], k=rng.choice([0, 3]))
        rng.shuffle(slots)
        fresh = [torch.randn(len(slots), heads, dim, dtype=dtype, device=device) for dim in dims]
        for pool, tokens in zip(want, fresh, strict=True):
            for slot, token in zip(slots, tokens, strict=True):
                if slot >= 0:
                    heads_first(pool.tensor, layout)[slot // page_size, :, slot % page_size] = token

        k_cache, v_cache = [*(each.tensor for each in got), None][:2]
        k, v = [*(restrided(each, rng.choice(styles)) for each in fresh), None][:2]
        slots = integers(slots, device, rng.choice([torch.int32, torch.int64]))
        rapt.append(k_cache, v_cache, k, v, slots=slots, layout=layout)
        for pool, expected in zip(got, want, strict=True):
            assert same_bits(pool.tensor, expected.tensor) and not pool.broken_guards(), seed


def quantized_pool(device, format):
    data = torch.zeros(4, 8, 2, 128, device=device).to(E4M3)
    if format == "heads":
        return rapt.Quantized(data, torch.tensor([0.01, 0.5], device=device), "fp8")
    if format == "blocks":
        return rapt.Quantized(data, torch.ones(4, 8, 2, 2, device=device), "fp8", block=64)
    return rapt.Quantized(data, torch.ones(4, 8, 2, 4, dtype=torch.uint8, device=device), "mxfp8")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("formats", [("heads", "blocks"), ("mxfp8", "heads"), ("blocks", None)])
def test_quantised_pools_get_what_a_page_table_gives(device, formats, compiled):
    k, v = torch.randn(2, 5, 2, 128, device=device)
    v = v if formats[1] else None
    got, want = ([each and quantized_pool(device, each) for each in formats] for _ in "ab")
    rapt.append(*want, k, v, layout="thd", kv_lens=[6], cu_seqlens=[0, 5], page_table=[[3, 1]])

    def append(k_cache, v_cache, slots):
        rapt.append(k_cache, v_cache, k, v, layout="thd", slots=slots)

    torch.compiler.reset()
    run = torch.compile(append, fullgraph=True, backend="aot_eager") if compiled else append
    run(*got, integers([30, 31, 8, 9, 10], device))
    for pool, expected in zip(filter(None, got), want, strict=False):
        assert same_bits(pool.data, expected.data) and same_bits(pool.scale, expected.scale)
    assert (got[0].dequantize("bshd")[1, 2] - k[4]).norm() < 0.05 * k[4].norm()


@pytest.mark.gpu
def test_a_graph_follows_its_slots_and_drops_those_past_the_pool(monkeypatch):
    monkeypatch.delenv("RAPT_CHECK", raising=False)
    got, want = (Guarded((2, 4, 1, 64), torch.bfloat16, "cuda", "compact") for _ in "ab")
    k = torch.randn(4, 1, 64, device="cuda").bfloat16()
    slots = integers([-1] * 4, "cuda", torch.int64)
    rapt.append(got.tensor, None, k, None, slots=slots, layout="thd")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rapt.append(got.tensor, None, k, None, slots=slots, layout="thd")
    slots.copy_(torch.tensor([8, 7, 2**34 + 1, 2]))
    graph.replay()
    want.tensor[1, 3], want.tensor[0, 2] = k[1], k[3]
    assert same_bits(got.tensor, want.tensor) and not got.broken_guards()


def test_errors(device, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    k_cache, v_cache = torch.zeros(2, 3, 2, 4, 16, device=device)
    k = torch.ones(2, 2, 16, device=device)
    good = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": k, "slots": [0, 1]}
    by_page = rapt.quantize(k_cache, "fp8", per="sequence_head")
    for change, error, words in [
        ({"slots": [0, 12]}, ValueError, r"slots\[1\] is 12; .* the pool's 12 slots"),
        ({"slots": [0]}, ValueError, r"slots has shape \(1,\); it needs \(T,\) = \(2,\)"),
        ({"slots": k[0, 0, :2]}, TypeError, "slots has type float32"),
        ({"kv_lens": [0]}, ValueError, "kv_lens is given.* with slots"),
        ({"page_table": [[0]]}, ValueError, "page_table is given.* with slots"),
        ({"k": k[None]}, ValueError, r"k has shape .* \(T, H, D\)"),
        ({"v": None}, ValueError, "v is missing"),
        ({"v_cache": None}, ValueError, "v_cache is missing"),
        ({"k_cache": by_page}, ValueError, "k_cache is a pool with a scale for each page"),
    ]:
        with pytest.raises(error, match=words):
            rapt.append(**good | change)
    assert not k_cache.any() and not v_cache.any()
