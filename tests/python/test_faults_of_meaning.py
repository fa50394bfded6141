"""Edges of masks, scales and sums that have broken attention libraries, on every kernel."""

import math

import pytest
import torch
from harness.checks import attend, check, find_faults
from harness.inputs import integers
from harness.kernels import on_kernels
from harness.memory import same_bits
from harness.simple import EMPTY, assert_rows, normal, packed_ramp, ramp


@on_kernels()
@pytest.mark.parametrize("as_bias", [False, True])
def test_no_visible_key(kernel, as_bias):
    mask = torch.tensor([[True] * 4, [False] * 4], device=kernel.device)
    mask = mask.float().log() if as_bias else mask
    assert_rows(attend(kernel, *ramp(kernel.device, 2, 4), mask=mask), [2.5, EMPTY])


@on_kernels()
def test_keyless_rows(kernel):
    result = attend(kernel, *ramp(kernel.device, 5, 2), causal=True)
    assert_rows(result, [EMPTY, EMPTY, EMPTY, 1, 1.5])


@on_kernels()
def test_zero_extents(kernel):
    assert_rows(attend(kernel, *ramp(kernel.device, 3, 0)), [EMPTY] * 3)
    for batch, queries in [(1, 0), (0, 3)]:
        out, lse = attend(kernel, *ramp(kernel.device, queries, 4, batch=batch))
        assert (out.shape, lse.shape) == ((batch, 1, queries, 64), (batch, 1, queries))


@on_kernels()
def test_empty_parts(kernel):
    assert_rows(attend(kernel, *ramp(kernel.device, 1, 1), num_splits=8), [1])
    only_key_0 = torch.arange(2048, device=kernel.device) == 0
    for mask, value in [(only_key_0, 1), (torch.zeros_like(only_key_0), EMPTY)]:
        assert_rows(attend(kernel, *ramp(kernel.device, 1, 2048), mask=mask, num_splits=8), [value])


@on_kernels()
def test_empty_members(kernel):
    q_lens, kv_lens = [1, 0, 1, 0], [0, 4, 3, 0]
    result = attend(
        kernel, *packed_ramp(kernel.device, q_lens, kv_lens, heads=6, kv_heads=2), layout="thd",
        q_lens=integers(q_lens, kernel.device), kv_lens=integers(kv_lens, kernel.device),
    )  # fmt: skip
    assert_rows(result, [EMPTY, 2])


@on_kernels()
@pytest.mark.parametrize(("keys", "num_splits"), [(4, None), (4, 3), (1000, 3)])
def test_lowest_finite_bias_hides_nothing(kernel, keys, num_splits):
    dtype = torch.float32 if kernel.takes(dtype=torch.float32) else torch.float16
    lowest = torch.full((1, keys), torch.finfo(torch.float32).min, device=kernel.device)
    q, k, v = ramp(kernel.device, 2, keys, dtype=dtype)
    assert_rows(attend(kernel, q, k, v, mask=lowest, num_splits=num_splits), [(keys + 1) / 2] * 2)
    lowest[:, 1:] = 0
    result = attend(kernel, q, k, v, mask=lowest, causal=True, q_offset=0, num_splits=num_splits)
    assert_rows(result, [1, 2])


@on_kernels()
@pytest.mark.parametrize("key", [-64, 64])
def test_huge_scores(kernel, key):
    q, k, v = ramp(kernel.device, 1, 4)
    assert_rows(attend(kernel, q.fill_(64), k.fill_(key), v, scale=1.0), [2.5])


@on_kernels()
@pytest.mark.parametrize("scale", [0.0, -1.0, 1e-30, 1e30])
def test_odd_scales(kernel, scale):
    result = attend(kernel, *ramp(kernel.device, 4, 4), causal=True, scale=scale)
    assert_rows(result, [1, 1.5, 2, 2.5])


@on_kernels()
@pytest.mark.parametrize("keys", [4, 16, 17, 1000])
@pytest.mark.parametrize("options", [{}, {"num_splits": 3}, {"softcap": 5.0}], ids=str)
def test_nan_in_a_query_reaches_its_row_alone(kernel, keys, options):
    q, k, v = ramp(kernel.device, 2, keys)
    q[0, 0, 1, 7] = math.nan
    out, lse = attend(kernel, q, k, v, **options)
    assert_rows((out[:, :, :1], lse[:, :, :1]), [(keys + 1) / 2])
    assert out[0, 0, 1].isnan().all()


@on_kernels()
@pytest.mark.parametrize("num_splits", [1, 3])
def test_nan_in_a_key_reaches_only_the_rows_that_see_it(kernel, num_splits):
    q, k, v = ramp(kernel.device, 3, 600)
    k[0, 0, 599, 7] = math.nan
    out, lse = attend(kernel, q, k, v, causal=True, num_splits=num_splits)
    assert_rows((out[:, :, :2], lse[:, :, :2]), [299.5, 300])
    assert out[0, 0, 2].isnan().all()


@on_kernels()
def test_nan_in_a_query_with_no_visible_key_gives_zeros(kernel):
    q, k, v = ramp(kernel.device, 2, 1)
    q[0, 0, 0] = math.nan
    assert_rows(attend(kernel, q, k, v, causal=True), [EMPTY, 1])


@on_kernels()
@pytest.mark.parametrize("as_bias", [False, True])
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_k_of_a_masked_key_never_matters(kernel, as_bias, garbage):
    q, k, v = (normal(kernel.device, 1, 2, rows, 64, seed=rows) for rows in (9, 300, 300))
    visible = torch.arange(300, device=kernel.device) % 3 != 0
    mask = visible.float().log() if as_bias else visible
    clean, _ = check(kernel, q, k, v, mask=mask)
    k[:, :, ~visible] = garbage
    assert same_bits(attend(kernel, q, k, v, mask=mask)[0], clean)


@on_kernels()
@pytest.mark.parametrize("keys", [1, 17, 255, 257])
def test_tile_padding_is_not_counted(kernel, keys):
    assert_rows(attend(kernel, *ramp(kernel.device, 1, keys)), [(keys + 1) / 2])


@on_kernels()
def test_causal_anchor(kernel):
    assert_rows(attend(kernel, *ramp(kernel.device, 1, 4), causal=True, q_offset=0), [1])
    lens = integers([5], kernel.device)
    assert_rows(attend(kernel, *ramp(kernel.device, 2, 8), causal=True, kv_lens=lens), [2.5, 3])


@on_kernels()
def test_window_edge(kernel):
    result = attend(kernel, *ramp(kernel.device, 8, 8), causal=True, window=(3, -1))
    assert_rows(result, [1, 1.5, 2, 2.5, 3.5, 4.5, 5.5, 6.5])


@on_kernels()
@pytest.mark.parametrize("softcap", [1e30, 3.4e38, 1e300])
def test_a_huge_softcap_changes_nothing(kernel, softcap):
    q, k, v = (normal(kernel.device, 1, 2, 40, 64, seed=seed) for seed in range(3))
    check(kernel, q, k, v, softcap=softcap)


@on_kernels()
def test_softcap_comes_before_the_mask(kernel):
    q, k, v = ramp(kernel.device, 1, 2)
    v[0, 0, 1] = 1000
    mask = torch.tensor([0, -math.inf], device=kernel.device)
    assert_rows(attend(kernel, q, k, v, mask=mask, softcap=1.0), [1])


@on_kernels()
@pytest.mark.parametrize("num_splits", [1, 2, 16])
def test_sink_counts_once(kernel, num_splits):
    q, k, v = ramp(kernel.device, 1, 1024)
    sinks = torch.tensor([math.log(1024)], device=kernel.device)
    assert_rows(attend(kernel, q, k, v.fill_(1), sinks=sinks, num_splits=num_splits), [0.5])


@on_kernels()
def test_lse_is_a_natural_log_for_each_grouped_head(kernel):
    _, lse = attend(
        kernel, *packed_ramp(kernel.device, [1], [8], heads=6, kv_heads=2), layout="thd",
        cu_seqlens_q=integers([0, 1], kernel.device), cu_seqlens_kv=integers([0, 8], kernel.device),
    )  # fmt: skip
    assert lse.shape == (6, 1)
    assert lse[:, 0].tolist() == pytest.approx([math.log(8)] * 6, abs=1e-5)


@on_kernels()
@pytest.mark.parametrize("num_splits", [None, 1])
def test_sums_are_wide(kernel, num_splits):
    q, k, v = ramp(kernel.device, 1, 4096)
    assert_rows(attend(kernel, q, k, v.fill_(1000), num_splits=num_splits), [1000])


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
