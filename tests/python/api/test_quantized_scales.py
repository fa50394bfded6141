"""The scales that rapt chooses: the room that they leave, and the axes that they follow."""

import pytest
import torch
from harness.quantized import ELEMENTS, fp8_bits_of
from harness.simple import normal

import rapt


def values(device, *shape, seed=0):
    return normal(device, *shape, dtype=torch.float32, seed=seed)


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def attention64(q, k, v):
    return (q.double() @ k.double().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.double()


def caches_after_a_prompt(device, **options):
    """Two caches of 8 tokens that hold the same 4, and those."""
    prompt = values(device, 2, 3, 4, 64)
    padded = torch.nn.functional.pad(prompt, (0, 0, 0, 4))
    return [rapt.quantize(padded, "fp8", **options) for _ in "kv"], prompt


@pytest.mark.parametrize("per", ["tensor", "head", "sequence_head"])
@pytest.mark.parametrize("growth", [4, 16])
def test_a_cache_has_room_for_larger_values(device, per, growth):
    caches, prompt = caches_after_a_prompt(device, per=per)
    new = -growth * prompt
    rapt.append(*caches, new, new, kv_lens=[4, 4])
    want = torch.cat([prompt, new], 2)
    assert error(caches[1].dequantize(), want) <= 4e-2
    q = torch.zeros(2, 3, 1, 64, device=device)
    assert error(rapt.attention(q, *caches), attention64(q, want, want)) <= 4e-2


@pytest.mark.parametrize("element", ELEMENTS)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_value_beyond_the_room_is_never_clipped(device, element, compiled):
    caches, prompt = caches_after_a_prompt(device, per="head", element=element)
    before = fp8_bits_of(caches[0]).clone()
    large = prompt.clone()
    large[1, 2] *= 20
    append = rapt.append
    if compiled:
        torch.compiler.reset()
        append = torch.compile(append, fullgraph=True, backend="aot_eager")
    lens = torch.tensor([4, 4], device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match=r"v has a magnitude .* head 2 of sequence 1"):
            append(*caches, prompt, large, kv_lens=lens)
        assert torch.equal(fp8_bits_of(caches[0]), before)
        return
    append(*caches, prompt, large, kv_lens=lens)
    out = rapt.attention(torch.zeros(2, 3, 1, 64, device=device), *caches)
    assert out.isnan().any(-1).flatten().tolist() == [False] * 5 + [True]


def test_a_cache_of_zeros_takes_ordinary_values_and_refuses_huge_ones():
    caches = [rapt.quantize(torch.zeros(2, 3, 4, 64), "fp8") for _ in "kv"]
    new = values("cpu", 2, 3, 4, 64)
    rapt.append(*caches, new, new, kv_lens=[0, 0])
    assert error(caches[0].dequantize(), new) <= 4e-2
    with pytest.raises(ValueError, match="k_cache has room for 448"):
        rapt.append(*caches, 1000 * new, new, kv_lens=[0, 0])


def square(device):
    """(B, S, H, D) with S = H, whose heads differ in size."""
    return values(device, 2, 4, 4, 64) * torch.tensor([1, 3, 0.2, 9], device=device)[:, None]


@pytest.mark.parametrize("per", ["head", "sequence_head"])
def test_dequantize_follows_the_tensors_own_layout(device, per):
    x = square(device)
    quantized = rapt.quantize(x, "fp8", per=per, layout="bshd")
    assert error(quantized.dequantize(), x) <= 4e-2
    assert torch.equal(quantized.dequantize("bshd"), quantized.dequantize())
    with pytest.raises(ValueError, match="scales for layout 'bshd', and layout is 'bhsd'"):
        quantized.dequantize("bhsd")


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"per": "head"}, "scales for layout 'bhsd', and layout is 'bshd'"),
        ({"per": "sequence_head", "layout": "bshd"}, "a scale for each page and head"),
    ],
)
def test_a_pool_with_scales_on_other_axes_is_refused(device, options, words, compiled):
    x = square(device)
    k, v = (rapt.quantize(x, "fp8", **options) for _ in "kv")
    lens, table = torch.tensor([3, 3], device=device), torch.tensor([[1], [0]], device=device)
    paging = {"layout": "bshd", "kv_lens": lens, "page_table": table}
    token = x[:, :1]
    for call in (
        lambda: rapt.attention(token, k, v, **paging),
        lambda: rapt.append(k, v, token, token, **paging),
    ):
        torch.compiler.reset()
        with pytest.raises(ValueError, match=words):
            (torch.compile(call, backend="aot_eager") if compiled else call)()


@pytest.mark.parametrize("options", [{"per": "head", "layout": "bshd"}, {}])
def test_a_pool_with_scales_on_its_heads_serves_packed_queries(device, options):
    x, q = square(device), values(device, 1, 4, 64, seed=1) / 8
    pool = rapt.quantize(x, "fp8", **options)
    out = rapt.attention(q, pool, pool, layout="thd", q_lens=[1], kv_lens=[4], page_table=[[1]])
    keys = pool.dequantize()[1].transpose(0, 1)
    assert error(out.transpose(0, 1), attention64(q.transpose(0, 1), keys, keys)) <= 1e-5


def test_tiled_scales_follow_the_tensors_own_layout(device):
    x = square(device)
    known = rapt.quantize(x, "mxfp8", layout="bshd")
    want = rapt.quantize(x.transpose(1, 2), "mxfp8").to_f8_128x4()
    assert torch.equal(known.to_f8_128x4(), want)
    assert torch.equal(rapt.quantize(x, "mxfp8").to_f8_128x4("bshd"), want)
    again = rapt.Quantized.from_f8_128x4(known.data, want, layout="bshd")
    assert torch.equal(again.to_f8_128x4(), want)
    with pytest.raises(ValueError, match="scales for layout 'bshd'"):
        known.to_f8_128x4("bhsd")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 3)])
def test_scales_take_any_float_type(device, dtype, shape):
    new = values(device, 2, 3, 4, 64)
    scale = torch.full(shape, 0.125, dtype=dtype, device=device)
    caches = [
        rapt.Quantized(torch.zeros_like(new).to(ELEMENTS["e4m3"]), scale, "fp8") for _ in "kv"
    ]
    rapt.append(*caches, new, new, kv_lens=[0, 0])
    assert torch.equal(caches[0].dequantize(), (new * 8).to(ELEMENTS["e4m3"]).float() / 8)
