"""The SM100 prefill. On Hopper these need a build with RAPT_SM100_ON_MODEL."""

import math

import pytest
import torch
from harness.cases import Case
from harness.checks import attend, check, reported_in_one_line
from harness.inputs import integers
from harness.kernels import REPACK, SM100, kernel_named, marks_of
from harness.memory import same_bits
from harness.quantized import block_factors, by_block, check_quantized, values_of
from harness.randomised import check_case
from harness.simple import normal
from harness.sm100 import HEAD_SIZES

import rapt

pytestmark = marks_of(SM100)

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
each_format = pytest.mark.parametrize("format", FORMATS)


def stored(format, q, k, v):
    """Inputs in `format`, and their values."""
    if "fp8" not in format:
        inputs = [x.to(FORMATS[format]["dtype"]) for x in (q, k, v)]
    elif format == "fp8":
        inputs = [rapt.Quantized(x.to(E4M3), x.new_ones(()), "fp8") for x in (q, k, v)]
    else:
        axes = zip((q, k, v), (3, 3, 2), strict=True)
        inputs = [rapt.quantize(x, format, block_axis=axis) for x, axis in axes]
    return inputs, [values_of(x) for x in inputs]


def check_in(format, q, k, v, **options):
    inputs, values = stored(format, q, k, v)
    precision = E4M3 if "fp8" in format else inputs[0].dtype
    check_quantized(SM100, inputs, values, precision=precision, **options)


def result_in(format, q, k, v, **options):
    return attend(SM100, *stored(format, q, k, v)[0], out_dtype=torch.float32, **options)[0]


def draw(*shapes):
    return [
        normal("cuda", *shape, dtype=torch.float32, seed=seed) for seed, shape in enumerate(shapes)
    ]


@each_format
@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("mode", ["at_once", "late", "random"])
def test_each_cta_takes_work_tiles_of_every_kind(format, storage, mode, monkeypatch):
    """With one half and with two, with one step and with several, and with no keys."""
    monkeypatch.setenv("RAPT_MODEL_MODE", mode)
    place = sum(map(len, (format, storage, mode)))
    dim, v_dim = HEAD_SIZES[place % len(HEAD_SIZES)]
    case = Case(
        [90, 33, 1, 50, 70] * 4, [300, 33, 130, 0, 20] * 4, kv_heads=8, group=3, dim=dim,
        v_dim=v_dim, causal=True, **FORMATS[format], **STORAGES[storage],
    )  # fmt: skip
    with reported_in_one_line(case):
        check_case(SM100, case, "cuda")


@pytest.mark.parametrize("block", range(6))
def test_every_block_counts(block):
    """One block of q is 2^20 times the others, and the same block of k 2^-20 times."""
    q, k, v = draw((1, 2, 150, 192), (1, 2, 131, 192), (1, 2, 131, 128))
    q[..., 32 * block : 32 * block + 32] *= 2**20
    k[..., 32 * block : 32 * block + 32] *= 2**-20
    generator = torch.Generator().manual_seed(block)
    pairs = [
        by_block(x, "e4m3", axis, "compact", generator) for x, axis in ((q, 3), (k, 3), (v, 2))
    ]
    check_quantized(SM100, *zip(*pairs, strict=True), precision=E4M3)


@pytest.mark.parametrize(("dim", "v_dim"), HEAD_SIZES)
@pytest.mark.parametrize("splits", [1, 2])
def test_a_query_that_picks_one_key_gets_its_value(dim, v_dim, splits):
    """No rounding hides a misplaced key, column or scale. The second sequence starts in a block."""
    generator = torch.Generator().manual_seed(dim)
    k = (2.0 * torch.randint(2, (301, 1, dim), generator=generator) - 1).cuda()
    picks = torch.cat([torch.randperm(45), 45 + torch.randperm(256)]).cuda()
    data = normal("cuda", 301, 1, v_dim).to(E4M3)
    scale = torch.randint(87, 168, (10, 1, v_dim), generator=generator, dtype=torch.uint8).cuda()
    v = rapt.Quantized(data, scale, "mxfp8", block_axis=0)
    q, k = (rapt.quantize(x, "mxfp8") for x in (k[picks], k))
    sums = integers([0, 45, 301], "cuda")
    out, _ = attend(
        SM100, q, k, v, layout="thd", cu_seqlens_q=sums, cu_seqlens_kv=sums, scale=16,
        num_splits=splits, out_dtype=torch.float32,
    )  # fmt: skip
    want = (data.float() * block_factors(scale, 0, 301))[picks]
    torch.testing.assert_close(out, want, rtol=5e-3, atol=0)


@each_format
def test_a_long_tail_of_faint_keys(format):
    """Each has a weight of e^-18, which neither float16 nor e4m3 holds. The sum has two levels."""
    keys = 2**14 + 300
    q, k = (torch.zeros(1, 1, rows, 64, device="cuda") for rows in (3, keys))
    v = torch.ones_like(k)
    for query, place in enumerate([0, 9001, keys - 1]):
        q[:, :, query, query], k[:, :, place, query], v[:, :, place] = 1, 18, 0
    out = result_in(format, q, k, v, scale=1.0, num_splits=1)
    tail = (keys - 3) * math.exp(-18)
    torch.testing.assert_close(out, torch.full_like(out, tail / (tail + 1)), rtol=0.05, atol=0)


def test_scores_that_drift_over_very_many_keys():
    """Both levels of the sum must follow each row's max, which rises or falls."""
    keys = 2**15 + 300
    q, k, v = draw((1, 1, 8, 64), (1, 1, keys, 64), (1, 1, keys, 64))
    k[..., 0] = torch.linspace(-1, 1, keys, device="cuda")
    q[..., 0] = torch.linspace(-100, 100, 8, device="cuda")
    check_in("float16", q, k, v, num_splits=1)


@each_format
@pytest.mark.parametrize("leap", [9, 100, 2**14, 2**26])
def test_tied_peaks(format, leap):
    """Neighbouring rows score +leap, -leap or 0 at two keys, and 0 at all others."""
    k, v = draw((1, 1, 400, 64), (1, 1, 400, 64))
    q = k.new_zeros(1, 1, 15, 64)
    q[..., 0], k[..., 0] = k.new_tensor([1, -1, 0] * 5), 0
    k[:, :, [100, 200], 0] = 1
    check_in(format, q, k, v, scale=leap, num_splits=1)


@pytest.mark.parametrize("splits", [1, 3])
def test_a_mean_of_the_largest_float16_values(splits):
    q, k = (normal("cuda", 1, 1, 300, 64, seed=seed) for seed in range(2))
    v = torch.full_like(k, 65504)
    v[..., 1::2] *= -1
    out, _ = attend(SM100, 6 * q, k, v, num_splits=splits)
    torch.testing.assert_close(out.double(), v.double(), rtol=1e-3, atol=0)


def test_head_scales_of_any_sign():
    data = [x.to(E4M3) for x in draw((1, 4, 70, 64), (1, 1, 200, 64), (1, 1, 200, 64))]
    scales = [torch.tensor(each, device="cuda") for each in ([1.5, -0.5, 0, 1], [-1.0], [-3.0])]
    inputs = [rapt.Quantized(x, scale, "fp8") for x, scale in zip(data, scales, strict=True)]
    values = [x.float() * scale[:, None, None] for x, scale in zip(data, scales, strict=True)]
    check_quantized(SM100, inputs, values, precision=E4M3, causal=True)


@each_format
@pytest.mark.parametrize(("spoilt", "row"), [("q", 150), ("k", 150), ("k", 152)])
def test_a_nan_reaches_only_the_rows_that_see_it(format, spoilt, row):
    """Key 150's exponential is the polynomial, and key 152's is not."""
    inputs = dict(zip("qkv", draw(*[(1, 1, 200, 64)] * 3), strict=True))
    inputs[spoilt][0, 0, row, 1] = math.nan
    out = result_in(format, *inputs.values(), causal=True)[0, 0]
    rows = out.isnan().any(-1).nonzero()[:, 0].tolist()
    assert rows == ([row] if spoilt == "q" else list(range(row, 200)))


@pytest.mark.parametrize("format", ["bfloat16", "mxfp8"])
def test_batch_invariant_results_ignore_the_rest_of_the_batch(format):
    q, k, v = draw((3, 1, 70, 64), (3, 1, 2100, 64), (3, 1, 2100, 64))
    lens = integers([2049, 2100, 1], "cuda")
    whole = result_in(format, q, k, v, kv_lens=lens, batch_invariant=True)
    alone = result_in(format, q[:1], k[:1], v[:1], kv_lens=lens[:1], batch_invariant=True)
    assert same_bits(whole[:1], alone)


@pytest.mark.parametrize("splits", [1, 2])
def test_a_bad_page_poisons_its_sequence_alone(splits):
    q, k, v = (normal("cuda", n, 1, 16, 64, seed=seed) for seed, n in enumerate((2, 4, 4)))
    options = {"kv_lens": integers([32, 17], "cuda"), "num_splits": splits}
    right, _ = check(SM100, q, k, v, page_table=integers([[0, 3], [1, 2]], "cuda"), **options)
    out, lse = attend(SM100, q, k, v, page_table=integers([[0, 3], [1, 99]], "cuda"), **options)
    assert same_bits(out[0], right[0])
    assert out[1].isnan().all()
    assert lse[1].isnan().all()


@pytest.mark.parametrize("forms", [(None, "head", "head"), ("dims", "dims", "dims")], ids=str)
def test_repacking_brings_it_other_8_bit_inputs(forms):
    case = Case([150, 20], [200, 131], torch.bfloat16, kv_heads=2, page_size=3, forms=forms)
    with reported_in_one_line(case):
        check_case(kernel_named(REPACK + SM100.name), case, "cuda")


def test_it_runs_only_when_forced_and_says_what_it_lacks():
    x = normal("cuda", 1, 2, 100, 64, dtype=torch.bfloat16)
    wide, mx = x.repeat(1, 1, 1, 3), rapt.quantize(x, "mxfp8")
    paged = {"page_table": integers([[0]], "cuda"), "kv_lens": integers([9], "cuda")}
    assert rapt.explain(x, x, x).kernel != SM100.name
    for inputs, options, words in [
        ((x, mx, mx), {}, "an 8-bit q over 8-bit keys"),
        ((mx, mx, mx), {}, "blocked along tokens"),
        ((wide, wide, wide), {}, "128 for v"),
        ((x, x, x), paged, "pages of a multiple of 8"),
        ((x, x, x), {"softcap": 30.0}, "does not serve softcap"),
    ]:
        with pytest.raises(NotImplementedError, match=words):
            rapt.attention(*inputs, kernel=SM100.name, **options)
