"""The SM100 prefill. On a CPU its PTX is interpreted, and Hopper needs RAPT_SM100_ON_MODEL."""

import contextlib
import math

import pytest
import torch
from harness import c_abi, interpreted, tcgen05
from harness.cases import Case
from harness.checks import assert_right, reported_in_one_line
from harness.inputs import integers
from harness.kernels import REPACK, SM100, kernel_named, marks_of
from harness.memory import same_bits
from harness.quantized import block_factors, by_block, values_of
from harness.randomised import check_case
from harness.simple import normal
from harness.sm100 import HEAD_SIZES

import rapt

E4M3 = torch.float8_e4m3fn
FORMATS = {
    "float16": {"dtype": torch.float16},
    "bfloat16": {"dtype": torch.bfloat16},
    "fp8": {"forms": ("head", "sequence_head", "head")},
    "mxfp8": {"forms": ("dims", "dims", "tokens")},
}
STORAGES = {
    "dense": {"kv_spare": 70},
    "packed": {"layout": "thd", "q_form": "cu", "kv_form": "cu+lens"},
    "paged": {"page_size": 96},
}
ON_GPU = pytest.param("cuda", marks=marks_of(SM100))
each_format = pytest.mark.parametrize("format", FORMATS)
only_on_gpu = pytest.mark.parametrize("device", [ON_GPU])


@pytest.fixture(params=["cpu", ON_GPU])
def device(request):
    with contextlib.ExitStack() as stack:
        if request.param == "cpu":
            tcgen05.configure()
            stack.enter_context(interpreted.on_model())
        yield request.param


def attend(*inputs, **options):
    name, result = c_abi.attend(*inputs, kernel=SM100.name, **options)
    assert name == SM100.name
    return result


def check(inputs, values, **options):
    precision = E4M3 if isinstance(inputs[0], rapt.Quantized) else None
    assert_right(*attend(*inputs, **options), *values, precision=precision, **options)


def stored(format, q, k, v):
    if format == "mxfp8":
        return [rapt.quantize(x, format, block_axis=axis) for x, axis in ((q, 3), (k, 3), (v, 2))]
    if format == "fp8":
        return [rapt.Quantized(x.to(E4M3), x.new_ones(()), format) for x in (q, k, v)]
    return [x.to(FORMATS[format]["dtype"]) for x in (q, k, v)]


def check_in(format, q, k, v, **options):
    inputs = stored(format, q, k, v)
    check(inputs, map(values_of, inputs), **options)


def result_in(format, q, k, v, **options):
    return attend(*stored(format, q, k, v), out_dtype=torch.float32, **options)[0]


def draw(device, *shapes):
    return [
        normal(device, *shape, dtype=torch.float32, seed=seed) for seed, shape in enumerate(shapes)
    ]


@only_on_gpu
@each_format
@pytest.mark.parametrize("storage", STORAGES)
def test_each_cta_takes_work_tiles_of_every_kind(device, format, storage):
    """With one half and with two, with one step and with several, and with no keys."""
    turn = list(FORMATS).index(format) + list(STORAGES).index(storage)
    dim, v_dim = HEAD_SIZES[turn % len(HEAD_SIZES)]
    case = Case(
        [90, 33, 1, 50, 20] * 3, [140, 33, 130, 0, 20] * 3, kv_heads=12, group=3, dim=dim,
        v_dim=v_dim, causal=True, **FORMATS[format], **STORAGES[storage],
    )  # fmt: skip
    mode = tcgen05.MODES[list(STORAGES).index(storage)]
    with reported_in_one_line(case), tcgen05.completing(mode):
        check_case(SM100, case, device, home="cpu")


@pytest.mark.parametrize("block", range(6))
def test_every_block_counts(device, block):
    """One block of q is 2^20 times the others, and the same block of k 2^-20 times."""
    q, k, v = draw(device, (1, 1, 150, 192), (1, 1, 131, 192), (1, 1, 131, 128))
    q[..., 32 * block : 32 * block + 32] *= 2**20
    k[..., 32 * block : 32 * block + 32] *= 2**-20
    generator = torch.Generator().manual_seed(block)
    pairs = [
        by_block(x, "e4m3", axis, "compact", generator) for x, axis in ((q, 3), (k, 3), (v, 2))
    ]
    check(*zip(*pairs, strict=True))


@pytest.mark.parametrize(("dim", "v_dim"), HEAD_SIZES)
@pytest.mark.parametrize("splits", [1, 2])
def test_a_query_that_picks_one_key_gets_its_value(device, dim, v_dim, splits):
    """No rounding hides a misplaced key, column or scale. The second sequence starts in a block."""
    generator = torch.Generator().manual_seed(dim)
    k = 2.0 * torch.randint(2, (301, 1, dim), generator=generator).to(device) - 1
    picks = [*range(44, -1, -1), *(45 + 37 * index % 256 for index in range(256))]
    data = normal(device, 301, 1, v_dim).to(E4M3)
    scale = torch.randint(87, 168, (10, 1, v_dim), generator=generator).to(device, torch.uint8)
    v = rapt.Quantized(data, scale, "mxfp8", block_axis=0)
    q, k = (rapt.quantize(x, "mxfp8") for x in (k[picks], k))
    sums = integers([0, 45, 301], device)
    out, _ = attend(
        q, k, v, layout="thd", cu_seqlens_q=sums, cu_seqlens_kv=sums, scale=16, num_splits=splits,
        out_dtype=torch.float32,
    )  # fmt: skip
    want = (data.float() * block_factors(scale, 0, 301))[picks]
    torch.testing.assert_close(out, want, rtol=5e-3, atol=0)


@each_format
def test_a_long_tail_of_faint_keys(device, format):
    """Each has a weight of e^-18, which neither float16 nor e4m3 holds. The sum has two levels."""
    keys = 2**14 + 300
    q, k = (torch.zeros(1, 1, rows, 64, device=device) for rows in (3, keys))
    v = torch.ones_like(k)
    for query, place in enumerate([0, 9001, keys - 1]):
        q[:, :, query, query], k[:, :, place, query], v[:, :, place] = 1, 18, 0
    out = result_in(format, q, k, v, scale=1.0, num_splits=1)
    tail = (keys - 3) * math.exp(-18)
    torch.testing.assert_close(out, torch.full_like(out, tail / (tail + 1)), rtol=0.05, atol=0)


def test_scores_that_drift_over_very_many_keys(device):
    """Both levels of the sum must follow each row's max, which rises or falls."""
    keys = 2**15 + 300
    q, k, v = draw(device, (1, 1, 8, 64), (1, 1, keys, 64), (1, 1, keys, 64))
    k[..., 0] = torch.linspace(-1, 1, keys, device=device)
    q[..., 0] = q.new_tensor([-100, -30, -15, -5, 0, 5, 30, 100])
    check_in("float16", q, k, v, num_splits=1)


@each_format
@pytest.mark.parametrize("leap", [9, 100, 2**14, 2**26])
def test_tied_peaks(device, format, leap):
    """Neighbouring rows score +leap, -leap or 0 at two keys, and 0 at all others."""
    k, v = draw(device, (1, 1, 400, 64), (1, 1, 400, 64))
    q = k.new_zeros(1, 1, 15, 64)
    q[..., 0], k[..., 0] = k.new_tensor([1, -1, 0] * 5), 0
    k[:, :, [100, 200], 0] = 1
    check_in(format, q, k, v, scale=leap, num_splits=1)


@pytest.mark.parametrize("splits", [1, 3])
def test_a_mean_of_the_largest_float16_values(device, splits):
    q, k = (normal(device, 1, 1, 300, 64, seed=seed) for seed in range(2))
    v = torch.full_like(k, 65504)
    v[..., 1::2] *= -1
    out, _ = attend(6 * q, k, v, num_splits=splits)
    torch.testing.assert_close(out.double(), v.double(), rtol=1e-3, atol=0)


def test_head_scales_of_any_sign(device):
    data = [x.to(E4M3) for x in draw(device, (1, 4, 70, 64), (1, 1, 200, 64), (1, 1, 200, 64))]
    scales = [torch.tensor(each, device=device) for each in ([1.5, -0.5, 0, 1], [-1.0], [-3.0])]
    inputs = [rapt.Quantized(x, scale, "fp8") for x, scale in zip(data, scales, strict=True)]
    values = [x.float() * scale[:, None, None] for x, scale in zip(data, scales, strict=True)]
    check(inputs, values, causal=True)


@each_format
@pytest.mark.parametrize(("spoilt", "row"), [("q", 150), ("k", 150), ("k", 152)])
def test_a_nan_reaches_only_the_rows_that_see_it(device, format, spoilt, row):
    """Key 150's exponential is the polynomial, and key 152's is not."""
    inputs = dict(zip("qkv", draw(device, *[(1, 1, 200, 64)] * 3), strict=True))
    inputs[spoilt][0, 0, row, 1] = math.nan
    out = result_in(format, *inputs.values(), causal=True)[0, 0]
    rows = out.isnan().any(-1).nonzero()[:, 0].tolist()
    assert rows == ([row] if spoilt == "q" else list(range(row, 200)))


@pytest.mark.parametrize("format", ["bfloat16", "mxfp8"])
def test_batch_invariant_results_ignore_the_rest_of_the_batch(device, format):
    q, k, v = draw(device, (3, 1, 70, 64), (3, 1, 2100, 64), (3, 1, 2100, 64))
    lens = integers([2049, 500, 1], device)
    whole = result_in(format, q, k, v, kv_lens=lens, batch_invariant=True)
    alone = result_in(format, q[:1], k[:1], v[:1], kv_lens=lens[:1], batch_invariant=True)
    assert same_bits(whole[:1], alone)


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize(("page", "length"), [(99, 17), (-1, 17), (2, 33)])
def test_a_bad_page_or_length_poisons_its_sequence_alone(device, splits, page, length):
    q, k, v = (normal(device, n, 1, 16, 64, seed=seed) for seed, n in enumerate((2, 4, 4)))

    def result(page, length):
        table, lens = integers([[0, 3], [1, page]], device), integers([32, length], device)
        return attend(q, k, v, page_table=table, kv_lens=lens, num_splits=splits)

    for got, right in zip(result(page, length), result(2, 17), strict=True):
        assert right.isfinite().all()
        assert same_bits(got[0], right[0])
        assert got[1].isnan().all()


@only_on_gpu
@pytest.mark.parametrize("forms", [(None, "head", "head"), ("dims", "dims", "dims")], ids=str)
def test_repacking_brings_it_other_8_bit_inputs(device, forms):
    case = Case([150, 20], [200, 131], torch.bfloat16, kv_heads=2, page_size=3, forms=forms)
    with reported_in_one_line(case):
        check_case(kernel_named(REPACK + SM100.name), case, device, home="cpu")


def test_it_says_what_it_lacks(device):
    x = normal(device, 1, 2, 100, 64, dtype=torch.bfloat16)
    wide, mx = x.repeat(1, 1, 1, 3), rapt.quantize(x, "mxfp8")
    paged = {"page_table": integers([[0]], device), "kv_lens": integers([9], device)}
    for inputs, options, words in [
        ((x, mx, mx), {}, "an 8-bit q over 8-bit keys"),
        ((mx, mx, mx), {}, "blocked along tokens"),
        ((wide, wide, wide), {}, "128 for v"),
        ((x, x, x), paged, "pages of a multiple of 8"),
        ((x, x, x), {"softcap": 30.0}, "does not serve softcap"),
    ]:
        with pytest.raises(NotImplementedError, match=words):
            attend(*inputs, **options)
