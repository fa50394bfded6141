"""Packed batches, pages, windows, sinks and splits through the cuDNN kernel."""

import pytest
import torch
from harness.cases import Case
from harness.checks import assert_right, attend, check, reported_in_one_line
from harness.cudnn import building, needs_cudnn
from harness.graphs import capture
from harness.inputs import build, integers
from harness.kernels import CUDNN, kernel_named
from harness.memory import same_bits
from harness.simple import normal

import rapt

pytestmark = pytest.mark.gpu

# Each shape of heads costs a plan, so all tests share one.
HEADS = {"kv_heads": 2, "group": 4, "dim": 128, "v_dim": 128, "dtype": torch.bfloat16}
PROMPTS = HEADS | {
    "layout": "thd", "q_form": "cu", "kv_form": "cu", "causal": True, "q_spare": 5, "kv_spare": 9,
    "q_lens": [700, 0, 1, 130, 512, 1300], "kv_lens": [700, 0, 1, 130, 512, 1300],
}  # fmt: skip
STEP = PROMPTS | {
    "kv_form": "lens", "page_size": 16,
    "q_lens": [1, 600, 1, 0, 9, 70], "kv_lens": [300, 1501, 17, 40, 90, 70],
}  # fmt: skip
CHUNK = STEP | {"q_lens": [1, 128, 40], "kv_lens": [900, 9001, 2500]}
DENSE = HEADS | {"q_lens": [150, 0, 40], "kv_lens": [450, 9, 130], "kv_spare": 50, "causal": True}
DECODE = DENSE | {"q_lens": [1] * 3, "q_form": "full"}
SHAPES = {
    "prefix-sums": PROMPTS,
    "lengths": PROMPTS | {"q_form": "lens", "kv_form": "lens"},
    "gaps": PROMPTS | {"q_form": "cu+lens", "kv_form": "cu+lens"},
    "cross": PROMPTS | {"causal": False, "kv_lens": [33, 5, 900, 0, 2000, 128]},
    "fewer-keys": PROMPTS | {"kv_lens": [100, 5, 900, 0, 511, 1]},
    "many-short": PROMPTS | {"q_lens": [20] * 90 + [600], "kv_lens": [30] * 90 + [600]},
    "window": PROMPTS | {"window": (200, -1)},
    "two-sided": PROMPTS | {"causal": False, "window": (64, 64)},
    "left-only": PROMPTS | {"causal": False, "window": (64, -1)},
    "sinks": PROMPTS | {"sinks": True},
    "offsets": PROMPTS | {"q_offset": [-3, 0, 0, -200, 0, 0]},
    "192-128": PROMPTS | {"dim": 192, "dtype": torch.float16},
    "step": STEP,
    "step-window-sinks": STEP | {"window": (127, -1), "sinks": True, "dim": 64, "v_dim": 64},
    "large-pages": STEP | {"page_size": 256},
    "shared-prefix": STEP | {"q_lens": [40, 1, 70], "kv_lens": [900] * 3, "shared_prefix": 640},
    "chunk": CHUNK,
    "chunk-sinks": CHUNK | {"sinks": True},
    "chunk-packed-keys": CHUNK | {"page_size": None, "kv_form": "cu"},
    "chunk-unmasked": CHUNK | {"page_size": None, "kv_form": "cu", "causal": False},
    "chunk-head-major": DENSE | {"q_lens": [128, 100], "kv_lens": [9001, 4000]},
    "head-major-pages": DENSE | {"page_size": 64},
    "left-padded": DENSE | {"layout": "bshd", "kv_starts": [330, 2, 7]},
    "paged-decode": DECODE | {"page_size": 16, "sinks": True},
    "window-decode": DECODE | {"window": (100, -1)},
}
OURS = kernel_named("sm80_prefill")


@pytest.fixture(autouse=True)
def cudnn():
    needs_cudnn()


def arguments(fields):
    return build(Case(**fields, spare_value=100.0), "cuda")


@pytest.mark.parametrize("shape", SHAPES)
def test_results_whatever_the_unused_memory_holds(shape):
    """With finite values there, the result must be cuDNN's own, and so have other bits."""
    case = Case(**SHAPES[shape])
    with reported_in_one_line(f"finite, {case}"):
        call = arguments(SHAPES[shape])
        assert not same_bits(check(CUDNN, **call)[0], attend(OURS, **call)[0])
    with reported_in_one_line(f"NaN, {case}"):
        check(CUDNN, **build(case, "cuda"))


@pytest.mark.parametrize("pages", [{}, {"page_size": 8}], ids=["dense", "paged"])
def test_a_decode_that_cudnn_would_split_gives_the_same_bits(pages):
    call = arguments(DECODE | pages | {"kv_lens": [5542, 5542, 3695]})
    first = check(CUDNN, **call)
    for _ in range(300):
        assert all(map(same_bits, rapt.attention(**call, kernel="cudnn", return_lse=True), first))


def test_rows_of_no_sequence_are_filled():
    for fields in (SHAPES["gaps"], STEP | {"q_form": "cu+lens"}):
        call = arguments(fields) | {"return_lse": True}
        out, lse = rapt.attention(**call, kernel="cudnn")
        our_out, our_lse = rapt.attention(**call, kernel=OURS.name)
        assert torch.equal(lse.isinf(), our_lse.isinf()) and lse.isinf().any()
        assert torch.equal((out == 0).all(-1), (our_out == 0).all(-1))


def test_a_new_batch_builds_no_plan():
    def prompts(*lens):
        return arguments(PROMPTS | {"q_lens": list(lens), "kv_lens": list(lens)})

    check(CUDNN, **prompts(300, 200))
    with building(0):
        for lens in ([5], [1000, 3], [77] * 30, [2000, 0, 900, 1500]):
            check(CUDNN, **prompts(*lens))


def test_a_new_chunk_over_a_cache_builds_no_plan():
    k, v = (normal("cuda", 1, 2, 8200, 128, seed=seed) for seed in range(2))

    def check_chunk(queries, keys):
        q = normal("cuda", 1, 8, queries, 128, seed=2)
        check(CUDNN, q, k, v, kv_lens=integers([keys], "cuda"), causal=True)

    check_chunk(128, 8000)
    with building(0):
        for queries, keys in [(70, 70), (100, 8200), (127, 3000)]:
            check_chunk(queries, keys)


def paged_step(q_lens, kv_lens):
    """In buffers of one size, whatever the lengths."""
    q = normal("cuda", 300, 8, 128, dtype=torch.bfloat16)
    k, v = (normal("cuda", 1500, 16, 2, 128, dtype=torch.bfloat16, seed=seed) for seed in (1, 2))
    table = torch.randperm(1500, generator=torch.Generator().manual_seed(0)).view(3, 500)
    sums = torch.tensor([0, *q_lens]).cumsum(0)
    return {
        "q": q, "k": k, "v": v, "page_table": table.int().cuda(), "cu_seqlens_q": sums.int().cuda(),
        "kv_lens": integers(kv_lens, "cuda"), "layout": "thd", "causal": True,
    }  # fmt: skip


def test_a_graph_follows_the_lengths():
    call = paged_step([100] * 3, [100] * 3)
    replay = capture(CUDNN, **call)
    for lens in [
        ([1, 298, 1], [8000, 7999, 1]),
        ([0, 0, 300], [5, 0, 200]),
        ([150, 10, 140], [3000] * 3),
    ]:
        new = paged_step(*lens)
        for name in ("cu_seqlens_q", "kv_lens"):
            call[name].copy_(new[name])
        assert_right(*replay(), **call)


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("page_table", (1, 3), -1),
        ("page_table", (1, 437), 1500),
        ("page_table", (0, 0), 2**31 - 1),
        ("kv_lens", 1, 8001),
        ("kv_lens", 2, -1),
        ("cu_seqlens_q", 3, 301),
        ("cu_seqlens_q", 2, -5),
    ],
)
def test_bad_values_poison_what_they_poison_elsewhere(name, place, value):
    call = paged_step([1, 199, 100], [50, 7001, 300])
    call[name][place] = value
    theirs, ours = (
        rapt.attention(**call, kernel=kernel, return_lse=True) for kernel in ("cudnn", OURS.name)
    )
    assert ours[0].isnan().any() and not ours[0].isnan().all()
    for result, expected in zip(theirs, ours, strict=True):
        torch.testing.assert_close(result, expected, rtol=0.02, atol=0.02, equal_nan=True)


def test_scores_too_large_for_an_lse_to_weigh_splits():
    call = paged_step([1, 199, 100], [50, 7001, 300])
    call["q"][..., 0] = call["k"][..., 0] = 4096
    call["q"][..., 1:] = 0
    out, _ = attend(CUDNN, **call)
    torch.testing.assert_close(out, attend(OURS, **call)[0], rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("layout", ["thd", "bshd"])
def test_a_pool_of_over_2_to_the_32_bytes(layout):
    fields = STEP if layout == "thd" else DECODE | {"page_size": 16, "layout": layout}
    call = arguments(fields)
    expected, _ = check(CUDNN, **call)
    pages, far = len(call["k"]), 2**31 // call["k"][0].numel() // 2 + 1000
    pool = call["k"].new_empty(far + pages, 2, *call["k"].shape[1:])
    pool[far:, 0], pool[far:, 1] = call["k"], call["v"]
    call |= {"k": pool[:, 0], "v": pool[:, 1], "page_table": call["page_table"] + far}
    out, _ = attend(CUDNN, **call)
    torch.testing.assert_close(out, expected, equal_nan=True)
