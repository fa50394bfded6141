"""`shared_prefix`: the result is that of the ordinary call, and the call says whether it shares."""

import collections
import math

import numpy as np
import pytest
import torch
from harness.cases import Case
from harness.checks import assert_right, attend, check, reported_in_one_line
from harness.graphs import capture_any
from harness.inputs import build
from harness.kernels import on_kernels
from harness.memory import poison, same_bits
from harness.prefix_draws import FAMILY, draw_prefix_case
from harness.randomised import Trial, cpu_threads, kernels_for, reproducer

import rapt

SEEDS_PER_TEST = 50
LONG_BATCH = 40


def step(device, batch=3, prefix=96, **changes):
    """The arguments of packed decodes after a prefix."""
    fields = {
        "q_lens": [1] * batch, "kv_lens": [prefix + 1 + 7 * index % 50 for index in range(batch)],
        "layout": "thd", "q_form": "lens", "page_size": 16, "causal": True, "group": 2,
        "shared_prefix": prefix,
    }  # fmt: skip
    return build(Case(**fields | changes), device)


def long_step(device, **changes):
    """One that is long enough for sharing to pay."""
    if device == "cpu":
        return step(device, LONG_BATCH, 1024, **changes)
    return step(device, LONG_BATCH, 4096, kv_heads=8, dim=128, v_dim=128, **changes)


def a_kernel(device):
    return rapt.explain(**step(device)).kernel


@pytest.mark.parametrize("first_seed", range(0, 500, SEEDS_PER_TEST))
def test_random_crosses(device, first_seed):
    """A forced kernel shares however short the prefix is, if the call's options allow that."""
    kernels = [each for each in kernels_for(device, FAMILY) if each.name in rapt.kernels()]
    counts = collections.Counter()
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        kernel = kernels[seed % len(kernels)]
        case = draw_prefix_case(kernel, seed)
        command = reproducer(device, kernel.name, seed, "light", FAMILY)
        with reported_in_one_line(f"{case} || {command}"), cpu_threads(case.threads):
            trial = Trial(case, device, "cpu")
            if trial.suits(kernel):
                assert trial.check(kernel) == kernel
                prefix_kernel = rapt.explain(**trial.call, kernel=kernel.name).prefix_kernel
                counts[prefix_kernel == kernel.name] += 1
    assert counts.total() >= 0.9 * SEEDS_PER_TEST and counts[True] >= SEEDS_PER_TEST / 2, counts


@pytest.mark.parametrize("form", ["number", "int32"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "sinks": True,
            "softcap": 5.0,
            "dtype": torch.bfloat16,
            "page_size": 1,
            "q_spare": 9,
            "q_form": "cu",
        },
        {"layout": "bhsd", "q_form": "full", "strangers": [0, 5]},
    ],
    ids=["packed", "options", "dense"],
)
def test_a_long_prefix_is_shared_by_default(device, form, changes):
    call = long_step(device, prefix_form=form, out_dtype=torch.float32, **changes)
    assert rapt.explain(**call).prefix_kernel.endswith("_prefill")
    out, _ = check(None, **call)
    # Only its low bits can show that the prefix was taken apart from the other keys.
    unshared, _ = check(None, **call | {"shared_prefix": call["shared_prefix"] * 0})
    assert not same_bits(out, unshared)


def test_a_chunk_beside_decodes_shares(device):
    call = long_step(device, q_lens=[1] * (LONG_BATCH - 2) + [0, 30])
    assert rapt.explain(**call).prefix_kernel
    check(None, **call)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"shared_prefix": 3}, "too little"),
        ({"window": (20, 0)}, "too little"),
        ({"batch_invariant": True}, "batch_invariant"),
        ({"dtype": torch.bfloat16, "out_dtype": torch.float16}, "float16 out"),
        ({"dtype": torch.float64, "out_dtype": torch.float32}, "narrower than float64"),
        ({"alibi": "head"}, "alibi_slopes"),
        ({"mask": "bool", "mask_axes": "bk"}, "mask"),
    ],
)
def test_a_call_that_does_not_share_is_the_ordinary_one(device, changes, reason):
    call = long_step(device, **changes)
    ordinary = call | {"shared_prefix": None}
    plan, ordinary_plan = rapt.explain(**call), rapt.explain(**ordinary)
    assert plan.prefix_kernel is None and reason in plan.declined["shared_prefix"]
    assert (plan.kernel, plan.workspace_bytes) == (
        ordinary_plan.kernel,
        ordinary_plan.workspace_bytes,
    )
    assert all(map(same_bits, attend(None, **call), attend(None, **ordinary)))


def test_a_prefix_of_0_needs_no_page_table(device):
    q = torch.randn(1, 1, 4, 8, device=device)
    assert rapt.explain(q, q, q, shared_prefix=0) == rapt.explain(q, q, q)


@pytest.mark.gpu
@pytest.mark.parametrize("prefix", [0, 40])
@pytest.mark.parametrize("q_lens", [[1] * LONG_BATCH, [1] * (LONG_BATCH - 2) + [0, 30]])
def test_a_tensor_that_holds_too_little_gives_the_ordinary_bits(prefix, q_lens):
    call = long_step("cuda", prefix_form="int64", q_lens=q_lens, q_form="cu", sinks=True)
    call["shared_prefix"].fill_(prefix)
    assert rapt.explain(**call).prefix_kernel
    ordinary = attend(None, **call | {"shared_prefix": None})
    assert all(map(same_bits, attend(None, **call), ordinary))


@on_kernels()
def test_the_largest_float16_values_stay_finite(kernel):
    call = step(kernel.device, batch=40)
    call["v"] = torch.where(call["v"].isnan(), call["v"], 65504)
    assert check(kernel, **call)[0].isfinite().all()


@on_kernels()
@pytest.mark.parametrize("sink", [-math.inf, -3e38, 3e38, 200.0])
def test_sinks_of_any_size(kernel, sink):
    sinks = torch.tensor([sink, 1.0], device=kernel.device)
    call = step(kernel.device, layout="bshd", q_lens=[1, 0, 2]) | {"sinks": sinks}
    got, want = attend(kernel, **call), attend(kernel, **call | {"shared_prefix": None})
    torch.testing.assert_close(got, want, rtol=3e-3, atol=1e-3)


def test_fresh_results_get_their_rows_of_no_sequence_filled(device):
    call = step(device, q_form="cu+lens", q_spare=3, sinks=True, seed=4)
    options = {"kernel": a_kernel(device), "return_lse": True}
    assert rapt.explain(**call, **options).prefix_kernel
    out, lse = rapt.attention(**call, **options)
    unowned = torch.ones(len(out), dtype=torch.bool, device=device)
    unowned[call["cu_seqlens_q"][:-1]] = False
    assert unowned.sum() > 3
    assert (out[unowned] == 0).all() and (lse[:, unowned] == -math.inf).all()
    out[unowned] = poison(out[unowned])
    assert_right(out, lse, **call)


def test_more_sequences_than_the_plan_has_threads(device):
    lens = [index % 3 for index in range(700)]
    call = step(device, 700, 32, q_lens=lens, strangers=[1, 400, 698])
    kernel = next(each for each in kernels_for(device, FAMILY) if each.takes())
    assert rapt.explain(**call, kernel=kernel.name).prefix_kernel
    check(kernel, **call)


@pytest.mark.parametrize(
    ("value", "error", "words"),
    [
        (-1, ValueError, "shared_prefix is -1; it needs 0 or more"),
        ([-2], ValueError, "shared_prefix is -2; it needs 0 or more"),
        ([16, 16], ValueError, r"shared_prefix has shape \(2,\); it needs one element"),
        (torch.zeros(0, dtype=torch.int32), ValueError, "it needs one element"),
        (torch.tensor(16.0), TypeError, "shared_prefix has type float32"),
        (16.0, TypeError, "shared_prefix .* an integer"),
    ],
)
def test_a_bad_value_is_refused(value, error, words):
    with pytest.raises(error, match=words):
        rapt.attention(**step("cpu") | {"shared_prefix": value})


@pytest.mark.parametrize("value", [16, torch.tensor([0])])
def test_it_needs_a_page_table(value):
    q = torch.randn(1, 1, 4, 8)
    with pytest.raises(ValueError, match="page_table is missing; it is needed with shared_prefix"):
        rapt.attention(q, q, q, shared_prefix=value)


@pytest.mark.parametrize("value", [np.int64(1024), np.array(1024), [1024], 2**70])
def test_the_number_may_come_in_any_form(value):
    call = long_step("cpu") | {"shared_prefix": value}
    assert rapt.explain(**call).prefix_kernel
    check(None, **call)


@pytest.mark.parametrize("form", ["number", "int64"])
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_it_is_traced(form, tracer):
    call = long_step("cpu", prefix_form=form, out_dtype=torch.float32)
    tensors = {name: each for name, each in call.items() if torch.is_tensor(each)}

    class Attend(torch.nn.Module):
        def forward(self, given):
            return rapt.attention(**call | given)

    torch.compiler.reset()
    if tracer == "compile":
        run = torch.compile(Attend(), backend="aot_eager", fullgraph=True)
    else:
        run = torch.export.export(Attend(), (tensors,)).module()
    assert same_bits(run(tensors), rapt.attention(**call))
    assert not same_bits(run(tensors), rapt.attention(**call | {"shared_prefix": None}))


@pytest.mark.gpu
def test_a_graph_follows_the_tensor_and_the_lengths():
    call = long_step("cuda", prefix_form="int32", sinks=True)
    assert rapt.explain(**call).prefix_kernel
    replay = capture_any(lambda: rapt.attention(**call, return_lse=True))
    for prefix, first_with_queries in ((4096, 0), (0, 0), (5, 0), (3001, 7), (9999, 0), (4096, 40)):
        call["shared_prefix"].fill_(prefix)
        call["q_lens"].fill_(1)[:first_with_queries] = 0
        out, lse = replay()
        rows = len(out) - first_with_queries
        assert (out[rows:] == 0).all() and (lse[:, rows:] == -math.inf).all()
        assert_right(out[:rows], lse[:, :rows], **call | {"q": call["q"][:rows]})


@pytest.mark.gpu
def test_a_negative_tensor_poisons_every_sequence(monkeypatch):
    call = long_step("cuda", prefix_form="int64")
    call["shared_prefix"].fill_(-(2**40))
    assert all(each.isnan().all() for each in rapt.attention(**call, return_lse=True))
    monkeypatch.setenv("RAPT_CHECK", "1")
    with pytest.raises(ValueError, match="shared_prefix is -1099511627776"):
        rapt.attention(**call)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "place", "value", "spoilt"),
    [
        ("kv_lens", 0, -1, [0]),
        ("kv_lens", 3, 2**30, [3]),
        ("kv_starts", 2, -5, [2]),
        ("cu_seqlens_q", 5, 2**30, [4, 5]),
        ("page_table", (0, 7), -1, [0]),
        ("page_table", (6, 7), 2**30, [6]),
        ("page_table", (6, 256), 2**30, [6]),
        ("page_table", (slice(0, 3), 7), 2**30, [0, 1, 2]),
    ],
)
@pytest.mark.parametrize("prefix", [4096, 0])
def test_a_bad_value_spoils_what_it_would_without_sharing(name, place, value, spoilt, prefix):
    call = long_step("cuda", kv_starts=[0] * LONG_BATCH, q_form="cu", prefix_form="int32")
    call["shared_prefix"].fill_(prefix)
    rows = call["cu_seqlens_q"][:-1].clone()
    right = rapt.attention(**call)[rows]
    call[name][place] = value
    assert rapt.explain(**call).prefix_kernel
    out, lse = rapt.attention(**call, return_lse=True)
    ordinary, ordinary_lse = rapt.attention(**call | {"shared_prefix": None}, return_lse=True)
    assert torch.equal(out.isnan(), ordinary.isnan())
    assert torch.equal(lse.isnan(), ordinary_lse.isnan())
    others = [index for index in range(LONG_BATCH) if index not in spoilt]
    assert out[rows[spoilt]].isnan().any()
    torch.testing.assert_close(out[rows[others]], right[others], rtol=3e-3, atol=1e-4)
