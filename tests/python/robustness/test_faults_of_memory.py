"""Garbage, strides, sizes and lengths that have broken attention libraries, on every route."""

import math

import pytest
import torch
from harness.cases import Case
from harness.checks import attend, check
from harness.inputs import build, integers
from harness.kernels import FLOAT32, on_kernels
from harness.memory import UNALIGNED_STYLES, Guarded, is_poison, restrided, same_bits
from harness.routes import DIRECT_ROUTES, FRONT_END_ROUTES, Forced, on_routes
from harness.simple import assert_rows, normal, packed_ramp, ramp

import rapt

INT32_MAX = 2**31 - 1


@on_routes()
@pytest.mark.parametrize("paged", [False, True])
def test_garbage_past_the_length(route, paged):
    q, k, v = ramp(route.device, 1, 128, batch=2)
    for tensor in (k, v):
        tensor[0, :, 1:] = tensor[1, :, 33:] = math.nan
    table = None
    if paged:
        k, v = k.view(16, 1, 16, 64), v.view(16, 1, 16, 64)
        table = torch.arange(16, dtype=torch.int32, device=route.device).view(2, 8)
    lens = integers([1, 33], route.device)
    assert_rows(route.attend(q, k, v, kv_lens=lens, page_table=table), [1, 17])


@on_routes()
def test_garbage_next_door(route):
    q, k, v = packed_ramp(route.device, [256], [256])
    q[5:] = k[5:] = v[5:] = math.nan
    lens = integers([5, 70], route.device)
    out, lse = route.attend(q, k, v, layout="thd", q_lens=lens, kv_lens=lens)
    assert_rows((out[:5], lse[:, :5]), [3] * 5)
    assert type(route) is not Forced or is_poison(out[75:]).all()


@on_routes(DIRECT_ROUTES)
def test_offsets_past_32_bits(route):
    pool = torch.empty(131073, 8, 16, 128, dtype=torch.float16, device=route.device)
    pool[:2] = pool[131071:] = normal(route.device, 2, 8, 16, 128)
    q, lens = normal(route.device, 1, 8, 1, 128, seed=1), integers([32], route.device)
    near, far = (integers([[page, page + 1]], route.device) for page in (0, 131071))
    want, _ = route.check(q, pool, pool, kv_lens=lens, page_table=near)
    assert same_bits(route.attend(q, pool, pool, kv_lens=lens, page_table=far)[0], want)


@on_routes(DIRECT_ROUTES)
@pytest.mark.parametrize("shape", [(65537, 1, 1, 8), (1, 65537, 1, 8), (70000, 1, 8)], ids=str)
def test_grid_limits(route, shape):
    q, k, v = (normal(route.device, *shape, seed=seed) for seed in range(3))
    options = {}
    if len(shape) == 3:
        prefix_sums = torch.arange(70001, device=route.device)
        options = {"layout": "thd", "cu_seqlens_q": prefix_sums, "kv_lens": prefix_sums.diff()}
    out, _ = route.attend(q, k, v, **options)
    torch.testing.assert_close(out, v, rtol=1e-3, atol=1e-7)


@on_routes(DIRECT_ROUTES, aligned=False)
@pytest.mark.parametrize("style", UNALIGNED_STYLES)
def test_strides_and_alignment_change_no_bit(route, style):
    # Fewer aligned float32 keys would take the direct main loop, which rounds differently.
    tokens = 293 if isinstance(route, Forced) and route.kernel == FLOAT32 else 37
    compact = [normal(route.device, 2, 2, tokens, 64, seed=seed) for seed in range(3)]
    want, _ = route.check(*compact, causal=True)
    if isinstance(route, Forced) and route.kernel.narrow_loads:
        # All unaligned rows take one main loop, and aligned ones may take another.
        want, _ = route.check(*(restrided(x, "shifted") for x in compact), causal=True)
    for moved in range(3):
        tensors = [restrided(x, style) if i == moved else x for i, x in enumerate(compact)]
        if isinstance(route, Forced):
            assert same_bits(route.attend(*tensors, causal=True, out_style=style)[0], want)
        else:  # another kernel may take it
            route.check(*tensors, causal=True)


@pytest.mark.parametrize("style", UNALIGNED_STYLES)
@pytest.mark.parametrize("operand", ["q", "k", "v"])
def test_default_dispatch_takes_any_strides(device, style, operand):
    check(None, **build(Case([1, 37], [90, 37], **{f"{operand}_style": style}), device))


@on_routes(DIRECT_ROUTES)
def test_slices_of_a_fused_projection(route):
    q, k, v = normal(route.device, 2, 150, 12, 64).split([8, 2, 2], dim=2)
    route.check(q, k, v, layout="bshd", causal=True)


@on_routes(DIRECT_ROUTES)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_broadcast_operands(route, axis):
    q, k, v = (normal(route.device, 2, 2, 150, 64, seed=seed) for seed in range(3))
    route.check(q, k.narrow(axis, 0, 1).expand_as(k), v)
    route.check(q.narrow(axis, 0, 1).expand_as(q), k, v.narrow(axis, 0, 1).expand_as(v))


@on_routes(DIRECT_ROUTES)
@pytest.mark.parametrize("group", [1, 5, 6, 7, 24])
def test_odd_sizes(route, group):
    for dim in (1, 46, 72, 80, 96, 136, 512):
        if route.takes(dims=[dim]):
            sizes = {"kv_heads": 2, "group": group, "dim": dim, "v_dim": dim}
            case = Case([17], [77], q_form="full", kv_form="full", causal=True, **sizes)
            route.check(**build(case, route.device))


@on_routes()
@pytest.mark.parametrize("seed", range(3))
def test_mask_that_blanks_whole_tiles_of_ragged_splits(route, seed):
    lens = [1, 700, 0, 130]
    case = Case(
        lens, lens, layout="thd", num_splits=4, mask="bool", mask_pattern="tiles", seed=seed
    )
    route.check(**build(case, route.device))


@on_kernels("cpu")
@pytest.mark.parametrize("name", ["q_lens", "kv_lens"])
@pytest.mark.parametrize("length", [-1, 17, INT32_MAX])
def test_bad_lengths_raise_on_the_cpu_before_any_write(kernel, name, length):
    q, k, v = ramp("cpu", 16, 16, batch=2)
    out = Guarded(q.shape, q.dtype, "cpu")
    with pytest.raises(ValueError, match=name):
        lens = {name: integers([16, length], "cpu")}
        rapt.attention(q, k, v, **lens, out=out.tensor, kernel=kernel.name)
    assert is_poison(out.tensor).all() and not out.broken_guards()


@on_routes(FRONT_END_ROUTES, "cpu")
@pytest.mark.parametrize("length", [-1, 17, INT32_MAX])
def test_bad_lengths_raise_in_a_front_end_on_the_cpu(route, length):
    if route.front_end == "transformers":
        pytest.skip("it takes padding masks, which cannot be out of range")
    with pytest.raises(Exception, match=rf"\[1\] is {length}; it needs to be from 0 to 16"):
        route.attend(*ramp("cpu", 16, 16, batch=2), kv_lens=integers([16, length], "cpu"))


@on_kernels()
@pytest.mark.parametrize("queries", [1, 200])
def test_tiles_that_a_mask_hides_are_skipped(kernel, queries):
    """A hidden value that met a weight of 0 in a matmul would give NaN."""
    q, k, v = ramp(kernel.device, queries, 2048)
    hidden = slice(512, 1536)
    v[:, :, hidden] = math.nan
    mask = torch.ones(2048, dtype=torch.bool, device=kernel.device)
    mask[hidden] = False
    k, v = k.view(128, 1, 16, 64), v.view(128, 1, 16, 64)
    table = torch.arange(128, dtype=torch.int32, device=kernel.device)[None]
    lens = integers([2048], kernel.device)
    result = attend(kernel, q, k, v, mask=mask, kv_lens=lens, page_table=table)
    assert_rows(result, [1024.5] * queries)
