"""Decode's byte main loop."""

import dataclasses

import pytest
import torch
from harness.cases import Case
from harness.checks import attend, reported_in_one_line
from harness.kernels import HALVES, kernel_named
from harness.memory import same_bits
from harness.quantized import by_block, by_fp8_block, check_quantized
from harness.randomised import check_case
from harness.simple import normal

import rapt

pytestmark = pytest.mark.gpu
DECODE = kernel_named("sm80_decode")
ROW = 256  # a block that holds a whole row
FORMS = [(None, "head", "head"), ("head",) * 3, (None, "dims", "dims"), ("dims",) * 3,
         (None, ROW, ROW)]  # fmt: skip


def cache_pairs(form, q, k, v):
    generator = torch.Generator().manual_seed(0)
    store, how = (by_block, 3) if form == "dims" else (by_fp8_block, ROW)
    return [(q, q), *(store(x, "e4m3", how, "compact", generator) for x in (k, v))]


def floats(*shapes):
    return (normal("cuda", *x, dtype=torch.float32, seed=seed) for seed, x in enumerate(shapes))


@pytest.mark.parametrize("forms", FORMS, ids=str)
@pytest.mark.parametrize("dims", [(48, 64), (96, 128), (192, 128), (144, 240)], ids=str)
def test_every_variant_through_a_long_pipeline(forms, dims):
    options = [
        {"group": 4, "num_splits": 1, "softcap": 8.0},
        {"group": 13, "page_size": 5, "window": (700, -1), "elements": ("e5m2", "e4m3", "e5m2")},
        {"group": 3, "page_size": 16, "alibi": "head", "elements": ("e4m3", "e5m2", "e4m3")},
    ]
    for each, dtype, queries in zip(options, (*HALVES, torch.float16), (2, 1, 5), strict=True):
        lengths = [queries, 1, 1, 1], [1500, 0, 17, 200]
        case = Case(*lengths, dtype, 2, 1, *dims, causal=True, forms=forms)
        case = dataclasses.replace(case, **each)
        with reported_in_one_line(case):
            check_case(DECODE, case, "cuda")


@pytest.mark.parametrize("dim", [96, 256])
@pytest.mark.parametrize("row_bytes", [9, 17])
def test_scales_that_straddle_chunks_beside_nan_bytes(dim, row_bytes):
    q, k, v = floats((1, 8, 1, dim), (1, 2, 700, dim), (1, 2, 700, dim))
    (q, *caches), values = zip(*cache_pairs("dims", q.bfloat16(), k, v), strict=True)
    moved = []
    for cache in caches:
        rows = torch.full((1, 2, 700, row_bytes), 255, dtype=torch.uint8, device="cuda")
        scale = rows[..., -dim // 32 :].copy_(cache.scale)
        moved.append(dataclasses.replace(cache, scale=scale))
    check_quantized(DECODE, (q, *moved), values)
    assert same_bits(attend(DECODE, q, *moved)[0], attend(DECODE, q, *caches)[0])


@pytest.mark.parametrize("form", ["dims", ROW])
@pytest.mark.parametrize("power", [-110, 100])
def test_scales_near_the_ends_of_their_range(form, power):
    q, k, v = floats((1, 4, 1, 128), (1, 1, 300, 128), (1, 1, 300, 128))
    (q, *caches), _ = zip(*cache_pairs(form, (q * 2.0**-power).bfloat16(), k, v), strict=True)
    scales = (
        (x.scale.int() + power).byte() if form == "dims" else x.scale * 2.0**power for x in caches
    )
    caches = [dataclasses.replace(x, scale=s) for x, s in zip(caches, scales, strict=True)]
    values = (q, *(x.dequantize() for x in caches))
    check_quantized(DECODE, (q, *caches), values, out_dtype=torch.float32)


def test_a_block_of_a_bfloat16_q_far_below_the_others_counts():
    q, k, v = floats((1, 4, 1, 128), (1, 1, 300, 128), (1, 1, 300, 128))
    q[..., 32:64] *= 2.0**-60
    k[..., 32:64] *= 2.0**60
    check_quantized(DECODE, *zip(*cache_pairs("dims", q.bfloat16(), k, v), strict=True))


@pytest.mark.parametrize("spoilt", [1, 2])
def test_a_nan_scale_of_a_row_reaches_only_its_head(spoilt):
    q, k, v = floats((1, 4, 1, 64), (1, 2, 300, 64), (1, 2, 300, 64))
    inputs, _ = zip(*cache_pairs(ROW, q.half(), k, v), strict=True)
    want, _ = attend(DECODE, *inputs)
    inputs[spoilt].scale[0, 0, 123] = torch.nan
    out, _ = attend(DECODE, *inputs)
    assert out[:, :2].isnan().all() and same_bits(out[:, 2:], want[:, 2:])


def test_of_fp8_blocks_it_takes_whole_rows_by_default_and_no_others():
    q, k = normal("cuda", 2, 8, 1, 128), normal("cuda", 2, 2, 500, 128)
    rows, halves = (rapt.quantize(k, "fp8", block=block) for block in (128, 64))
    assert rapt.explain(q, rows, rows).kernel == DECODE.name
    assert rapt.explain(q, rows, rows, batch_invariant=True).kernel != DECODE.name
    with pytest.raises(NotImplementedError, match="a float32 scale for each row"):
        rapt.attention(q, rows, halves, kernel=DECODE.name)
