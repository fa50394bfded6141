"""FP8 with a scale for each block of a row: conversions, appending, and attention over it."""

import math
import pickle

import pytest
import torch
from harness.checks import assert_right, attend
from harness.inputs import integers
from harness.kernels import kernel_params
from harness.memory import restrided
from harness.quantized import (
    ELEMENTS,
    LARGEST,
    QUANTIZED_KERNELS,
    block_factors,
    block_scales,
    block_tops,
    by_fp8_block,
    check_quantized,
    fp8_bits_of,
    to_fp8_bits,
    values_of,
)
from harness.simple import normal

import rapt

each_element = pytest.mark.parametrize("element", ELEMENTS)
on_ordinary_cores = pytest.mark.parametrize(
    "kernel", kernel_params(each for each in QUANTIZED_KERNELS if not each.tensor_cores)
)


def assert_same(got, want):
    torch.testing.assert_close(got.cpu(), want.cpu(), rtol=0, atol=0, equal_nan=True)


def varied(device, *shape, dtype=torch.float32, seed=0):
    """Normal values, whose size differs from row to row and along each."""
    sizes = 2 ** normal(device, *shape[:-1], 1, dtype=torch.float32, seed=seed + 1000)
    sizes = sizes * torch.linspace(0.25, 1, shape[-1], device=device)
    return (normal(device, *shape, dtype=torch.float32, seed=seed) * sizes).to(dtype)


def expected(x, element, block, scale_dtype=torch.float32):
    """The bits and the scales that rapt should choose."""
    if scale_dtype == torch.uint8:
        scale = block_scales(x.cpu(), element, -1, block=block)
    else:
        tops = block_tops(x.cpu().float(), -1, block).float()
        scale = torch.where(tops > 0, (tops / LARGEST[element]).clamp(min=2.0**-126), 1)
    return to_fp8_bits(x, block_factors(scale, -1, x.shape[-1], block), element), scale


@each_element
@pytest.mark.parametrize("block", [1, 7, 32, 128, 200, 1024])
@pytest.mark.parametrize("style", ["columns", "odd_rows"])
def test_conversions(device, element, block, style):
    x = restrided(varied(device, 2, 3, 9, 200, dtype=torch.bfloat16), style)
    quantized = rapt.quantize(x, "fp8", element=element, block=block)
    bits, scale = expected(x, element, block)
    assert quantized.block == block and scale.shape == (2, 3, 9, math.ceil(200 / block))
    assert_same(quantized.scale, scale)
    assert_same(fp8_bits_of(quantized), bits)
    assert_same(quantized.dequantize(), values_of(quantized))


@each_element
def test_blocks_at_the_edges(device, element):
    tops = [0, 1e-45, 1e-37, 3e38, torch.finfo(torch.float32).max, math.inf, -math.inf, math.nan]
    x = torch.tensor([[value, value / 3 if math.isfinite(value) else 1] for value in tops])
    quantized = rapt.quantize(x.to(device), "fp8", element=element, block=2)
    bits, scale = expected(x, element, 2)
    assert_same(quantized.scale, scale)
    assert_same(fp8_bits_of(quantized), bits)
    assert torch.equal(quantized.dequantize().isfinite().cpu(), x.isfinite())


@pytest.mark.parametrize(
    ("block", "scale_dtype"), [(128, torch.float32), (64, torch.uint8), (24, torch.float32)]
)
def test_appending_to_records_writes_just_the_new_tokens(device, block, scale_dtype):
    """A record has 512 elements, their scales, and 64 rotary elements in bfloat16."""
    rotary_start = 512 + math.ceil(512 / block) * scale_dtype.itemsize
    pool = torch.full((5, 4, 1, rotary_start + 128), 0xA5, dtype=torch.uint8, device=device)
    want = pool.cpu().clone()
    data, scale = pool[..., :512].view(ELEMENTS["e4m3"]), pool[..., 512:rotary_start]
    latent_cache = rapt.Quantized(data, scale.view(scale_dtype), "fp8", block=block)
    latent, rotary = (varied(device, 2, 3, 1, dim, dtype=torch.bfloat16) for dim in (512, 64))
    table, held = [[3, 0], [1, 4]], [2, 4]

    rapt.append(
        pool[..., rotary_start:].view(torch.bfloat16), latent_cache, rotary, latent, layout="bshd",
        kv_lens=integers(held, device), page_table=integers(table, device),
    )  # fmt: skip

    parts = (*expected(latent, "e4m3", block, scale_dtype), rotary)
    records = torch.cat([part.cpu().view(torch.uint8) for part in parts], -1)
    for sequence in range(2):
        for token in range(3):
            page, row = divmod(held[sequence] + token, 4)
            want[table[sequence][page], row] = records[sequence, token]
    assert_same(pool, want)


@on_ordinary_cores
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("blocks", "scale_dtype"),
    [
        ((128, 128, 128), torch.float32),
        ((None, 200, 136), torch.float32),
        ((None, None, 64), torch.uint8),
        ((16, 7, None), torch.bfloat16),
        ((1, 48, 1024), torch.float16),
        ((None, 32, 8), torch.float64),
    ],
)
def test_attention(kernel, queries, blocks, scale_dtype):
    generator, pairs = torch.Generator().manual_seed(0), []
    shapes = ((4, queries, 200), (2, 150, 200), (2, 150, 136))
    for seed, (block, shape) in enumerate(zip(blocks, shapes, strict=True)):
        x = varied(kernel.device, 2, *shape, seed=seed) / 2
        quantized = block and by_fp8_block(x, "e4m3", block, "compact", generator, scale_dtype)
        pairs.append(quantized or (x, x))
    check_quantized(kernel, *zip(*pairs, strict=True), causal=True, out_dtype=torch.float32)


@on_ordinary_cores
@pytest.mark.parametrize("queries", [1, 40])
def test_qv_and_v_in_blocks_beside_a_16_bit_q_and_k(kernel, queries):
    generator = torch.Generator().manual_seed(0)
    q, k, v, qv = (
        varied(kernel.device, 2, *shape, dtype=torch.bfloat16, seed=seed) / 2
        for seed, shape in enumerate(
            [(4, queries, 64), (1, 150, 64), (1, 150, 256), (4, queries, 256)]
        )
    )
    (v8, v), (qv8, qv) = (by_fp8_block(x, "e4m3", 128, "compact", generator) for x in (v, qv))
    out, lse = attend(kernel, q, k, v8, qv=qv8)
    joined = (torch.cat([a.float(), b], -1) for a, b in ((q, qv), (k, v)))
    assert_right(out, lse, *joined, v, precision=torch.bfloat16)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_calls_append_and_attend(dynamic):
    q, k, v = (varied("cpu", 1, 2, 5, 48, seed=seed) for seed in range(3))

    def step(k_cache, v_cache):
        rapt.append(k_cache, v_cache, k, v, kv_lens=torch.zeros(1, dtype=torch.int32))
        return rapt.attention(q, k_cache, v_cache)

    caches = [rapt.quantize(torch.zeros_like(k), "fp8", block=block) for block in (16, 48)]
    out = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")(*caches)
    assert_same(caches[0].scale, expected(k, "e4m3", 16)[1])
    assert_same(out, rapt.attention(q, *(values_of(cache) for cache in caches)))


def test_a_pickle_keeps_the_block():
    quantized = rapt.quantize(varied("cpu", 3, 40).numpy(), "fp8", block=16)
    assert (pickle.loads(pickle.dumps(quantized)).dequantize() == quantized.dequantize()).all()


def test_any_layout_serves_since_the_scales_lie_as_the_data_does():
    x = varied("cpu", 1, 5, 5, 32)
    k = rapt.quantize(x, "fp8", block=8, layout="bhsd")
    values = values_of(k)
    got, want = (rapt.attention(x, each, each, layout="bshd") for each in (k, values))
    assert_same(got, want)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "block is 0; it needs 1 to 1024", {"block": 0}),
        (ValueError, "block is 1025; it needs 1 to 1024", {"block": 1025}),
        (TypeError, "block", {"block": 1.5}),
        (ValueError, "left out with block", {"block": 8, "per": "head"}),
        (ValueError, "left out for 'mxfp8'", {"block": 32, "format": "mxfp8"}),
        (ValueError, "the last", {"block": 8, "block_axis": 2}),
    ],
)
def test_bad_options(error, message, options):
    x, options = torch.ones(1, 2, 3, 16), {"format": "fp8"} | options
    with pytest.raises(error, match=message):
        rapt.quantize(x, **options)
    with pytest.raises(error, match=message):
        rapt.Quantized(x.to(ELEMENTS["e4m3"]), torch.ones(1, 2, 3, 2), **options).dequantize()


def test_bad_scales():
    x = torch.ones(1, 2, 3, 20)

    def cache(*shape, dtype=torch.float32):
        data = torch.zeros_like(x).to(ELEMENTS["e4m3"])
        return rapt.Quantized(data, torch.ones(shape, dtype=dtype), "fp8", block=8)

    with pytest.raises(ValueError, match=r"each 8 elements of a row = \(1, 2, 3, 3\)"):
        rapt.attention(x, cache(1, 2, 3, 2), x)
    with pytest.raises(TypeError, match=r"k\.scale has type int32.*E8M0"):
        rapt.attention(x, cache(1, 2, 3, 3, dtype=torch.int32), x)
    halves = cache(1, 2, 3, 3, dtype=torch.float16)
    with pytest.raises(TypeError, match=r"k_cache\.scale has type float16.*float32"):
        rapt.append(halves, x.clone(), x, x, kv_lens=[0])
    assert not fp8_bits_of(halves).any()
    with pytest.raises(ValueError, match="mxfp8"):
        cache(1, 2, 3, 3).to_f8_128x4()
