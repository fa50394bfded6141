"""A server's step, in which only the device knows which sequences decode."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from harness.cases import Case
from harness.checks import assert_right, attend, check, reported_in_one_line
from harness.draws import draw_case
from harness.graphs import capture
from harness.inputs import build, integers
from harness.kernels import MIXED_STEP, kernel_named, kernel_params
from harness.memory import poison, same_bits
from harness.randomised import Trial
from harness.simple import normal

import rapt

pytestmark = pytest.mark.gpu

HOPPER = kernel_named("sm90_prefill")
STEP_KERNELS = pytest.mark.parametrize("kernel", kernel_params([MIXED_STEP, HOPPER]))
STEP = {
    "layout": "thd",
    "q_form": "lens",
    "page_size": 16,
    "causal": True,
    "kv_heads": 2,
    "group": 4,
}


def mix_decodes_in(rng, case):
    case.q_lens = [rng.choice([queries, queries, 0, 1, 1, 2, 5]) for queries in case.q_lens]
    case.q_lens.append(rng.randint(17, 70))
    case.kv_lens.append(rng.randint(0, 700))


@pytest.mark.parametrize("first_seed", range(0, 4000, 100))
def test_generated_steps(first_seed):
    drawn_for = kernel_named("sm80_prefill")
    cases = (
        draw_case(drawn_for, seed, "light", mix_decodes_in) for seed in itertools.count(first_seed)
    )
    ragged = (case for case in cases if case.q_form != "full" and max(case.q_lens) > 16)
    for case in itertools.islice(ragged, 13):
        with reported_in_one_line(case):
            assert Trial(case, "cuda", "cpu").check(MIXED_STEP) == MIXED_STEP


@STEP_KERNELS
@pytest.mark.parametrize("batch", [2, 32, 33, 200, 280, 384, 385, 700])
@pytest.mark.parametrize("dim", [64, 128])
def test_chunks_among_decodes_and_empty_sequences(kernel, batch, dim):
    """The Hopper prefill plans the smaller batches itself, and mixes the two kinds of work."""
    rng = random.Random(batch)
    q_lens = [rng.choice([0, 1, 1, 1, 3, 40]) for _ in range(batch - 1)]
    q_lens.insert(rng.randrange(batch), 300)
    kv_lens = [queries + rng.choice([0, 30, 200, 500]) for queries in q_lens]
    kv_lens[0] = 9000
    case = Case(q_lens, kv_lens, **STEP | {"q_form": "cu"}, dim=dim, v_dim=dim, q_spare=7)
    assert Trial(case, "cuda").check(kernel) == kernel


@STEP_KERNELS
def test_one_graph_replays_decodes_chunks_and_nothing(kernel):
    batch, pages = 64, 64
    call = {
        "q": normal("cuda", batch, 8, 128),
        "k": normal("cuda", batch * pages, 16, 2, 128, seed=1),
        "v": normal("cuda", batch * pages, 16, 2, 128, seed=2),
        "layout": "thd",
        "causal": True,
        "cu_seqlens_q": integers(range(batch + 1), "cuda"),
        "kv_lens": integers([1] * batch, "cuda"),
        "page_table": integers(range(batch * pages), "cuda").flip(0).view(batch, pages),
    }
    replay = capture(kernel, **call)
    for q_lens in ([1] * 64, [50], [1] * 9 + [0, 40, 5, 4], [], [1] * 30):
        q_lens = q_lens + [0] * (batch - len(q_lens))
        call["cu_seqlens_q"].copy_(integers([0, *itertools.accumulate(q_lens)], "cuda"))
        call["kv_lens"].copy_(integers([1024 - 15 * index for index in range(batch)], "cuda"))
        out, lse = replay()
        unowned = slice(sum(q_lens), None)
        assert not out[unowned].any() and lse[:, unowned].isneginf().all()
        poison(out[unowned]), poison(lse[:, unowned])  # as assert_right expects them
        assert_right(out, lse, **call)


@STEP_KERNELS
def test_lengths_that_the_kernel_before_is_still_writing(kernel):
    """The prefill reads them without a wait of its own, if decode comes before it."""
    call = build(Case([1, 40, 1], [700, 700, 700], **STEP), "cuda")
    written = torch.zeros(1, 1, 1, 64, dtype=torch.float64, device="cuda")
    zeros = torch.zeros(1, 1, 1 << 13, 64, dtype=torch.float64, device="cuda")
    length_bits = torch.full_like(zeros, 700, dtype=torch.int64).view(torch.float64)
    want, _ = check(kernel, **call)
    call["kv_lens"] = written.view(torch.int64).flatten()[:3]
    for _ in range(5):
        written.zero_()
        # One slow CTA writes a subnormal number, whose bits are the length.
        rapt.attention(zeros[:, :, :1], zeros, length_bits, num_splits=1, out=written)
        assert same_bits(rapt.attention(**call, kernel=kernel.name), want)


@STEP_KERNELS
@pytest.mark.parametrize("index", [0, 1])
def test_a_bad_page_spoils_its_own_sequence_alone(kernel, index):
    call = build(Case([1, 100, 1], [5000, 5000, 300], **STEP), "cuda")
    want, _ = check(kernel, **call)
    own = slice(0, 1) if index == 0 else slice(1, 101)
    for page in (0, 150, 312):
        table = call["page_table"].clone()
        table[index, page] = -1
        out, _ = attend(kernel, **call | {"page_table": table})
        assert out[own].isnan().all()
        out[own] = want[own]
        assert same_bits(out, want)


def chosen(case):
    return rapt.explain(**build(case, "cuda")).kernel


def test_a_step_that_may_hold_a_chunk_is_shared_by_default():
    padded = Case([1] * 40, [100] * 40, **STEP)
    assert chosen(padded) == chosen(replace(padded, batch_invariant=True)) == "mixed_step"
    assert chosen(Case([1] * 3, [100] * 3, **STEP)) == "sm80_decode"
    mixed = Case([1] * 40 + [200], [300] * 41, **STEP)
    assert chosen(mixed) == ("sm90_prefill" if HOPPER.name in rapt.kernels() else "mixed_step")
    assert chosen(replace(mixed, page_size=3, dim=128, v_dim=128)) == chosen(mixed)
    assert chosen(replace(mixed, page_size=3)) == "mixed_step"
    assert chosen(replace(mixed, page_size=3, dim=128, v_dim=128, softcap=30.0)) == "mixed_step"
