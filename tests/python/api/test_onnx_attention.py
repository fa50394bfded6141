"""rapt.onnx_attention against float64, where the node tests do not reach."""

import math

import numpy as np
import pytest
import torch
from harness import onnx_abi, onnx_reference
from harness.checks import BOUNDS, reported_in_one_line
from harness.kernels import FLOATS, HALVES, on_kernels
from harness.memory import ALIGNED_STYLES, UNALIGNED_STYLES, is_poison, poison, restrided, same_bits
from harness.onnx_reference import draws_for, split_heads

import rapt

FLOAT, FLOAT16, DOUBLE, BFLOAT16 = 1, 10, 11, 16
INTEGERS = (torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64)


def draw_mask(draw, shape):
    *leading, keys = shape
    shape = [draw.choice([1, extent]) for extent in leading][draw.randrange(4) :]
    shape.append(draw.choice([keys, keys, draw.randint(0, keys)]))
    dtype = draw.choice([torch.bool, draw.choice(FLOATS), draw.choice(INTEGERS)])
    if dtype == torch.bool:
        return torch.rand(shape) < 0.7
    if dtype in INTEGERS:
        return torch.randint(-3 * dtype.is_signed, 4, shape, dtype=dtype)
    return torch.randn(shape).masked_fill(torch.rand(shape) < 0.2, -math.inf).to(dtype)


def draw_case(draw, kernel):
    general = kernel.dtypes == FLOATS
    dtype = draw.choice(kernel.dtypes)
    v_dtype = draw.choice([dtype, dtype, draw.choice(FLOATS)]) if general else dtype
    dim, v_dim = draw.choices([8, 64, 72, 128] + [1, 13] * (not kernel.tensor_cores), k=2)
    batch, kv_heads = draw.randint(1, 3), draw.randint(1, 2)
    heads = kv_heads * draw.choice([1, 2, 5])
    queries, keys = draw.choice([1, 1, 3, 17, 40]), draw.choice([0, 1, 5, 33, 150])
    cache = draw.choice(["none", "past", "external"])
    past = draw.choice([0, 1, 70]) if cache == "past" else 0
    options = {
        "num_outputs": draw.randint(1, 4),
        "qk_matmul_output_mode": draw.randrange(4),
        "is_causal": draw.randrange(2),
        "scale": draw.choice([None, None, 0.05]),
        "softcap": draw.choice([0.0, 0.0, 1.5]),
        "softmax_precision": draw.choice([None, FLOAT, FLOAT16, BFLOAT16] + [DOUBLE] * general),
        "left_window_size": draw.choice([-1, -1, 0, 20]),
        "right_window_size": draw.choice([-1, -1, 0, 3]),
    }
    inputs = {
        "Q": torch.randn(batch, heads, queries, dim).to(dtype),
        "K": torch.randn(batch, kv_heads, keys, dim).to(dtype),
        "V": torch.randn(batch, kv_heads, keys, v_dim).to(v_dtype),
    }
    if cache == "external":
        lens = [draw.choice([0, keys, draw.randint(0, keys)]) for _ in range(batch)]
        for b, length in enumerate(lens):
            inputs["K"][b, :, length:] = inputs["V"][b, :, length:] = math.nan
    if draw.random() < 0.5:
        inputs = {name: each.transpose(1, 2).flatten(2) for name, each in inputs.items()}
        options |= {"q_num_heads": heads, "kv_num_heads": kv_heads}
    if cache == "external":
        integer = draw.choice([torch.int32, torch.int64])
        inputs["nonpad_kv_seqlen"] = torch.tensor(lens, dtype=integer)
    if cache == "past":
        inputs["past_key"] = torch.randn(batch, kv_heads, past, dim).to(dtype)
        inputs["past_value"] = torch.randn(batch, kv_heads, past, v_dim).to(v_dtype)
    if draw.random() < 0.6:
        inputs["attn_mask"] = draw_mask(draw, (batch, heads, queries, past + keys))
    return inputs, options


def check(inputs, options, on_device):
    outputs = [each.cpu() for each in rapt.onnx_attention(**on_device, **options)]
    assert len(outputs) == options.get("num_outputs", 1)
    expected, *presents = onnx_reference.attention(**inputs, **options)
    y, dtype = outputs[0], inputs["Q"].dtype
    assert (y.dtype, y.ndim) == (dtype, inputs["Q"].ndim)
    expected.assert_matches(split_heads(y, options["q_num_heads"]) if y.ndim == 3 else y, dtype)
    for output, present in zip(outputs[1:3], presents, strict=False):
        torch.testing.assert_close(output, present, rtol=0, atol=0, equal_nan=True)
    if len(outputs) == 4:
        assert outputs[3].dtype == dtype
        mode, bound = options["qk_matmul_output_mode"], BOUNDS[dtype]
        # Scores are sums of terms near 1 that may cancel. Weights may be float16 subnormals.
        atol = (bound * 1e-4) if mode == 3 else min(bound, 1e-5)
        torch.testing.assert_close(
            outputs[3].double(), expected.stages[mode], rtol=bound, atol=atol, equal_nan=True
        )


@on_kernels()
def test_random_cases(kernel):
    styles = ALIGNED_STYLES + UNALIGNED_STYLES * (not kernel.tensor_cores)
    for seed, draw in draws_for(kernel):
        inputs, options = draw_case(draw, kernel)
        options["kernel"] = kernel.name
        shapes = {name: (*each.shape, each.dtype) for name, each in inputs.items()}
        with reported_in_one_line(f"seed {seed} {shapes} {options}"):
            placed = {name: each.to(kernel.device) for name, each in inputs.items()}
            for name in ("Q", "K", "V", "past_key", "past_value"):
                if name in placed:
                    placed[name] = restrided(placed[name], draw.choice(styles))
            assert rapt.explain_onnx_attention(**placed, **options).kernel == kernel.name
            check(inputs, options, placed)


def ramp(device, queries, keys, dtype=torch.float16, batch=1):
    q, k = (torch.zeros(batch, 1, n, 64, dtype=dtype, device=device) for n in (queries, keys))
    return q, k, k + torch.arange(1, keys + 1, device=device)[:, None]


def rows(outputs):
    return outputs[0][..., 0].flatten().tolist()


def test_causal_offsets(device):
    assert rows(rapt.onnx_attention(*ramp(device, 1, 4), is_causal=1)) == [1]
    assert rows(rapt.onnx_attention(*ramp(device, 2, 8), nonpad_kv_seqlen=[5], is_causal=1)) == [
        2.5,
        3,
    ]
    assert rows(rapt.onnx_attention(*ramp(device, 3, 8), nonpad_kv_seqlen=[2], is_causal=1)) == [
        0,
        1,
        1.5,
    ]
    q, k, v = ramp(device, 2, 6)
    new, past = (k[:, :, 3:], v[:, :, 3:]), (k[:, :, :3], v[:, :, :3])
    assert rows(rapt.onnx_attention(q, *new, None, *past, is_causal=1)) == [2.5, 3]


def test_a_mask_of_one_key_is_short_and_an_expanded_one_is_not(device):
    one = torch.zeros(1, 1, dtype=torch.int32, device=device)
    assert rows(rapt.onnx_attention(*ramp(device, 1, 4), one)) == [1]
    assert rows(rapt.onnx_attention(*ramp(device, 1, 4), one.expand(1, 4))) == [2.5]
    assert rows(rapt.onnx_attention(*ramp(device, 1, 4), one[0, 0])) == [2.5]


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_unsigned_masks_keep_their_top_bit(dtype):
    mask = np.array([0, 0, np.iinfo(dtype).max, 0], dtype)
    assert rows(rapt.onnx_attention(*ramp("cpu", 1, 4), mask)) == [3]


def test_weights_beside_the_lowest_finite_bias(device):
    mask = torch.full((4,), torch.finfo(torch.float32).min, device=device)
    inputs = ramp(device, 1, 4, torch.float32)
    outputs = rapt.onnx_attention(*inputs, mask, num_outputs=4, qk_matmul_output_mode=3)
    assert rows(outputs) == [2.5]
    assert outputs[3].flatten().tolist() == [0.25] * 4


def test_a_float64_softmax_sees_what_float32_cannot(device):
    q, k, v = ramp(device, 1, 2, torch.float32)
    mask = torch.tensor([2**30, 2**30 + 1], device=device)
    assert rows(rapt.onnx_attention(q, k, v, mask)) == [1.5]
    wide = rows(rapt.onnx_attention(q, k, v, mask, softmax_precision=DOUBLE))
    assert wide == [pytest.approx((1 + 2 * math.e) / (1 + math.e), rel=1e-6)]


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("hidden", [False, True])
def test_an_external_cache_is_not_copied(device, dtype, hidden):
    q = torch.randn(2, 1, 8, 64).to(device, dtype)
    k, v = torch.randn(2, 2, 512, 2, 64).to(device, dtype)
    lens = torch.tensor([300, 17], device=device)
    direct = {"layout": "bshd", "kv_lens": lens, "causal": True}
    inputs = [each.flatten(2) if hidden else each.transpose(1, 2) for each in (q, k, v)]
    options = {"nonpad_kv_seqlen": lens, "is_causal": 1, "q_num_heads": 8, "kv_num_heads": 2}
    plan, direct_plan = (
        rapt.explain_onnx_attention(*inputs, **options),
        rapt.explain(q, k, v, **direct),
    )
    assert (plan.kernel, plan.workspace_bytes) == (direct_plan.kernel, direct_plan.workspace_bytes)
    [y] = rapt.onnx_attention(*inputs, **options)
    assert same_bits(y.flatten(), rapt.attention(q, k, v, **direct).flatten())


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (2, 0, 3, 8), (2, 2, 0, 8), (2, 2, 3, 0)])
def test_zero_extents(device, shape):
    q = torch.ones(shape, device=device)
    k = torch.ones(*shape[:2], 5, shape[3], device=device)
    y, present_key, _, scores = rapt.onnx_attention(q, k, k, None, k, k, num_outputs=4)
    assert y.shape == shape
    assert torch.equal(present_key, torch.cat([k, k], 2))
    assert torch.equal(scores, torch.zeros(*shape[:3], 10, device=device))


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


PAST = {"past_key": zeros(2, 2, 5, 8), "past_value": zeros(2, 2, 5, 8)}
HIDDEN = {"Q": zeros(2, 3, 32), "K": zeros(2, 6, 16), "V": zeros(2, 6, 16)}
BAD_CALLS = [
    ({"nonpad_kv_seqlen": [6]}, ValueError, r"nonpad_kv_seqlen has shape \(1,\).*\(2,\)"),
    ({"nonpad_kv_seqlen": [[6], [6]]}, ValueError, r"nonpad_kv_seqlen has shape \(2, 1\)"),
    ({"nonpad_kv_seqlen": zeros(2)}, TypeError, "nonpad_kv_seqlen has type float32"),
    ({"nonpad_kv_seqlen": [-1, 6]}, ValueError, r"nonpad_kv_seqlen\[0\] is -1"),
    ({"nonpad_kv_seqlen": [7, 6]}, ValueError, r"nonpad_kv_seqlen\[0\] is 7.*0 to 6"),
    ({"nonpad_kv_seqlen": [6, -1]}, ValueError, r"nonpad_kv_seqlen\[1\] is -1"),
    ({"nonpad_kv_seqlen": [6, 2**32 + 1]}, ValueError, r"nonpad_kv_seqlen\[1\] is 4294967297"),
    ({"nonpad_kv_seqlen": [6, 6], **PAST}, ValueError, "nonpad_kv_seqlen is given.*past_key"),
    ({"nonpad_kv_seqlen": [6, 6], "past_key": zeros(2, 2, 5, 8)}, ValueError, "nonpad_kv_seqlen"),
    ({"nonpad_kv_seqlen": [6, 6], "past_value": zeros(2, 2, 5, 8)}, ValueError, "nonpad_kv_seqlen"),
    ({"past_key": zeros(2, 2, 5, 8)}, ValueError, "past_value is missing"),
    ({"past_value": zeros(2, 2, 5, 8)}, ValueError, "past_key is missing"),
    (PAST | {"past_value": zeros(2, 2, 4, 8)}, ValueError, "past_value has shape"),
    (PAST | {"past_key": zeros(2, 2, 5, 8).half()}, TypeError, "past_key has type float16"),
    ({"Q": zeros(3, 8)}, ValueError, "Q has shape"),
    ({"Q": zeros(2, 4, 3, 8).int()}, TypeError, "Q has type int32"),
    ({"K": zeros(2, 2, 6, 8).half()}, TypeError, "K has type float16"),
    ({"K": zeros(2, 2, 6, 4)}, ValueError, "K has shape.*head size of Q"),
    ({"K": zeros(2, 3, 6, 8)}, ValueError, "K has shape.*divides the 4"),
    ({"V": zeros(2, 2, 5, 8)}, ValueError, "V has shape"),
    ({"V": zeros(2, 6, 16)}, ValueError, "V has shape"),
    ({"q_num_heads": 2}, ValueError, "q_num_heads is 2"),
    (HIDDEN | {"q_num_heads": 4}, ValueError, "kv_num_heads is 0"),
    (HIDDEN | {"q_num_heads": 5, "kv_num_heads": 1}, ValueError, "Q has shape.*q_num_heads, 5"),
    ({"attn_mask": zeros(3, 7)}, ValueError, "attn_mask has shape.*at most 6"),
    ({"attn_mask": zeros(2, 3, 6)}, ValueError, "attn_mask has shape.*broadcast"),
    ({"attn_mask": zeros(1, 1, 1, 3, 6)}, ValueError, "attn_mask has shape.*broadcast"),
    ({"attn_mask": zeros(6, dtype=torch.complex64)}, TypeError, "attn_mask has type complex64"),
    ({"left_window_size": -2}, ValueError, "left_window_size is -2"),
    ({"right_window_size": -2}, ValueError, "right_window_size is -2"),
    ({"qk_matmul_output_mode": 4}, ValueError, "qk_matmul_output_mode is 4"),
    ({"softmax_precision": 7}, ValueError, "softmax_precision is 7"),
    ({"softcap": -1.0}, ValueError, "softcap is -1"),
    ({"scale": math.nan}, ValueError, "scale is nan"),
    ({"num_outputs": 5}, ValueError, "num_outputs is 5"),
    ({"causal": 1}, TypeError, "causal"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_errors_name_their_cause(device, change, error, message, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    call = {"Q": zeros(2, 4, 3, 8), "K": zeros(2, 2, 6, 8), "V": zeros(2, 2, 6, 8)} | change
    call = {name: x.to(device) if torch.is_tensor(x) else x for name, x in call.items()}
    with pytest.raises(error, match=message):
        rapt.onnx_attention(**call)


def test_a_bad_later_length_leaves_every_output_unwritten():
    q, k, v = ramp("cpu", 2, 4, batch=2)
    inputs = {"q": q, "k": k, "v": v, "nonpad_kv_seqlen": torch.tensor([4, 5])}
    names = ("y", "present_key", "present_value", "qk_matmul_output")
    shapes = zip(names, onnx_abi.shapes("onnx_attention", **inputs), strict=True)
    outputs = {name: poison(q.new_empty(shape)) for name, shape in shapes}
    with pytest.raises(ValueError, match=r"nonpad_kv_seqlen\[1\] is 5"):
        onnx_abi.run("onnx_attention", "cpu", **inputs, **outputs)
    assert all(is_poison(output).all() for output in outputs.values())


def test_the_c_abi_gives_scores_without_the_presents(device):
    q, k, v = ramp(device, 1, 4)
    y, scores = poison(torch.empty_like(q)), poison(q.new_empty(1, 1, 1, 8))
    onnx_abi.run(
        "onnx_attention", device, q=q, k=k, v=v + 4, past_key=k, past_value=v, y=y,
        qk_matmul_output=scores, qk_matmul_output_mode=3,
    )  # fmt: skip
    assert rows([y]) == [4.5]
    assert scores.flatten().tolist() == [0.125] * 8


@pytest.mark.gpu
@pytest.mark.parametrize("v_dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("mode", range(4))
def test_bad_lengths_in_gpu_memory_give_nan(v_dtype, mode):
    q, k, v = ramp("cuda", 1, 16, batch=4)
    y, _, _, scores = rapt.onnx_attention(
        q, k, v.to(v_dtype), nonpad_kv_seqlen=[-1, 17, 2**40, 16], num_outputs=4,
        qk_matmul_output_mode=mode,
    )  # fmt: skip
    assert y[:3].isnan().all() and scores[:3].isnan().all()
    assert rows([y[3:]]) == [8.5] and scores[3].isfinite().all()
