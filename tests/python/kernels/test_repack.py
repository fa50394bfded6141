"""Repacking: which calls take it, what it copies, and that results keep their bounds."""

import contextlib
import itertools
import os
import random
from dataclasses import replace

import pytest
import torch
from harness import c_abi
from harness.cases import Case
from harness.checks import assert_right, attend, check, reported_in_one_line
from harness.draws import draw_case
from harness.graphs import capture
from harness.inputs import build, integers
from harness.kernels import REPACK, kernel_named
from harness.memory import poison, same_bits
from harness.quantized import values_of
from harness.randomised import Trial
from harness.simple import normal
from harness.sparse_draws import draw_sparse_case

import rapt

pytestmark = pytest.mark.gpu

SEEDS = range(int(os.environ.get("RAPT_TEST_SEEDS", "250")))
GENERAL = kernel_named("cuda_general")
KEY_BUDGET = 256 << 20
BF16 = torch.bfloat16


@pytest.fixture
def repacked(monkeypatch):
    """This GPU's prefill, after repacking."""
    monkeypatch.setenv("RAPT_CUDNN", "forbid")  # it comes first on SM100
    return kernel_named(REPACK + next(
        name for name in ("sm90_prefill", "sm80_prefill") if name in rapt.kernels()
    ))  # fmt: skip


@pytest.fixture
def hopper(repacked):
    if "sm90" not in repacked.name:
        pytest.skip("elsewhere these calls read in place")
    return repacked


def with_a_wide_table(case, seed):
    """Most sequences then cannot be sure of a place in the copy, and heads go in rounds."""
    if not case.page_size or case.batch > 13 or seed % 2:
        return case
    spare = min(random.Random(seed).choice([30_000, 400_000, 3_000_000]), case.page_size << 16)
    return replace(case, kv_spare=spare)


@pytest.mark.parametrize("seed", SEEDS)
def test_only_float64_and_the_widest_heads_are_left_to_the_general_kernel(seed):
    family = (None, None, "sparse", "latent")[seed % 4]
    case = draw_sparse_case(family, GENERAL, seed) if family else draw_case(GENERAL, seed, "light")
    if case.dtype in (torch.float32, torch.float64) and seed % 3:
        case = replace(case, dtype=(BF16, torch.float16)[seed // 12 % 2])
    case = with_a_wide_table(case, seed // 4)
    with reported_in_one_line(case):
        ran = Trial(case, "cuda", "cpu").check(None)
        width = sum(-(-dim // 128) * 128 for dim in (case.dim, case.v_dim)) if case.qv else 0
        is_wide = max(case.dim, case.v_dim) > 576 or width > 640
        if max(case.q_lens) > 16 and case.dtype != torch.float64 and not is_wide:
            assert ran != GENERAL


@pytest.mark.parametrize("seed", SEEDS)
def test_forced_on_calls_that_could_be_read_in_place(repacked, seed):
    """These are too small to gain. Their sequences are still chosen and placed on the device."""
    case = draw_case(kernel_named("sm80_prefill"), seed, "light")
    if not case.page_size and not any(case.forms):
        case = replace(case, page_size=1 + seed % 7, kv_form="lens")
    if case.batch_invariant and any(case.forms):
        case = replace(case, dtype=BF16)
    with reported_in_one_line(case):
        assert Trial(with_a_wide_table(case, seed), "cuda", "cpu").check(repacked) == repacked


PREFILL = Case([200, 131], [600, 131], BF16, kv_heads=2, group=2, causal=True)
FP8_CACHE = (None, "head", "sequence_head")
AWKWARD = [
    *({"dim": dim, "v_dim": dim, "softcap": 20.0} for dim in (100, 36, 3)),
    {"v_dim": 1, "dim": 200},
    *({f"{name}_style": style, "dim": 192} for name in "qkv" for style in ("shifted", "columns")),
    {"k_style": "every_second", "v_style": "odd_rows", "page_size": 5, "dim": 256},
    {"forms": (None, "dims", "tokens"), "page_size": 3, "mask": "bool"},
    {"forms": (None, "dims", None), "dim": 200, "v_dim": 70},
    {"forms": FP8_CACHE, "dim": 72, "v_dim": 72, "trend": 60},
    {"forms": FP8_CACHE, "dim": 72, "v_dim": 72, "trend": 60, "dtype": torch.float16},
    {"forms": ("head", "head", "head"), "dim": 40, "v_dim": 40, "alibi": "head"},
]


@pytest.mark.parametrize("options", AWKWARD, ids=str)
def test_awkward_inputs_reach_the_best_prefill(repacked, options):
    assert Trial(replace(PREFILL, **options), "cuda").check(None) == repacked


@pytest.mark.parametrize("mask", ["bool", "same"])
@pytest.mark.parametrize("axes", ["bhqk", "hqk", "bk"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask_style": "shifted", "mask_pattern": "tiles", "layout": "thd", "q_form": "cu"},
        {"mask_style": "columns", "mask_pattern": "open", "dim": 100, "page_size": 16},
        {"mask_style": "every_second", "dim": 256, "v_dim": 256, "q_lens": [200, 0]},
    ],
    ids=list(range(4)),
)
def test_a_mask_with_unaligned_rows_is_copied(repacked, mask, axes, options):
    fields = {"kv_lens": [3001, 131], "dim": 128, "mask": mask, "mask_axes": axes}
    assert Trial(replace(PREFILL, **fields | options), "cuda").check(None) == repacked


def test_an_aligned_mask_is_read_in_place(repacked):
    case = replace(PREFILL, kv_lens=[3008, 131], dim=128, mask="bool", mask_axes="qk")
    assert REPACK + Trial(case, "cuda").check(None).name == repacked.name


def test_each_round_of_heads_gets_its_own_part_of_the_mask(repacked):
    q = normal("cuda", 1, 2, 20, 100)
    k, v = (normal("cuda", 1, 1, 400_001, 100, seed=s).expand(-1, 2, -1, -1) for s in (1, 2))
    mask = normal("cuda", 2, 1, 400_001, seed=3) > 1
    assert rapt.explain(q, k, v, mask=mask).kernel == repacked.name
    check(None, q, k, v, mask=mask)


@pytest.mark.parametrize("dim", [2, 3, 20])
def test_many_narrow_rows(repacked, dim):
    """A CTA then copies several heads of a tile, and the heads do not divide evenly."""
    q = normal("cuda", 3, 19, 20, dim)
    k, v = (normal("cuda", 3, 19, 4000, dim, seed=seed) for seed in (1, 2))
    check(repacked, q, k, v)


NEED_FLOAT32 = [
    {"forms": (None, 24, 24)},
    {"forms": (None, "dims", "head"), "dim": 100, "dtype": torch.float16},
    {"forms": FP8_CACHE, "dtype": torch.float32},
]


@pytest.mark.parametrize("options", NEED_FLOAT32, ids=str)
def test_what_16_bits_cannot_hold_becomes_float32(repacked, options):
    ran = Trial(replace(PREFILL, **options), "cuda").check(None)
    assert ran.name == repacked.name.replace("prefill", "float32")


@pytest.mark.parametrize("options", [{"qv": True}, {"list_length": 40}, {"dim": 570}], ids=str)
def test_odd_latent_and_sparse_calls_reach_a_latent_kernel(repacked, options):
    case = replace(PREFILL, **{"dim": 36, "v_dim": 250} | options)
    assert Trial(case, "cuda").check(None).name == repacked.name.replace("prefill", "latent")


@pytest.mark.parametrize("width", [1 << 10, 1 << 17])
def test_a_16_bit_decode_of_an_odd_head_size_is_not_copied(width):
    call, _ = server_step([1] * 9, [1000, 3, 0] * 3, dim=100, width=width)
    assert rapt.explain(**call).kernel == "sm80_decode"
    check(None, **call)


def test_an_odd_8_bit_decode_is_copied_unless_it_may_skip_most_keys():
    call, values = server_step([1] * 9, [1000, 3, 0] * 3, in_fp8, dim=100)
    assert rapt.explain(**call).kernel == REPACK + "sm80_decode"
    assert_right(*attend(None, **call), **values)
    assert rapt.explain(**call, key_ranges=integers([5, 9], "cuda")).kernel == GENERAL.name


def test_an_8_bit_decode_with_unaligned_queries_copies_only_those():
    decode = replace(PREFILL, q_lens=[1, 1], q_form="full", kv_lens=[30000, 100], q_style="shifted")
    trial = Trial(replace(decode, forms=(None, "dims", "dims")), "cuda")
    assert trial.check(None).name == REPACK + "sm80_decode"
    assert rapt.explain(**trial.call).workspace_bytes < trial.call["k"].data.nbytes


def test_a_stride_of_zero(repacked):
    q = normal("cuda", 2, 4, 300, 1).expand(-1, -1, -1, 192)
    k, v = (normal("cuda", 1, 1, 300, dim).expand(2, 2, -1, -1) for dim in (192, 100))
    assert rapt.explain(q, k, v).kernel == repacked.name
    check(None, q, k, v)


@pytest.mark.parametrize("axis", range(4))
def test_negative_strides(hopper, monkeypatch, axis):
    """PyTorch has none, so the C ABI is given reversed tensors, from their ends."""
    values = [normal("cuda", 2, 8, 4096, 128, seed=seed) for seed in range(3)]
    stored, to_c = [each.flip(axis) for each in values], c_abi.to_c

    def from_its_end(value):
        tensor = to_c(value)
        if any(value is each for each in stored):
            tensor.data = value.select(axis, -1).data_ptr()
            tensor.strides[axis] *= -1
        return tensor

    monkeypatch.setattr(c_abi, "to_c", from_its_end)
    name, result = c_abi.attend(*stored)
    assert name == hopper.name
    assert_right(*result, *values)


def server_step(q_lens, kv_lens, store=None, *, dim=128, page_size=16, width=1 << 17, kv_heads=8):
    """A call over a pool that its sequences share, and the same call over the pool's values."""
    pages = 32768 // page_size
    k, v = (normal("cuda", pages, page_size, kv_heads, dim, dtype=BF16, seed=s) for s in (1, 2))
    table = torch.randint(pages, (len(q_lens), width // page_size), generator=torch.Generator())
    call = {
        "q": normal("cuda", sum(q_lens), 4 * kv_heads, dim, dtype=BF16),
        "k": store(k) if store else k,
        "v": store(v) if store else v,
        "layout": "thd",
        "causal": True,
        "cu_seqlens_q": integers([0, *itertools.accumulate(q_lens)], "cuda"),
        "kv_lens": integers(kv_lens, "cuda"),
        "page_table": table.to("cuda", torch.int32),
    }
    return call, call | {name: values_of(call[name]) for name in "kv"}


def in_fp8(x):
    return rapt.quantize(x, "fp8")


def bytes_written_to_workspace(monkeypatch, call):
    kept = []

    @contextlib.contextmanager
    def context(size, device):
        kept.append(torch.full((size // 2 + 1,), -1, dtype=torch.int16, device=device))
        yield c_abi.sized(c_abi.Context, workspace=kept[0].data_ptr(), workspace_bytes=size)

    monkeypatch.setattr(c_abi, "guarded_context", context)
    c_abi.attend(**call, num_splits=1)
    return 2 * int((kept[0] != -1).sum())


MIXED = ([1] * 5 + [4096] + [3] * 5, [20000] * 5 + [7000] + [30000] * 5)
SERVED = [
    {"page_size": 1},
    {"store": in_fp8},
    {"store": lambda x: rapt.quantize(x, "mxfp8")},
    {"dim": 100},
]


@pytest.mark.parametrize("options", SERVED[:3], ids=range(3))
@pytest.mark.parametrize("window", [-1, 1999])
def test_a_mixed_step_copies_only_the_keys_that_its_chunk_sees(
    hopper, monkeypatch, options, window
):
    call, values = (each | {"window": (window, 0)} for each in server_step(*MIXED, **options))
    assert rapt.explain(**call).kernel == hopper.name
    assert_right(*attend(None, **call), **values)
    keys = 7000 if window < 0 else 4096 + window
    copied = keys * 8 * 512
    assert bytes_written_to_workspace(monkeypatch, call) == pytest.approx(copied, rel=0.05)


@pytest.mark.parametrize("width", [1 << 15, 1 << 17])
def test_odd_16_bit_decodes_beside_a_chunk_are_not_copied(repacked, monkeypatch, width):
    call, _ = server_step([1, 2048, 3], [20000, 6000, 30000], dim=100, width=width)
    check(repacked, **call)
    # q and out are copied too. Over the wider table, two rounds use the same memory.
    copied = (6000 * 8 + 2048 * 32) * 2 * 224 / (1 if width == 1 << 15 else 2)
    assert bytes_written_to_workspace(monkeypatch, call) == pytest.approx(copied, rel=0.05)


@pytest.mark.parametrize("store", [None, in_fp8, lambda x: rapt.quantize(x, "mxfp8")], ids=range(3))
def test_a_sequence_of_an_odd_head_size_gets_the_same_bits_alone(store):
    q_lens, kv_lens = [1, 200, 4, 9], [3000, 2500, 70, 1000]
    call, values = server_step(q_lens, kv_lens, store, dim=100, width=4096, kv_heads=2)
    options = {"batch_invariant": True, "out_dtype": torch.float32}
    out, lse = attend(None, **call, **options)
    assert_right(out, lse, **values)
    for index, (first, end) in enumerate(itertools.pairwise(call["cu_seqlens_q"].tolist())):
        alone = call | {name: call[name][index : index + 1] for name in ("kv_lens", "page_table")}
        alone |= {"q": call["q"][first:end], "cu_seqlens_q": integers([0, end - first], "cuda")}
        assert same_bits(attend(None, **alone, **options)[0], out[first:end]), index


@pytest.mark.parametrize("options", SERVED, ids=range(len(SERVED)))
def test_the_workspace_stops_growing(hopper, options):
    sizes = []
    for sequences, width in ((16, 1 << 15), (16, 1 << 20), (256, 1 << 17)):
        lens = [4096] + [1] * (sequences - 1)
        call, _ = server_step(lens, lens, **options | {"page_size": 4}, width=width)
        plan = rapt.explain(**call)
        assert plan.kernel == hopper.name
        assert "slower than repacking" in list(plan.declined.values())[-1]
        sizes.append(plan.workspace_bytes - 3 * call["q"].nbytes - (40 << 20))  # the partials
    assert max(sizes) <= KEY_BUDGET


@pytest.mark.parametrize("options", SERVED[:3], ids=range(3))
@pytest.mark.parametrize("q_lens", [[1] * 256, [64, 1, 1], [64] * 16], ids=len)
def test_steps_that_would_not_gain_are_read_in_place(options, q_lens):
    call, _ = server_step(q_lens, [9000] * len(q_lens), **options)
    assert not rapt.explain(**call).kernel.startswith(REPACK)


@pytest.mark.parametrize("invariant", [False, True])
def test_keys_that_outgrow_the_room_stay_right(invariant):
    """One head's copies hold 599,186 tokens: not the second sequence, nor all the others."""
    kv_lens = [250_000, 700_000, 250_000, 9, 250_000]
    call, _ = server_step([20, 17, 30, 40, 18], kv_lens, dim=100, width=1 << 20, kv_heads=2)
    out, _ = check(None, **call, batch_invariant=invariant)
    assert rapt.explain(**call, batch_invariant=invariant).kernel.startswith(REPACK)
    for index, rows in ((1, slice(20, 37)), (4, slice(107, None))) if invariant else ():
        alone = call | {"q": call["q"][rows], "kv_lens": call["kv_lens"][index : index + 1]}
        alone["cu_seqlens_q"] = integers([0, len(alone["q"])], "cuda")
        alone["page_table"] = call["page_table"][index : index + 1, : kv_lens[index] // 16]
        assert same_bits(attend(None, **alone, batch_invariant=True)[0], out[rows])


def test_a_dense_call_that_outgrows_the_room_goes_in_rounds(repacked):
    q = normal("cuda", 3, 4, 20, 100)
    k, v = (normal("cuda", 3, 1, 250_000, 100, seed=s).expand(-1, 2, -1, -1) for s in (1, 2))
    plan = rapt.explain(q, k, v)
    assert plan.kernel == repacked.name and plan.workspace_bytes < KEY_BUDGET + (40 << 20)
    check(None, q, k, v)


def test_a_float16_query_leaves_blocks_beyond_its_range_in_place(hopper):
    q, k, v = (normal("cuda", 3, 8, 2048, 128, dtype=torch.float32, seed=s) for s in range(3))
    v[1, 5, 700, 32:64] *= 2.0**20
    v[2] *= 2.0**-30
    q, k, v = q.half(), rapt.quantize(k, "mxfp8"), rapt.quantize(v, "mxfp8")
    assert rapt.explain(q, k, v).kernel == hopper.name
    out, lse = attend(None, q, k, v, out_dtype=torch.float32)
    values = values_of(v)
    out[2] *= 2.0**30
    values[2] *= 2.0**30
    assert_right(out, lse, q, values_of(k), values)


@pytest.mark.parametrize("options", SERVED[1::2], ids=["fp8", "odd"])
def test_a_graph_replays_with_other_lengths_and_with_bad_ones(hopper, options):
    call, values = server_step([4093, 1, 1, 1], [4093, 1, 1, 1], **options)
    replay = capture(hopper, **call)
    sums, kv_lens, table = (call[name] for name in ("cu_seqlens_q", "kv_lens", "page_table"))
    steps = [([1, 0, 1, 1], [900, 5, 0, 7]), ([1, 900, 40, 1000], [5000, 4000, 300, 3000])]
    for q_lens, lens in steps:
        sums.copy_(integers([0, *itertools.accumulate(q_lens)], "cuda"))
        kv_lens.copy_(integers(lens, "cuda"))
        out, lse = replay()
        unowned = slice(sum(q_lens), None)
        assert not out[unowned].any() and lse[:, unowned].isneginf().all()
        poison(out[unowned]), poison(lse[:, unowned])  # as assert_right expects them
        assert_right(out, lse, **values)

    for index, (first, end) in enumerate(itertools.pairwise(sums.tolist())):
        for tensor, place in ((kv_lens, index), (table, (index, 17))):
            good, tensor[place] = int(tensor[place]), -1
            out, lse = replay()
            nan_rows = out.isnan().all(-1).all(-1) & lse.isnan().all(0)
            assert nan_rows[first:end].all() and out.isnan().any(-1).any(-1).sum() == end - first
            tensor[place] = good


@pytest.mark.parametrize("page_size", [None, 16])
def test_bad_lengths_of_a_dense_batch(repacked, page_size):
    case = replace(PREFILL, q_lens=[200] * 3, kv_lens=[300] * 3, dim=100, page_size=page_size)
    call = build(replace(case, kv_spare=1 << 20 if page_size else 0), "cuda")
    call["q_lens"][0], call["kv_lens"][2] = -1, 1 << 30
    out, lse = attend(repacked, **call)
    assert out[::2].isnan().all() and lse[::2].isnan().all() and out[1].isfinite().all()
