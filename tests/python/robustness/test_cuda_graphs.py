"""A captured call stays right when lengths and pages change between replays."""

import itertools
from functools import partial

import pytest
import torch
from harness.checks import assert_right, attend
from harness.front_ends import FRONT_ENDS
from harness.graphs import capture, capture_any
from harness.inputs import integers
from harness.kernels import on_kernels
from harness.memory import poison, same_bits
from harness.simple import EMPTY, assert_rows, normal, ramp

import rapt

STEPS = [
    ([1, 1, 1, 1], [1, 1, 1, 1]),
    ([300, 0, 1, 17], [300, 50, 4096, 2100]),
    ([1, 0, 0, 0], [4095, 0, 0, 0]),
    ([0, 0, 0, 0], [0, 7, 0, 0]),
    ([2, 128, 1, 189], [0, 3500, 16, 189]),
]


def paged_batch(page_size):
    pages = 4 * 4096 // page_size
    return {
        "q": normal("cuda", 320, 8, 128),
        "k": normal("cuda", pages, page_size, 2, 128, seed=1),
        "v": normal("cuda", pages, page_size, 2, 128, seed=2),
        "layout": "thd",
        "causal": True,
        "cu_seqlens_q": integers([0, 1, 2, 3, 4], "cuda"),
        "kv_lens": integers([1] * 4, "cuda"),
        "page_table": torch.zeros(4, pages // 4, dtype=torch.int32, device="cuda"),
    }


def advance(batch, step):
    q_lens, kv_lens = STEPS[step]
    batch["cu_seqlens_q"].copy_(integers([0, *itertools.accumulate(q_lens)], "cuda"))
    batch["kv_lens"].copy_(integers(kv_lens, "cuda"))
    pages = torch.randperm(len(batch["k"]), generator=torch.Generator().manual_seed(step))
    batch["page_table"].copy_(pages.view(4, -1))


def assert_no_stale_schedule(capture_call):
    lens = integers([1, 1, 1, 1], "cuda")
    replay = capture_call(*ramp("cuda", 1, 2048, batch=4), kv_lens=lens)
    assert_rows(replay(), [1, 1, 1, 1])
    lens.copy_(integers([2047, 0, 129, 1], "cuda"))
    assert_rows(replay(), [1024, EMPTY, 65, 1])


@on_kernels("cuda")
def test_no_stale_schedule(kernel):
    assert_no_stale_schedule(partial(capture, kernel))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["c_abi", "flash_attn2", "flash_attn3", "onnx_attention"])
def test_no_stale_schedule_in_a_front_end(name):
    function = FRONT_ENDS[name]
    assert_no_stale_schedule(lambda *x, **lens: capture_any(partial(function, *x, **lens)))


@on_kernels("cuda")
@pytest.mark.parametrize(("page_size", "num_splits"), [(16, None), (256, None), (1, 4)])
def test_replay_with_other_lengths_and_pages(kernel, page_size, num_splits):
    batch = paged_batch(page_size)
    replay = capture(kernel, **batch, num_splits=num_splits)
    for step in range(len(STEPS)):
        advance(batch, step)
        out, lse = replay()
        unowned = slice(int(batch["cu_seqlens_q"][-1]), None)
        assert not out[unowned].any() and lse[:, unowned].isneginf().all()
        poison(out[unowned]), poison(lse[:, unowned])  # as assert_right expects them
        assert_right(out, lse, **batch)


@on_kernels("cuda", batch_invariant=True)
def test_replay_gives_the_bits_of_each_sequence_alone(kernel):
    batch = paged_batch(16) | {"batch_invariant": True, "out_dtype": torch.float32}
    replay = capture(kernel, **batch)
    for step in (1, 4):
        advance(batch, step)
        out, _ = replay()
        sums = batch["cu_seqlens_q"].tolist()
        for index, (first, end) in enumerate(itertools.pairwise(sums)):
            alone = batch | {
                "q": batch["q"][first:end],
                "cu_seqlens_q": integers([0, end - first], "cuda"),
                "kv_lens": batch["kv_lens"][index : index + 1],
                "page_table": batch["page_table"][index : index + 1],
            }
            assert same_bits(attend(kernel, **alone)[0], out[first:end]), (step, index)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "softcap"), [(4, 0.0), (4, 30.0), (1, 30.0)])
def test_decode_sees_lengths_that_the_kernel_before_it_is_still_writing(batch, softcap):
    """Decode starts up beside that kernel, and first reads the old lengths."""
    q, k, v = ramp("cuda", 1, 1023, batch=batch)
    written = torch.zeros(1, 1, 1, 64, device="cuda")
    lens = written.view(torch.int32).flatten()[:batch]
    zeros = torch.zeros(1, 1, 1 << 14, 64, device="cuda")
    length_bits = torch.full_like(zeros, 1023, dtype=torch.int32).view(torch.float32)
    for _ in range(5):
        written.zero_()
        # One slow block writes a subnormal number, whose bits are the length.
        rapt.attention(zeros[:, :, :1], zeros, length_bits, num_splits=1, out=written)
        options = {"kv_lens": lens, "softcap": softcap, "kernel": "sm80_decode", "return_lse": True}
        assert_rows(rapt.attention(q, k, v, **options), [512] * batch)
