"""The float32 kernel's direct main loop, which takes decodes and small calls of short prompts."""

import math

import pytest
import torch
from harness.cases import Case
from harness.checks import attend, check, reported_in_one_line
from harness.inputs import build
from harness.kernels import FLOAT32, kernel_params
from harness.memory import same_bits
from harness.simple import normal

pytestmark = pytest.mark.parametrize("kernel", kernel_params([FLOAT32]))
on_variants = pytest.mark.parametrize(
    ("group", "dim", "v_dim"),
    [(1, 4, 32), (4, 32, 20), (3, 64, 64), (7, 36, 64), (4, 128, 128), (8, 128, 72), (2, 256, 132)],
)
RAGGED = [1500, 0, 1, 129, 64, 333]
OPTIONS = [
    {"kv_form": "full", "window": (300, -1), "causal": True, "sinks": True},
    {"kv_spare": 200, "mask": "bool", "mask_axes": "bk", "mask_pattern": "tiles"},
    {"page_size": 3, "mask": "float32", "softcap": 2.0, "out_dtype": torch.float16},
    {"layout": "thd", "q_form": "cu", "page_size": 16, "alibi": "head", "out_style": "wide_rows"},
    {"layout": "thd", "q_form": "cu", "kv_form": "cu", "ranges": "random", "num_splits": 5},
]


@on_variants
@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
def test_each_variant(kernel, group, dim, v_dim, options):
    keys = RAGGED if options.get("kv_form") != "full" else [1500] * len(RAGGED)
    options = {"q_form": "full"} | options
    case = Case([1] * len(keys), keys, torch.float32, 3, group, dim, v_dim, **options)
    with reported_in_one_line(case):
        check(kernel, **build(case, "cuda"))


@pytest.mark.parametrize("dim", [32, 64, 100, 256])
@pytest.mark.parametrize("layout", ["bshd", "thd"])
def test_short_prompts(kernel, dim, layout):
    lens = [23, 1, 0, 16, 9] * 2
    options = {"mask": "float32", "mask_axes": "hqk"} if layout == "bshd" else {"causal": True}
    case = Case(lens, lens, torch.float32, 12, 1, dim, dim, layout=layout, **options)
    with reported_in_one_line(case):
        check(kernel, **build(case, "cuda"))


@on_variants
@pytest.mark.parametrize(("queries", "keys"), [(1, 333), (12, 21)])
def test_an_infinite_value_stays_in_its_column(kernel, group, dim, v_dim, queries, keys):
    """On the tensor cores it would spoil its row, so this also shows which main loop ran."""
    q, k, v = (
        normal("cuda", 2, *shape, dtype=torch.float32, seed=seed)
        for seed, shape in enumerate([(group, queries, dim), (1, keys, dim), (1, keys, v_dim)])
    )
    want, _ = check(kernel, q, k, v)
    v[0, :, 10, 5] = want[0, ..., 5] = math.inf
    assert same_bits(attend(kernel, q, k, v)[0], want)
