"""rapt.append, against a cache written one token at a time by indexing."""

import itertools
import random

import ml_dtypes
import numpy as np
import pytest
import torch
from harness.checks import check
from harness.inputs import integers
from harness.kernels import FLOATS
from harness.memory import (
    ALIGNED_STYLES,
    UNALIGNED_STYLES,
    Guarded,
    is_poison,
    restrided,
    same_bits,
)
from harness.reference import heads_first

import rapt

HEADS = 3


def shape_of(layout, outer, tokens, dim):
    return (outer, HEADS, tokens, dim) if layout == "bhsd" else (outer, tokens, HEADS, dim)


class Cache:
    """Poisoned, guarded K and V for `batch` sequences: dense, or in shuffled pages."""

    def __init__(
        self, device, layout, batch, capacity, page_size=None, *,
        dims=(64, 32), dtype=torch.float16, style="compact",
    ):  # fmt: skip
        self.layout, self.page_size, self.table = layout, page_size, None
        outer, tokens = batch, capacity
        if page_size:
            width = -(-capacity // page_size)
            outer, tokens = batch * width + 1, page_size
            order = torch.randperm(outer, generator=torch.Generator().manual_seed(0))
            self.table = order[1:].reshape(batch, width).to(device, torch.int32)
        self.guarded = [
            Guarded(shape_of(layout, outer, tokens, dim), dtype, device, style) for dim in dims
        ]
        self.tensors = [each.tensor for each in self.guarded]

    def append(self, k, v, **options):
        rapt.append(*self.tensors, k, v, layout=self.layout, page_table=self.table, **options)

    def put(self, sequence, position, k_token, v_token):
        outer, slot = sequence, position
        if self.page_size:
            page, slot = divmod(position, self.page_size)
            outer = int(self.table[sequence, page])
        for tensor, token in zip(self.tensors, (k_token, v_token), strict=True):
            heads_first(tensor, self.layout)[outer, :, slot] = token

    def assert_same(self, other):
        assert all(map(same_bits, self.tensors, other.tensors))
        assert not any(each.broken_guards() for each in self.guarded)


def packed_tokens(device, rows, dims=(64, 32), dtype=torch.float16):
    return [torch.randn(rows, HEADS, dim, device=device, dtype=dtype) for dim in dims]


def dense_view(packed, layout, batch):
    dense = packed.unflatten(0, (batch, -1))
    return dense.transpose(1, 2) if layout == "bhsd" else dense


@pytest.mark.parametrize("seed", range(500))
def test_random_cases(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout, batch = rng.choice(["bhsd", "bshd", "thd"]), rng.randint(1, 6)
    styles = 3 * ALIGNED_STYLES + UNALIGNED_STYLES
    storage = {
        "dims": rng.choice([(64, 64), (192, 128), (1, 46), (8, 3), (1024, 8)]),
        "dtype": rng.choice(FLOATS),
        "style": rng.choice(styles),
    }
    page_size = rng.choice([None, None, 1, 3, 16, 64])
    cache, expected = (Cache(device, layout, batch, 40, page_size, **storage) for _ in range(2))

    packed = layout == "thd" or rng.random() < 0.25
    counts = [rng.choice([0, 1, 2, 19]) for _ in range(batch)]
    counts = counts if packed else [counts[0] or 5] * batch
    starts = list(itertools.accumulate(counts, initial=rng.choice([0, 4]) if packed else 0))
    held = [rng.choice([0, 40 - count, rng.randint(0, 21)]) for count in counts]
    rows = starts[-1] + (rng.choice([0, 3]) if packed else 0)
    k, v = packed_tokens(device, rows, storage["dims"], storage["dtype"])
    for sequence, count in enumerate(counts):
        for step in range(count):
            row = starts[sequence] + step
            expected.put(sequence, held[sequence] + step, k[row], v[row])

    if not packed:
        k, v = dense_view(k, layout, batch), dense_view(v, layout, batch)
    kv_lens = integers(held, device, rng.choice([torch.int32, torch.int64]))
    sums = integers(starts, device, rng.choice([torch.int32, torch.int64])) if packed else None
    k, v = restrided(k, rng.choice(styles)), restrided(v, rng.choice(styles))
    cache.append(k, v, kv_lens=kv_lens, cu_seqlens=sums)
    cache.assert_same(expected)
    assert kv_lens.tolist() == held


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("page_size", [None, 1, 5, 16])
def test_token_by_token_equals_all_at_once(device, layout, page_size):
    batch, tokens = 3, 37
    k, v = (dense_view(x, layout, batch) for x in packed_tokens(device, batch * tokens, (64, 64)))
    stepwise, at_once = (Cache(device, layout, batch, 48, page_size, dims=(64, 64)) for _ in "ab")
    kv_lens = integers([0] * batch, device)
    at_once.append(k, v, kv_lens=kv_lens)
    axis = layout.index("s")
    for k_token, v_token in zip(k.split(1, axis), v.split(1, axis), strict=True):
        stepwise.append(k_token, v_token, kv_lens=kv_lens)
        kv_lens += 1
    stepwise.assert_same(at_once)
    q = torch.randn_like(k.narrow(axis, 0, 1))
    check(None, q, *stepwise.tensors, layout=layout, kv_lens=kv_lens, page_table=stepwise.table)


def test_keys_and_values_interleaved_in_one_buffer(device):
    both = torch.zeros(2, 8, HEADS, 2, 16, device=device)
    fresh = torch.randn(2, 4, HEADS, 2, 16, device=device)
    rapt.append(*both.unbind(3), *fresh.unbind(3), kv_lens=[4, 4], layout="bshd")
    assert torch.equal(both, torch.cat([torch.zeros_like(fresh), fresh], 1))


def test_many_sequences(device):
    batch = 70_000
    caches = torch.zeros(2, batch, 2, 1, 8, device=device)
    k = torch.randn(batch, 1, 8, device=device)
    sums = torch.arange(batch + 1, device=device)
    rapt.append(*caches, k, -k, kv_lens=torch.ones_like(sums[1:]), cu_seqlens=sums, layout="thd")
    assert torch.equal(caches[:, :, 1], torch.stack([k, -k])) and not caches[:, :, 0].any()


@pytest.mark.parametrize("axis", range(4))
def test_zero_extents(device, axis):
    shape = [0 if index == axis else 2 for index in range(4)]
    caches = torch.zeros(2, *shape[:2], 4, shape[3], device=device)
    fresh = torch.ones(shape, device=device)
    rapt.append(*caches, fresh, fresh, kv_lens=[1] * shape[0])
    assert not caches.any()


def test_numpy_caches_of_any_strides_and_byte_order():
    fresh = np.arange(8).reshape(1, 1, 2, 4)
    for dtype, cache_dtype in [(ml_dtypes.bfloat16, ml_dtypes.bfloat16), ("<f4", ">f4")]:
        k_cache, v_cache = np.zeros((2, 1, 1, 4, 4), cache_dtype)[..., ::-1, ::-1]
        rapt.append(k_cache, v_cache, fresh.astype(dtype), (-fresh).astype(dtype), kv_lens=[1])
        expected = np.pad(fresh, [(0, 0), (0, 0), (1, 1), (0, 0)])
        assert (k_cache == expected).all() and (v_cache == -expected).all()


BAD_VALUES = [
    ({"kv_lens": [0, 15]}, r"kv_lens\[1\] is 15, .* 2 new tokens.* capacity, 16"),
    ({"kv_lens": [0, -1]}, r"kv_lens\[1\] is -1"),
    ({"kv_lens": [0, 2**40]}, r"kv_lens\[1\] is 1099511627776"),
    ({"cu_seqlens": [0, 3, 2]}, r"cu_seqlens\[2\] is 2; it needs to be at least 3"),
    ({"cu_seqlens": [0, 2, 5]}, r"cu_seqlens\[2\] is 5; it needs to be at most 4"),
    ({"page_table": [[0, 1], [2, -1]]}, r"page_table\[1, 1\] is -1"),
    ({"page_table": [[0, 1], [2, 5]]}, r"page_table\[1, 1\] is 5; .* from 0 to 4"),
]


@pytest.mark.parametrize(("change", "words"), BAD_VALUES)
def test_bad_values_raise_before_any_write(device, monkeypatch, change, words):
    monkeypatch.setenv("RAPT_CHECK", "1")
    cache = Cache(device, "thd", 2, 16, page_size=8)
    options = {"kv_lens": [0, 7], "cu_seqlens": [0, 2, 4], "page_table": [[0, -1], [2, 3]]}
    with pytest.raises(ValueError, match=words):
        rapt.append(*cache.tensors, *packed_tokens(device, 4), layout="thd", **options | change)
    assert all(is_poison(tensor).all() for tensor in cache.tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [None, 4])
def test_a_gpu_drops_tokens_that_have_no_place(monkeypatch, page_size):
    monkeypatch.delenv("RAPT_CHECK", raising=False)
    cache, expected = (Cache("cuda", "bshd", 5, 16, page_size) for _ in range(2))
    k, v = (dense_view(x, "bshd", 5) for x in packed_tokens("cuda", 15))
    kept = [(0, 14, 0), (0, 15, 1), (4, 3, 0)]
    if page_size:
        cache.table[4, 1] = -1
    else:
        kept += [(4, 4, 1), (4, 5, 2)]
    for sequence, position, step in kept:
        expected.put(sequence, position, k[sequence, step], v[sequence, step])
    cache.append(k, v, kv_lens=[14, 16, 2**62, -5, 3])
    cache.assert_same(expected)


@pytest.mark.gpu
@pytest.mark.parametrize("page_size", [None, 4])
@pytest.mark.parametrize(
    ("held", "sums"),
    [([2, 15], [0, 2, 4]), ([2, -1], [0, 2, 4]), ([2, 3], [0, 2, 1]), ([2, 3], [0, 2, 5])],
)
def test_lost_tokens_show_in_the_next_attention(monkeypatch, page_size, held, sums):
    monkeypatch.delenv("RAPT_CHECK", raising=False)
    cache = Cache("cuda", "bshd", 2, 16, page_size, dims=(64, 64))
    for tensor in cache.tensors:
        tensor.zero_()
    k, v = packed_tokens("cuda", 4, (64, 64))
    cache.append(k, v, kv_lens=held, cu_seqlens=sums)
    q = torch.zeros(2, 1, HEADS, 64, dtype=k.dtype, device="cuda")
    lens = [length + 2 for length in held]
    out = rapt.attention(q, *cache.tensors, layout="bshd", kv_lens=lens, page_table=cache.table)
    assert out[1].isnan().all()
    want = v[:2].double().sum(0) / 4
    assert (out[0, 0] - want).norm() <= 1e-3 * want.norm()


@pytest.mark.gpu
def test_replays_in_a_graph_with_other_lengths_and_pages():
    cache, expected = (Cache("cuda", "thd", 3, 32, page_size=4) for _ in range(2))
    k, v = packed_tokens("cuda", 9)
    kv_lens, sums = integers([0, 0, 0], "cuda"), integers([0, 0, 0, 0], "cuda")
    cache.append(k, v, kv_lens=kv_lens, cu_seqlens=sums)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        cache.append(k, v, kv_lens=kv_lens, cu_seqlens=sums)
    kv_lens.copy_(integers([3, 9, 30], "cuda"))
    sums.copy_(integers([1, 7, 7, 9], "cuda"))
    for each in (cache, expected):
        each.table.copy_(each.table.flip(0))
    graph.replay()
    for row in range(1, 9):
        sequence, position = (0, 2 + row) if row < 7 else (2, 23 + row)
        expected.put(sequence, position, k[row], v[row])
    cache.assert_same(expected)


def test_errors(device):
    k_cache, v_cache = torch.zeros(2, 2, HEADS, 8, 16, device=device)
    k = torch.ones(2, HEADS, 1, 16, device=device)
    good = {"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": k, "kv_lens": [0, 0]}
    for change, error, words in [
        ({"k": k.half()}, TypeError, "k has type float16; it needs float32, the type of k_cache"),
        ({"v": k[..., :8]}, ValueError, r"v has shape \(2, 3, 1, 8\); .* \(2, 3, 1, 16\)"),
        ({"k": k[:1]}, ValueError, r"k has shape \(1, 3, 1, 16\); .* \(2, 3, 1, 16\)"),
        ({"v_cache": v_cache[:, :, :4]}, ValueError, r"v_cache has shape .* \(2, 3, 8, 16\)"),
        ({"kv_lens": [0]}, ValueError, r"kv_lens has shape \(1,\); it needs \(B,\) = \(2,\)"),
        ({"kv_lens": None}, TypeError, "kv_lens is None"),
        ({"layout": "thd"}, ValueError, "cu_seqlens is missing"),
        ({"cu_seqlens": [0, 1, 2]}, ValueError, "cu_seqlens is given"),
        ({"v_cache": k_cache}, ValueError, "v_cache overlaps k_cache"),
        ({"k": k_cache[:, :, :1]}, ValueError, "k_cache overlaps k"),
        ({"k_cache": k.expand_as(k_cache)}, ValueError, "k_cache overlaps itself"),
    ]:
        with pytest.raises(error, match=words):
            rapt.append(**good | change)
    assert not k_cache.any() and not v_cache.any()
