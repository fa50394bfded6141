"""The cuDNN kernel: its results, its refusals, its place in the table and its plans."""

import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness.cases import Case
from harness.checks import BOUNDS, attend, check, reported_in_one_line
from harness.cudnn import building, needs_cudnn
from harness.graphs import capture
from harness.inputs import build, integers
from harness.kernels import CUDNN, kernel_named
from harness.memory import Guarded, same_bits
from harness.simple import EMPTY, assert_rows, normal, ramp

import rapt

pytestmark = pytest.mark.gpu

# Each shape costs a plan, so tests share shapes where they can.
HEADS = {"kv_heads": 2, "group": 4, "dim": 128, "v_dim": 128}
DECODE = HEADS | {
    "q_lens": [1] * 5,
    "q_form": "full",
    "kv_lens": [1000, 0, 1, 33, 512],
    "kv_spare": 100,
}
UNIFORM = {"q_lens": [333] * 2, "kv_lens": [333] * 2, "q_form": "full", "kv_form": "full"}
PREFILL = HEADS | UNIFORM
RAGGED = {"q_lens": [150, 0, 40, 150, 7], "kv_lens": [450, 9, 0, 31, 130], "kv_spare": 50}
TOKEN_MAJOR = {"layout": "bshd", "dtype": torch.bfloat16}


@pytest.fixture(autouse=True)
def default_settings(monkeypatch):
    for name in ("RAPT_CUDNN", "RAPT_CUDNN_PLANS"):
        monkeypatch.delenv(name, raising=False)


def is_usable(version):
    return version >= 90300 and version not in (91000, 91001)


@pytest.fixture
def cudnn():
    needs_cudnn()
    return CUDNN


def arguments(fields):
    return build(Case(**fields), "cuda")


def with_finite_tails(call):
    """A result is then cuDNN's own, and not one that is left over for another kernel."""
    return call | {name: call[name].clone().nan_to_num_(3.0) for name in "kv"}


def test_canary(monkeypatch):
    """PyTorch, not rapt, says whether cuDNN is usable, so no fault of rapt's can skip this."""
    monkeypatch.setenv("RAPT_CUDNN", "prefer")
    call = arguments(PREFILL)
    plan = rapt.explain(**call)
    assert (plan.kernel == "cudnn") == is_usable(torch.backends.cudnn.version() or 0), str(plan)
    assert ("cudnn" in rapt.kernels()) == (plan.kernel == "cudnn")
    check(None, **call)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("storage", [{}, TOKEN_MAJOR], ids=["bhsd-f16", "bshd-bf16"])
def test_decode_agrees_with_float64_and_our_own(cudnn, storage, causal):
    call = with_finite_tails(arguments(DECODE | storage | {"causal": causal}))
    ours = check(kernel_named("sm80_decode"), **call)[0].double()
    for dtype in (torch.int32, torch.int64):
        out, _ = check(cudnn, **call | {"kv_lens": call["kv_lens"].to(dtype)})
        assert (out - ours).norm() <= 2 * BOUNDS[out.dtype] * ours.norm()


SHAPES = {
    "decode": DECODE,
    "decode-256": DECODE | TOKEN_MAJOR | {"kv_heads": 1, "group": 6, "dim": 256, "v_dim": 256},
    "decode-whole": UNIFORM | {"q_lens": [1, 1], "kv_heads": 4, "dim": 72, "v_dim": 72},
    "few-queries": DECODE | {"q_lens": [3] * 5, "causal": True},
    "prefill": PREFILL | {"trend": 60},
    "causal": PREFILL | TOKEN_MAJOR | {"causal": True},
    "cross-192": PREFILL | {"q_lens": [200] * 2, "dim": 192, "scale": 0.05},
    "window": PREFILL | {"q_lens": [70] * 2, "causal": True, "window": (100, -1)},
    "ragged": HEADS | RAGGED | {"causal": True},
    "top-left": HEADS | RAGGED | {"causal": True, "q_offset": 0},
    "strided": PREFILL
    | {
        "q_style": "wide_rows",
        "k_style": "permuted",
        "v_style": "wide_rows",
        "out_style": "wide_rows",
    },
}


@pytest.mark.parametrize("shape", SHAPES)
def test_results_whatever_the_tails_hold(cudnn, shape):
    case = Case(**SHAPES[shape])
    call = build(case, "cuda")
    with reported_in_one_line(f"finite tails, {case}"):
        clean = call if case.kv_form == "full" else with_finite_tails(call)
        out, _ = check(cudnn, **clean, out_style=case.out_style)
    with reported_in_one_line(f"NaN tails, {case}"):
        repaired, _ = check(cudnn, **call, out_style=case.out_style)
    if case.kv_form == "full":
        assert same_bits(out, repaired)


def test_a_real_nan_reaches_only_the_rows_that_see_it(cudnn):
    call = arguments(SHAPES["causal"])
    call["q"][0, 5, 0, 0] = call["k"][1, 300, 1, 0] = torch.nan
    expected = torch.zeros_like(call["q"], dtype=torch.bool)
    expected[0, 5, 0] = expected[1, 300:, 4:] = True
    assert torch.equal(attend(cudnn, **call)[0].isnan(), expected)


def test_a_bad_length_makes_its_sequence_nan(cudnn):
    lens = integers([-1, 2049, 2**32 + 1, 5], "cuda", torch.int64)
    out, lse = attend(cudnn, *ramp("cuda", 1, 2048, batch=4), kv_lens=lens)
    assert out[:3].isnan().all() and lse[:3].isnan().all()
    assert_rows((out[3:], lse[3:]), [3])


def test_a_new_length_builds_no_plan(cudnn):
    q, k, v = ramp("cuda", 1, 301)
    with building(1):
        for length in range(1, 302, 20):
            lens = integers([length], "cuda")
            result = attend(cudnn, q, k, v, kv_lens=lens, causal=length % 3 == 0)
            assert_rows(result, [(length + 1) / 2])
        rapt.attention(q, k, v, kv_lens=lens, kernel="cudnn")


def test_plans_are_bounded_and_a_graph_outlives_its_plan(cudnn, monkeypatch):
    monkeypatch.setenv("RAPT_CUDNN_PLANS", "2")
    lens = integers([1, 1], "cuda")
    caches = [ramp("cuda", 1, capacity, batch=2) for capacity in (302, 303, 304)]
    with building(3):
        replay = capture(cudnn, *caches[0], kv_lens=lens)
        for cache in [*caches[1:], *caches[1:]]:
            assert_rows(attend(cudnn, *cache, kv_lens=lens), [1, 1])
    lens.copy_(integers([0, 301], "cuda"))
    assert_rows(replay(), [EMPTY, 151])
    with building(1):
        assert_rows(attend(cudnn, *caches[0], kv_lens=lens), [EMPTY, 151])


def test_a_plan_can_be_built_during_a_capture(cudnn):
    q, k, v = ramp("cuda", 1, 305)
    lens = integers([1], "cuda")
    graph = torch.cuda.CUDAGraph()
    with building(1), torch.cuda.graph(graph):
        result = rapt.attention(q, k, v, kv_lens=lens, kernel="cudnn", return_lse=True)
    lens.fill_(129)
    graph.replay()
    assert_rows(result, [65])


def test_threads_on_their_own_streams_share_one_plan(cudnn):
    q, k, v = (normal("cuda", 2, 4, rows, 64, seed=seed) for seed, rows in enumerate([1, 906, 906]))
    lengths = [integers([900 - 100 * thread, 1 + thread], "cuda") for thread in range(4)]
    torch.cuda.synchronize()

    def run(lens):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [rapt.attention(q, k, v, kv_lens=lens, kernel="cudnn") for _ in range(50)]

    with building(1), ThreadPoolExecutor(len(lengths)) as pool:
        results = list(pool.map(run, lengths))
    torch.cuda.synchronize()
    for lens, outs in zip(lengths, results, strict=True):
        serial, _ = check(cudnn, q, k, v, kv_lens=lens)
        assert all(same_bits(out, serial) for out in outs)


DECLINED = [
    ({"dtype": torch.float32}, "float32"),
    ({"dim": 46}, "multiples of 8"),
    ({"k_style": "shifted"}, "q, k and v that start on 16 bytes"),
    ({"out_style": "shifted"}, "out that start on 16 bytes"),
    ({"page_size": 24}, "a power of 2"),
    ({"scale": -0.1}, "a scale outside"),
    ({"mask": "bool"}, "mask"),
    ({"softcap": 30.0}, "softcap"),
    ({"alibi": "head"}, "alibi_slopes"),
    ({"num_splits": 2}, "num_splits"),
    ({"batch_invariant": True}, "batch_invariant"),
    ({"kv_lens": [1] * 5, "kv_spare": 0}, "two keys"),
    ({"out_dtype": torch.float32}, "type of q"),
]


def assert_falls_through(call, reason, out_style="compact"):
    shape = (*call["q"].shape[:-1], call["v"].shape[-1])
    out = Guarded(shape, call.get("out_dtype") or call["q"].dtype, "cuda", out_style).tensor
    with building(0):
        plan = rapt.explain(**call, out=out)
        assert plan.kernel != "cudnn"
        assert reason in plan.declined["cudnn"], str(plan)
        check(None, **call, out_style=out_style)
        with pytest.raises(NotImplementedError, match=f"cudnn .*{re.escape(reason)}"):
            rapt.attention(**call, out=out, kernel="cudnn")


@pytest.mark.parametrize(("options", "reason"), DECLINED, ids=[reason for _, reason in DECLINED])
def test_what_it_declines_falls_through(cudnn, monkeypatch, options, reason):
    monkeypatch.setenv("RAPT_CUDNN", "prefer")
    assert_falls_through(arguments(DECODE | options), reason, options.get("out_style", "compact"))


def test_a_broadcast_cache_falls_through(cudnn, monkeypatch):
    monkeypatch.setenv("RAPT_CUDNN", "prefer")
    call = arguments(DECODE)
    assert_falls_through(call | {"k": call["k"][:1].expand_as(call["k"])}, "no broadcast")


def test_the_environment_prefers_or_forbids_it(cudnn, monkeypatch):
    call = arguments(PREFILL)
    with building(0):
        assert rapt.explain(**call).kernel.endswith(("_prefill", "_short"))
    monkeypatch.setenv("RAPT_CUDNN", "prefer")
    assert same_bits(attend(None, **call)[0], attend(cudnn, **call)[0])
    monkeypatch.setenv("RAPT_CUDNN", "forbid")
    with pytest.raises(NotImplementedError, match="forbid"):
        rapt.attention(**call, kernel="cudnn")
    monkeypatch.setenv("RAPT_CUDNN", "yes")
    with pytest.raises(ValueError, match='RAPT_CUDNN is "yes"'):
        rapt.attention(**call)


def test_a_bad_plan_limit_is_an_error(cudnn, monkeypatch):
    monkeypatch.setenv("RAPT_CUDNN_PLANS", "0")
    with pytest.raises(ValueError, match='RAPT_CUDNN_PLANS is "0"'):
        rapt.attention(*ramp("cuda", 1, 307), kernel="cudnn")


def test_a_missing_library_is_not_listed(cudnn, tmp_path):
    """Without PyTorch, whose copy would be found in the process."""
    program = "import rapt; print(*rapt.kernels())"
    settings = os.environ | {"RAPT_CUDNN_LIBRARY": str(tmp_path / "libcudnn.so.9")}
    names = subprocess.check_output([sys.executable, "-c", program], env=settings, text=True)
    assert names.split() == [name for name in rapt.kernels() if name != "cudnn"]
