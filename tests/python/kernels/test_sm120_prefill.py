"""The block-scaled MXFP8 prefill. On Hopper, its one special instruction is emulated."""

import math

import pytest
import torch
from harness.cases import Case
from harness.checks import reported_in_one_line
from harness.inputs import integers
from harness.kernels import SM120, marks_of
from harness.memory import same_bits
from harness.quantized import block_factors, by_block, check_quantized
from harness.randomised import check_case
from harness.simple import normal

import rapt

pytestmark = marks_of(SM120)

HEAD_SIZES = [(64, 64), (128, 128), (192, 128), (256, 256)]


@pytest.mark.parametrize("along_tokens", [False, True])
@pytest.mark.parametrize(("dim", "v_dim"), HEAD_SIZES)
@pytest.mark.parametrize("page_size", [None, 96])
def test_each_variant_with_more_work_than_blocks(dim, v_dim, along_tokens, page_size):
    case = Case(
        [700, 333], [901, 333], torch.bfloat16, kv_heads=4, group=6, dim=dim, v_dim=v_dim,
        causal=True, kv_spare=70, kv_starts=[45, 0], page_size=page_size,
        forms=("dims", "dims", "tokens" if along_tokens else "dims"),
    )  # fmt: skip
    with reported_in_one_line(case):
        check_case(SM120, case, "cuda")


@pytest.mark.parametrize("v_axis", [2, 3])
@pytest.mark.parametrize("block", range(8))
def test_every_block_counts(block, v_axis):
    """One block of q is 2^20 times the others, and the same block of k 2^-20 times."""
    dim, v_dim = (192, 128) if block < 6 else (256, 256)
    q, k, v = (
        normal("cuda", 1, 2, tokens, size, dtype=torch.float32, seed=seed)
        for seed, (tokens, size) in enumerate(((45, dim), (131, dim), (131, v_dim)))
    )
    q[..., 32 * block : 32 * block + 32] *= 2**20
    k[..., 32 * block : 32 * block + 32] *= 2**-20
    generator = torch.Generator().manual_seed(block)
    pairs = [
        by_block(x, "e4m3", axis, "compact", generator) for x, axis in ((q, 3), (k, 3), (v, v_axis))
    ]
    precision = torch.float8_e4m3fn if v_axis == 2 else torch.bfloat16
    check_quantized(SM120, *zip(*pairs, strict=True), causal=True, precision=precision)


def attend(q, k, v, v_axis, **options):
    inputs = (
        rapt.quantize(x, "mxfp8", block_axis=axis) for x, axis in ((q, 3), (k, 3), (v, v_axis))
    )
    return rapt.attention(*inputs, kernel=SM120.name, out_dtype=torch.float32, **options)


@pytest.mark.parametrize("v_axis", [2, 3])
@pytest.mark.parametrize(("dim", "v_dim"), HEAD_SIZES)
def test_a_query_that_picks_one_key_gets_its_value(dim, v_dim, v_axis):
    """No rounding hides a misplaced key, column or scale: V's scales span 2^-40 to 2^40."""
    generator = torch.Generator().manual_seed(dim)
    k = (2.0 * torch.randint(2, (1, 1, 203, dim), generator=generator) - 1).cuda()
    picks = torch.randperm(203, generator=generator).cuda()
    data = normal("cuda", 1, 1, 203, v_dim).to(torch.float8_e4m3fn)
    shape = (1, 1, 7, v_dim) if v_axis == 2 else (1, 1, 203, v_dim // 32)
    scale = torch.randint(87, 168, shape, generator=generator, dtype=torch.uint8).cuda()
    v = rapt.Quantized(data, scale, "mxfp8", block_axis=v_axis)
    q, k = (rapt.quantize(x, "mxfp8") for x in (k[:, :, picks], k))
    out = rapt.attention(q, k, v, scale=16, kernel=SM120.name, out_dtype=torch.float32)
    want = (data.float() * block_factors(scale, v_axis, data.shape[v_axis]))[:, :, picks]
    torch.testing.assert_close(out, want, rtol=5e-3, atol=0)


@pytest.mark.parametrize("v_axis", [2, 3])
def test_long_sums_and_small_weights_are_kept(v_axis):
    ones = torch.ones(1, 1, 131072, 64, device="cuda")
    out = attend(0 * ones[:, :, :128], ones, ones, v_axis, num_splits=1)
    torch.testing.assert_close(out, ones[:, :, :128], rtol=1e-5, atol=0)

    q, k, v = 0 * ones[:, :, :128], 0 * ones[:, :, :4096], ones[:, :, :4096].clone()
    q[..., 0], k[:, :, 1:, 0], v[:, :, 0] = 1, -7, 0
    small = 4095 * math.exp(-7)
    out = attend(q, k, v, v_axis, scale=1, num_splits=1)
    torch.testing.assert_close(out, torch.full_like(q, small / (1 + small)), rtol=5e-3, atol=0)


@pytest.mark.parametrize("v_axis", [2, 3])
@pytest.mark.parametrize("spoilt", "qk")
@pytest.mark.parametrize("part", ["data", "scale"])
def test_a_nan_reaches_only_the_rows_that_see_it(v_axis, spoilt, part):
    inputs = {
        name: rapt.quantize(normal("cuda", 1, 1, 200, 64, seed=seed), "mxfp8", block_axis=axis)
        for seed, (name, axis) in enumerate(zip("qkv", (3, 3, v_axis), strict=True))
    }
    getattr(inputs[spoilt], part).view(torch.uint8)[0, 0, 150, 1] = 255
    out = rapt.attention(*inputs.values(), causal=True, kernel=SM120.name)[0, 0]
    rows = out.isnan().any(-1).nonzero()[:, 0].tolist()
    assert rows == ([150] if spoilt == "q" else list(range(150, 200)))


@pytest.mark.parametrize("v_axis", [2, 3])
def test_batch_invariant_results_ignore_the_rest_of_the_batch(v_axis):
    q, k, v = (normal("cuda", 3, 2, rows, 128, seed=i) for i, rows in enumerate((70, 5000, 5000)))
    lens = integers([4097, 5000, 1], "cuda")
    whole = attend(q, k, v, v_axis, kv_lens=lens, batch_invariant=True)
    alone = attend(q[:1], k[:1], v[:1], v_axis, kv_lens=lens[:1], batch_invariant=True)
    assert same_bits(whole[:1], alone)


def test_it_runs_only_when_forced_and_only_on_mxfp8():
    x = normal("cuda", 1, 2, 100, 64, dtype=torch.bfloat16)
    mx, fp8 = rapt.quantize(x, "mxfp8"), rapt.quantize(x, "fp8")
    assert rapt.explain(mx, mx, mx).kernel != SM120.name
    narrow = rapt.quantize(x[..., :40], "mxfp8")
    for inputs, words in [
        ((x, mx, mx), "does not serve bfloat16"),
        ((mx, mx, fp8), "does not serve FP8"),
        ((narrow, narrow, mx), "multiples of 16"),
    ]:
        with pytest.raises(NotImplementedError, match=words):
            rapt.attention(*inputs, kernel=SM120.name)
