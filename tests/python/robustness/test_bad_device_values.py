"""A value in GPU memory that the CPU would refuse makes its sequence NaN, and no other."""

import dataclasses
import itertools
import random

import pytest
import torch
from harness.cases import Case
from harness.checks import assert_right, attend, reported_in_one_line
from harness.draws import draw_case
from harness.inputs import Builder, build, integers
from harness.kernels import KERNELS, SM120, kernel_params, on_kernels
from harness.memory import bits, is_poison, restrided
from harness.quantized import quantized_operands
from harness.randomised import precision_for
from harness.reference import heads_first, locate
from harness.routes import on_routes
from harness.simple import assert_rows, normal, ramp
from harness.values import Values

import rapt

INT32_MAX = 2**31 - 1


def is_nan(tensor):
    """Whether a kernel has written NaN all over it."""
    return bool((tensor.isnan() & ~is_poison(tensor)).all())


def amid_nan_inputs(*shape):
    return [restrided(normal("cuda", *shape, seed=seed), "compact") for seed in range(3)]


def spoil(rng, case, options, index):
    """The options with one bad value for sequence `index`, or None if it can have none."""
    choices = []
    if case.layout != "thd" or case.page_size or case.kv_form == "cu+lens":
        choices += [("kv_lens", index, each) for each in (-1, INT32_MAX)]
    if case.layout != "thd" or case.q_form == "cu+lens":
        choices += [("q_lens", index, -3)]
    choices += [("kv_starts", index, -1)]
    if case.page_size and (pages := Builder(case, Values(case, "cpu")).reached_pages(index)):
        places = [(index, page) for page in (pages[0], pages[-1], rng.choice(pages))]
        choices += [("page_table", at, each) for at in places for each in (-1, len(options["k"]))]
    choices = [each for each in choices if options[each[0]] is not None]
    if not choices:
        return None
    name, place, value = rng.choice(choices)
    spoilt = options[name].clone()
    spoilt[place] = value
    return options | {name: spoilt}


@pytest.mark.parametrize(
    "kernel", kernel_params([each for each in (*KERNELS, SM120) if each.device == "cuda"])
)
@pytest.mark.parametrize("first_seed", range(0, 120, 12))
def test_one_bad_value_in_generated_problems(kernel, first_seed):
    tried = 0
    for seed in range(first_seed, first_seed + 12):
        rng, case = random.Random(seed), draw_case(kernel, seed, "light")
        options = build(case, "cuda")
        index = rng.randrange(case.batch)
        if (spoilt := spoil(rng, case, options, index)) is None:
            continue
        inputs, values = quantized_operands(case, options)
        operands = dict(zip("qkv", inputs, strict=True))
        with reported_in_one_line(f"sequence {index} of {case}"):
            good, bad = (attend(kernel, **each | operands) for each in (options, spoilt))
            packed, sums = case.layout == "thd", options["cu_seqlens_q"]
            views = [
                (heads_first(out, case.layout), lse[None] if packed else lse)
                for out, lse in (good, bad)
            ]
            outer, first, length = locate(views[0][0], packed, options["q_lens"], sums)[index]
            if packed and spoilt["q_lens"] is not options["q_lens"]:
                length = int(sums[index + 1]) - first
            rows = (outer, slice(None), slice(first, first + length) if packed else slice(None))
            for right, got in zip(*views, strict=True):
                assert is_nan(got[rows])
                bits(got)[rows] = bits(right)[rows]
            options |= dict(zip("qkv", values, strict=True))
            assert_right(*bad, **options, precision=precision_for(kernel, case, inputs[0]))
        tried += 1
    assert tried > 0


@on_routes(device="cuda")
def test_bad_key_counts(route):
    if getattr(route, "front_end", None) == "transformers":
        pytest.skip("it takes padding masks, which cannot be out of range")
    q, k, v = (restrided(x, "compact") for x in ramp("cuda", 1, 16, batch=4))
    out, lse = route.attend(q, k, v, kv_lens=integers([-1, 17, INT32_MAX, 16], "cuda"))
    assert is_nan(out[:3]) and (lse is None or is_nan(lse[:3]))
    assert_rows((out[3:], None), [8.5])


@on_kernels("cuda")
@pytest.mark.parametrize("entry", [-1, 99])
def test_a_bad_page_shows_no_other_sequence(kernel, entry):
    _, k, v = amid_nan_inputs(4, 2, 16, 64)
    q, lens = normal("cuda", 2, 4, 1, 64, seed=9), integers([32, 17], "cuda")
    table = integers([[0, 3], [1, entry]], "cuda")
    out, lse = attend(kernel, q, k, v, page_table=table, kv_lens=lens)
    assert is_nan(out[1]) and is_nan(lse[1])
    assert_right(out[:1], lse[:1], q[:1], k, v, page_table=table[:1], kv_lens=lens[:1])
    lens[1] = 16  # no query reaches the entry now
    result = attend(kernel, q, k, v, page_table=table, kv_lens=lens)
    assert_right(*result, q, k, v, page_table=table.clamp(max=3), kv_lens=lens)


@on_kernels("cuda")
@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("batch", [1, 3, 140])
@pytest.mark.parametrize("queries", [1, 70])
def test_any_one_page_of_a_long_sequence(kernel, page_size, batch, queries):
    """Its keys are split among many blocks, and under causality few rows see the last page."""
    case = Case([queries] * batch, [300] * (batch - 1) + [20000], kv_heads=2, group=2)
    options = build(dataclasses.replace(case, page_size=page_size, q_form="full"), "cuda")
    table = options["page_table"]
    for page in (0, 777, table.shape[1] - 1):
        spoilt = table.clone()
        spoilt[-1, page] = -1
        out, lse = attend(kernel, **options | {"page_table": spoilt, "causal": True})
        assert is_nan(out[-1]) and is_nan(lse[-1]) and out[:-1].isfinite().all()


@on_kernels("cuda")
@pytest.mark.parametrize("num_splits", [None, 3])
@pytest.mark.parametrize(
    ("sums", "spoilt"),
    [
        ([0, 100, 50, 200, 300], slice(100, 200)),
        ([0, 100, -7, 200, 300], slice(100, 200)),
        ([0, 100, INT32_MAX, 200, 300], slice(100, 200)),
        ([-1, 100, 150, 200, 300], slice(0, 100)),
        ([0, 100, 150, 200, 301], slice(200, 300)),
        ([0, 200, 50, 100, 300], slice(200, 300)),
    ],
    ids=str,
)
def test_bad_prefix_sums(kernel, sums, spoilt, num_splits):
    q, k, v = amid_nan_inputs(300, 2, 64)
    options = {"layout": "thd", "num_splits": num_splits}
    given = integers(sums, "cuda")
    out, lse = attend(kernel, q, k, v, cu_seqlens_q=given, cu_seqlens_kv=given, **options)
    assert is_nan(out[spoilt]) and is_nan(lse[:, spoilt])
    for index, (first, end) in enumerate(itertools.pairwise(sums)):
        taken = max([0, *(each for each in sums[:index] if each <= 300)])  # by earlier sequences
        if taken <= first < end <= 300 and (end <= spoilt.start or first >= spoilt.stop):
            rows, lens = slice(first, end), [end - first]
            inputs = (each[rows] for each in (q, k, v))
            assert_right(out[rows], lse[:, rows], *inputs, q_lens=lens, kv_lens=lens, **options)


@on_kernels("cuda")
@pytest.mark.parametrize("side", ["q_lens", "kv_lens"])
@pytest.mark.parametrize("length", [-1, 21])
def test_a_bad_packed_length_also_misplaces_the_later_sequences(kernel, side, length):
    q, k, v = amid_nan_inputs(30, 2, 64)
    lens = {name: integers([10, 10, 10], "cuda") for name in ("q_lens", "kv_lens")}
    lens[side][1] = length
    out, lse = attend(kernel, q, k, v, layout="thd", **lens)
    assert is_nan(out[10:]) and is_nan(lse[:, 10:]) and out[:10].isfinite().all()


@on_kernels("cuda")
def test_a_mask_that_is_too_short_and_an_offset_that_is_too_far(kernel):
    q, k, v = amid_nan_inputs(30, 2, 64)
    sums = integers([0, 10, 30], "cuda")
    far = integers([0, 2**62], "cuda", torch.int64)
    for options in (
        {"mask": torch.ones(20, 19, dtype=torch.bool, device="cuda")},
        {"mask": torch.ones(19, 20, dtype=torch.bool, device="cuda")},
        {"q_offset": far, "window": (2**62 - 5, -1)},
        {"q_offset": far, "alibi_slopes": torch.ones(2, device="cuda")},
    ):
        options |= {"layout": "thd", "cu_seqlens_q": sums, "cu_seqlens_kv": sums}
        out, lse = attend(kernel, q, k, v, **options)
        assert is_nan(out[10:]) and is_nan(lse[:, 10:]) and out[:10].isfinite().all()


@pytest.mark.gpu
def test_an_append_that_does_not_fit_shows_in_the_next_attention():
    q, k, v = ramp("cuda", 1, 16, batch=2)
    held, new = integers([3, 15], "cuda"), normal("cuda", 2, 1, 2, 64)
    rapt.append(k, v, new, new, kv_lens=held)
    out = rapt.attention(q, k, v, kv_lens=held + 2)
    assert out[0].isfinite().all() and out[1].isnan().all()
