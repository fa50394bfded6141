"""The short kernels' own ways through a batch, a mask and shared memory, against float64."""

import itertools
import math
import random

import pytest
import torch
from harness.cases import Case
from harness.checks import assert_right, attend, check, reported_in_one_line
from harness.graphs import capture
from harness.inputs import build, integers
from harness.kernels import HALVES, SHORT_KERNELS, kernel_params
from harness.memory import poison
from harness.randomised import check_case
from harness.simple import normal

pytestmark = pytest.mark.parametrize("kernel", kernel_params(SHORT_KERNELS))


def packed_as_dense(kernel, q, k, v, sums, lengths, **options):
    """Holds the sequences of each length to the reference at once, as a dense batch."""
    out, lse = attend(kernel, q, k, v, layout="thd", **sums, **options)
    firsts = torch.tensor([0, *itertools.accumulate(lengths)][:-1], device="cuda")
    for length in set(lengths) - {0}:
        chosen = firsts[torch.tensor(lengths, device="cuda") == length]
        rows = chosen[:, None] + torch.arange(length, device="cuda")
        # Sequences become heads, which the reference takes all at once.
        tensors = (x[rows].transpose(1, 2).flatten(0, 1)[None] for x in (out, lse.T, q, k, v))
        assert_right(*tensors, **options)


def skip_unless_it_takes(kernel, **needs):
    if not kernel.takes(**needs):
        pytest.skip("it needs aligned rows, and head sizes in eights up to 128")


@pytest.mark.parametrize("dim", [32, 64, 96, 128, 256])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_mix_of_steps(kernel, dim, dtype):
    skip_unless_it_takes(kernel, dims=[dim])
    q, k, v = (normal("cuda", 2, 2, 150, dim, dtype=dtype, seed=seed) for seed in range(3))
    for keys in (1, 16, 17, 32, 33, 48, 49, 64, 65, 97, 113, 150):
        check(kernel, q[:, :, : 151 - keys], k[:, :, :keys], v[:, :, :keys])


@pytest.mark.parametrize("dim", [32, 64, 80, 128])
@pytest.mark.parametrize(
    ("group", "options"), [(1, {}), (3, {"causal": True}), (1, {"window": (20, 9)})]
)
def test_several_passes_over_keys_that_are_loaded_once(kernel, dim, group, options):
    """A work tile has several passes only where the GPU is full without them."""
    q = normal("cuda", 1, 1200 * group, 290, dim)
    k, v = (normal("cuda", 1, 1200, 77, dim, seed=seed) for seed in (1, 2))
    check(kernel, q, k, v, **options)


WIDE_DIMS = [(136, 136), (192, 128), (64, 200), (256, 256)]
ODD_DIMS = [(1, 1), (15, 15), (26, 26), (33, 64), (85, 85), (100, 100), (127, 128), (148, 148)]


@pytest.mark.parametrize("dims", [*WIDE_DIMS, *ODD_DIMS, (251, 251)], ids=str)
def test_wide_and_odd_head_sizes(kernel, dims):
    """With one warp, several passes, keys that stream, and runs of head groups."""
    skip_unless_it_takes(kernel, dims=dims)
    for heads, group, queries, keys in ((2, 1, 5, 5), (3, 4, 81, 81), (2, 1, 19, 700)):
        lengths = [queries] * 2, [keys] * 2
        case = Case(*lengths, torch.float16, heads, group, *dims, causal=group > 1)
        check_case(kernel, case, "cuda")
    q = normal("cuda", 1, 1500, 70, dims[0])
    check(kernel, q, *(normal("cuda", 1, 1500, 23, dim, seed=i + 1) for i, dim in enumerate(dims)))


@pytest.mark.parametrize("dim", [3, 64, 100, 203])
@pytest.mark.parametrize(
    "options",
    [
        {"q_style": "shifted"},
        {
            "k_style": "odd_rows",
            "layout": "thd",
            "q_form": "cu",
            "q_spare": 3,
            "v_style": "shifted",
        },
        {"v_style": "odd_rows", "out_style": "every_second"},
        {"k_style": "shifted", "out_dtype": torch.float32, "sinks": True, "causal": True},
    ],
    ids="-".join,
)
def test_unaligned_rows_with_each_way_out(kernel, dim, options):
    skip_unless_it_takes(kernel, dims=[dim], aligned=False, contiguous=True)
    case = Case([37, 0, 70], [50, 9, 0], group=3, dim=dim, v_dim=dim, **options)
    check_case(kernel, case, "cuda")


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("dims", [(128, 128), (104, 40), (56, 120)], ids=str)
@pytest.mark.parametrize(
    ("group", "queries", "keys", "options"),
    [
        (1, 128, 128, {}),
        (1, 300, 98, {}),
        (3, 100, 100, {"causal": True}),
        (5, 77, 113, {"window": (50, 3)}),
    ],
)
def test_keys_that_make_one_step(kernel, dtype, dims, group, queries, keys, options):
    """On Hopper these have a main loop of their own. In most, a CTA gets several tiles."""
    q = normal("cuda", 3, 210, queries, dims[0], dtype=dtype)
    k, v = (
        normal("cuda", 3, 210 // group, keys, dim, dtype=dtype, seed=i + 1)
        for i, dim in enumerate(dims)
    )
    check(kernel, q, k, v, **options)


@pytest.mark.parametrize("form", ["cu", "lens"])
@pytest.mark.parametrize("batch", [33, 600, 20_000])
@pytest.mark.parametrize("long", [(), (129, 3000, 700)], ids=str)
def test_a_packed_batch_with_a_short_mean(kernel, form, batch, long):
    rng = random.Random(batch)
    lengths = [rng.choice([0, 1, 7, 30, 70]) for _ in range(batch)]
    for place, length in zip((0, batch // 2, -1), long, strict=False):
        lengths[place] = length
    q, k, v = (normal("cuda", sum(lengths), 2, 32, seed=seed) for seed in range(3))
    if form == "cu":
        given = integers([0, *itertools.accumulate(lengths)], "cuda")
        sums = {"cu_seqlens_q": given, "cu_seqlens_kv": given}
    else:
        sums = dict.fromkeys(("q_lens", "kv_lens"), integers(lengths, "cuda", torch.int64))
    packed_as_dense(kernel, q, k, v, sums, lengths, causal=True)


def test_a_bad_sequence_of_many_rows(kernel):
    q, k, v = (normal("cuda", 5000, heads, 32, seed=heads) for heads in (6, 2, 2))
    sums = integers([*range(0, 1000, 10), -1, -1, 4990, 5000], "cuda")
    out, lse = attend(kernel, q, k, v, layout="thd", cu_seqlens_q=sums, cu_seqlens_kv=sums)
    for result in (out, lse.T):
        assert result[990:4990].isnan().all()
        assert result[:990].isfinite().all() and result[4990:].isfinite().all()


def test_a_graph_follows_short_and_long_sequences(kernel):
    q, k, v = (normal("cuda", 900, 2, 64, seed=seed) for seed in range(3))
    sums = integers([0] * 41, "cuda")
    call = {"q": q, "k": k, "v": v, "layout": "thd", "cu_seqlens_q": sums, "cu_seqlens_kv": sums}
    replay = capture(kernel, **call)
    for lengths in ([22] * 40, [0] * 39 + [900], [1] * 20 + [500] + [3] * 19, [0] * 40):
        sums.copy_(integers([0, *itertools.accumulate(lengths)], "cuda"))
        out, lse = replay()
        unowned = slice(sum(lengths), None)
        assert not out[unowned].any() and lse[:, unowned].isneginf().all()
        poison(out[unowned]), poison(lse[:, unowned])  # as assert_right expects them
        assert_right(out, lse, **call)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"alibi_slopes": [0.5, 0.01]}], ids=str)
def test_a_padding_mask_keeps_keys_at_its_ends_unread(kernel, dtype, options):
    shown = [(0, 400), (0, 1), (0, 65), (399, 400), (131, 400), (33, 290), (0, 0), (5, 300)]
    q, k, v = (normal("cuda", len(shown), 2, 400, 64, seed=seed) for seed in range(3))
    keys = torch.arange(400, device="cuda")
    begin, end = torch.tensor(shown, device="cuda").T[..., None, None, None]
    mask = (keys >= begin) & (keys < end)
    outside = ~mask.transpose(2, 3)
    mask[-1, ..., 100:180] = False
    if dtype != torch.bool:
        mask = torch.zeros_like(mask, dtype=dtype).masked_fill(~mask, -math.inf)
        mask[-3, ..., 200] = 2
    options = {
        name: torch.tensor(value, device="cuda") if name == "alibi_slopes" else value
        for name, value in options.items()
    }
    spoilt = (x.masked_fill(outside, math.nan) for x in (k, v))
    result = attend(kernel, q, *spoilt, mask=mask, **options)
    assert_right(*result, q, k, v, mask=mask, **options)


@pytest.mark.parametrize("mask", ["bool", "same", "float32", "float64"])
@pytest.mark.parametrize("keys", [7, 49, 64, 130])
def test_a_mask_for_each_head(kernel, mask, keys):
    lengths = {"q_lens": [49] * 3, "kv_lens": [keys] * 3, "q_form": "full", "kv_form": "full"}
    case = Case(**lengths, kv_heads=2, group=2, dim=32, v_dim=32, mask=mask, mask_axes="hqk")
    with reported_in_one_line(case):
        check(kernel, **build(case, "cuda"))
