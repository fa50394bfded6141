"""Splitting, paging, packing and reordering a generated batch do not change its result."""

import copy
import os
import random
from dataclasses import replace

import pytest
import torch
from harness.checks import BOUNDS, ROW_ALLOWANCE, SMALLEST_OUTPUT, attend, reported_in_one_line
from harness.draws import PAGE_SIZES, draw_case
from harness.inputs import Builder
from harness.kernels import KERNELS, SM120, kernel_params
from harness.memory import same_bits
from harness.reference import heads_first, locate
from harness.values import Values

import rapt

SEEDS = range(int(os.environ.get("RAPT_TEST_SEEDS", "250")) // 5)


def results_of(kernel, case, values):
    """Each sequence's (out, lse). A case with 8-bit inputs has them all in MXFP8."""
    call = Builder(case, values).arguments()
    if any(case.forms):
        call |= {name: rapt.quantize(call[name], "mxfp8") for name in "qkv"}
    out, lse = attend(kernel, **call)
    packed = case.layout == "thd"
    out, lse = heads_first(out, case.layout), lse[None] if packed else lse
    places = locate(out, packed, call["q_lens"], call["cu_seqlens_q"])
    return [(out[b, :, at : at + n], lse[b, :, at : at + n]) for b, at, n in places]


def reordered(case, values, order):
    def pick(each):
        return [each[index] for index in order] if isinstance(each, list) else each

    lists = ("q_lens", "kv_lens", "kv_starts", "q_offset")
    case = replace(case, **{name: pick(getattr(case, name)) for name in lists})
    values = copy.copy(values)
    values.q, values.k, values.v = (pick(list(each)) for each in (values.q, values.k, values.v))
    if case.alibi == "sequence":
        values.slopes = values.slopes[order]
    if case.mask and "b" in case.mask_axes:
        values.mask = values.mask[order]
    return case, values


def assert_alike(results, others, bound, change):
    """Each result may be `bound` from the truth."""
    out, lse, other_out, other_lse = (
        torch.cat(parts, 1).double()
        for each in (results, others)
        for parts in zip(*each, strict=True)
    )
    errors = (out - other_out).norm(dim=-1)
    sizes = out.norm(dim=-1).clamp(min=SMALLEST_OUTPUT * out.shape[-1] ** 0.5)
    assert (errors <= 2 * ROW_ALLOWANCE * bound * sizes).all(), f"{change} changed a row"
    assert errors.norm() <= 2 * bound * sizes.norm(), f"{change} changed the output"
    close = torch.isclose(lse, other_lse, rtol=1e-6, atol=2 * ROW_ALLOWANCE * bound)
    assert close.all(), f"{change} changed an LSE"


@pytest.mark.parametrize("kernel", kernel_params([*KERNELS, SM120]))
@pytest.mark.parametrize("seed", SEEDS)
def test_rearranging_a_batch(kernel, seed):
    rng, case = random.Random(seed), draw_case(kernel, seed, "light")
    # In a narrower row, a sum can cancel by chance and leave nothing to measure an error against.
    case = replace(case, v_dim=max(case.v_dim, 32), out_dtype=None)
    if any(case.forms):
        case = replace(case, dtype=torch.bfloat16)
    bound = BOUNDS[case.dtype]
    if not kernel.tensor_cores and len(kernel.dtypes) > 1 and bound > BOUNDS[torch.float32]:
        # Only the rounding of the output would be coarser than float32.
        case = replace(case, out_dtype=torch.float32, trend=max(-8, min(case.trend, 8)))
        bound = BOUNDS[torch.float32]
    values = Values(case, kernel.device)
    by_lens = {"q_form": "lens", "kv_form": "lens"}
    changes = {
        "not splitting": {"num_splits": 1},
        "splitting": {"num_splits": rng.choice([2, 3, 7, 16])},
        "paging": {"page_size": rng.choice(PAGE_SIZES[:-3]), "kv_form": "lens"},
        "packing": {"layout": "thd", "q_form": "cu+lens", "kv_form": "cu", "page_size": None},
        "padding": {"layout": "bhsd", **by_lens, "kv_spare": 45, "page_size": None},
    }
    for name, argument in (("splitting", "num_splits"), ("paging", "page_table")):
        if argument in kernel.lacks:
            del changes[name]
    with reported_in_one_line(case):
        results = results_of(kernel, case, values)
        for name, change in changes.items():
            assert_alike(results, results_of(kernel, replace(case, **change), values), bound, name)

        order = rng.sample(range(case.batch), case.batch)
        case = replace(case, batch_invariant=kernel.batch_invariant)
        results = results_of(kernel, case, values)
        results = [results[index] for index in order]
        others = results_of(kernel, *reordered(case, values, order))
        assert_alike(results, others, bound, "reordering")
        for pair, other in zip(results, others, strict=True) if case.batch_invariant else ():
            assert all(map(same_bits, pair, other)), "reordering changed a bit"
