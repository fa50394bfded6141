"""rapt.merge, against float64 and against one call over all the keys."""

import itertools
import math

import ml_dtypes
import numpy as np
import pytest
import torch
from harness.checks import BOUNDS
from harness.kernels import FLOATS
from harness.memory import ALIGNED_STYLES, UNALIGNED_STYLES, restrided, same_bits
from harness.reference import heads_first, reference

import rapt

SHAPES = {"bhsd": (2, 3, 37), "bshd": (2, 37, 3), "thd": (37, 3)}


def make_parts(device, count, dtype=torch.float32, layout="bhsd", dim=64, seed=0):
    """Parts of which a third of the rows are empty, with NaN there. Row 0 is empty in all."""
    generator = torch.Generator().manual_seed(seed)
    lse_shape = (3, 37) if layout == "thd" else (2, 3, 37)
    outs = torch.randn(count, *SHAPES[layout], dim, generator=generator, dtype=torch.float64)
    lses = 2 * torch.randn(count, *lse_shape, generator=generator, dtype=torch.float64)
    lses[torch.rand(lses.shape, generator=generator) < 0.3] = -math.inf
    lses[..., 0] = -math.inf
    for out, lse in zip(outs, lses, strict=True):
        heads_first(out, layout)[lse.reshape(-1, 3, 37) == -math.inf] = math.nan
    lse_dtype = torch.float64 if dtype == torch.float64 else torch.float32
    return list(outs.to(device, dtype)), list(lses.to(device, lse_dtype))


def assert_merged(result, outs, lses, layout="bhsd"):
    out, lse = result
    assert (out.shape, out.dtype, out.device) == (outs[0].shape, outs[0].dtype, outs[0].device)
    assert (lse.shape, lse.dtype) == (lses[0].shape, lses[0].dtype)
    values = torch.stack([heads_first(part, layout).double().nan_to_num(0) for part in outs])
    logs = torch.stack(lses).double()
    weights = logs.softmax(0).nan_to_num(0).reshape(*values.shape[:-1], 1)
    expected = (weights * values).sum(0)
    error = heads_first(out, layout).double() - expected
    assert error.norm() <= BOUNDS[out.dtype] * expected.norm()
    assert not error[:, :, 0].any()
    bound = BOUNDS[lse.dtype]
    torch.testing.assert_close(lse.double(), logs.logsumexp(0), rtol=0, atol=bound)


@pytest.mark.parametrize("layout", SHAPES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("dim", [1, 46, 128, 1024])
def test_equals_float64(device, layout, dtype, dim):
    outs, lses = make_parts(device, 3, dtype, layout, dim)
    assert_merged(rapt.merge(outs, lses, layout=layout), outs, lses, layout)


@pytest.mark.parametrize("count", [1, 2, 16, 17, 32, 100])
def test_any_number_of_parts_as_lists_or_stacked(device, count):
    outs, lses = make_parts(device, count)
    result = rapt.merge(outs, lses)
    assert_merged(result, outs, lses)
    assert all(map(same_bits, result, rapt.merge(torch.stack(outs), torch.stack(lses))))


@pytest.mark.parametrize("style", ALIGNED_STYLES + UNALIGNED_STYLES)
def test_parts_with_strides_of_their_own(device, style):
    outs, lses = make_parts(device, 3, torch.bfloat16)
    outs[1], lses[2] = restrided(outs[1], style), restrided(lses[2], style)
    assert_merged(rapt.merge(outs, lses), outs, lses)


def test_float64_lses_beside_narrower_outputs(device):
    outs, lses = make_parts(device, 3, torch.float64)
    outs = [out.half() for out in outs]
    assert_merged(rapt.merge(outs, lses), outs, lses)


@pytest.mark.parametrize("layout", SHAPES)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_uneven_and_empty_parts_equal_one_call(device, layout, dtype):
    torch.manual_seed(1)
    queries, keys = 40, 300
    q, k, v = (
        torch.randn(1, heads, tokens, 64, device=device).to(dtype)
        for heads, tokens in ((4, queries), (2, keys), (2, keys))
    )
    sinks = torch.randn(4, device=device)
    options = {"causal": True, "window": (250, -1)}

    def attend(begin, end, **more):
        operands = [q, k[:, :, begin:end], v[:, :, begin:end]]
        if layout != "bhsd":
            operands = [operand.transpose(1, 2) for operand in operands]
        if layout == "thd":
            operands = [operand[0] for operand in operands]
            more |= {"q_lens": [queries], "kv_lens": [end - begin]}
        offset = keys - queries - begin
        return rapt.attention(
            *operands, layout=layout, q_offset=offset, return_lse=True, **options, **more
        )

    cuts = [0, 0, 1, 30, 30, 277, 299, 300]
    parts = [
        attend(begin, end, sinks=sinks if index == 3 else None)
        for index, (begin, end) in enumerate(itertools.pairwise(cuts))
    ]
    out, lse = rapt.merge(*zip(*parts, strict=True), layout=layout)
    (expected,) = reference(q, k, v, sinks=sinks, **options)
    error = heads_first(out, layout)[0].double() - expected.out
    assert error.norm() <= BOUNDS[dtype] * expected.out.norm()
    torch.testing.assert_close(
        lse.double().reshape(4, queries), expected.lse, rtol=0, atol=BOUNDS[dtype]
    )


def test_extreme_lses_and_nan(device):
    lowest = torch.finfo(torch.float32).min
    first = torch.tensor([[[-math.inf, 1e30, lowest, math.nan, 0, -math.inf]]], device=device)
    second = torch.tensor([[[-math.inf, -1e30, lowest, 0, math.nan, math.nan]]], device=device)
    ones = torch.ones(1, 1, 6, 8, device=device)
    out, lse = rapt.merge([ones, 3 * ones], [first, second])
    assert out[0, 0, :3, 0].tolist() == [0, 1, 2]
    assert torch.equal(lse[..., :3], first[..., :3])
    assert out[0, 0, 3:].isnan().all() and lse[0, 0, 3:].isnan().all()


@pytest.mark.parametrize("axis", range(4))
def test_zero_extents(device, axis):
    shape = [0 if index == axis else 2 for index in range(4)]
    part, zeros = torch.ones(shape, device=device), torch.zeros(shape[:3], device=device)
    out, lse = rapt.merge([part, part], [zeros, zeros])
    assert out.shape == part.shape
    torch.testing.assert_close(lse, zeros + math.log(2))


def test_numpy_parts_give_numpy_results():
    outs = np.arange(2, dtype=ml_dtypes.bfloat16).reshape(2, 1, 1, 1) * np.ones(
        (5, 3, 8), ml_dtypes.bfloat16
    )
    lses = np.log(np.float32([3, 1])).reshape(2, 1, 1) + np.zeros((3, 5), np.float32)
    out, lse = rapt.merge(outs, lses, layout="thd")
    assert out.dtype == ml_dtypes.bfloat16 and (out == 0.25).all()
    np.testing.assert_allclose(lse, math.log(4), rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [3, 40])
def test_replays_in_a_graph(count):
    outs, lses = make_parts("cuda", count, torch.float16)
    rapt.merge(outs, lses)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = rapt.merge(outs, lses)
    fresh_outs, fresh_lses = make_parts("cuda", count, torch.float16, seed=1)
    for old, new in zip(outs + lses, fresh_outs + fresh_lses, strict=True):
        old.copy_(new)
    graph.replay()
    assert_merged(result, outs, lses)


def test_errors(device):
    (a, b), (x, y) = make_parts(device, 2)
    for outs, lses, error, words in [
        ([], [], ValueError, "outs has 0 parts"),
        (None, [x], TypeError, "outs is None"),
        ([a, b], [x], ValueError, "lses has 1 parts; it needs the 2 of outs"),
        ([a, b[:1]], [x, y], ValueError, r"outs\[1\] has shape \(1, 3, 37, 64\).*\(2, 3, 37, 64\)"),
        ([a, b], [x, y.mT], ValueError, r"lses\[1\] has shape \(2, 37, 3\).*\(2, 3, 37\)"),
        ([a[0]], [x], ValueError, r"outs\[0\] has shape \(3, 37, 64\); it needs \(B, H, S, D\)"),
        ([a, b.half()], [x, y], TypeError, r"outs\[1\] has type float16; it needs float32"),
        ([a.int()], [x], TypeError, r"outs\[0\] has type int32"),
        ([a], [x.half()], TypeError, r"lses\[0\] has type float16; it needs float32 or float64"),
        ([a, None], [x, y], TypeError, "a member of outs is a NoneType"),
    ]:
        with pytest.raises(error, match=words):
            rapt.merge(outs, lses)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_lse_of_plus_infinity_is_an_empty_part(device, dtype):
    """Rows: an empty part beside a full one, two empty parts, and one beside NaN."""
    inf, nan = float("inf"), float("nan")
    lses = torch.tensor([[inf, inf, inf], [0.5, -inf, nan]], dtype=dtype, device=device)
    outs = torch.tensor([nan, 3], dtype=dtype, device=device).repeat_interleave(24)
    out, lse = rapt.merge(outs.view(2, 1, 1, 3, 8), lses.view(2, 1, 1, 3))
    assert (out[0, 0, 0] == 3).all() and not out[0, 0, 1].any() and out[0, 0, 2].isnan().all()
    assert lse[0, 0, :2].tolist() == [0.5, -inf] and lse[0, 0, 2].isnan()


def test_a_given_out(device):
    generator = torch.Generator().manual_seed(0)
    outs = torch.randn(3, 2, 4, 5, 16, generator=generator).to(device)
    lses = torch.randn(3, 2, 4, 5, generator=generator).to(device)
    want = (lses.double().softmax(0)[..., None] * outs).sum(0)
    wide = torch.full((2, 4, 5, 32), 7.0, device=device)
    out = wide[..., ::2]
    got, lse = rapt.merge(outs, lses, out=out)
    assert got is out and (wide[..., 1::2] == 7).all()
    assert (out - want).norm() <= 1e-5 * want.norm()
    assert (lse - lses.double().logsumexp(0)).abs().max() <= 1e-5
    for error, bad in ((ValueError, outs[1]), (ValueError, wide), (TypeError, out.half())):
        before = bad.clone()
        with pytest.raises(error, match=r"^out "):
            rapt.merge(outs, lses, out=bad)
        assert torch.equal(bad, before)
