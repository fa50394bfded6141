"""Decode's schedulers, loads and merges, each at sizes that reach it."""

import itertools
import random

import pytest
import torch
from harness.cases import Case
from harness.checks import attend, check, reported_in_one_line
from harness.inputs import build, integers
from harness.kernels import HALVES, kernel_named
from harness.memory import same_bits
from harness.simple import normal

pytestmark = pytest.mark.gpu
DECODE = kernel_named("sm80_decode")


def check_case(case):
    with reported_in_one_line(case):
        check(DECODE, **build(case, "cuda"))


@pytest.mark.parametrize("dim", [40, 128])
@pytest.mark.parametrize(
    ("batch", "kv_heads", "keys"),
    [(1, 8, 250), (1, 8, 4100), (1, 1, 7000), (5, 3, 2500), (30, 8, 330), (400, 8, 35)],
)
def test_dense_queries_with_a_work_range_for_each_block(batch, kv_heads, keys, dim):
    rng = random.Random(keys)
    ragged = [keys, *(rng.choice([0, 1, rng.randint(0, keys)]) for _ in range(batch - 1))]
    options = [
        {"kv_form": "full", "group": 4},
        {"group": 1, "kv_spare": 9, "sinks": True, "out_dtype": torch.float32},
        {"group": 5, "page_size": 16, "window": (keys // 2, -1)},
    ]
    for each, dtype, queries in zip(options, itertools.cycle(HALVES), (1, 7, 3)):
        kv_lens = [keys] * batch if "kv_form" in each else ragged
        sizes = {"dtype": dtype, "kv_heads": kv_heads, "dim": dim, "v_dim": dim}
        check_case(Case([queries] * batch, kv_lens, q_form="full", causal=True, **sizes, **each))


@pytest.mark.parametrize("keys", [0, 1, 16, 17, 128, 129, 256, 257, 513, 1030, 5000])
@pytest.mark.parametrize(("batch", "kv_heads"), [(1, 8), (1, 1), (3, 2), (20, 3)])
def test_a_short_cache_with_room_for_a_long_one(batch, kv_heads, keys):
    rng = random.Random(keys)
    kv_lens = [keys, *(rng.randint(0, keys) for _ in range(batch - 1))]
    options = [
        {"group": 4, "dim": 128, "v_dim": 128, "causal": True},
        {"group": 3, "dim": 72, "v_dim": 120, "window": (keys // 2, 1), "trend": 20},
        {"group": 16, "dim": 64, "v_dim": 40, "scale": -0.1, "layout": "bshd"},
        {"group": 1, "dim": 24, "v_dim": 64, "causal": True, "window": (keys * 2 // 3, -1)},
    ]
    dtypes = [*HALVES, *reversed(HALVES)]
    for each, dtype, queries in zip(options, dtypes, (1, 5, 1, 7), strict=True):
        lengths = [queries] * batch, kv_lens
        check_case(Case(*lengths, dtype, kv_heads, q_form="full", kv_spare=5200 - keys, **each))


@pytest.mark.parametrize("batch", [1, 6, 128, 129, 700])
@pytest.mark.parametrize("q_form", ["cu", "lens"])
@pytest.mark.parametrize("options", [{}, {"batch_invariant": True}, {"num_splits": 5}], ids=str)
def test_a_packed_step_whose_sequences_are_mostly_padding(batch, q_form, options):
    rng = random.Random(batch)
    q_lens, kv_lens = [0] * batch, [rng.choice([0, 40]) for _ in range(batch)]
    for index in {batch - 1, *rng.sample(range(batch), min(batch, 5))}:
        q_lens[index], kv_lens[index] = rng.choice([1, 1, 1, 6]), rng.randint(0, 1500)
    storage = {"layout": "thd", "q_form": q_form, "q_spare": 3, "page_size": 16}
    check_case(Case(q_lens, kv_lens, kv_heads=2, group=4, causal=True, **storage, **options))


STEP = {"layout": "thd", "q_form": "cu", "causal": True}


@pytest.mark.parametrize(
    ("batch", "keys"), [(1, 3000), (9, 5000), (32, 300), (33, 300), (50, 700), (300, 40)]
)
@pytest.mark.parametrize(("group", "dim", "page_size"), [(4, 128, 16), (13, 64, 1), (3, 72, 59)])
def test_a_short_packed_step_with_several_tiles_in_some_sequences(
    batch, keys, group, dim, page_size
):
    rng = random.Random(batch)
    q_lens = [rng.choice([0, 1, 1, 1]) for _ in range(batch - 1)]
    q_lens.insert(rng.randrange(batch), 11)
    kv_lens = [keys, *(rng.choice([0, 1, rng.randint(0, keys)]) for _ in range(batch - 1))]
    for dtype, window in zip(HALVES, [(-1, -1), (keys // 3, -1)], strict=True):
        storage = STEP | {"q_spare": 2, "page_size": page_size, "window": window}
        check_case(Case(q_lens, kv_lens, dtype, 2, group, dim, dim, **storage))


@pytest.mark.parametrize("batch", [40, 150, 400])
@pytest.mark.parametrize("most_queries", [2, 11])
def test_many_short_sequences_on_the_staged_loop(batch, most_queries):
    """Each has CTAs of its own, unless one has more queries than a tile holds."""
    rng = random.Random(batch)
    q_lens = [most_queries, 0, *[1] * (batch - 2)]
    kv_lens = [rng.choice([0, 1, rng.randint(0, 200)]) for _ in range(batch)]
    storage = STEP | {"q_spare": 2, "page_size": 16, "softcap": 5.0}
    check_case(Case(q_lens, kv_lens, kv_heads=8, group=8, **storage))


@pytest.mark.parametrize(("batch", "dim"), [(6, 64), (60, 64), (150, 256)])
@pytest.mark.parametrize("bad", [-7, 0, 4, 2**31 - 1])
def test_a_bad_prefix_sum_of_a_short_step(batch, dim, bad):
    """Sequence 1 ends at the bad value, and sequence 2 starts there."""
    sizes = {"kv_heads": 2, "dim": dim, "v_dim": dim, "page_size": 16}
    call = build(Case([1] * batch, [1200 // batch + 90] * batch, **sizes, **STEP), "cuda")
    call["q"] = call["q"][call["cu_seqlens_q"][0] :]
    call["cu_seqlens_q"] = integers(range(batch + 1), "cuda")
    want, _ = check(DECODE, **call)
    call["cu_seqlens_q"][2] = bad
    out, _ = attend(DECODE, **call)
    assert out[1:3].isnan().all() != (bad == 4)
    for good in (slice(0, 1), slice(4, batch)):
        torch.testing.assert_close(out[good], want[good], atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("dims", [(4, 4), (36, 36), (100, 100), (37, 2), (190, 126), (255, 252),
                                  (63, 63), (128, 128), (151, 151)])  # fmt: skip
@pytest.mark.parametrize("style", ["compact", "shifted", "every_second"])
def test_rows_that_need_narrow_loads(dims, style):
    styles = dict.fromkeys(("q_style", "k_style", "v_style"), style)
    for dtype, page_size in zip(HALVES, (None, 3), strict=True):
        lengths = [1, 3, 1], [1100, 70, 0]
        check_case(Case(*lengths, dtype, 2, 7, *dims, causal=True, page_size=page_size, **styles))


@pytest.mark.parametrize(("group", "dim"), [(4, 128), (1, 64), (24, 128), (2, 256), (4, 100)])
def test_batch_invariant_bits_in_a_batch_of_300(group, dim):
    lens = [9000, 257, 256, 1, *range(5, 301)]
    q = normal("cuda", 300, 2 * group, 1, dim)
    k, v = (normal("cuda", 1, 2, 9000, dim, seed=seed).expand(300, -1, -1, -1) for seed in (1, 2))
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    out, _ = attend(DECODE, q, k, v, kv_lens=integers(lens, "cuda"), **options)
    for index in (0, 1, 2, 3, 299):
        own, keys = slice(index, index + 1), lens[index]
        alone, _ = check(DECODE, q[own], k[own, :, :keys], v[own, :, :keys], **options)
        assert same_bits(alone, out[own]), index


def test_a_nan_of_any_bits_in_one_split_reaches_only_its_own_rows():
    q = normal("cuda", 1, 32, 1, 128)
    k, v = (normal("cuda", 1, 8, 2048, 128, seed=seed) for seed in (1, 2))
    want, _ = check(DECODE, q, k, v)
    k[0, 0, 700].view(torch.int16).fill_(-1)
    v[0, 1, 1500].view(torch.int16).fill_(-1)
    out, _ = attend(DECODE, q, k, v)
    assert out[:, :8].isnan().all() and same_bits(out[:, 8:], want[:, 8:])
