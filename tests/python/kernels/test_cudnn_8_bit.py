"""FP8 and MXFP8 through the cuDNN kernel."""

import pytest
import torch
from harness.cases import Case
from harness.checks import reported_in_one_line
from harness.graphs import capture
from harness.inputs import build
from harness.kernels import CUDNN
from harness.quantized import TOKEN_AXES, by_block, check_quantized
from harness.simple import normal

import rapt

pytestmark = pytest.mark.gpu

E4M3 = torch.float8_e4m3fn
HEADS = {"kv_heads": 2, "group": 4, "dim": 128, "v_dim": 128}
UNIFORM = HEADS | {"q_lens": [333] * 2, "kv_lens": [333] * 2, "q_form": "full", "kv_form": "full"}
RAGGED = HEADS | {"q_lens": [150, 0, 40, 150], "kv_lens": [450, 9, 0, 31], "kv_spare": 50}
SHAPES = {
    "prefill": UNIFORM,
    "causal-192": UNIFORM | {"layout": "bshd", "causal": True, "dim": 192},
    "cross-64": UNIFORM | {"kv_lens": [2100] * 2, "dim": 64, "v_dim": 64, "scale": 0.1},
    "ragged": RAGGED | {"out_dtype": torch.float16},
    "top-left": RAGGED | {"causal": True, "q_offset": 0},
    "sinks": UNIFORM | {"sinks": True},
}


def is_sm100():
    return torch.cuda.get_device_capability()[0] == 10


@pytest.fixture(autouse=True)
def needs_fp8():
    """PyTorch, not rapt, says whether cuDNN can do this, so no fault of rapt's skips a test."""
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    if not (on_hopper or is_sm100()) or (torch.backends.cudnn.version() or 0) < 91900:
        pytest.skip("needs Hopper or SM100, and cuDNN 9.19")


def in_fp8(x, scale):
    data = (x.float() / scale).to(E4M3)
    return rapt.Quantized(data, torch.tensor(scale, device="cuda"), "fp8"), data.float() * scale


def check(pairs, **options):
    check_quantized(CUDNN, *zip(*pairs, strict=True), precision=E4M3, **options)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("tail", [3.0, torch.nan])
def test_fp8_whatever_the_tails_hold(shape, tail):
    case = Case(**SHAPES[shape])
    options = build(case, "cuda")
    pairs = [
        in_fp8(options.pop(name).nan_to_num(tail), scale)
        for name, scale in zip("qkv", (0.03, 0.05, 0.015), strict=True)
    ]
    with reported_in_one_line(f"tail={tail} {case}"):
        check(pairs, **options)


@pytest.mark.parametrize("storage", [{"kv_form": "cu"}, {"page_size": 64}], ids=["packed", "paged"])
def test_packed_fp8_is_declined(storage):
    options = build(Case(**RAGGED, **storage, layout="thd", q_form="cu"), "cuda")
    with pytest.raises(NotImplementedError, match="8-bit inputs to be dense"):
        check([in_fp8(options.pop(name), 0.03) for name in "qkv"], **options)


def uniform_inputs(*scales):
    tensors = (
        normal("cuda", 2, heads, 333, 128, seed=seed) for seed, heads in enumerate((8, 2, 2))
    )
    return [in_fp8(x, scale) for x, scale in zip(tensors, scales, strict=True)]


def test_an_ordinary_result_is_cudnns_own():
    """A row that is left over has 16-bit weights, and so is as good as its type."""
    inputs = [quantized for quantized, _ in uniform_inputs(0.03, 0.05, 0.015)]
    theirs, exact = (
        rapt.attention(*inputs, kernel=name).float() for name in ("cudnn", "cuda_general")
    )
    errors = (theirs - exact).norm(dim=-1) / exact.norm(dim=-1)
    assert errors.min() > 5e-3 and errors.mean() < 4e-2, (errors.min(), errors.mean())


@pytest.mark.parametrize("scales", [(-0.03, 0.05, 0.015), (0.03, 0.05, -0.015), (1.0, 1.0, 16.0)])
def test_negative_scales_and_small_elements(scales):
    check(uniform_inputs(*scales))


def test_a_graph_follows_the_scales():
    (q, _), (k, _), (v, _) = uniform_inputs(0.03, 0.05, 0.015)
    replay = capture(CUDNN, q, k, v)
    out, lse = (x.clone() for x in replay())
    q.scale.mul_(2), k.scale.div_(2), v.scale.mul_(4)
    new_out, new_lse = replay()
    assert torch.equal(new_out, 4 * out) and torch.equal(new_lse, lse)


@pytest.mark.parametrize("shape", ["prefill", "causal-192", "ragged"])
def test_mxfp8_runs_on_sm100_alone(shape):
    case = Case(**SHAPES[shape])
    options, generator = build(case, "cuda"), torch.Generator().manual_seed(0)
    pairs = [
        by_block(options.pop(name), "e4m3", axis, "compact", generator)
        for name, axis in zip("qkv", (-1, -1, TOKEN_AXES[case.layout]), strict=True)
    ]
    if is_sm100() and torch.backends.cudnn.version() >= 92100:
        check(pairs, **options)
    else:
        with pytest.raises(NotImplementedError, match="MXFP8 only on SM100"):
            check(pairs, **options)


def test_other_8_bit_calls_are_declined():
    x = normal("cuda", 1, 2, 100, 64)
    fp8, by_head = rapt.quantize(x, "fp8"), rapt.quantize(x, "fp8", per="head")
    for inputs, options, words in [
        ((x, fp8, fp8), {}, "all e4m3"),
        ((fp8, fp8, rapt.quantize(x, "fp8", element="e5m2")), {}, "e5m2"),
        ((fp8, by_head, fp8), {}, "one scale for each tensor"),
        ((fp8, fp8, fp8), {"out_dtype": torch.float32}, "float16 or bfloat16"),
        ((fp8, fp8, fp8), {"causal": True, "window": (9, -1)}, "no window"),
    ]:
        with pytest.raises(NotImplementedError, match=words):
            rapt.attention(*inputs, kernel="cudnn", **options)
