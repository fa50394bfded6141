"""Head sizes above 256, qv, and a v that lies inside k."""

import pytest
import torch
from harness.cases import Case
from harness.checks import assert_right, attend, check, reported_in_one_line
from harness.graphs import capture
from harness.inputs import build, integers
from harness.kernels import HALVES, KERNELS, kernel_named, kernel_params, on_kernels
from harness.quantized import values_of
from harness.simple import normal
from harness.sparse_crosses import FIRST_SEEDS, check_crosses, check_on_each_kernel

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


@pytest.mark.parametrize("first_seed", FIRST_SEEDS)
def test_random_crosses(device, first_seed):
    check_crosses("latent", device, first_seed)


@pytest.mark.parametrize("v_dim", [256, 512])
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("storage", ["dense", "pages_of_16"])
def test_a_decode_with_qv(device, v_dim, heads, storage):
    kv_lens = [2100, 1, 64, 0, 700, 129] * (4 if device == "cuda" else 1)
    case = Case(
        [2] * len(kv_lens), kv_lens, torch.bfloat16, 1, heads, 64, v_dim,
        qv=True, causal=True, **STORAGE[storage],
    )  # fmt: skip
    assert_latent_kernels_among(check_on_each_kernel(case, device), device)


def assert_latent_kernels_among(kernels, device):
    latent = {name for name in rapt.kernels() if name.endswith("_latent") and device == "cuda"}
    assert latent <= {each.name for each in kernels}


@on_kernels(dims=(64, 512), options=["qv"])
def test_qv_is_the_rest_of_a_wider_q(kernel):
    q = normal(kernel.device, 2, 16, 3, 576)
    k = normal(kernel.device, 2, 1, 300, 576, seed=1)
    v = k[..., :512]
    assert_right(*attend(kernel, q[..., 512:], k[..., 512:], v, qv=q[..., :512]), q, k, v)


def deepseek_records(device, pages, page_size):
    """Views of k and v in records of 656 bytes: 512 of FP8, 4 float32 scales and 64 bfloat16."""
    records = torch.empty(pages, page_size, 1, 656, dtype=torch.uint8, device=device)
    data = records[..., :512].view(torch.float8_e4m3fn)
    scale = records[..., 512:528].view(torch.float32)
    k = records[..., 528:].view(torch.bfloat16)
    data.copy_(100 * normal(device, *data.shape, dtype=torch.float32, seed=2).clamp(-4, 4))
    scale.copy_(0.005 + normal(device, *scale.shape, dtype=torch.float32, seed=3).abs() / 200)
    k.copy_(normal(device, *k.shape, seed=4))
    return records, k, rapt.Quantized(data, scale, "fp8", block=128)


@pytest.mark.parametrize(
    "kernel",
    kernel_params(
        each for each in KERNELS
        if each.name == "sm90_latent" or (each.eight_bits and not each.tensor_cores)
    ),
)  # fmt: skip
@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("listed", [False, True])
def test_deepseeks_records_are_read_where_they_lie(kernel, heads, listed):
    device = kernel.device
    records, k, v = deepseek_records(device, 30, 64)
    q = normal(device, 3, 2, heads, 576, dtype=torch.bfloat16)
    generator = torch.Generator().manual_seed(0)
    table = torch.randperm(30, generator=generator).view(3, 10).to(device)
    options = {"layout": "bshd", "page_table": table, "kv_lens": integers([640, 1, 333], device)}
    options |= {"qv": q[..., :512], "causal": not listed}
    if listed:
        lists = 2 * torch.rand(3, 1, 2, 320, generator=generator).argsort()[..., :200]
        options["indices"] = lists.int().to(device)
        records[:, 1::2] = 0xFF  # NaN in all three parts
    result = attend(kernel, q[..., 512:], k, v, **options)
    assert_right(*result, q[..., 512:], k, values_of(v), **options)


@on_kernels("cuda", dims=(64, 512), options=["qv"])
def test_a_graph_follows_its_lengths_and_qv(kernel):
    q, qv = normal("cuda", 3, 16, 1, 64), normal("cuda", 3, 16, 1, 512, seed=1)
    k, v = normal("cuda", 3, 1, 2000, 64, seed=2), normal("cuda", 3, 1, 2000, 512, seed=3)
    lens = integers([1, 1, 1], "cuda")
    replay = capture(kernel, q, k, v, qv=qv, kv_lens=lens)
    for step in ([2000, 0, 129], [5, 1999, 700]):
        lens.copy_(integers(step, "cuda"))
        qv.neg_()
        assert_right(*replay(), q, k, v, qv=qv, kv_lens=lens)
