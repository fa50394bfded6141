"""A million keys, tensors past 2^31 elements, and memory that neither balloons nor creeps."""

import itertools
import math
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness.checks import assert_right
from harness.kernels import KERNELS, SM120, marks_of, on_kernels
from harness.processes import run_python, status_bytes
from harness.quantized import precision_of, values_of
from harness.routes import FORCED, KERNEL_ROUTES, on_routes
from harness.simple import normal

import rapt

MILLION = 2**20 + 3
MEGABYTE = 2**20


def million_keys(device, dtype):
    queries, dim = (130, 128) if device == "cuda" else (3, 32)
    rows = (queries, MILLION, MILLION)
    return [normal(device, 1, 1, n, dim, dtype=dtype, seed=seed) for seed, n in enumerate(rows)]


@pytest.mark.slow
@on_routes(KERNEL_ROUTES)
@pytest.mark.parametrize("num_splits", [None, 1])
def test_a_million_keys(route, num_splits):
    route.check(*million_keys(route.device, torch.float16), causal=True, num_splits=num_splits)


@pytest.mark.slow
@on_routes(FORCED, dtype=torch.float32)
@pytest.mark.parametrize("num_splits", [None, 1])
def test_a_million_keys_in_wide_types(route, num_splits):
    for dtype in (dtype for dtype in route.kernel.dtypes if dtype.itemsize > 2):
        route.check(*million_keys(route.device, dtype), causal=True, num_splits=num_splits)


GPU_KERNELS = [each for each in KERNELS if each.device == "cuda" and each.takes()]
on_gpu_feeds = pytest.mark.parametrize(
    ("kernel", "in_mxfp8"),
    [
        pytest.param(each, narrow, id=each.name + "-mxfp8" * narrow, marks=marks_of(each))
        for narrow, kernels in ((False, GPU_KERNELS), (True, [*GPU_KERNELS, SM120]))
        for each in kernels
        if each.eight_bits or not narrow
    ],
)


@pytest.fixture
def returning_gpu_memory():
    yield
    torch.cuda.empty_cache()


def large_operand(shape, in_mxfp8, seed):
    generator = torch.Generator("cuda").manual_seed(seed)
    x = torch.randn(shape, generator=generator, device="cuda", dtype=torch.bfloat16)
    return rapt.quantize(x, "mxfp8") if in_mxfp8 else x


def values_at(operand, place):
    if isinstance(operand, rapt.Quantized):
        return values_of(rapt.Quantized(operand.data[place], operand.scale[place], "mxfp8"))
    return operand[place]


def attend_large(kernel, q, k, v, shape, **options):
    out = torch.full(shape, math.nan, dtype=torch.bfloat16, device="cuda")
    options |= {"kernel": kernel.name, "out": out, "return_lse": True}
    assert rapt.explain(q, k, v, **options).kernel == kernel.name
    return rapt.attention(q, k, v, **options)


@pytest.mark.slow
@on_gpu_feeds
@pytest.mark.usefixtures("returning_gpu_memory")
@pytest.mark.parametrize(("batch", "queries"), [(1, 530_000), (4200, 127)])
def test_queries_past_2_to_the_31_elements(kernel, in_mxfp8, batch, queries):
    shape = (batch, queries, 32, 128)
    assert math.prod(shape) > 2**31
    q = large_operand(shape, in_mxfp8, 0)
    k, v = (large_operand((batch, 40, 2, 128), in_mxfp8, seed) for seed in (1, 2))
    out, lse = attend_large(kernel, q, k, v, shape, layout="bshd")
    assert out.sum(dtype=torch.float32).isfinite(), "some rows were not written"
    # These samples end at the last row of the last sequence.
    sequences, rows = (
        slice((count - 1) % step, None, step)
        for count, step in ((batch, 700), (queries, queries // 1000 + 1))
    )
    operands = values_at(q, (sequences, rows)), values_at(k, sequences), values_at(v, sequences)
    result = out[sequences, rows], lse[sequences, :, rows]
    assert_right(*result, *operands, layout="bshd", precision=precision_of(kernel, q))


@pytest.mark.slow
@on_gpu_feeds
@pytest.mark.usefixtures("returning_gpu_memory")
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_keys_past_2_to_the_31_elements(kernel, in_mxfp8, layout):
    def shape_of(tokens):
        return (1, 32, tokens, 128) if layout == "bhsd" else (1, tokens, 32, 128)

    assert math.prod(shape_of(600_000)) > 2**31
    q, k, v = (
        large_operand(shape_of(n), in_mxfp8, seed) for seed, n in enumerate((4, 600_000, 600_000))
    )
    out, lse = attend_large(kernel, q, k, v, shape_of(4), layout=layout)
    assert out.isfinite().all()
    last_head = (*[slice(None)] * layout.index("h"), slice(31, None))
    operands = (values_at(each, last_head) for each in (q, k, v))
    precision = precision_of(kernel, q)
    assert_right(out[last_head], lse[:, 31:], *operands, layout=layout, precision=precision)


def footprint(kernel, batch, queries, keys, masks_keys=False, paged=False, **options):
    """The bytes of a call's tensors and workspace."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=kernel.device)

    q, k = empty(batch, 8, queries, 64), empty(batch, 2, keys, 64)
    if masks_keys:
        options["mask"] = empty(batch, 1, 1, keys, dtype=torch.bool)
    if paged:
        k, table = k.view(-1, 2, 16, 64), empty(batch, keys // 16, dtype=torch.int32)
        options |= {"page_table": table, "kv_lens": empty(batch, dtype=torch.int32)}
    if not kernel.takes(dtype=q.dtype, batch_invariant=options.get("batch_invariant")):
        pytest.skip(f"{kernel.name} does not take these options")
    workspace_bytes = rapt.explain(q, k, k, kernel=kernel.name, **options).workspace_bytes
    return 2 * (q.nbytes + k.nbytes) + workspace_bytes


@on_kernels("cuda")
@pytest.mark.parametrize(
    "options",
    [{}, {"masks_keys": True}, {"paged": True}, {"num_splits": 4}, {"batch_invariant": True}],
    ids=str,
)
def test_ten_times_the_size_needs_at_most_ten_times_the_memory_on_a_gpu(kernel, options):
    for usual, larger in [
        ((1, 8192, 8192), (1, 81920, 81920)),
        ((2, 1024, 1024), (20, 1024, 1024)),
        ((8, 1, 8192), (8, 1, 81920)),
        ((8, 1, 8192), (80, 1, 8192)),
    ]:
        if kernel.decodes and "batch_invariant" in options and usual[1] == 8192:
            with pytest.raises(NotImplementedError, match="too large a workspace"):
                footprint(kernel, *larger, causal=True, **options)
            continue
        total, larger_total = (
            footprint(kernel, *sizes, causal=True, **options) for sizes in (usual, larger)
        )
        # Counters and decode's parts follow the GPU's size, and some small calls have none.
        assert larger_total <= 10 * total + 10 * MEGABYTE, f"{usual}: {total}; {larger_total}"


def test_ten_times_the_size_needs_at_most_ten_times_the_memory_on_the_cpu():
    """Its kernels take no workspace, so the process's peak is measured."""
    printed = run_python("""
        from harness.processes import status_bytes
        rapt.set_num_threads(2)
        rapt.attention(*np.ones((3, 1, 1, 64, 32), np.float32))
        before = status_bytes("VmRSS")
        for tokens in (1024, 10240):
            q, k, v = np.ones((3, 1, 1, tokens, 32), np.float32)
            mask = np.ones(tokens, bool)
            for options in ({}, {"mask": mask}, {"num_splits": 4}, {"batch_invariant": True}):
                rapt.attention(q, k, v, causal=True, **options)
                rapt.attention(q[:, :, :1], k, v, **options)
            print(status_bytes("VmHWM") - before)
    """)
    token_bytes = 4 * 128 + 4 * 192  # a row of q, k, v and out, and four parts with their weights
    for tokens, growth in zip((1024, 10240), printed.split(), strict=True):
        assert int(growth) <= tokens * token_bytes + 4 * MEGABYTE  # the scores would take 400


@pytest.mark.parametrize(
    ("threads", "calls"), [(8, 4000), pytest.param(1, 100_000, marks=pytest.mark.slow)]
)
def test_memory_stays_flat_over_changing_shapes(device, threads, calls):
    q, k = normal(device, 4, 2, 50, 16), normal(device, 4, 1, 600, 16)
    shapes = list(itertools.product(range(1, 601), range(1, 5), range(1, 51)))
    random.Random(0).shuffle(shapes)
    lens = torch.ones(4, dtype=torch.int32, device=device)

    def attend(some):
        for keys, batch, queries in some:
            cache, options = k[:batch, :, :keys], {"kv_lens": lens[:batch]} if keys % 2 else {}
            rapt.attention(q[:batch, :, :queries], cache, cache, return_lse=True, **options)

    def memory_after(first, last):
        shares = [itertools.islice(shapes, first + n, last, threads) for n in range(threads)]
        list(pool.map(attend, shares))
        on_gpu = (torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
        return torch.tensor([status_bytes("VmRSS"), *on_gpu])

    with ThreadPoolExecutor(threads) as pool:
        settled = memory_after(len(shapes) - 4000, len(shapes))
        host, allocated, reserved = (memory_after(0, calls) - settled).tolist()
    assert host < 2 * MEGABYTE and allocated <= 0 and reserved <= 20 * MEGABYTE
