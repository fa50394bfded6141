"""What must not change a result: the form of lengths, the rest of the batch, an earlier call."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from harness.cases import Case
from harness.checks import attend, check
from harness.inputs import build, integers
from harness.kernels import on_kernels
from harness.memory import poison_next_allocations, same_bits
from harness.processes import run_python
from harness.simple import normal, ramp

import rapt


def length_forms(lens, device, side):
    sums = [0, *itertools.accumulate(lens)]
    for dtype in (torch.int32, torch.int64):
        by_lens = {f"{side}_lens": integers(lens, device, dtype)}
        by_sums = {f"cu_seqlens_{side}": integers(sums, device, dtype)}
        yield from (by_lens, by_sums, by_lens | by_sums)


@on_kernels()
def test_length_forms(kernel):
    q_lens, kv_lens = [1, 0, 150, 7, 1], [1500, 9, 150, 0, 333]
    q = normal(kernel.device, 170, 4, 64)
    k, v = (normal(kernel.device, 2000, 2, 64, seed=seed) for seed in (1, 2))
    forms = itertools.product(
        length_forms(q_lens, kernel.device, "q"), length_forms(kv_lens, kernel.device, "kv")
    )
    first, *others = ({"layout": "thd", "causal": True, **a, **b} for a, b in forms)
    want, want_lse = check(kernel, q, k, v, **first)
    for options in others:
        out, lse = attend(kernel, q, k, v, **options)
        assert same_bits(out, want) and same_bits(lse[:, :159], want_lse[:, :159]), options


def assert_batch_invariant(kernel, device, dtype=torch.bfloat16, **options):
    q_lens = [1, 200, 4, 1, 17] + [1, 3, 40] * 5
    kv_lens = [5000, 2500, 3100, 70, 17] + [100 + 61 * index for index in range(15)]
    case = Case(
        q_lens, kv_lens, dtype=dtype, kv_heads=2, group=2, causal=True, kv_spare=300,
        batch_invariant=True, out_dtype=torch.float32, **options,
    )  # fmt: skip
    batch = build(case, device)
    out, lse = check(kernel, **batch)
    for index, (queries, keys) in enumerate(zip(q_lens[:5], kv_lens, strict=False)):
        own = slice(index, index + 1)
        alone = batch | {"q": batch["q"][own, :, :queries], "q_lens": None}
        if case.page_size:
            pages = batch["page_table"][own, : keys // case.page_size + 1]
            alone |= {"page_table": pages, "kv_lens": batch["kv_lens"][own]}
        else:
            alone |= {name: batch[name][own, :, :keys] for name in "kv"} | {"kv_lens": None}
        out_alone, lse_alone = attend(kernel, **alone)
        assert same_bits(out_alone, out[own, :, :queries]), f"sequence {index}"
        assert same_bits(lse_alone, lse[own, :, :queries]), f"sequence {index}"


INVARIANT_OPTIONS = [{}, {"page_size": 16}, {"softcap": 20.0, "sinks": True, "window": (2100, -1)}]


@on_kernels(dtype=torch.bfloat16, batch_invariant=True)
@pytest.mark.parametrize("options", INVARIANT_OPTIONS, ids=str)
def test_alone_or_in_a_batch_of_20_with_another_capacity(kernel, options):
    assert_batch_invariant(kernel, kernel.device, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("options", INVARIANT_OPTIONS, ids=str)
def test_default_dispatch_is_batch_invariant_too(device, dtype, options):
    assert_batch_invariant(None, device, dtype, **options)


def test_batch_invariant_still_splits_long_keys(device):
    arguments = build(Case([1], [8192], batch_invariant=True, out_dtype=torch.float32), device)
    split, _ = check(None, **arguments)
    whole, _ = check(None, **arguments | {"num_splits": 1})
    assert not same_bits(split, whole), "the sums were taken in the unsplit order"


def split_heavy_call(kernel, seed=0):
    case = Case(
        [1, 30, 1, 2], [3000, 900, 0, 130], kv_heads=2, group=2, layout="thd",
        page_size=None if kernel.lacks else 16,
        causal=True, out_dtype=torch.float32, seed=seed,
        num_splits=5 if seed and not kernel.lacks else None,
    )  # fmt: skip
    return build(case, kernel.device)


@on_kernels()
@pytest.mark.parametrize("seed", [0, 1])
def test_repeated_calls_over_a_workspace_of_0xff_or_of_leftovers(kernel, seed):
    arguments = split_heavy_call(kernel, seed)
    want, _ = check(kernel, **arguments)
    workspace_bytes = rapt.explain(**arguments, kernel=kernel.name).workspace_bytes
    for turn in range(10):
        if turn % 2:
            poison_next_allocations(kernel.device, workspace_bytes)
        assert same_bits(rapt.attention(**arguments, kernel=kernel.name), want), f"call {turn}"


@on_kernels()
def test_two_threads_on_two_streams(kernel):
    calls = [split_heavy_call(kernel, seed) for seed in (0, 1)]
    wants = [check(kernel, **arguments)[0] for arguments in calls]

    def count_differences(arguments, want):
        on_gpu = kernel.device == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else nullcontext():
            outs = [rapt.attention(**arguments, kernel=kernel.name) for _ in range(200)]
            return int((torch.stack(outs) != want).sum())

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(count_differences, calls, wants)) == [0, 0]


@on_kernels("cuda")
def test_work_goes_on_the_current_stream(kernel):
    arguments = split_heavy_call(kernel)
    want, _ = check(kernel, **arguments)
    late_q = torch.zeros_like(arguments["q"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        late_q.copy_(arguments["q"])
        assert same_bits(rapt.attention(**arguments | {"q": late_q}, kernel=kernel.name), want)


@on_kernels("cuda")
def test_a_call_sees_what_the_call_before_it_wrote(kernel):
    """Launches that overlap their predecessor must still wait before they read."""
    q, k, v = (normal("cuda", 2, 4, rows, 64, seed=i) for i, rows in enumerate((4, 3000, 3000)))

    def chain(between_calls):
        x = q
        for _ in range(20):
            x = rapt.attention(x, k, v, scale=2.0, kernel=kernel.name)
            between_calls()
        return x

    want = chain(torch.cuda.synchronize)
    torch.cuda._sleep(20_000_000)
    assert same_bits(chain(lambda: None), want)


def test_decode_at_every_length_from_8_threads(device):
    q, k, v = ramp(device, 1, 5000, dtype=torch.bfloat16)
    lengths = torch.arange(1, 5001, device=device)

    def decode(keys):
        return rapt.attention(q, k[:, :, :keys], v[:, :, :keys], out_dtype=torch.float32)

    with ThreadPoolExecutor(8) as pool:
        outs = torch.cat(list(pool.map(decode, range(1, 5001))))
    means = v[0, 0].double().cumsum(0) / lengths[:, None]
    torch.testing.assert_close(outs[:, 0, 0].double(), means, rtol=1e-4, atol=0)


def test_a_call_and_a_clean_exit_in_a_forked_child():
    printed = run_python("""
        import os, warnings
        warnings.simplefilter("ignore")  # that forking beside threads is a risk
        q = np.random.default_rng(0).standard_normal((1, 8, 256, 64), dtype=np.float32)
        want = rapt.attention(q, q, q)
        if (child := os.fork()) == 0:
            sys.exit(0 if np.array_equal(rapt.attention(q, q, q), want) else 1)
        print(os.waitpid(child, 0)[1])
    """)
    assert printed == "0"
