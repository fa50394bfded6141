"""The Hopper prefill's idle consumers, small launches and overlapping work tiles."""

import random

import pytest
import torch
from harness.cases import BUCKET_DIMS, Case
from harness.checks import check, reported_in_one_line
from harness.inputs import build
from harness.kernels import HALVES, kernel_named, marks_of
from harness.randomised import check_case

HOPPER = kernel_named("sm90_prefill")
pytestmark = marks_of(HOPPER)

EACH_HEAD_SIZE = pytest.mark.parametrize("dims", sorted(set(BUCKET_DIMS)), ids=str)
PACKED = {"layout": "thd", "q_form": "cu"}
MASK = {"mask_axes": "qk", "mask_pattern": "tiles"}


def tiles_of_every_height(rng):
    """Some see no keys, which ends a run of overlapping work tiles."""
    q_lens = [rng.choice([1, 31, 32, 33, 64, 65, 96, 97, 130]) for _ in range(48)]
    return q_lens, [rng.choice([0, 1, 128, 129, 400, 400]) for _ in q_lens]


@EACH_HEAD_SIZE
@pytest.mark.parametrize(
    "options",
    [
        PACKED | {"kv_form": "cu"},
        PACKED | {"page_size": 3},
        MASK | {"mask": "bool", "kv_spare": 16},
        MASK | {"mask": "same", "kv_spare": 16},
    ],
    ids=["packed", "small_pages", "boolean_mask", "bias"],
)
def test_a_consumer_is_idle_between_work_tiles(dims, options):
    case = Case(*tiles_of_every_height(random.Random(0)), torch.bfloat16, 8, 2, *dims, **options)
    with reported_in_one_line(case):
        check(HOPPER, **build(case, "cuda"))


@pytest.mark.parametrize("forms", [(None, "head", "head"), ("head",) * 3, ("dims",) * 3], ids=str)
def test_a_consumer_is_idle_beside_converters(forms):
    lengths = tiles_of_every_height(random.Random(1))
    case = Case(*lengths, torch.bfloat16, 8, 2, 128, 128, **PACKED, page_size=32, forms=forms)
    with reported_in_one_line(case):
        check_case(HOPPER, case, "cuda")


@EACH_HEAD_SIZE
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(250, 250), (1000, 1000), (2100, 2100), (70, 9000)])
def test_a_launch_of_about_one_wave(dims, causal, queries, keys):
    case = Case([queries], [keys], torch.float16, 4, 2, *dims, "bshd", causal=causal)
    case.q_form = case.kv_form = "full"
    with reported_in_one_line(case):
        check(HOPPER, **build(case, "cuda"))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("dim", [64, 80, 128])
@pytest.mark.parametrize(
    "hiding",
    [
        MASK | {"mask": "bool"},
        {"mask": "bool", "mask_axes": "bk", "mask_pattern": "tiles", "sinks": True},
        {"mask": "bool", "mask_axes": "hqk", "mask_pattern": "sparse", "causal": True},
        {"ranges": "chunks"},
        MASK | {"mask": "bool", "ranges": "far_apart", "num_splits": 3},
        {"list_length": 3, "index_block": (128, 128), "list_pattern": "holes"},
    ],
    ids=["tiles", "padding", "sparse", "ranges", "split", "lists"],
)
def test_work_tiles_overlap_where_keys_are_only_hidden(dtype, dim, hiding):
    lengths = [700, 129, 512], [1024, 300, 640]
    case = Case(*lengths, dtype, 8, 4, dim, dim, trend=40, **hiding)
    with reported_in_one_line(case):
        check(HOPPER, **build(case, "cuda"))
