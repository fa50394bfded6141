"""Head sizes above 256, and a v that lies inside k, at the sizes that models use."""

import pytest
import torch
from harness.cases import Case
from harness.checks import check, reported_in_one_line
from harness.inputs import build
from harness.kernels import HALVES, kernel_named, kernel_params, on_kernels
from harness.simple import normal

import rapt

on_latent = pytest.mark.parametrize("kernel", kernel_params([kernel_named("sm90_latent")]))
SCORES = ({}, {"mask": "bool", "mask_axes": "qk", "mask_pattern": "tiles", "softcap": 30.0})
STORAGE = {
    "dense": {"layout": "bshd"},
    "packed": {"layout": "thd", "q_form": "cu", "kv_form": "cu"},
    "pages_of_64": {"layout": "bshd", "page_size": 64},
    "pages_of_16": {"layout": "thd", "q_form": "cu", "page_size": 16},
    "pages_of_1": {"layout": "bshd", "page_size": 1},
}


def check_case(kernel, case):
    with reported_in_one_line(case):
        arguments = build(case, kernel.device)
        assert rapt.explain(**arguments).kernel == kernel.name
        check(kernel, **arguments)


@on_latent
@pytest.mark.parametrize("storage", STORAGE)
@pytest.mark.parametrize("heads", [16, 40, 128])
@pytest.mark.parametrize("queries", [1, 2])
def test_a_latent_decode(kernel, storage, heads, queries):
    kv_lens = [2100, 1, 64, 0, 700, 129] * 4
    case = Case(
        [queries] * len(kv_lens), kv_lens, torch.bfloat16, 1, heads, 576, 512,
        v_inside_k=True, causal=True, **STORAGE[storage],
    )  # fmt: skip
    check_case(kernel, case)


@on_latent
@pytest.mark.parametrize(
    "dims", [(320, 256), (384, 384), (512, 512), (576, 512), (576, 576)], ids=str
)
@pytest.mark.parametrize("v_inside_k", [False, True])
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_each_variant_with_more_work_than_ctas(kernel, dims, v_inside_k, dtype):
    for scores in SCORES:
        case = Case(
            [900, 1, 333], [1100, 2100, 333], dtype, 2, 8, *dims,
            v_inside_k=v_inside_k, causal=True, **STORAGE["packed"], **scores,
        )  # fmt: skip
        check_case(kernel, case)


@on_latent
def test_a_long_unsplit_float16_row(kernel):
    q = normal("cuda", 1, 128, 1, 576)
    k = normal("cuda", 1, 1, 70000, 576, seed=1) + 1
    check(kernel, q, k, k[..., :512], num_splits=1)


@on_kernels(dims=(576, 512))
@pytest.mark.parametrize("columns", [slice(0, 512), slice(64, 576)], ids=["first", "last"])
def test_any_view_of_k_can_be_v(kernel, columns):
    q = normal(kernel.device, 2, 16, 1, 576)
    k = normal(kernel.device, 2, 1, 300, 576, seed=1)
    check(kernel, q, k, k[..., columns])
