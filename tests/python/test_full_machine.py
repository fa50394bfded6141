"""Every compiled variant of the tensor-core kernels, with more work than a GPU has blocks."""

import pytest
import torch
from harness.cases import BUCKET_DIMS, Case
from harness.checks import check, reported_in_one_line
from harness.inputs import build
from harness.kernels import HALVES, on_kernels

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
