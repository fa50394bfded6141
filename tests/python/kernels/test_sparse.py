"""Key lists and key ranges, with NaN in every key and value that no list names."""

import math

import pytest
import torch
from harness.cases import Case
from harness.checks import BOUNDS, assert_right, attend, check
from harness.graphs import capture
from harness.inputs import build, integers
from harness.kernels import CUDNN, SM120, kernel_named, kernel_params, on_kernels
from harness.memory import same_bits
from harness.simple import EMPTY, assert_rows, normal, packed_ramp, ramp
from harness.sparse_crosses import FIRST_SEEDS, check_crosses, check_on_each_kernel

import rapt

BF16 = torch.bfloat16
on_ranges = on_kernels(options=["key_ranges"])
on_blocks = on_kernels(options=["indices"])  # of 128 keys
on_lists = on_kernels(options=["indices", "qv"])  # these kernels take any list


@pytest.mark.parametrize("first_seed", FIRST_SEEDS)
def test_random_crosses(device, first_seed):
    check_crosses("sparse", device, first_seed)


@on_lists
def test_a_query_sees_the_keys_of_its_list(kernel):
    lists = [[0, 2, 7], [9, -1, 3], [-1, -5, 10], [2**40, 2**32 + 1, 4]]
    result = attend(kernel, *ramp(kernel.device, 4, 10), indices=lists)
    assert_rows(result, [4, 7, EMPTY, 5])


@on_lists
def test_an_entry_names_a_block_for_several_queries(kernel):
    options = {"indices": [[0, 3], [2, 4]], "index_block": (2, 3)}
    assert_rows(attend(kernel, *ramp(kernel.device, 3, 10), **options), [4, 4, 8])


@on_lists
def test_an_entry_counts_from_its_own_sequence(kernel):
    options = {"layout": "thd", "q_lens": [1, 2], "kv_lens": [3, 5]}
    operands = packed_ramp(kernel.device, options["q_lens"], options["kv_lens"])
    result = attend(kernel, *operands, indices=[[2, 3], [0, 4], [-1, 5]], **options)
    assert_rows(result, [3, 3, EMPTY])


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "width"), [(128, 1500), (256, 1920), (128, 2**40 + 1)])
def test_the_capacity_has_no_say_in_the_kernel(dim, width):
    def kernel_for(capacity):
        q, k = (normal("cuda", 1, 1, tokens, dim, dtype=BF16) for tokens in (256, capacity))
        lists = {"indices": [0], "index_block": (128, width)}
        return rapt.explain(q, k, k, kv_lens=[900], batch_invariant=True, **lists).kernel

    assert kernel_for(1000) == kernel_for(4000) == kernel_for(40000)


@on_lists
@pytest.mark.parametrize("block", [(1, 2**40), (2**40, 11)], ids=str)
def test_a_block_may_be_larger_than_the_sequence(kernel, block):
    result = attend(kernel, *ramp(kernel.device, 2, 9), indices=[1, 0, 2], index_block=block)
    assert_rows(result, [5, 5])


@on_blocks
def test_empty_lists_give_empty_rows(kernel):
    result = attend(kernel, *ramp(kernel.device, 2, 300), indices=[], index_block=(1, 128))
    assert_rows(result, [EMPTY, EMPTY])


@on_lists
@pytest.mark.parametrize("gap", [0, 300])
def test_a_key_that_is_named_twice_counts_once_or_twice(kernel, gap):
    lists = integers([1, *[-1] * gap, 1, 7], kernel.device)
    out, lse = attend(kernel, *ramp(kernel.device, 1, 10), indices=lists)
    count = round(lse.exp().item())
    assert_rows((out, lse), [{2: 5, 3: 4}[count]])


@on_ranges
def test_a_query_sees_the_keys_of_its_range(kernel):
    ranges = [[0, 3], [4, 5], [5, 5], [7, 2], [-9, 1], [8, 2**40], [2**32, 2**32 + 5], [-3, -1]]
    result = attend(kernel, *ramp(kernel.device, 8, 10), key_ranges=ranges)
    assert_rows(result, [2, 5, EMPTY, EMPTY, 1, 9.5, EMPTY, EMPTY])


@on_lists
def test_a_key_must_pass_the_list_the_range_and_the_band(kernel):
    options = {"indices": [0, 2, 4, 6, 8, 9], "key_ranges": [2, 100], "causal": True}
    assert_rows(attend(kernel, *ramp(kernel.device, 3, 10), **options), [5, 6, 6.8])


@pytest.mark.parametrize(
    "storage", [{}, {"layout": "bshd", "page_size": 64}], ids=["dense", "paged"]
)
@pytest.mark.parametrize("block", [(128, 128), (256, 128), (64, 256), (64, 64)], ids=str)
def test_a_block_sparse_prefill(device, storage, block):
    length = 2100 if device == "cuda" else 700
    case = Case(
        [length, 300], [length, 1100], BF16, 2, 2, 128, 128, causal=True, list_length=4,
        index_block=block, list_pattern="holes", **storage,
    )  # fmt: skip
    names = [each.name for each in check_on_each_kernel(case, device)]
    if device == "cuda" and "sm90_prefill" in rapt.kernels() and block == (128, 128):
        assert "sm90_prefill" in names


@pytest.mark.parametrize("ranges", ["chunks", "prefix", "far_apart"])
def test_ranges_over_many_tiles(device, ranges):
    length = 3000 if device == "cuda" else 900
    case = Case([length, 1, 500], [length, 2000, 500], BF16, 2, 4, 128, 128, ranges=ranges)
    case.layout, case.q_form, case.kv_form = "thd", "cu", "cu"
    names = [each.name for each in check_on_each_kernel(case, device)]
    assert device == "cpu" or "sm80_prefill" in names


@pytest.mark.parametrize("splits", [None, 1, 5])
def test_top_k_decode_in_small_pages(device, splits):
    case = Case(
        [2, 2, 2], [9000, 40, 2500], BF16, 1, 16, 576, 512, v_inside_k=True, layout="bshd",
        page_size=16, list_length=2048, list_axes="bq", num_splits=splits,
    )  # fmt: skip
    check_on_each_kernel(case, device)


@on_kernels("cpu", dtype=torch.float32)
def test_a_list_longer_than_a_chunk_of_keys(kernel):
    q, k = (normal("cpu", 1, 1, length, 16, dtype=torch.float32) for length in (2, 70000))
    check(kernel, q, k, k.flip(2), indices=torch.randperm(70000), num_splits=1)


@on_kernels(options=["indices"], batch_invariant=True)
@pytest.mark.parametrize("queries", [1, 150])
def test_the_batch_and_its_padding_of_lists_change_no_bit(kernel, queries):
    block = (128, 128) if kernel.name == "sm90_prefill" or queries > 1 else (1, 1)
    case = Case([queries, 400], [2500, 3000], BF16, 2, 4, 128, 128, index_block=block)
    case.list_length, case.batch_invariant = 1500 // block[1], True
    call = build(case, kernel.device)
    call["indices"] = call["indices"].expand(2, 2, -1, -1)
    alone = call | {name: call[name][:1] for name in ("q_lens", "kv_lens")}
    alone |= {name: call[name][:1, :, :2500] for name in "kv"}
    alone |= {"q": call["q"][:1, :, :queries]}
    alone |= {"indices": call["indices"][:1, :, : math.ceil(queries / block[0])]}
    expected = check(kernel, **alone)
    call["indices"] = torch.nn.functional.pad(call["indices"], (0, 3000 // block[1]), value=-1)
    for got, want in zip(attend(kernel, **call), expected, strict=True):
        assert same_bits(got[:1, :, :queries], want)


@on_kernels("cuda", options=["key_ranges"])
def test_a_graph_reads_its_lists_and_ranges_when_it_is_replayed(kernel):
    ranges = integers([[0, 3], [0, 900]], "cuda")
    options = {"key_ranges": ranges}
    if "indices" in kernel.options:
        options |= {"indices": integers([0, -1], "cuda"), "index_block": (2, 128)}
    replay = capture(kernel, *ramp("cuda", 2, 1000), **options)
    assert_rows(replay(), [2, 64.5 if "indices" in options else 450.5])
    ranges.copy_(integers([[640, 643], [5, 5]], "cuda"))
    if "indices" in options:
        options["indices"].copy_(integers([7, 5], "cuda"))
    assert_rows(replay(), [642, EMPTY])


@on_kernels("cuda", options=["indices"])
@pytest.mark.parametrize("entry", [-1, 6, 2**31 - 1])
def test_a_bad_page_gives_nan_in_the_rows_whose_lists_reach_it(kernel, entry):
    q, pool = normal("cuda", 2, 4, 1, 64), normal("cuda", 6, 1, 128, 64, seed=1)
    table = integers([[0, 1, 2], [3, 4, 5]], "cuda")
    options = {"page_table": table, "kv_lens": integers([384, 384], "cuda")}
    options |= {"indices": integers([2, 1], "cuda"), "index_block": (1, 128)}
    good, _ = check(kernel, q, pool, pool.flip(2), **options)
    table[0, 1] = entry
    out, lse = attend(kernel, q, pool, pool.flip(2), **options)
    assert out[0].isnan().all()
    assert lse[0].isnan().all()
    assert (out[1] - good[1]).norm() <= BOUNDS[out.dtype] * good[1].norm()


@pytest.mark.parametrize("kernel", kernel_params([kernel_named("sm80_decode"), CUDNN, SM120]))
@pytest.mark.parametrize("option", ["qv", "indices", "key_ranges"])
def test_other_kernels_decline(kernel, option):
    q, k, v = ramp("cuda", 1, 10)
    value = q if option == "qv" else integers([0, 1], "cuda")
    with pytest.raises(NotImplementedError, match="it does not serve"):
        rapt.attention(q, k, v, kernel=kernel.name, **{option: value})


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"indices": torch.zeros(2, 4, 3, 5).int()}, ValueError, r"Hkv, Sq, n\) = \(2, 2, 3, 5\)"),
        ({"indices": torch.zeros(1, 2, 2, 3, 5).int()}, ValueError, r"= \(2, 2, 3, 5\)"),
        ({"indices": torch.tensor(1)}, ValueError, r"indices has shape \(\); it needs"),
        ({"indices": torch.zeros(5)}, TypeError, r"float32; it needs int32 .* = \(2, 2, 3, 5\)"),
        ({"indices": [[1]] * 3, "index_block": (2, 1)}, ValueError, r"rows\), n\) = \(2, 2, 2, 1"),
        ({"indices": [1], "index_block": (0, 1)}, ValueError, "needs numbers of 1 or more"),
        ({"indices": [1], "index_block": 64}, TypeError, r"two integers, \(rows, keys\)"),
        ({"index_block": (1, 64)}, ValueError, "it needs indices"),
        (
            {"indices": torch.zeros(1).int().expand(2**28), "index_block": (1, 8)},
            ValueError,
            r"at most 2\^30 keys",
        ),
        ({"key_ranges": [[0], [1], [2]]}, ValueError, r"\(B, Sq, 2\) = \(2, 3, 2\)"),
        ({"key_ranges": [[0, 1]] * 2}, ValueError, r"\(B, Sq, 2\) = \(2, 3, 2\)"),
        ({"key_ranges": [0.0, 1.0]}, TypeError, r"int32 or int64, .* = \(2, 3, 2\)"),
        ({"qv": torch.zeros(2, 4, 3, 8).half()}, ValueError, r"qv has shape .* = \(2, 4, 3, 64\)"),
        ({"qv": torch.zeros(2, 4, 3, 64)}, TypeError, "qv has type float32; it needs float16"),
    ],
)
def test_an_error_states_what_is_needed(options, error, words):
    with pytest.raises(error, match=words):
        rapt.attention(*ramp("cpu", 3, 10, batch=2, heads=4, kv_heads=2), **options)


def test_packed_queries_have_a_list_each():
    operands = packed_ramp("cpu", [1, 2], [3, 5])
    options = {"layout": "thd", "q_lens": [1, 2], "kv_lens": [3, 5]}
    with pytest.raises(ValueError, match='for layout "thd" it needs rows of 1'):
        rapt.attention(*operands, indices=[0], index_block=(2, 1), **options)
    with pytest.raises(ValueError, match=r"\(Hkv, T, n\) = \(1, 3, 1\)"):
        rapt.attention(*operands, indices=[[0], [1]], **options)
    with pytest.raises(ValueError, match=r"\(T, 2\) = \(3, 2\)"):
        rapt.attention(*operands, key_ranges=[[[0, 1]]], **options)


def test_an_output_may_not_overlap_the_lists():
    q, k, v = ramp("cpu", 1, 10, dtype=torch.float32)
    out = torch.zeros_like(q)
    with pytest.raises(ValueError, match="out overlaps indices"):
        rapt.attention(q, k, v, indices=out.view(torch.int32), out=out)


@pytest.mark.parametrize("tracer", ["compile", "export"])
@pytest.mark.parametrize("quantized", [False, True])
def test_pytorch_traces_the_options(tracer, quantized):
    case = Case([5, 5], [40, 40], torch.float32, 2, 2, 16, 32, qv=True, list_length=3)
    case.index_block, case.ranges = (2, 4), "prefix"
    call = build(case, "cpu")
    names = ("q", "k", "v", "qv", "indices", "key_ranges")
    tensors = tuple(call[name].contiguous() for name in names)
    if quantized:
        tensors = (*tensors[:3], tensors[3].to(torch.float8_e4m3fn), *tensors[4:])
        call["qv"] = tensors[3].float() / 2

    class Model(torch.nn.Module):
        def forward(self, q, k, v, qv, indices, key_ranges):
            qv = rapt.Quantized(qv, 0.5, "fp8") if quantized else qv
            sparse = {"indices": indices, "index_block": (2, 4), "key_ranges": key_ranges}
            return rapt.attention(q, k, v, qv=qv, return_lse=True, **sparse)

    torch.compiler.reset()
    if tracer == "compile":
        traced = torch.compile(Model(), backend="aot_eager", fullgraph=True)
    else:
        traced = torch.export.export(Model(), tensors).module()
    assert_right(*traced(*tensors), **call)
