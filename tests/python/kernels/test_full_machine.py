"""Every compiled variant of the tensor-core kernels, with more work than a GPU has blocks."""

import pytest
import torch
from harness.cases import BUCKET_DIMS, Case
from harness.checks import assert_right, attend, check, reported_in_one_line
from harness.inputs import build, integers
from harness.kernels import HALVES, on_kernels
from harness.simple import normal

import rapt

GENERAL_SCORES = {"mask": "bool", "mask_axes": "qk", "mask_pattern": "tiles", "softcap": 30.0}
STORAGE = {
    "dense": {"layout": "bshd", "q_form": "full", "kv_form": "full"},
    "packed": {"layout": "thd", "q_form": "cu", "kv_form": "cu"},
    "small_pages": {"layout": "thd", "q_form": "cu", "page_size": 16},
    "large_pages": {"layout": "bhsd", "page_size": 256},
}


@on_kernels("cuda", tensor_cores=True)
@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("dims", sorted(set(BUCKET_DIMS)), ids=lambda dims: "{}x{}".format(*dims))
def test_each_variant(kernel, dims, storage):
    if max(dims) > kernel.most_dim:
        pytest.skip(f"{kernel.name} has no such variant")
    if kernel.decodes:
        q_lens, kv_lens = [1, 3, 1, 1] * 3, [4100, 700, 33, 2049] * 3
    else:
        q_lens, kv_lens = [1100, 1, 333], [1300, 2100, 333]
    if storage == "dense":
        q_lens, kv_lens = q_lens[:1] * len(q_lens), kv_lens[:1] * len(q_lens)
    for dtype in HALVES:
        for scores in ({"trend": 60 * (dtype == torch.float16)}, GENERAL_SCORES):
            case = Case(
                q_lens, kv_lens, dtype, 8, 4, *dims, causal=True, **STORAGE[storage], **scores
            )
            with reported_in_one_line(case):
                check(kernel, **build(case, "cuda"))


@on_kernels("cuda", tensor_cores=True)
@pytest.mark.parametrize("dims", [(192, 128), (128, 128), (72, 72)], ids=str)
def test_no_load_overtakes_a_read_that_waits_behind_stores(kernel, dims):
    """Short work tiles with a float32 output keep the memory pipe full as the next Q is read."""
    if max(dims) > kernel.most_dim or kernel.decodes:
        pytest.skip(f"{kernel.name} has no such variant")
    q, k = normal("cuda", 3, 1100, 32, dims[0]), normal("cuda", 3, 256, 8, dims[0], seed=1)
    v = normal("cuda", 3, 256, 8, dims[1], seed=2)
    options = {"layout": "bshd", "out_dtype": torch.float32}
    _, lse = check(kernel, q, k, v, **options)
    changed = sum(
        rapt.attention(q, k, v, kernel=kernel.name, return_lse=True, **options)[1] != lse
        for _ in range(300)
    )
    assert changed.sum() == 0


@on_kernels("cuda")
@pytest.mark.parametrize("waves", [0.55, 1.05, 2.1, 4.1])
def test_a_last_wave_that_is_nearly_empty(kernel, waves):
    heads = round(waves * torch.cuda.get_device_properties(0).multi_processor_count / 3)
    q = normal("cuda", 3, heads, 128, 128)
    k, v = (normal("cuda", 3, 1, 5000, 128, seed=seed).expand(-1, heads, -1, -1) for seed in (1, 2))
    out, lse = attend(kernel, q, k, v, causal=True)
    assert out.isfinite().all()
    for some in (slice(0, 2), slice(-8, None)):
        assert_right(*(x[:, some] for x in (out, lse, q, k, v)), causal=True)
    if kernel.name == "sm90_prefill" and waves > 1:
        workspace_bytes = rapt.explain(q, k, v, causal=True, kernel=kernel.name).workspace_bytes
        assert 2**20 < workspace_bytes < 4 * q.nbytes, "some heads are split, but not all"


@on_kernels("cuda", tensor_cores=True)
@pytest.mark.parametrize("group", [1, 4, 11, 40])
@pytest.mark.parametrize(("batch", "kv_heads"), [(1, 1), (1, 8), (2, 6), (7, 8), (12, 8), (100, 1)])
def test_a_decode_of_short_even_and_ragged_lengths(kernel, group, batch, kv_heads):
    q = normal("cuda", batch, group * kv_heads, 1, 128)
    k, v = (normal("cuda", batch, kv_heads, 2200, 128, seed=seed) for seed in (1, 2))
    for longest, step in ((200, 23), (700, 1), (2200, 2), (2200, 500)):
        lens = integers([max(longest - step * n, 0) for n in range(batch)], "cuda")
        check(kernel, q, k, v, kv_lens=lens)


@on_kernels("cuda", tensor_cores=True)
@pytest.mark.parametrize("keys", [64, 130, 192, 320])
@pytest.mark.parametrize("batch", [132, 256, 264])
def test_a_decode_with_a_sequence_for_each_block(kernel, batch, keys):
    k, v = (normal("cuda", batch, 1, keys, 128, seed=seed) for seed in (1, 2))
    check(kernel, normal("cuda", batch, 8, 1, 128), k, v)
