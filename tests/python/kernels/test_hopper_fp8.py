"""The Hopper prefill's FP8 QK: its softmax in place, its guard, and its exact scores."""

import math

import pytest
import torch
from harness.checks import attend
from harness.inputs import integers
from harness.kernels import kernel_named, marks_of
from harness.memory import same_bits
from harness.quantized import check_quantized, values_of
from harness.simple import normal

import rapt

HOPPER = kernel_named("sm90_prefill")
pytestmark = marks_of(HOPPER)

EACH_HEAD_SIZE = pytest.mark.parametrize(
    "dims", [(48, 64), (128, 128), (176, 128), (256, 256)], ids=str
)


def floats(dims, queries, keys, heads=4, kv_heads=2):
    shapes = (heads, queries, dims[0]), (kv_heads, keys, dims[0]), (kv_heads, keys, dims[1])
    return [
        normal(HOPPER.device, 1, *shape, dtype=torch.float32, seed=seed)
        for seed, shape in enumerate(shapes)
    ]


def in_fp8(*tensors):
    return [rapt.quantize(x, "fp8") for x in tensors]


def unscaled(*tensors):
    return [rapt.Quantized(x.to(torch.float8_e4m3fn), 1.0, "fp8") for x in tensors]


def check_in_fp8(q, k, v, **options):
    inputs = in_fp8(q, k, v)
    check_quantized(HOPPER, inputs, [values_of(each) for each in inputs], **options)


@EACH_HEAD_SIZE
@pytest.mark.parametrize("leap", [4, 9, 16, 60, 100, 2**12, 2**26])
@pytest.mark.parametrize("peaks", [[0, 1], [300, 600], [999, 10]], ids=str)
def test_tied_peaks(dims, leap, peaks):
    """Rows score +leap, -leap or nothing more at two keys, which the guard may never sample."""
    q, k, v = floats(dims, 150, 1000)
    q /= 16
    q[..., 0] = k[..., 0] = 0
    k[:, :, peaks] = 0
    k[:, :, peaks, 0] = leap**0.5
    q[:, :, ::3, 0], q[:, :, 1::3, 0] = leap**0.5, -(leap**0.5)
    check_in_fp8(q, k, v, scale=1.0, num_splits=1)


@EACH_HEAD_SIZE
def test_a_leap_from_far_below_to_far_above(dims):
    """Neither score is large by itself, but float32 cannot hold the ratio of their weights."""
    q, k, v = floats(dims, 100, 700)
    q *= 0
    q[:, :, 37, 0], k[..., 0], k[:, :, :100, 0] = 8, -7, 7
    check_in_fp8(q, k, v, scale=1.0, num_splits=1)


@EACH_HEAD_SIZE
@pytest.mark.parametrize("keys", [slice(None), slice(0, 2500), slice(2500, None)], ids=str)
@pytest.mark.parametrize("head", [0, 7])
def test_offsets_that_cancel_in_one_head_of_a_group(dims, keys, head):
    q, k, v = floats(dims, 200, 5000, heads=8, kv_heads=1)
    k[:, :, keys, [3, 40]] = 400
    q[:, :, :, [3, 40]] = 0
    q[:, head, :, 3], q[:, head, :, 40] = 400, -400
    check_in_fp8(q, k, v, causal=True, num_splits=1, precision=torch.float8_e4m3fn)


@pytest.mark.parametrize("keys", [2**14, 2**17])
@pytest.mark.parametrize("place", [0, 7001, -1])
@pytest.mark.parametrize("top_value", [0, 1])
def test_a_long_tail_of_faint_keys(keys, place, top_value):
    q, k = (torch.zeros(1, 1, rows, 64, device=HOPPER.device) for rows in (256, keys))
    v = torch.ones_like(k)
    q[..., 0], k[:, :, place, 0], v[:, :, place] = 1, 18, top_value
    inputs = unscaled(q, k, v)
    out, _ = attend(HOPPER, *inputs, scale=1.0, num_splits=1, out_dtype=torch.float32)
    tail = (keys - 1) * math.exp(-18)
    want = torch.full_like(out, (tail + top_value) / (tail + 1))
    torch.testing.assert_close(out, want, rtol=1e-3 if top_value else 4e-2, atol=0)


@pytest.mark.parametrize("slope", [40, 400])
def test_scores_that_drift_over_very_many_keys(slope):
    q, k, v = floats((128, 128), 8, 2**17 + 1, heads=1, kv_heads=1)
    k[..., 0] = torch.linspace(-4, 4, k.shape[2], device=k.device)
    q[..., 0] = torch.linspace(-slope, slope, 8, device=q.device)
    check_in_fp8(q, k, v, num_splits=1, precision=torch.float8_e4m3fn)


def test_a_large_key_leaves_the_bits_of_other_heads_alone():
    q, k, v = floats((128, 128), 300, 900)
    before, _ = attend(HOPPER, *unscaled(q, k, v), causal=True)
    k[:, 1, 500] = 400 * k[:, 1, 500].sign()
    check_in_fp8(q, k, v, causal=True, precision=torch.float8_e4m3fn)
    after, _ = attend(HOPPER, *unscaled(q, k, v), causal=True)
    assert same_bits(before[:, :2], after[:, :2])


@pytest.mark.parametrize("padding", [448, math.nan])
def test_padding_leaves_the_bits_alone(padding):
    def live_rows(padding):
        q, k, v = floats((128, 128), 100, 500)
        q[:, :, 70:] = k[:, :, 450:] = v[:, :, 450:] = padding
        inputs = unscaled(q, k, v)
        lens = {"q_lens": integers([70], q.device), "kv_lens": integers([450], q.device)}
        return attend(HOPPER, *inputs, **lens)[0][:, :, :70]

    assert same_bits(live_rows(padding), live_rows(0))
