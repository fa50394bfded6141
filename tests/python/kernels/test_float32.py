"""float32 as two float16 terms keeps float32's range and precision."""

import itertools
import math

import pytest
import torch
from harness.cases import Case
from harness.checks import attend, check, reported_in_one_line
from harness.inputs import build, integers
from harness.kernels import FLOAT32, HOPPER_FLOAT32, kernel_params
from harness.memory import UNALIGNED_STYLES, poison_next_allocations, restrided, same_bits
from harness.simple import normal

import rapt

pytestmark = pytest.mark.parametrize("kernel", kernel_params([HOPPER_FLOAT32, FLOAT32]))
SPLIT_INTO_TERMS = [(5, 32), (200, 32), (8, 64), (200, 64), (5, 128), (200, 128), (70, 256)]
DECODES = [(1, 32), (3, 64), (1, 256)]  # which sm80_float32 gives to its direct main loop
on_terms = pytest.mark.parametrize(("queries", "dim"), SPLIT_INTO_TERMS)
on_shapes = pytest.mark.parametrize(("queries", "dim"), SPLIT_INTO_TERMS + DECODES)


def inputs(queries, dim, keys=333):
    return [
        normal("cuda", 2, heads, rows, dim, dtype=torch.float32, seed=seed)
        for seed, (heads, rows) in enumerate([(4, queries), (2, keys), (2, keys)])
    ]


@on_shapes
@pytest.mark.parametrize("power", [-80, -20, 20, 80])
def test_powers_of_two_change_no_bit(kernel, queries, dim, power):
    q, k, v = inputs(queries, dim)
    want, want_lse = check(kernel, q, k, v)
    out, lse = attend(kernel, q * 2.0**power, k * 2.0**-power, v * 2.0**power)
    assert same_bits(out * 2.0**-power, want) and same_bits(lse, want_lse)


@on_shapes
@pytest.mark.parametrize("size", [1e-35, 1e35])
def test_the_ends_of_the_range(kernel, queries, dim, size):
    q, k, v = inputs(queries, dim)
    check(kernel, q * size, k / size, v)
    want, _ = check(kernel, q, k, v)
    out, _ = attend(kernel, q, k, v * size)
    assert (out.double() / size - want).norm() <= 1e-5 * want.norm()


@on_shapes
def test_rows_of_v_whose_sizes_lie_far_apart(kernel, queries, dim):
    """The largest values have the faintest keys, so that every key counts."""
    q, k, v = inputs(queries, dim)
    powers = torch.arange(333, device="cuda") * 7 % 60
    check(kernel, q, k, v * 2.0 ** powers[:, None], mask=powers * -math.log(2))


@on_shapes
def test_huge_hidden_keys_and_values_change_no_bit(kernel, queries, dim):
    q, k, v = inputs(queries, dim)
    visible = torch.arange(333, device="cuda") % 3 != 0
    want, _ = check(kernel, q, k, v, mask=visible)
    k[:, :, ~visible] = v[:, :, ~visible] = torch.finfo(torch.float32).max
    assert same_bits(attend(kernel, q, k, v, mask=visible)[0], want)


@on_terms
def test_an_infinite_value_leaves_no_wrong_number(kernel, queries, dim):
    q, k, v = inputs(queries, dim)
    want, _ = check(kernel, q, k, v)
    v[0, :, 100, 5] = math.inf
    out, _ = attend(kernel, q, k, v)
    # Wide heads take their columns in several passes, and the infinity spoils only its own.
    kept = ~out.isnan()
    assert not kept[0, ..., 5].any() and kept[1].all() and same_bits(out[kept], want[kept])


@on_shapes
def test_a_column_that_dwarfs_the_others(kernel, queries, dim):
    q, k, v = inputs(queries, dim)
    want, _ = check(kernel, q, k, v)
    q[..., 1] *= 2.0**-14
    k[..., 1] *= 2.0**14
    v[..., 0] *= 2.0**14
    out, _ = check(kernel, q, k, v)
    assert (out - want)[..., 1:].norm() <= 1e-5 * want[..., 1:].norm()


@on_terms
def test_strides_and_alignment_change_no_bit(kernel, queries, dim):
    compact = inputs(queries, dim)
    want, _ = check(kernel, *compact, causal=True)
    for style in UNALIGNED_STYLES:
        moved = (restrided(x, style) for x in compact)
        assert same_bits(attend(kernel, *moved, causal=True, out_style=style)[0], want), style


@pytest.mark.parametrize("queries", [2, 5, 130])
@pytest.mark.parametrize("slope", [0, 8, -8])
def test_long_sums_of_one_sign_do_not_drift(kernel, queries, slope):
    q, k, v = inputs(queries, 128, keys=200_000)
    q[..., 0], k[..., 0] = slope, torch.linspace(-5, 5, 200_000, device="cuda")
    check(kernel, q, k, v + 10, num_splits=1)


@pytest.mark.parametrize("dim", [32, 64, 128, 200, 512, 640])
@pytest.mark.parametrize("queries", [1, 7, 16, 700])
def test_each_variant_on_a_full_machine(kernel, dim, queries):
    if not kernel.takes(dtype=torch.float32, dims=[dim]):
        pytest.skip("the head is too wide")
    batch = 3 if queries > 16 else 24
    for options in (
        {"q_form": "full", "kv_form": "full"},
        {"layout": "thd", "q_form": "cu", "page_size": 16, "softcap": 30.0},
    ):
        lens = [queries] * batch, [900] * batch
        case = Case(*lens, torch.float32, 6, 4, dim, dim, causal=True, **options)
        with reported_in_one_line(case):
            check(kernel, **build(case, "cuda"))


@pytest.mark.parametrize("queries", [1, 5, 150])
def test_a_short_padded_batch_is_not_planned(kernel, queries):
    """Its workspace is then that of a full batch."""
    q, k, v = inputs(queries, 64, keys=700)
    lengths = {"q_lens": integers([queries, 1], "cuda"), "kv_lens": integers([0, 650], "cuda")}
    check(kernel, q, k, v, causal=True, **lengths)
    padded, full = (rapt.explain(q, k, v, kernel=kernel.name, **each) for each in (lengths, {}))
    assert padded.workspace_bytes == full.workspace_bytes


@pytest.mark.parametrize("batch", [1, 31, 32, 33, 64, 65, 1100])
@pytest.mark.parametrize("bad", [False, True])
def test_a_packed_batch_of_short_prompts_is_not_planned(kernel, batch, bad):
    """Each sequence has spare rows after it, which are filled. A bad length spoils one sequence."""
    lens = [(70 - 23 * index) % 90 for index in range(batch)]
    starts = list(itertools.accumulate((length + 2 for length in lens), initial=3))
    q, k, v = (normal("cuda", starts[-1] + 5, 2, 32, dtype=torch.float32, seed=n) for n in range(3))
    options = {"layout": "thd", "causal": True}
    options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), integers(starts, "cuda"))
    options |= {side: integers(lens, "cuda") for side in ("q_lens", "kv_lens")}
    list_of_tiles = (8 * len(q) + 32 * batch) * (batch > 64)
    assert rapt.explain(q, k, v, kernel=kernel.name, **options).workspace_bytes <= list_of_tiles
    want = check(kernel, q, k, v, **options)[0].nan_to_num(0)
    if bad:
        options["kv_lens"][0] = -1
        want[3:73] = math.nan
    poison_next_allocations("cuda", q.nbytes)
    out = rapt.attention(q, k, v, kernel=kernel.name, **options)
    torch.testing.assert_close(out, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("batch", [2, 31, 32, 33, 256])
@pytest.mark.parametrize("group", [4, 12])
def test_a_step_of_decodes_shares_out_its_own_splits(kernel, batch, group):
    """One sequence is long, one has a few queries, and some have none or no keys."""
    q_lens = [1, 3, *(index % 5 > 0 for index in range(2, batch))]
    kv_lens = [20_000, 2500, *(index * 97 % 7 * 130 for index in range(2, batch))]
    options = {"layout": "thd", "q_form": "cu", "q_spare": 1, "page_size": 16, "sinks": True}
    case = Case(list(map(int, q_lens)), kv_lens, torch.float32, 2, group, causal=True, **options)
    call = build(case, "cuda")
    want, _ = check(kernel, **call)
    call["page_table"][0, 700] = -1
    out, _ = attend(kernel, **call)
    first, end = call["cu_seqlens_q"][[0, -1]].tolist()
    assert out[first].isnan().all() and same_bits(out[first + 1 : end], want[first + 1 : end])


def test_padding_may_have_more_work_tiles_than_the_launch_has_ctas(kernel):
    """The planning kernel splits the one tile of real queries, and with it all the others."""
    case = Case([9], [6000], torch.float32, 2, 2, q_spare=6000, page_size=16, causal=True)
    check(kernel, **build(case, "cuda"))
