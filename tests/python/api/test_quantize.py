"""Conversions to and from 8 bits, bit for bit against ml_dtypes."""

import itertools
import math

import numpy as np
import pytest
import torch
from harness.inputs import integers
from harness.memory import restrided
from harness.quantized import (
    ELEMENTS,
    LARGEST,
    NUMPY_ELEMENTS,
    TOKEN_AXES,
    block_factors,
    block_scales,
    fp8_bits_of,
    to_fp8_bits,
)
from harness.reference import heads_first
from harness.simple import normal

import rapt

each_element = pytest.mark.parametrize("element", ELEMENTS)


def assert_same(got, want):
    torch.testing.assert_close(got.cpu(), want.cpu(), rtol=0, atol=0, equal_nan=True)


def varied(device, *shape, dtype=torch.float32, seed=0):
    """Normal values, with magnitudes that differ along every axis."""
    powers = normal(device, *shape, dtype=torch.float32, seed=seed + 1000) * 2
    return (normal(device, *shape, dtype=torch.float32, seed=seed) * 2**powers).to(dtype)


@each_element
def test_every_code_under_every_scale(device, element):
    numbers = torch.arange(256, device=device).to(torch.uint8)
    data, scale = numbers.expand(256, 256).view(ELEMENTS[element]), numbers[:, None].expand(256, 8)
    values = np.arange(256, dtype=np.uint8).view(NUMPY_ELEMENTS[element]).astype(np.float32)
    want = torch.from_numpy(values) * block_factors(scale, 1, 256).cpu()
    got = rapt.Quantized(data, scale, "mxfp8").dequantize().cpu()
    assert_same(got, want)
    assert torch.equal(got.signbit()[~want.isnan()], want.signbit()[~want.isnan()])


@each_element
def test_every_float16_in_range(device, element):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.abs(halves) <= LARGEST[element]]
    quantized = rapt.quantize(torch.from_numpy(halves).to(device), "fp8", element=element)
    assert quantized.scale.shape == () and quantized.scale == 16
    want = (halves.astype(np.float32) / 16).astype(NUMPY_ELEMENTS[element]).view(np.uint8)
    assert np.array_equal(fp8_bits_of(quantized).cpu().numpy(), want)


@each_element
@pytest.mark.parametrize("rounding", ["up", "floor"])
@pytest.mark.parametrize("axis", [0, 1, -2, -1])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_blocks(device, element, rounding, axis, dtype):
    x = restrided(varied(device, 2, 33, 70, 45, dtype=dtype), "columns" if axis % 2 else "odd_rows")
    quantized = rapt.quantize(x, "mxfp8", element=element, block_axis=axis, rounding=rounding)
    scale = block_scales(x, element, axis, rounding)
    factors = block_factors(scale, axis, x.shape[axis])
    assert_same(quantized.scale, scale)
    assert_same(fp8_bits_of(quantized), to_fp8_bits(x, factors, element))
    assert_same(quantized.dequantize(), quantized.data.float() * factors)


@each_element
@pytest.mark.parametrize("rounding", ["up", "floor"])
def test_blocks_at_the_edges(device, element, rounding):
    top = LARGEST[element]
    tops = [
        0,
        1e-45,
        1e-37,
        top,
        top * (1 + 2**-23),
        top * 1.14,
        3e38,
        math.inf,
        -math.inf,
        math.nan,
    ]
    x = torch.tensor([[value, value / 3 if math.isfinite(value) else 1] for value in tops])
    quantized = rapt.quantize(x.to(device), "mxfp8", element=element, rounding=rounding)
    scale = block_scales(x, element, 1, rounding)
    assert scale[:5, 0].tolist() == [0, 0, 0, 127, 128 if rounding == "up" else 127]
    assert_same(quantized.scale, scale)
    assert_same(fp8_bits_of(quantized), to_fp8_bits(x, block_factors(scale, 1, 2), element))
    assert torch.equal(quantized.dequantize().isfinite().cpu(), x.isfinite())


@each_element
@pytest.mark.parametrize(
    ("layout", "per"),
    [*itertools.product(TOKEN_AXES, ["tensor", "head"]), ("bhsd", "sequence_head"),
     ("bshd", "sequence_head")],
)  # fmt: skip
def test_float32_scales(device, element, layout, per):
    x = varied(device, *(3, 40, 50, 70)[layout == "thd" :], dtype=torch.float16)
    x[..., 0, 0] = math.inf
    quantized = rapt.quantize(x, "fp8", element=element, per=per, layout=layout)
    shared = {"tensor": (0, 1, 2, 3), "head": (0, 2, 3), "sequence_head": (2, 3)}[per]
    tops = heads_first(x.cpu().float().nan_to_num(posinf=0).abs(), layout).amax(
        shared, keepdim=True
    )
    scale = (16 * tops.double() / LARGEST[element]).float()
    assert_same(quantized.scale, scale.squeeze(shared))
    factors = torch.empty(x.shape)
    heads_first(factors, layout)[:] = scale
    assert_same(fp8_bits_of(quantized), to_fp8_bits(x, factors, element))
    assert_same(quantized.dequantize(layout), quantized.data.cpu().float() * factors)


@pytest.mark.parametrize("options", [{"format": "mxfp8"}, {"format": "fp8", "per": "head"}])
def test_empty_tensors(device, options):
    for shape in [(0, 2, 3, 40), (1, 0, 3, 40), (1, 2, 0, 40), (1, 2, 3, 0)]:
        quantized = rapt.quantize(torch.empty(shape, device=device), **options)
        assert quantized.dequantize().shape == shape
        assert options["format"] == "mxfp8" or quantized.scale.tolist() == [1] * shape[1]


@each_element
@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_numpy_gives_what_pytorch_does(element, format):
    x = normal("cpu", 1, 2, 40, 48)
    array, tensor = (rapt.quantize(each, format, element=element) for each in (x.numpy(), x))
    assert array.data.dtype == NUMPY_ELEMENTS[element]
    assert np.array_equal(array.dequantize(), tensor.dequantize().numpy())
    got, want = (rapt.attention(each, each, each, out_dtype="float32") for each in (array, tensor))
    assert np.array_equal(got, want.numpy())


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("along_tokens", [False, True])
def test_f8_128x4(device, layout, along_tokens):
    """Offsets follow cudnn-frontend's `sdpa/kernels/_mxfp8_sf.py` and its rule for an atom."""
    batch, heads, tokens, dim = 2, 3, 300, 192
    shape = (batch, heads, tokens, dim) if layout == "bhsd" else (batch, tokens, heads, dim)
    axis = TOKEN_AXES[layout] if along_tokens else -1
    quantized = rapt.quantize(varied(device, *shape), "mxfp8", block_axis=axis)
    scale = heads_first(quantized.scale, layout).cpu().numpy()
    b, h, s, d = np.indices(scale.shape)
    matrix, token_tiles, dim_tiles = b * heads + h, 3, 2
    if along_tokens:
        row, block, atom = d, s, (d // 128 * batch * heads + matrix) * token_tiles + s // 4
    else:
        row, block, atom = s, d, (matrix * token_tiles + s // 128) * dim_tiles + d // 4
    want = np.zeros(batch * heads * token_tiles * dim_tiles * 512, np.uint8)
    want[atom * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4] = scale

    tiled = quantized.to_f8_128x4(layout)
    assert np.array_equal(tiled.cpu().numpy(), want)
    options = {"block_axis": axis, "layout": layout}
    again = rapt.Quantized.from_f8_128x4(quantized.data, tiled.view(-1, 512), **options)
    assert_same(again.dequantize(), quantized.dequantize())
    with pytest.raises(ValueError, match=rf"it needs whole tiles .* \({len(want)},\)"):
        rapt.Quantized.from_f8_128x4(quantized.data, tiled[1:], **options)


def blank_cache(form, element, device, shape):
    """Every byte is 255. Returns the cache, and any float32 scale for each (sequence, head)."""
    if form == "plain":
        return torch.full(shape, math.nan, dtype=torch.float16, device=device), None
    data = torch.full(shape, 255, dtype=torch.uint8, device=device).view(ELEMENTS[element])
    if form == "mxfp8":
        scale = torch.full((*shape[:3], 3), 255, dtype=torch.uint8, device=device)
        return rapt.Quantized(data, scale, "mxfp8"), None
    scale = torch.tensor([[1e-4, 0.3], [0.02, 1.7], [0.5, 0.011]], device=device)
    return rapt.Quantized(data, scale, "fp8"), scale


@each_element
@pytest.mark.parametrize("layout", TOKEN_AXES)
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("forms", [("fp8", "mxfp8"), ("mxfp8", "plain"), ("plain", "fp8")])
def test_append(device, element, layout, paged, forms):
    held, fresh, dim = [0, 3, 6], 5, 70
    outer, rows = (9, 4) if paged else (3, 12)
    shape = (outer, 2, rows, dim) if layout == "bhsd" else (outer, rows, 2, dim)
    table = [[8, 1, 3], [0, 7, 4], [6, 2, 5]]
    caches = [blank_cache(form, element, device, shape) for form in forms]
    tokens = [varied(device, 3, fresh, 2, dim, dtype=torch.float16, seed=seed) for seed in (1, 2)]
    arrange = {"bhsd": lambda x: x.transpose(1, 2), "thd": lambda x: x.flatten(0, 1)}
    rapt.append(
        *(cache for cache, _ in caches),
        *(arrange.get(layout, lambda x: x)(x) for x in tokens),
        kv_lens=integers(held, device),
        layout=layout,
        cu_seqlens=integers([0, 5, 10, 15], device) if layout == "thd" else None,
        page_table=integers(table, device) if paged else None,
    )

    def assert_holds(stored, rows_written, blank):
        want = torch.full_like(stored, blank)
        for index, step in itertools.product(range(3), range(fresh)):
            key = held[index] + step
            place, row = (table[index][key // rows], key % rows) if paged else (index, key)
            heads_first(want, layout)[place, :, row] = rows_written[index, step]
        assert_same(stored, want)

    for form, (cache, head_scales), x in zip(forms, caches, tokens, strict=True):
        if form == "plain":
            assert_holds(cache, x, math.nan)
        elif form == "fp8":
            assert_holds(
                fp8_bits_of(cache), to_fp8_bits(x, head_scales[:, None, :, None], element), 255
            )
        else:
            scale = block_scales(x, element, -1)
            assert_holds(cache.scale, scale, 255)
            assert_holds(
                fp8_bits_of(cache), to_fp8_bits(x, block_factors(scale, -1, dim), element), 255
            )


def test_errors_state_what_is_needed(device):
    x = normal(device, 1, 2, 40, 64)
    cache, along_tokens = (rapt.quantize(x, "mxfp8", block_axis=axis) for axis in (-1, 2))
    before = fp8_bits_of(cache).clone()
    new, lens = x[:, :, 1:2], integers([0], device)
    for call, error, words in [
        (lambda: rapt.quantize(x, "int8"), ValueError, "it needs 'fp8' or 'mxfp8'"),
        (lambda: rapt.Quantized(cache.data, 1.0, "int8"), ValueError, "it needs 'fp8' or 'mxfp8'"),
        (lambda: rapt.quantize(x, "fp8", element="e3m4"), ValueError, "'e4m3' or 'e5m2'"),
        (lambda: rapt.quantize(x, "mxfp8", rounding="down"), ValueError, "'up' or 'floor'"),
        (lambda: rapt.quantize(x, "mxfp8", per="head"), ValueError, "left out for 'mxfp8'"),
        (lambda: rapt.quantize(x, "mxfp8", block_axis=-5), ValueError, "tensor's 4 axes"),
        (lambda: rapt.quantize(x.int(), "fp8"), TypeError, "x has type int32; it needs float64"),
        (lambda: rapt.quantize(x[0], "fp8", per="head"), ValueError, "it needs (B, H, S, D)"),
        (lambda: rapt.quantize(x[0], "fp8", per="sequence_head", layout="thd"), ValueError,
         "() or (H,)"),
        (lambda: rapt.quantize(x, "fp8").to_f8_128x4(), ValueError, "F8_128x4 needs that format"),
        (lambda: rapt.append(cache, along_tokens, new, new, kv_lens=lens), ValueError,
         "v_cache has block_axis 2; it needs blocks along its last axis"),
        (lambda: rapt.append(cache, cache, new, new, kv_lens=lens), ValueError, "overlaps"),
    ]:  # fmt: skip
        with pytest.raises(error) as raised:
            call()
        assert words in str(raised.value)
    assert_same(fp8_bits_of(cache), before)
