"""Attention into an 8-bit output: which kernels write it, and that it is rounded once."""

import math
import os
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from harness import c_abi, prefix_draws
from harness.checks import assert_right, attend
from harness.kernels import MIXED_STEP, SHORT_KERNELS, kernel_named, kernel_params, on_kernels
from harness.memory import is_poison
from harness.quantized import block_scales, fp8_bits_of, to_fp8_bits, values_of
from harness.quantized_out import GuardedQuantized, draw_out_format
from harness.randomised import DEFAULT, FORMATS, check_case, check_random_case, draw_random_case
from harness.reference import heads_first, reference
from harness.simple import normal

import rapt

BF16 = torch.bfloat16
SEEDS = int(os.environ.get("RAPT_TEST_FORMAT_SEEDS", "500"))
COMMON_FORMS = ["sequence_head", "dims"]
DECODE, PREFILL = kernel_named("sm80_decode"), kernel_named("sm90_prefill")


def operands(device, queries, keys, *, batch=2, heads=8, kv_heads=2, dims=(128, 128)):
    return {
        "q": normal(device, batch, heads, queries, dims[0], dtype=BF16),
        "k": normal(device, batch, kv_heads, keys, dims[0], dtype=BF16, seed=1),
        "v": normal(device, batch, kv_heads, keys, dims[1], dtype=BF16, seed=2),
    }


def check(kernel, call, form, *, directly=True):
    """Holds an 8-bit output to float64, and to the rounding of the same kernel's float32 one."""
    out = GuardedQuantized(call, form)
    plan = rapt.explain(**call, out=out.tensor, kernel=kernel.name)
    assert ("out" not in plan.declined) == directly, plan
    _, lse = attend(kernel, **call, guarded=out)
    values = call | {name: values_of(call[name]) for name in "qkv"}
    results = reference(**values)
    assert_right(out.unrounded(results), lse, **values, precision=BF16, results=results)

    floats = rapt.attention(**call, out_dtype=torch.float32, kernel=kernel.name)
    layout = call.get("layout", "bhsd")
    want = to_fp8_bits(heads_first(floats, layout), out.factors(), "e4m3")
    # A result that was first rounded to bfloat16 would differ in about 3%.
    assert (heads_first(fp8_bits_of(out.tensor), layout) != want).float().mean() < 1e-3
    if form == "dims":
        assert (out.tensor.scale != block_scales(floats, "e4m3", -1)).float().mean() < 1e-3


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_crosses_of_the_formats(device, seed):
    ran, case = check_random_case(device, DEFAULT, seed, "light", FORMATS)
    assert ran.device == device and case.out_form


@pytest.mark.parametrize("seed", range(40))
def test_after_a_shared_prefix(device, seed):
    kernel, case = draw_random_case(device, DEFAULT, seed, "light", prefix_draws.FAMILY)
    draw_out_format(case, 1)
    try:
        check_case(kernel, case, device, "cpu")
    except NotImplementedError as reason:
        assert kernel.device == "cuda"
        pytest.skip(str(reason))


@on_kernels(dtype=BF16)
@pytest.mark.parametrize("form", COMMON_FORMS)
def test_each_kernel_rounds_once(kernel, form):
    call = operands(kernel.device, 3 if kernel.decodes else 150, 200) | {"causal": True}
    check(
        kernel,
        call,
        form,
        directly=kernel.device == "cpu" or kernel in (DECODE, PREFILL, *SHORT_KERNELS),
    )


@pytest.mark.parametrize("kernel", kernel_params([DECODE]))
@pytest.mark.parametrize("form", COMMON_FORMS)
@pytest.mark.parametrize("cache", [None, "fp8"])
@pytest.mark.parametrize("dim", [32, 96, 128, 256])
@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"),
    [(1, 8, 1, 90), (1, 8, 1, 9000), (1, 64, 2, 20000), (5, 8, 3, 2000), (300, 4, 1, 70)],
)
def test_each_merge_of_decode(kernel, form, cache, dim, batch, heads, queries, keys):
    call = operands("cuda", queries, keys, batch=batch, heads=heads, dims=(dim, dim))
    call |= {name: rapt.quantize(call[name], cache) for name in "kv" if cache}
    for options in ({}, {"sinks": normal("cuda", heads), "num_splits": 3}):
        check(kernel, call | options, form)


@pytest.mark.parametrize("kernel", kernel_params([PREFILL]))
@pytest.mark.parametrize("form", COMMON_FORMS)
@pytest.mark.parametrize("dims", [(64, 64), (96, 96), (128, 128), (192, 128), (256, 224)], ids=str)
@pytest.mark.parametrize("num_splits", [1, 3, 12, 70])
def test_the_hopper_prefill_and_the_combine(kernel, form, dims, num_splits):
    call = operands("cuda", 70, 128 * (num_splits + 1), heads=6, dims=dims)
    check(kernel, call | {"num_splits": num_splits, "causal": True}, form)
    padded = {"q_lens": torch.tensor([70, 9], device="cuda"), "q_offset": -3, "causal": True}
    check(kernel, call | padded | {"num_splits": num_splits, "softcap": 9.0}, form)


@pytest.mark.parametrize("kernel", kernel_params([PREFILL, *SHORT_KERNELS]))
@pytest.mark.parametrize("form", COMMON_FORMS)
@pytest.mark.parametrize("dim", [32, 64, 96, 128])
@pytest.mark.parametrize("group", [1, 4, 16])
def test_unsplit_tiles_of_each_head_group(kernel, form, dim, group):
    call = operands("cuda", 333, 333, heads=2 * group, dims=(dim, dim))
    call["v"][1, 1] = 0
    check(kernel, call | {"causal": True, "num_splits": 1}, form)


@pytest.mark.parametrize("kernel", kernel_params([MIXED_STEP]))
@pytest.mark.parametrize("form", COMMON_FORMS)
def test_a_step_of_decodes_and_a_chunk(kernel, form):
    call = {name: x[0].transpose(0, 1) for name, x in operands("cuda", 142, 900).items()}
    lens = torch.tensor([[1, 140, 1], [500, 300, 100]], device="cuda")
    call |= {"layout": "thd", "q_lens": lens[0], "kv_lens": lens[1]}
    check(kernel, call, form, directly=PREFILL.name in rapt.kernels())


@pytest.mark.parametrize("kernel", kernel_params([PREFILL]))
@pytest.mark.parametrize("form", COMMON_FORMS)
@pytest.mark.parametrize(("dim", "directly"), [(128, True), (100, False)])
def test_repacked_calls(kernel, form, dim, directly):
    call = operands("cuda", 300, 700, dims=(dim, dim))
    call |= {name: rapt.quantize(call[name], "fp8") for name in "kv"}
    check(kernel_named(f"repack+{kernel.name}"), call, form, directly=directly)


@on_kernels(dtype=BF16, dims=(64,))
@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_special_values_are_rounded_as_by_quantize(kernel, format):
    """With one key, the result is that key's value."""
    codes = torch.arange(-(1 << 15), 1 << 15, device=kernel.device).short().view(BF16)
    is_tame = (codes == 0) | (codes.abs() > 1e-30) & (codes.abs() < 1e30)
    v = torch.where(is_tame, codes, 0).reshape(1, -1, 1, 64)
    if not kernel.name.endswith("_float32"):  # where one infinity makes its whole row NaN
        v[0, 250, 0, :3] = torch.tensor([math.inf, -math.inf, math.nan])
    q = v.new_zeros(1, v.shape[1], 100 if kernel == PREFILL else 1, 64)  # enough rows to stage
    out = rapt.quantize(q, format)
    assert rapt.attention(q, q[:, :, :1], v, out=out, kernel=kernel.name) is out
    v = v.expand(q.shape)
    scale = block_scales(v, "e4m3", -1) if format == "mxfp8" else out.scale
    assert torch.equal(out.scale, scale)
    factors = values_of(rapt.Quantized(torch.ones_like(v).to(out.data.dtype), scale, format))
    want = to_fp8_bits(v, factors, "e4m3").view(out.data.dtype)
    torch.testing.assert_close(out.data.float(), want.float(), rtol=0, atol=0, equal_nan=True)


@on_kernels("cuda", dtype=BF16)
@pytest.mark.parametrize("form", COMMON_FORMS)
def test_a_bad_length_on_the_gpu_gives_nan(kernel, form):
    call = operands("cuda", 3, 200) | {"kv_lens": torch.tensor([999, 200], device="cuda")}
    out = GuardedQuantized(call, form).tensor
    out.data.view(torch.uint8).zero_()
    rapt.attention(**call, out=out, kernel=kernel.name)
    assert out.data[0].float().isnan().all() and out.dequantize()[1].isfinite().all()


@pytest.mark.parametrize("form", ["sequence_head", "dims", 48])
@pytest.mark.parametrize("q_lens", [[3, 0, 2], []])
@pytest.mark.parametrize("fill", [0, c_abi.FILL_OUT | c_abi.FILL_LSE])
def test_rows_of_no_sequence(device, form, q_lens, fill):
    call = {name: x[0].transpose(0, 1) for name, x in operands(device, 9, 30).items()}
    lens = torch.tensor(q_lens, dtype=torch.int32, device=device)
    call |= {"layout": "thd", "q_lens": lens, "kv_lens": 5 * lens}
    out, lse = GuardedQuantized(call, form), c_abi.guarded_lse(call["q"], "thd")
    c_abi.attention(**call, out=out.tensor, lse=lse.tensor, fill=fill)
    spare = slice(sum(q_lens), None)
    assert not out.broken_guards() and not is_poison(out.data.tensor[: sum(q_lens)]).any()
    if fill:
        assert (fp8_bits_of(out.tensor)[spare] == 0).all() and (lse.tensor[:, spare] < -1e38).all()
        assert form == "sequence_head" or (out.tensor.scale[spare] == (form != "dims")).all()
    else:
        assert is_poison(out.data.tensor[spare]).all()
        assert form == "sequence_head" or is_poison(out.tensor.scale[spare]).all()


@pytest.mark.parametrize("form", ["tensor", "sequence_head", "dims", 48])
@pytest.mark.parametrize("dtype", [BF16, torch.float32, torch.float64])
@pytest.mark.parametrize(("parts", "dim", "element"), [(2, 128, "e4m3"), (20, 333, "e5m2")])
def test_merge(device, form, dtype, parts, dim, element):
    outs = normal(device, parts, 2, 3, 5, dim, dtype=dtype)
    lses = normal(device, parts, 2, 3, 5, dtype=torch.float32, seed=1)
    lses[:, 0, 0, 0] = -math.inf
    out = GuardedQuantized({"q": outs[0], "v": outs[0]}, form, element, "odd_rows")
    given = out.tensor
    merged, lse = rapt.merge(outs, lses, out=given)
    assert merged is given and not out.broken_guards()
    want = (lses.double().softmax(0).nan_to_num(0)[..., None] * outs).sum(0)
    results = [SimpleNamespace(outer=slice(None), rows=slice(None), out=want)]
    torch.testing.assert_close(out.unrounded(results).double(), want, rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(lse, lses.logsumexp(0))


def test_errors_state_what_is_needed(device):
    x = normal(device, 2, 4, 40, 64)
    fp8, mx, wrap = rapt.quantize(x, "fp8"), rapt.quantize(x, "mxfp8"), rapt.Quantized
    blocks = rapt.quantize(x, "fp8", block=64)
    before = fp8_bits_of(mx).clone()
    for out, error, words in [
        (fp8.data, TypeError, "out has type float8; it needs"),
        (wrap(x.clone(), 1.0, "fp8"), TypeError, "it needs float8_e4m3fn or float8_e5m2"),
        (wrap(fp8.data, [1.0] * 3, "fp8"), ValueError, "(H,) = (4,) or (B, H) = (2, 4)"),
        (wrap(fp8.data[:1], 1.0, "fp8"), ValueError, "out has shape (1, 4, 40, 64)"),
        (wrap(mx.data, mx.scale[..., :1], "mxfp8"), ValueError, "= (2, 4, 40, 2)"),
        (wrap(mx.data, mx.scale[:1].expand(2, -1, -1, -1), "mxfp8"), ValueError, "overlaps itself"),
        (wrap(mx.data, fp8_bits_of(mx)[..., :2], "mxfp8"), ValueError, "out.scale overlaps out"),
        (wrap(mx.data, blocks.scale.half(), "fp8", block=64), TypeError, "it needs float32"),
        (rapt.quantize(x, "mxfp8", block_axis=2), ValueError, "blocks along its last axis"),
        (rapt.quantize(x, "fp8", per="head", layout="bshd"), ValueError, "scales for layout"),
    ]:  # fmt: skip
        for call in (
            partial(rapt.attention, x, x, x),
            partial(rapt.merge, [x], [x[..., 0].float()]),
        ):
            with pytest.raises(error) as raised:
                call(out=out)
            assert words in str(raised.value)
    with pytest.raises(TypeError, match="left out, as out is Quantized"):
        rapt.attention(x, x, x, out=mx, out_dtype=torch.float16)
    with pytest.raises(ValueError, match=r"out\.scale overlaps k\.scale"):
        rapt.attention(x, mx, x, out=wrap(fp8.data, mx.scale, "mxfp8"))
    assert torch.equal(fp8_bits_of(mx), before)
