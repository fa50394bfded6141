"""Attention over 8-bit inputs, against float64 on the values that they stand for."""

import math

import pytest
import torch
from harness.kernels import FLOAT32, KERNELS, kernel_params
from harness.quantized import (
    ELEMENTS,
    QUANTIZED_KERNELS,
    block_factors,
    by_block,
    check_quantized,
)
from harness.simple import normal

import rapt

TENSOR_CORES = [each for each in QUANTIZED_KERNELS if each.tensor_cores]
ORDINARY_CORES = [each for each in QUANTIZED_KERNELS if not each.tensor_cores]


@pytest.mark.parametrize("kernel", kernel_params(QUANTIZED_KERNELS))
@pytest.mark.parametrize("block", range(6))
def test_every_block_counts(kernel, block):
    """One block of q is 2^20 times the others, and the same block of k 2^-20 times."""
    q, k, v = (
        normal(kernel.device, 1, 2, tokens, dim, dtype=torch.float32, seed=tokens + dim)
        for tokens, dim in ((45, 192), (131, 192), (131, 128))
    )
    q[..., 32 * block : 32 * block + 32] *= 2**20
    k[..., 32 * block : 32 * block + 32] *= 2**-20
    generator = torch.Generator().manual_seed(block)
    pairs = [
        by_block(x, "e4m3", axis, "compact", generator) for x, axis in ((q, 3), (k, 3), (v, 2))
    ]
    check_quantized(kernel, *zip(*pairs, strict=True), causal=True, out_dtype=torch.float32)


@pytest.mark.parametrize("kernel", kernel_params(QUANTIZED_KERNELS))
def test_some_tiles_have_blocks_far_apart(kernel):
    """A few keys have a block so large, and so ignored by q, that it must not set their scale."""
    q, k, v = (
        normal(kernel.device, 1, 2, tokens, 128, dtype=torch.float32, seed=seed)
        for seed, tokens in enumerate((200, 900, 900))
    )
    q[..., 32:64] *= 2**-24
    k[:, :, 300:310, 32:64] *= 2**24
    generator = torch.Generator().manual_seed(0)
    pairs = [by_block(x, "e4m3", 3, "compact", generator) for x in (q, k, v)]
    check_quantized(kernel, *zip(*pairs, strict=True), causal=True)


@pytest.mark.parametrize("kernel", kernel_params(QUANTIZED_KERNELS))
def test_small_keys_that_all_lean_one_way_count(kernel):
    signs = torch.tensor([1.0, -1.0], device=kernel.device).repeat(100)[:, None]
    q = torch.full((1, 1, 128, 192), 1.75, device=kernel.device)
    k, v = (signs.expand(1, 1, 200, dim) * size for dim, size in ((192, 2**-7), (128, 1)))
    inputs = [rapt.quantize(x, "mxfp8") for x in (q, k, v)]
    check_quantized(kernel, inputs, (q, k, v))


@pytest.mark.parametrize(
    "kernel", kernel_params(each for each in QUANTIZED_KERNELS if each.name != "sm90_prefill")
)
def test_a_float16_query_over_blocks_beyond_its_range(kernel):
    q, k, v = (
        normal(kernel.device, 1, 2, tokens, 128, dtype=torch.float32, seed=seed)
        for seed, tokens in enumerate((5, 300, 300))
    )
    generator = torch.Generator().manual_seed(0)
    pairs = [(q.half(), q.half())]
    pairs += [by_block(x * 2.0**20, "e4m3", 3, "compact", generator) for x in (k, v)]
    check_quantized(kernel, *zip(*pairs, strict=True), scale=2.0**-23, out_dtype=torch.float32)


@pytest.mark.parametrize("kernel", kernel_params(QUANTIZED_KERNELS))
@pytest.mark.parametrize("scales", [(-0.5, 0.25), (0.0, 1.0), (2.0**40, 2.0**-42)], ids=str)
def test_odd_head_scales(kernel, scales):
    """Head 0 has the odd scales, and shares its tiles with head 1."""
    q, k, v = (
        normal(kernel.device, 1, heads, 150, 64, seed=seed).to(torch.float8_e4m3fn)
        for seed, heads in enumerate((2, 1, 1))
    )
    factors = torch.tensor([scales[0], 0.25 / scales[1]], device=kernel.device)
    inputs = [rapt.Quantized(x, s, "fp8") for x, s in ((q, factors), (k, scales[1]), (v, -3.0))]
    values = q.float() * factors[:, None, None], k.float() * scales[1], v.float() * -3
    check_quantized(kernel, inputs, values, causal=True)


@pytest.mark.parametrize("kernel", kernel_params(QUANTIZED_KERNELS))
@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@pytest.mark.parametrize("spoilt", "qkv")
def test_a_nan_reaches_its_rows(kernel, format, spoilt):
    inputs = {
        name: normal(kernel.device, 1, 1, 200, 64, seed=seed) for seed, name in enumerate("qkv")
    }
    inputs[spoilt][0, 0, 150, 40] = math.nan
    quantized = (rapt.quantize(x, format) for x in inputs.values())
    nan_rows = rapt.attention(*quantized, causal=True, kernel=kernel.name)[0, 0].isnan().any(-1)
    assert nan_rows[150 : 151 if spoilt == "q" else None].all()
    assert spoilt == "v" or nan_rows.sum() == (1 if spoilt == "q" else 50)


@pytest.mark.parametrize("kernel", kernel_params(TENSOR_CORES))
@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("axis", [2, 3])
def test_tensor_cores_widen_every_code(kernel, element, axis):
    """With one key, the result is that key's value. No scale here leaves the normal range."""
    numbers = torch.arange(256, device=kernel.device).to(torch.uint8)
    bytes = torch.cat([numbers[20:235], numbers[255:]])
    data = numbers.expand(1, len(bytes), 1, 256).view(ELEMENTS[element])
    scale = bytes[:, None, None].expand(1, -1, 1, 256 if axis == 2 else 8).contiguous()
    v = rapt.Quantized(data, scale, "mxfp8", block_axis=axis)
    zeros = rapt.quantize(torch.zeros(1, len(bytes), 1, 32, device=kernel.device), "mxfp8")
    out = rapt.attention(zeros, zeros, v, kernel=kernel.name, out_dtype=torch.float32)
    want = data.float() * block_factors(scale, axis, data.shape[axis])
    assert torch.equal(out.isfinite(), want.isfinite())
    assert torch.equal(out[want.isfinite()], want[want.isfinite()])


@pytest.mark.parametrize("kernel", kernel_params(ORDINARY_CORES))
@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("axis", [2, 3])
def test_kernels_widen_every_code_under_every_scale(kernel, element, axis):
    """With one key, the result is that key's value. Head h has scale byte h."""
    numbers = torch.arange(256, device=kernel.device).to(torch.uint8)
    data = numbers.expand(1, 256, 1, 256).view(ELEMENTS[element])
    scale = numbers[:, None, None].expand(1, 256, 1, 256 if axis == 2 else 8).contiguous()
    factors = block_factors(scale, axis, data.shape[axis])
    if kernel == FLOAT32:  # where one infinity makes its whole row NaN
        data = (numbers * ~(data.float() * factors).isinf()).view(data.dtype)
    v = rapt.Quantized(data, scale, "mxfp8", block_axis=axis)
    zeros = torch.zeros(1, 256, 1, 32, device=kernel.device)
    out = rapt.attention(zeros, zeros, v, kernel=kernel.name)
    want = data.float() * factors
    assert torch.equal(out.isfinite(), want.isfinite())
    assert torch.equal(out[want.isfinite()], want[want.isfinite()])


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@pytest.mark.parametrize("value", [0, 1e-37])
def test_a_scale_that_underflows_gives_finite_results(device, format, value):
    x = rapt.quantize(torch.full((1, 2, 40, 64), float(value), device=device), format)
    out = rapt.attention(x, x, x)
    assert out.dtype == torch.bfloat16
    assert ((out.double() - value).abs() <= value / 16).all()


@pytest.mark.parametrize(
    "kernel", kernel_params(each for each in KERNELS if each not in ORDINARY_CORES)
)
def test_only_the_hopper_latent_kernel_takes_an_8_bit_k_beside_a_16_bit_v(kernel):
    q = normal(kernel.device, 1, 2, 4, 64, dtype=torch.bfloat16)
    cache = rapt.quantize(q, "fp8")
    if kernel.name == "sm90_latent":
        assert rapt.explain(q, cache, q).kernel == kernel.name
        return
    with pytest.raises(NotImplementedError, match="does not serve"):
        rapt.attention(q, cache, q, kernel=kernel.name)
    takers = ["sm90_latent", *(each.name for each in ORDINARY_CORES)]
    assert rapt.explain(q, cache, q).kernel in takers


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
@pytest.mark.parametrize("narrow_q", [False, True])
def test_tuned_kernels_serve_8_bit_calls(format, dims, narrow_q, monkeypatch):
    monkeypatch.setenv("RAPT_CUDNN", "forbid")  # it comes first on SM100
    prefill = "sm90_prefill" if "sm90_prefill" in rapt.kernels() else "sm80_prefill"
    k, v = (normal("cuda", 2, 2, 500, dim) for dim in dims)
    k, v = (
        rapt.quantize(k, format),
        rapt.quantize(v, format, block_axis=-2 if narrow_q and format == "mxfp8" else -1),
    )
    for queries, kernel in ((1, "sm80_decode"), (500, prefill)):
        q = normal("cuda", 2, 8, queries, dims[0], dtype=torch.bfloat16)
        q = rapt.quantize(q, format) if narrow_q else q
        assert rapt.explain(q, k, v, causal=True).kernel == kernel


def test_errors_state_what_is_needed(device):
    x = normal(device, 2, 4, 40, 64)
    fp8, mx = rapt.quantize(x, "fp8"), rapt.quantize(x, "mxfp8")
    along_heads, along_tokens = (rapt.quantize(x, "mxfp8", block_axis=axis) for axis in (1, 2))
    wrap = rapt.Quantized
    for inputs, error, words in [
        ((x, wrap(fp8.data, [1.0] * 3, "fp8"), x), ValueError, "(H,) = (4,) or (B, H) = (2, 4)"),
        ((x, x, wrap(mx.data, mx.scale[..., :1], "mxfp8")), ValueError, "= (2, 4, 40, 2)"),
        ((x, wrap(mx.data, mx.scale, "fp8"), x), TypeError, "uint8; it needs float64"),
        ((wrap(mx.data, mx.scale.float(), "mxfp8"), x, x), TypeError, "it needs uint8"),
        ((wrap(x, 1.0, "fp8"), x, x), TypeError, "it needs float8_e4m3fn or float8_e5m2"),
        ((fp8.data, x, x), TypeError, "or scales as a Quantized"),
        ((x, along_tokens, x), ValueError, "k has block_axis 2; it needs blocks along its last"),
        ((x, x, along_heads), ValueError, "along its tokens, axis 2 of (B, H, S, D)"),
        ((x, x, wrap(mx.data, mx.scale, "mxfp8", block_axis=4)), ValueError, "tensor's 4 axes"),
        ((mx, x, x.float()), TypeError, "v has type float32; it needs float16, the type of k"),
        ((mx, x.double(), mx), TypeError, "k has type float64; beside an 8-bit q"),
    ]:  # fmt: skip
        with pytest.raises(error) as raised:
            rapt.attention(*inputs)
        assert words in str(raised.value)
