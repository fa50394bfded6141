"""Attention over 8-bit inputs, against float64 on the values that they stand for."""

import math
import random

import pytest
import torch
from harness.cases import draw_case
from harness.checks import reported_in_one_line
from harness.inputs import build, integers
from harness.kernels import CUDNN, KERNELS, marks_of
from harness.quantized import (
    ELEMENTS,
    QUANTIZED_KERNELS,
    TOKEN_AXES,
    block_factors,
    by_block,
    by_head,
    check_quantized,
    kernel_params,
)
from harness.simple import normal

import rapt

CASES_PER_DEVICE = 504
BUDGETS = {"cpu": 6e7, "cuda": 3e8}
FORMS = ["tensor", "head", "sequence_head", "dims", "dims", "dims"]


def draw_forms(rng, case):
    """How each of q, k and v is stored; None leaves it in the case's type."""
    q = rng.choice(FORMS) if case.dtype != torch.float64 and rng.random() < 0.65 else None
    k, v = rng.choice(FORMS), rng.choice([*FORMS, "tokens", "tokens", "tokens"])
    return rng.choice([(q, k, v)] * 8 + [(q, k, None), (q, None, v)])


@pytest.mark.parametrize("seed", range(CASES_PER_DEVICE))
def test_random_crosses(device, seed):
    kernels = [each for each in QUANTIZED_KERNELS if each.device == device]
    kernel = kernels[seed % len(kernels)]
    case = draw_case(kernel, 10_000 + seed, BUDGETS[device])
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    forms = draw_forms(rng, case)
    if forms[0]:  # the values of q are then float32, and so is the bound
        case.trend = math.copysign(8, case.trend) if case.trend else 0
        case.out_dtype = rng.choice([None, torch.float16, torch.float32, torch.float32])
        if case.mask == "same" and case.dtype != torch.bfloat16:
            case.mask = "float32"
    shift = rng.choice([0, 20, -20]) if forms[:2] == ("dims", "dims") else 0

    with reported_in_one_line(f"{kernel.name} {forms} shift={shift} {case}"):
        arguments = build(case, device)
        pairs = []
        for name, form, own_shift in zip("qkv", forms, (shift, -shift, 0), strict=True):
            x, style = arguments[name], getattr(case, f"{name}_style")
            element = rng.choice(list(ELEMENTS))
            if form is None:
                pairs.append((x, x))
            elif form in ("dims", "tokens"):
                axis = -1 if form == "dims" else TOKEN_AXES[case.layout]
                pairs.append(by_block(x, element, axis, style, generator, own_shift))
            else:
                pairs.append(by_head(name, arguments, element, FORMS.index(form), style, generator))
        options = {name: value for name, value in arguments.items() if name not in ("q", "k", "v")}
        check_quantized(kernel, *zip(*pairs, strict=True), out_style=case.out_style, **options)


@pytest.mark.parametrize("kernel", kernel_params())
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


@pytest.mark.parametrize("kernel", kernel_params())
@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("axis", [2, 3])
def test_kernels_widen_every_code_under_every_scale(kernel, element, axis):
    """With one key, the result is that key's value. Head h has scale byte h."""
    numbers = torch.arange(256, device=kernel.device).to(torch.uint8)
    data = numbers.expand(1, 256, 1, 256).view(ELEMENTS[element])
    scale = numbers[:, None, None].expand(1, 256, 1, 256 if axis == 2 else 8).contiguous()
    v = rapt.Quantized(data, scale, "mxfp8", block_axis=axis)
    zeros = torch.zeros(1, 256, 1, 32, device=kernel.device)
    out = rapt.attention(zeros, zeros, v, kernel=kernel.name)
    want = data.float() * block_factors(scale, axis, data.shape[axis])
    assert torch.equal(out.isfinite(), want.isfinite())
    assert torch.equal(out[want.isfinite()], want[want.isfinite()])


@pytest.mark.parametrize("kernel", kernel_params())
@pytest.mark.parametrize("storage", ["dense", "packed", "paged"])
@pytest.mark.parametrize("queries", [1, 70])
def test_the_scale_of_v_is_kept_on_every_path(kernel, storage, queries):
    device = kernel.device
    q = torch.zeros(1, queries, 2, 64, dtype=torch.bfloat16, device=device)
    data = torch.ones(1, 96, 2, 64, device=device).to(torch.float8_e4m3fn)
    options = {"layout": "bshd", "kv_lens": integers([90], device)}
    if storage == "packed":
        q, data = q[0], data[0]
        options |= {"layout": "thd", "q_lens": integers([queries], device)}
    elif storage == "paged":
        data = data.view(6, 16, 2, 64)
        options["page_table"] = integers([[5, 4, 3, 2, 1, 0]], device)
    cache = rapt.Quantized(data, 0.5, "fp8")
    out = rapt.attention(q, cache, cache, kernel=kernel.name, **options)
    assert out.dtype == torch.bfloat16
    assert (out == 0.5).all()


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@pytest.mark.parametrize("value", [0, 1e-37])
def test_a_scale_that_underflows_gives_finite_results(device, format, value):
    x = rapt.quantize(torch.full((1, 2, 40, 64), float(value), device=device), format)
    out = rapt.attention(x, x, x)
    assert out.dtype == torch.bfloat16
    assert ((out.double() - value).abs() <= value / 16).all()


@pytest.mark.parametrize(
    "kernel",
    [
        pytest.param(each, id=each.name, marks=marks_of(each))
        for each in (*KERNELS, CUDNN)
        if each not in QUANTIZED_KERNELS and (each is not CUDNN or "cudnn" in rapt.kernels())
    ],
)
def test_other_kernels_decline(kernel):
    q = normal(kernel.device, 1, 2, 4, 64, dtype=torch.bfloat16)
    cache = rapt.quantize(q, "fp8")
    with pytest.raises(NotImplementedError, match=r"no 8-bit inputs|only bfloat16"):
        rapt.attention(q, q, cache, kernel=kernel.name)
    assert rapt.explain(q, cache, q).kernel in [each.name for each in QUANTIZED_KERNELS]


def test_errors_state_what_is_needed(device):
    x = normal(device, 2, 4, 40, 64)
    fp8, mx = rapt.quantize(x, "fp8"), rapt.quantize(x, "mxfp8")
    along_heads, along_tokens = (rapt.quantize(x, "mxfp8", block_axis=axis) for axis in (1, 2))
    wrap = rapt.Quantized
    for inputs, error, words in [
        ((x, wrap(fp8.data, [1.0] * 3, "fp8"), x), ValueError, "(H,) = (4,) or (B, H) = (2, 4)"),
        ((x, x, wrap(mx.data, mx.scale[..., :1], "mxfp8")), ValueError, "= (2, 4, 40, 2)"),
        ((x, wrap(mx.data, mx.scale, "fp8"), x), TypeError, "uint8; it needs float32"),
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
