"""Inputs at which a narrow type inside a kernel could overflow, vanish or lose its low bits."""

import math

import pytest
import torch
from harness.checks import attend, check
from harness.kernels import CUDNN, KERNELS, kernel_params, on_kernels
from harness.quantized import check_quantized, values_of
from harness.simple import normal

import rapt


@pytest.mark.parametrize("kernel", kernel_params([*(k for k in KERNELS if k.takes()), CUDNN]))
@pytest.mark.parametrize("variant", ["plain", "split", "sinks", "softcap"])
@pytest.mark.parametrize("dim", [64, 128])
def test_a_mean_of_the_largest_float16_values(kernel, variant, dim):
    q, k = (normal(kernel.device, 1, 2, 1024, dim, seed=seed) for seed in range(2))
    v = torch.full_like(k, 65504)
    v[..., 1::2] *= -1
    options = {
        "plain": {}, "split": {"num_splits": 3}, "softcap": {"softcap": 30.0},
        "sinks": {"sinks": torch.full((2,), -50.0, device=kernel.device)},
    }[variant]  # fmt: skip
    if kernel == CUDNN and variant in ("split", "softcap"):
        pytest.skip("it lacks the option")
    out, _ = attend(kernel, 6 * q, k, v, **options)
    torch.testing.assert_close(out.double(), v.double(), rtol=1e-3, atol=0)


@on_kernels()
@pytest.mark.parametrize("place", [0, 70001, 131071])
@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize("top_value", [0, 1])
def test_a_long_tail_of_faint_keys(kernel, place, general, top_value):
    """Each of them has a weight of e^-18, which float16 cannot hold."""
    keys, queries = 131072, 4 if kernel.decodes or kernel.device == "cpu" else 256
    q = torch.zeros(1, 1, queries, 64, dtype=torch.float16, device=kernel.device)
    k = q.new_zeros(1, 1, keys, 64)
    v = torch.ones_like(k)
    q[..., 0], k[:, :, place, 0], v[:, :, place] = 1, 18, top_value
    mask = q.new_zeros(1) if general else None
    out, _ = attend(kernel, q, k, v, scale=1.0, mask=mask, num_splits=1)
    tail = (keys - 1) * math.exp(-18)
    want = torch.full_like(out, (tail + top_value) / (tail + 1), dtype=torch.float64)
    torch.testing.assert_close(out.double(), want, rtol=1e-3 if top_value else 0.05, atol=0)


@on_kernels("cuda", tensor_cores=True, eight_bits=True)
@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@pytest.mark.parametrize("offsets", [(100, 30), (400, 100), (30, 5)], ids=str)
@pytest.mark.parametrize("where", ["everywhere", "in one row", "cancelling"])
@pytest.mark.parametrize("packed", [False, True])
def test_common_offsets_in_8_bit_queries_and_keys(kernel, format, offsets, where, packed):
    q, k, v = (normal("cuda", 1024, 4, 128, dtype=torch.float32, seed=seed) for seed in range(3))
    channels, steps = [3, 17, 40, 77, 101, 126], torch.linspace(0.5, 1, 6, device="cuda")
    k[..., channels] += offsets[0] * (1 if where == "cancelling" else steps)
    if where == "cancelling":
        steps = torch.tensor([1, 1, 1, -1, -1, -1], device="cuda")
    (q[700:701, 2:3] if where == "in one row" else q)[..., channels] += offsets[1] * steps
    options = {"layout": "bshd", "causal": True}
    if packed:
        sums = torch.tensor([0, 100, 1024], device="cuda")
        options |= {"layout": "thd", "cu_seqlens_q": sums, "cu_seqlens_kv": sums}
    inputs = [rapt.quantize(x if packed else x[None], format) for x in (q, k, v)]
    values = [values_of(each) for each in inputs]
    check_quantized(kernel, inputs, values, precision=torch.float8_e4m3fn, **options)


@on_kernels(eight_bits=True)
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("shape", [(1,), (1, 1), (2,), (3, 2), (3, 1)], ids=str)
def test_scales_of_any_float_type_and_for_each_kv_head(kernel, queries, dtype, shape):
    inputs, values = [], []
    for seed, (heads, rows) in enumerate([(6, queries), (2, 300), (2, 300)]):
        data = normal(kernel.device, 3, heads, rows, 64, dtype=torch.float8_e4m3fn, seed=seed)
        scale = (0.5 + normal(kernel.device, *shape, seed=3 + seed).abs() / 4).to(dtype)
        factors = scale.float().expand(3, 2).repeat_interleave(heads // 2, 1)
        inputs.append(rapt.Quantized(data, scale, "fp8"))
        values.append(data.float() * factors[..., None, None])
    check_quantized(kernel, inputs, values)


@on_kernels()
def test_the_lowest_float64_bias_hides_nothing(kernel):
    q, k, v = (normal(kernel.device, 1, 1, 40, 64, seed=seed) for seed in range(3))
    mask = torch.full((40,), torch.finfo(torch.float64).min, dtype=torch.float64, device=q.device)
    out, _ = attend(kernel, q, k, v, mask=mask)
    torch.testing.assert_close(out, check(kernel, 0 * q, k, v)[0])


@pytest.mark.parametrize("offset", [2**62, -(2**62), torch.tensor([2**62])], ids=str)
def test_an_lse_that_cannot_hold_its_alibi_distance_is_refused(offset):
    q = normal("cpu", 1, 1, 2, 8)
    options = {"alibi_slopes": torch.ones(1), "q_offset": offset}
    assert rapt.attention(q, q, q, **options).isfinite().all()
    with pytest.raises(ValueError, match="with ALiBi and an LSE"):
        rapt.attention(q, q, q, **options, return_lse=True)
