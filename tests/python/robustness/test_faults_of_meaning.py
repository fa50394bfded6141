"""Edges of masks, scales and sums that have broken attention libraries, on every route."""

import math

import pytest
import torch
from harness.checks import attend, find_faults
from harness.inputs import integers
from harness.kernels import on_kernels
from harness.memory import same_bits
from harness.routes import FORCED, FRONT_END_ROUTES, IN_8_BITS, FrontEnd, on_routes
from harness.simple import EMPTY, assert_rows, first_rows, normal, packed_ramp, ramp

import rapt


@on_routes()
@pytest.mark.parametrize("as_bias", [False, True])
def test_no_visible_key(route, as_bias):
    mask = torch.tensor([[True] * 4, [False] * 4], device=route.device)
    mask = mask.float().log() if as_bias else mask
    assert_rows(route.attend(*ramp(route.device, 2, 4), mask=mask), [2.5, EMPTY])


@on_routes()
def test_keyless_rows(route):
    result = route.attend(*ramp(route.device, 5, 2), causal=True)
    assert_rows(result, [EMPTY, EMPTY, EMPTY, 1, 1.5])


@on_routes()
def test_zero_extents(route):
    assert_rows(route.attend(*ramp(route.device, 3, 0)), [EMPTY] * 3)
    for batch, queries in [(1, 0), (0, 3)]:
        out, lse = route.attend(*ramp(route.device, queries, 4, batch=batch))
        assert out.shape == (batch, 1, queries, 64)
        assert lse is None or lse.shape == (batch, 1, queries)


@on_routes()
def test_empty_parts(route):
    assert_rows(route.attend(*ramp(route.device, 1, 1), num_splits=8), [1])


@on_routes()
def test_parts_that_a_mask_empties(route):
    only_key_0 = torch.arange(2048, device=route.device) == 0
    for mask, value in [(only_key_0, 1), (torch.zeros_like(only_key_0), EMPTY)]:
        assert_rows(route.attend(*ramp(route.device, 1, 2048), mask=mask, num_splits=8), [value])


@on_routes()
def test_empty_members(route):
    q_lens, kv_lens = [1, 0, 1, 0], [0, 4, 3, 0]
    result = route.attend(
        *packed_ramp(route.device, q_lens, kv_lens, heads=6, kv_heads=2), layout="thd",
        q_lens=integers(q_lens, route.device), kv_lens=integers(kv_lens, route.device),
    )  # fmt: skip
    assert_rows(result, [EMPTY, 2])


@on_routes()
@pytest.mark.parametrize(("keys", "num_splits"), [(4, None), (4, 3), (1000, 3)])
def test_lowest_finite_bias_hides_nothing(route, keys, num_splits):
    dtype = torch.float32 if route.takes(dtype=torch.float32) else torch.float16
    lowest = torch.full((1, keys), torch.finfo(torch.float32).min, device=route.device)
    q, k, v = ramp(route.device, 2, keys, dtype=dtype)
    assert_rows(route.attend(q, k, v, mask=lowest, num_splits=num_splits), [(keys + 1) / 2] * 2)
    lowest[:, 1:] = 0
    result = route.attend(q, k, v, mask=lowest, causal=True, q_offset=0, num_splits=num_splits)
    assert_rows(result, [1, 2])


@on_kernels(dtype=torch.bfloat16)
def test_the_lowest_bias_of_each_type_hides_nothing(kernel):
    for dtype in kernel.dtypes:
        lowest = torch.full((2, 4), torch.finfo(dtype).min, dtype=dtype, device=kernel.device)
        assert_rows(attend(kernel, *ramp(kernel.device, 2, 4, dtype=dtype), mask=lowest), [2.5] * 2)


@on_routes(FORCED)
@pytest.mark.parametrize("step", [1, 2])
def test_any_byte_but_zero_is_true(route, step):
    bits = torch.tensor([1, 0, 2, 0, 128, 0, 0, 255] * 32, dtype=torch.uint8, device=route.device)
    mask = bits.repeat_interleave(step).repeat(2, 1).view(torch.bool)[:, ::step]
    assert_rows(route.attend(*ramp(route.device, 2, 256), mask=mask), [128.25] * 2)


@on_routes(FORCED)
def test_keys_that_start_past_their_end(route):
    lens, starts = integers([4, 4, 4], route.device), integers([3, 5, 2**31 - 1], route.device)
    result = route.attend(*ramp(route.device, 1, 8, batch=3), kv_lens=lens, kv_starts=starts)
    assert_rows(result, [4, EMPTY, EMPTY])


@on_routes(FORCED)
@pytest.mark.parametrize("far", [2**31, 2**32 + 1, 2**40])
def test_offsets_and_windows_past_32_bits(route, far):
    q, k, v = ramp(route.device, 2, 4)
    for options, rows in [
        ({"causal": True, "q_offset": far}, [2.5, 2.5]),
        ({"causal": True, "q_offset": -far}, [EMPTY, EMPTY]),
        ({"causal": True, "q_offset": integers([far], route.device, torch.int64)}, [2.5, 2.5]),
        ({"window": (far, far)}, [2.5, 2.5]),
        ({"window": (far, -1), "q_offset": far + 1}, [3, 3.5]),
    ]:
        assert_rows(route.attend(q, k, v, **options), rows)


@on_routes(FORCED)
def test_every_one_of_the_most_parts_counts(route):
    keys = 256 * 256
    q, k, v = ramp(route.device, 1, keys)
    v[:] = (torch.arange(keys, device=route.device) // 256 + 1)[:, None]
    assert_rows(route.attend(q, k, v, num_splits=256), [128.5])


@on_routes()
@pytest.mark.parametrize("key", [-64, 64])
def test_huge_scores(route, key):
    q, k, v = ramp(route.device, 1, 4)
    assert_rows(route.attend(q.fill_(64), k.fill_(key), v, scale=1.0), [2.5])


@on_routes()
@pytest.mark.parametrize("scale", [0.0, -1.0, 1e-30, 1e30])
def test_odd_scales(route, scale):
    result = route.attend(*ramp(route.device, 4, 4), causal=True, scale=scale)
    assert_rows(result, [1, 1.5, 2, 2.5])


@on_routes()
@pytest.mark.parametrize("keys", [4, 16, 17, 1000])
@pytest.mark.parametrize("options", [{}, {"num_splits": 3}, {"softcap": 5.0}], ids=str)
def test_nan_in_a_query_reaches_its_row_alone(route, keys, options):
    q, k, v = ramp(route.device, 2, keys)
    q[0, 0, 1, 7] = math.nan
    out, lse = route.attend(q, k, v, **options)
    assert_rows(first_rows((out, lse), 1), [(keys + 1) / 2])
    assert out[0, 0, 1].isnan().all()


@on_routes()
@pytest.mark.parametrize("num_splits", [None, 1, 3])
def test_nan_in_a_key_reaches_only_the_rows_that_see_it(route, num_splits):
    q, k, v = ramp(route.device, 3, 600)
    k[0, 0, 599, 7] = math.nan
    out, lse = route.attend(q, k, v, causal=True, num_splits=num_splits)
    assert_rows(first_rows((out, lse), 2), [299.5, 300])
    assert out[0, 0, 2].isnan().all()


@on_routes()
def test_nan_in_a_query_with_no_visible_key_gives_zeros(route):
    q, k, v = ramp(route.device, 2, 1)
    q[0, 0, 0] = math.nan
    assert_rows(route.attend(q, k, v, causal=True), [EMPTY, 1])


@on_routes()
@pytest.mark.parametrize("as_bias", [False, True])
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_k_of_a_masked_key_never_matters(route, as_bias, garbage):
    q, k, v = (normal(route.device, 1, 2, rows, 64, seed=rows) for rows in (9, 300, 300))
    visible = torch.arange(300, device=route.device) % 3 != 0
    mask = visible.float().log() if as_bias else visible
    route.check(q, k, v, mask=mask)
    clean, _ = route.attend(q, k, v, mask=mask)
    k[:, :, ~visible] = garbage
    assert same_bits(route.attend(q, k, v, mask=mask)[0], clean)


@on_routes()
@pytest.mark.parametrize("keys", [1, 17, 255, 257])
def test_tile_padding_is_not_counted(route, keys):
    assert_rows(route.attend(*ramp(route.device, 1, keys)), [(keys + 1) / 2])


@on_routes()
def test_causal_anchor_at_the_top_left(route):
    assert_rows(route.attend(*ramp(route.device, 1, 4), causal=True, q_offset=0), [1])


@on_routes()
def test_causal_anchor_at_the_end_of_a_cache(route):
    lens = integers([5], route.device)
    assert_rows(route.attend(*ramp(route.device, 2, 8), causal=True, kv_lens=lens), [2.5, 3])


@on_routes()
def test_window_edge(route):
    result = route.attend(*ramp(route.device, 8, 8), causal=True, window=(3, -1))
    assert_rows(result, [1, 1.5, 2, 2.5, 3.5, 4.5, 5.5, 6.5])


@on_routes()
@pytest.mark.parametrize("softcap", [1e30, 3.4e38, 1e300])
def test_a_huge_softcap_changes_nothing(route, softcap):
    q, k, v = (normal(route.device, 1, 2, 40, 64, seed=seed) for seed in range(3))
    route.check(q, k, v, softcap=softcap)


@on_routes()
def test_softcap_comes_before_the_mask(route):
    q, k, v = ramp(route.device, 1, 2)
    v[0, 0, 1] = 1000
    mask = torch.tensor([0, -math.inf], device=route.device)
    assert_rows(route.attend(q, k, v, mask=mask, softcap=1.0), [1])


@on_routes()
@pytest.mark.parametrize("num_splits", [None, 1, 2, 16])
def test_sink_counts_once(route, num_splits):
    q, k, v = ramp(route.device, 1, 1024)
    sinks = torch.tensor([math.log(1024)], device=route.device)
    assert_rows(route.attend(q, k, v.fill_(1), sinks=sinks, num_splits=num_splits), [0.5])


@on_routes()
def test_lse_is_a_natural_log_for_each_grouped_head(route):
    _, lse = route.attend(
        *packed_ramp(route.device, [1], [8], heads=6, kv_heads=2), layout="thd",
        cu_seqlens_q=integers([0, 1], route.device), cu_seqlens_kv=integers([0, 8], route.device),
    )  # fmt: skip
    assert lse.shape == (6, 1)
    assert lse[:, 0].tolist() == pytest.approx([math.log(8)] * 6, abs=1e-5)


@on_routes()
@pytest.mark.parametrize("num_splits", [None, 1])
def test_sums_are_wide(route, num_splits):
    q, k, v = ramp(route.device, 1, 4096)
    assert_rows(route.attend(q, k, v.fill_(1000), num_splits=num_splits), [1000])


def attend_in_8_bits(route, *operands, **options):
    """A front end gets FP8. Its values, like those of any route, are exact here."""
    if isinstance(route, FrontEnd):
        one = torch.ones((), device=route.device)
        operands = [rapt.Quantized(x.to(torch.float8_e4m3fn), one, "fp8") for x in operands]
    return route.attend(*operands, **options)


@on_routes([*IN_8_BITS, *FRONT_END_ROUTES])
def test_sums_are_wide_in_8_bits(route):
    queries, keys = (128, 131072) if route.device == "cuda" else (8, 32768)
    q, k, v = ramp(route.device, queries, keys)
    out, _ = attend_in_8_bits(route, q, k, v.fill_(1), num_splits=1)
    assert (out == 1).all()


@on_routes([*IN_8_BITS, *FRONT_END_ROUTES])
def test_small_weights_are_kept_in_8_bits(route):
    q, k, v = (x.zero_() for x in ramp(route.device, 128 if route.device == "cuda" else 8, 4096))
    q[..., 0], k[:, :, 1:, 0], v[:, :, 1:] = 1, -7, 1
    out, _ = attend_in_8_bits(route, q, k, v, scale=1.0, num_splits=1)
    small = 4095 * math.exp(-7)
    assert (out.float() - small / (1 + small)).abs().max() < 5e-3


@on_routes([*(each for each in FORCED if each.kernel.eight_bits), *FRONT_END_ROUTES])
@pytest.mark.parametrize("storage", ["dense", "packed", "paged"])
@pytest.mark.parametrize("queries", [1, 70])
def test_the_scale_of_v_is_kept_on_every_path(route, storage, queries):
    device = route.device
    q = torch.zeros(1, queries, 2, 64, dtype=torch.bfloat16, device=device)
    data = torch.ones(1, 96, 2, 64, device=device).to(torch.float8_e4m3fn)
    options = {"layout": "bshd", "kv_lens": integers([90], device)}
    if storage == "packed":
        q, data = q[0], data[0]
        options |= {"layout": "thd", "q_lens": integers([queries], device)}
    elif storage == "paged":
        data = data.view(6, 16, 2, 64)
        options["page_table"] = integers([[5, 4, 3, 2, 1, 0]], device)
    cache = rapt.Quantized(data, torch.tensor(0.5, device=device), "fp8")
    out, _ = route.attend(q, cache, cache, **options)
    assert out.dtype == torch.bfloat16
    assert (out == 0.5).all()


@on_kernels()
@pytest.mark.parametrize("num_splits", [None, 1])
def test_bounds_hold_over_many_keys(kernel, num_splits):
    for dtype in kernel.dtypes:
        q, k, v = (
            normal(kernel.device, 1, 1, rows, 64, dtype=dtype, seed=seed)
            for seed, rows in enumerate((4, 100_000, 100_000))
        )
        out, lse = attend(kernel, q, k, v, num_splits=num_splits)
        assert find_faults(out, lse, q, k, v) == [], dtype
