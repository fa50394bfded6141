"""`rapt.torch`, and `rapt.attention` under `torch.compile`."""

import random

import numpy as np
import pytest
import torch
from harness.checks import BOUNDS, assert_right
from harness.graphs import capture_any
from harness.memory import poison, same_bits
from harness.sdpa import Wrapped, assert_as_math, op_info, qkv, upcast
from harness.simple import normal
from torch.autograd import forward_ad

import rapt
from rapt.torch import scaled_dot_product_attention


def test_opinfo_samples(device):
    for dtype in BOUNDS:
        torch.manual_seed(0)
        samples = [
            each
            for each in op_info().sample_inputs(device, dtype)
            if not each.kwargs.get("dropout_p")
        ]
        assert len(samples) >= 10
        for sample in samples:
            got = scaled_dot_product_attention(sample.input, *sample.args, **sample.kwargs)
            assert got.dtype == dtype
            assert_as_math(got, sample.input, *sample.args, **sample.kwargs)


def draw_call(device, seed):
    rng = random.Random(seed)
    dtype, grouped = rng.choice(list(BOUNDS)), rng.random() < 0.3
    leading = [rng.choice([1, 2, 3]) for _ in range(rng.randint(grouped, 4))]
    queries, keys, dim = rng.choice([1, 5, 40]), rng.choice([1, 9, 70]), rng.choice([8, 20, 64])

    def broadcast(extents):
        extents = [extent if rng.random() < 0.8 else 1 for extent in extents]
        return extents[rng.randint(0, len(extents) - grouped) :] if rng.random() < 0.2 else extents

    def tensor(extents, *rest):
        made = normal(device, *extents, *rest, dtype=dtype, seed=rng.randrange(1 << 30))
        swaps = made.dim() > 2 and rng.random() < 0.3
        return made.transpose(-3, -2).contiguous().transpose(-3, -2) if swaps else made

    shapes = [broadcast(leading) for _ in range(3)]
    if grouped:
        shapes = [[*shape[:-1], rng.choice([1, 2, 3, 6])] for shape in shapes]
        shapes[0][-1] = 6
    rests = [(queries, dim), (keys, dim), (keys, rng.choice([32, 64]))]
    operands = [tensor(shape, *rest) for shape, rest in zip(shapes, rests, strict=True)]
    options = {"enable_gqa": grouped, "scale": rng.choice([None, 0.1, -0.1, 0.0])}
    kind = rng.choice(["none", "causal", "bool", "float"])
    if kind in ("bool", "float"):
        scores = torch.broadcast_shapes(shapes[0], [*shapes[1][:-1], 1] if grouped else shapes[1])
        mask = tensor(broadcast(list(scores)), rng.choice([1, queries]), keys)
        options["attn_mask"] = mask > -0.5 if kind == "bool" else mask
    return operands, options | {"is_causal": kind == "causal"}


@pytest.mark.parametrize("first", range(0, 500, 100))
def test_random_broadcasts(device, first, rapt_kernels):
    for seed in range(first, first + 100):
        operands, options = draw_call(device, seed)
        assert_as_math(scaled_dot_product_attention(*operands, **options), *operands, **options)
        tuned = operands[0].element_size() == 2 and operands[0].shape[-1] % 8 == 0
        assert not tuned or rapt_kernels[-1] != "cuda_general", seed
    assert len(rapt_kernels) == 100


def test_causal_biases_need_no_mask(rapt_calls):
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    operands = qkv("cpu")
    for bias, diagonal in ((causal_upper_left, 0), (causal_lower_right, 2)):
        got = scaled_dot_product_attention(*operands, bias(5, 7))
        assert_as_math(got, *operands, torch.ones(5, 7, dtype=torch.bool).tril(diagonal))
    assert [call["mask"] for call in rapt_calls] == [None, None]


def test_a_causal_bias_of_other_lengths_is_refused():
    from torch.nn.attention.bias import causal_lower_right

    with pytest.raises(ValueError, match=r"causal_lower_right\(2, 9\); it needs .* \(5, 7\)"):
        scaled_dot_product_attention(*qkv("cpu"), causal_lower_right(2, 9))


def test_a_mask_combines_with_causality():
    operands, mask = qkv("cpu"), normal("cpu", 5, 7) > -1
    got = scaled_dot_product_attention(*operands, mask, is_causal=True)
    assert_as_math(got, *operands, mask.tril())


def test_the_result_is_stored_like_the_query():
    q, k, v = qkv("cpu")
    assert scaled_dot_product_attention(q, k, v).is_contiguous()
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert scaled_dot_product_attention(q, k, v).stride() == q.stride()


def test_autocast_and_inference_mode(device):
    q, k, v = qkv(device, dtype=torch.float32)
    mask = normal(device, 5, 7, dtype=torch.float32)
    with torch.inference_mode(), torch.autocast(device, torch.bfloat16):
        got = scaled_dot_product_attention(q, k.bfloat16(), v, mask)
        assert scaled_dot_product_attention(*map(upcast, (q, k, v))).dtype == torch.float64
    assert got.dtype == torch.bfloat16
    assert_as_math(got, *(each.bfloat16() for each in (q, k, v, mask)))


def test_compiled_for_any_length(device):
    torch.compiler.reset()
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    for queries, keys in ((5, 7), (3, 11), (9, 20)):
        q, k, v = qkv(device, queries, keys)
        with torch.compiler.set_stance("fail_on_recompile" if queries == 9 else "default"):
            assert_as_math(compiled(q, k[0], v[0], is_causal=True), q, k[0], v[0], is_causal=True)


def test_make_fx_records_the_call():
    from torch.fx.experimental.proxy_tensor import make_fx

    q, k, v = qkv("cpu")
    recorded = make_fx(lambda q, k, v: scaled_dot_product_attention(q, k, v))(q, k, v)
    assert_as_math(recorded(q, v, k), q, v, k)


@pytest.mark.gpu
def test_cuda_graphs():
    operands = qkv("cuda")
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="cudagraphs")
    replay = capture_any(lambda: scaled_dot_product_attention(*operands, is_causal=True))
    for _ in range(3):
        operands[2].add_(1)
        assert_as_math(replay(), *operands, is_causal=True)
        assert_as_math(compiled(*operands, is_causal=True), *operands, is_causal=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("learned", [1, 3])
def test_a_backward_pass_raises(device, compiled, learned):
    operands = [*qkv(device), normal(device, 5, 7)]
    operands[learned].requires_grad_()
    function = scaled_dot_product_attention
    if compiled:
        torch.compiler.reset()
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    out = function(*operands)
    assert_as_math(out, *operands)
    with pytest.raises(NotImplementedError, match="no backward pass"):
        out.add_(1).sum().backward()


def test_a_forward_mode_gradient_raises():
    q, k, v = qkv("cpu")
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        scaled_dot_product_attention(q, k, torch._make_dual(v, k, 0))


def test_bad_calls_name_their_cause():
    q, k, v = qkv("cpu")
    for error, words, arguments, options in (
        (NotImplementedError, "dropout_p", (q, k, v), {"dropout_p": 0.1}),
        (ValueError, "enable_gqa", (q, k[:, :2], v[:, :2]), {}),
        (ValueError, "multiple", (q, k[:, :3], v), {"enable_gqa": True}),
        (ValueError, "two axes", (q[0, 0, 0], k, v), {}),
        (ValueError, "attn_mask", (q[None], k, v, torch.ones(3, 1, 1, 5, 7) > 0), {}),
        (TypeError, "attn_mask", (q[None], k, v, [[True] * 7] * 5), {}),
        (TypeError, "value", (q, k, v.numpy()), {}),
        (TypeError, "k has type", (q, k.float(), v), {}),
    ):
        with pytest.raises(error, match=words):
            scaled_dot_product_attention(*arguments, **options)


def test_attention_compiled_with_every_kind_of_argument(device):
    q, k, v = (each.transpose(1, 2) for each in qkv(device))
    options = {
        "layout": "bshd", "causal": True, "window": (3, -1), "softcap": 5.0, "scale": 0.2,
        "q_offset": torch.tensor([1, 2], device=device), "kv_lens": [6, 4],
        "sinks": normal(device, 4, dtype=torch.float32), "mask": normal(device, 5, 7) > -1,
        "out_dtype": torch.float32,
    }  # fmt: skip
    k8 = rapt.quantize(k, "mxfp8")

    def calls(out):
        _, lse = rapt.attention(q, k, v, out=out, return_lse=True, **options)
        return lse, rapt.attention(q, k8, v, layout="bshd", q_offset=0, causal=True)

    out = poison(torch.empty(q.shape, device=device))
    lse, quantized = torch.compile(calls, fullgraph=True, backend="aot_eager")(out)
    assert_right(out, lse, q, k, v, **options)
    assert same_bits(quantized, calls(out)[1])


@pytest.mark.parametrize(
    "options", [{"mask": [0.1 * key for key in range(7)]}, {"out_dtype": np.float32}], ids=str
)
def test_compiling_changes_no_bit_of_float64(options):
    operands = qkv("cpu", dtype=torch.float64)

    def call():
        return rapt.attention(*operands, **options)

    torch.compiler.reset()
    assert same_bits(torch.compile(call, fullgraph=True, backend="aot_eager")(), call())


@pytest.mark.parametrize("formats", [(None, None), ("fp8", "mxfp8"), ("mxfp8", None)])
def test_append_and_merge_compiled(device, formats):
    q, k, v = qkv(device)

    def caches():
        return [
            rapt.quantize(each, format) if format else each.clone()
            for each, format in zip((k, v), formats, strict=True)
        ]

    def step(k_cache, v_cache):
        rapt.append(k_cache, v_cache, q[:, :, :2] / 2, q[:, :, 2:4] * 8, kv_lens=[5, 1])
        first = rapt.attention(q, k_cache, v_cache, kv_lens=[3, 3], return_lse=True)
        second = rapt.attention(q, k_cache, v_cache, kv_starts=[3, 3], return_lse=True)
        return rapt.merge([first[0], second[0]], [first[1], second[1]])

    torch.compiler.reset()
    traced, eager = caches(), caches()
    got = torch.compile(step, fullgraph=True, backend="aot_eager")(*traced)
    assert all(map(same_bits, got, step(*eager)))
    values = [each if torch.is_tensor(each) else each.dequantize() for each in eager]
    assert_right(*got, q, *values)
    assert same_bits(rapt.attention(q, *traced), rapt.attention(q, *eager))


@pytest.mark.parametrize("tracer", ["compile", "export"])
@pytest.mark.parametrize(("format", "block"), [("fp8", None), ("fp8", 24), ("mxfp8", None)])
def test_a_quantized_out_is_traced(device, tracer, format, block):
    class Calls(torch.nn.Module):
        def forward(self, q, k, v, *parts):
            first, second = (
                rapt.Quantized(*pair, format, block=block) for pair in (parts[:2], parts[2:])
            )
            rapt.attention(q, k, v, causal=True, out=first)
            out, lse = rapt.attention(q, k, v, return_lse=True)
            return rapt.merge([out, -2 * out], [lse, lse - 3], out=second)[1]

    def blank_parts():
        outs = [rapt.quantize(torch.ones_like(operands[0]), format, block=block) for _ in "12"]
        return [part for out in outs for part in (out.data, out.scale)]

    operands = qkv(device)
    torch.compiler.reset()
    if tracer == "compile":
        traced = torch.compile(Calls(), fullgraph=True, backend="aot_eager")
    else:
        traced = torch.export.export(Calls(), (*operands, *blank_parts())).module()
    got, want = blank_parts(), blank_parts()
    assert same_bits(traced(*operands, *got), Calls()(*operands, *want))
    assert all(map(same_bits, got, want)) and not same_bits(got[0], blank_parts()[0])


@pytest.mark.parametrize(("format", "block"), [("fp8", 24), ("mxfp8", None)])
def test_a_graph_reads_numpy_block_scales_and_refuses_to_write_them(format, block):
    q, k, v = qkv("cpu")

    def with_numpy_scales(values):
        made = rapt.quantize(values, format, block=block)
        return rapt.Quantized(made.data, made.scale.numpy(), format, block=block)

    def export(function):
        return torch.export.export(Wrapped(function), (q, k, v)).module()

    q8, k8 = with_numpy_scales(q), with_numpy_scales(k)
    reads = export(lambda q, _k, v: rapt.attention(q, k8, v))
    assert same_bits(reads(q, k, v), rapt.attention(q, k8, v))
    with pytest.raises(TypeError, match=r"out\.scale is a ndarray; it needs a PyTorch tensor"):
        export(lambda q, k, _v: rapt.attention(q, k, k, out=q8).data)
    with pytest.raises(TypeError, match=r"k_cache\.scale is a ndarray"):
        export(lambda _q, k, _v: rapt.append(k8, None, k, None, kv_lens=[0] * len(k)))


@pytest.mark.parametrize("writer", ["append", "attention"])
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_a_graph_writes_both_fields_of_a_record(writer, tracer):
    def write(k, v, pool):
        data, scale = pool.split([64, 2], -1)
        records = rapt.Quantized(data.view(torch.float8_e4m3fn), scale, "mxfp8")
        if writer == "append":
            rapt.append(records, None, k, None, kv_lens=[0])
        else:
            rapt.attention(k, k, v, out=records)
        return pool + 0

    k, v = (normal("cpu", 1, 2, 5, 64, dtype=torch.float32, seed=seed) for seed in range(2))
    want, got, example = (torch.zeros(1, 2, 5, 66, dtype=torch.uint8) for _ in range(3))
    write(k, v, want)
    if tracer == "compile":
        graph = torch.compile(write, fullgraph=True, backend="aot_eager")
    else:
        graph = torch.export.export(Wrapped(write), (k, v, example)).run_decompositions().module()
    assert torch.equal(graph(k, v, got), want)
    assert torch.equal(got, want)
