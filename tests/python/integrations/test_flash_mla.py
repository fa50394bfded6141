"""The FlashMLA front end, against float64 and against FlashMLA itself."""

import inspect
import math
import random

import pytest
import torch
from harness.checks import reported_in_one_line
from harness.graphs import capture_any
from harness.memory import same_bits
from harness.mla_cases import RECORDS, Draw, assert_close, assert_results

from rapt import flash_mla

SEEDS_A_TEST = 50


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (flash_mla.flash_mla_with_kvcache,
         "q k_cache block_table cache_seqlens head_dim_v tile_scheduler_metadata num_splits "
         "softmax_scale causal is_fp8_kvcache indices attn_sink extra_k_cache "
         "extra_indices_in_kvcache topk_length extra_topk_length out enable_batch_invariant"),
        (flash_mla.flash_mla_sparse_fwd,
         "q kv indices sm_scale d_v attn_sink topk_length out return_max_logits"),
    ],
    ids=["with_kvcache", "sparse_fwd"],
)  # fmt: skip
def test_argument_order(function, names):
    assert list(inspect.signature(function).parameters) == names.split()


def on(device, named):
    """Padded pages keep their strides."""
    moved = {}
    for name, x in named.items():
        moved[name] = x
        if torch.is_tensor(x):
            moved[name] = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
            moved[name].copy_(x)
    return moved


def run(module, call, named):
    if call.function == "flash_mla_sparse_fwd":
        return module.flash_mla_sparse_fwd(**named)
    plan, splits = module.get_mla_metadata()
    return module.flash_mla_with_kvcache(**named, tile_scheduler_metadata=plan, num_splits=splits)


@pytest.mark.parametrize("first", range(0, 500, SEEDS_A_TEST))
def test_random_cases(device, first, rapt_kernels):
    for seed in range(first, first + SEEDS_A_TEST):
        call = Draw(seed).call()
        named = on(device, call.named)
        with reported_in_one_line(f"seed {seed} {call}"):
            results = run(flash_mla, call, named)
            assert_results(call, results)
            assert named.get("out", results[0]) is results[0]
    prefix = "cpu_" if device == "cpu" else "sm90_" if is_hopper() else ""
    assert rapt_kernels and all(name.startswith(prefix) for name in rapt_kernels)


def is_hopper():
    return torch.cuda.get_device_capability() == (9, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(16))
def test_a_graph_follows_new_lists_and_lengths(seed):
    call = Draw(seed).call()
    named = on("cuda", call.named)
    lists = ("indices", "length", "lens")
    changing = [n for n in named if named[n] is not None and any(word in n for word in lists)]
    for name in changing:
        named[name].zero_()
    replay = capture_any(lambda: run(flash_mla, call, named))
    for name in changing:
        named[name].copy_(call.named[name])
    assert_results(call, replay())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "record", "heads"),
    [("dense", None, 16), ("dense", None, 128), ("prefill", None, 64), ("prefill", None, 128),
     ("listed", 656, 64), ("listed", 656, 128), ("listed", 584, 64), ("listed", 584, 128)],
)  # fmt: skip
@pytest.mark.parametrize("seed", range(3))
def test_flash_mla_itself_agrees(kind, record, heads, seed):
    theirs = pytest.importorskip("flash_mla")
    if not is_hopper():
        pytest.skip("these are the cases of FlashMLA's Hopper kernels")
    call = getattr(Draw(seed, heads, record, as_flash_mla_needs=True), kind)()
    got, want = (run(module, call, on("cuda", call.named)) for module in (flash_mla, theirs))
    assert_results(call, got)
    # Each side has bfloat16's error, and FlashMLA also rounds what it dequantises to that type.
    assert (got[0].float() - want[0].float()).norm() <= 1.5e-2 * want[0].float().norm()
    for mine, other in zip(got[1:], want[1:], strict=True):
        assert_close(mine, other.cpu(), 1.5e-2)


@pytest.mark.parametrize("record", RECORDS)
def test_no_argument_grows_with_the_cache(record, rapt_calls):
    dim = RECORDS[record]
    pages = torch.zeros(1, 64, 1, record, dtype=torch.uint8).expand(2**24, -1, -1, -1)
    q, slots = torch.ones(2, 1, 3, dim).bfloat16(), torch.tensor([[[5, 2**30 - 1, 2**30]]] * 2)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, pages, None, None, 512, None, is_fp8_kvcache=True, indices=slots
    )
    assert not out.any() and torch.allclose(lse, torch.tensor(math.log(2)))
    assert rapt_calls and all(options["page_table"].shape == (2, 3) for options in rapt_calls)


def test_max_logits_can_be_left_out(rapt_calls):
    call = Draw(0).prefill()
    out, max_logits, _ = flash_mla.flash_mla_sparse_fwd(**call.named, return_max_logits=False)
    assert max_logits is None and len(rapt_calls) == 1
    assert same_bits(out, flash_mla.flash_mla_sparse_fwd(**call.named)[0])


def test_the_max_logit_of_equal_scores(device):
    q, kv = torch.ones(1, 2, 64, device=device), torch.ones(4096, 1, 64, device=device)
    slots = torch.arange(4096, device=device)[None, None]
    _, most, lse = flash_mla.flash_mla_sparse_fwd(q.half(), kv.half(), slots, -0.125, 64)
    assert_close(most, torch.full((1, 2), -8.0), 1e-5)
    assert_close(lse, torch.full((1, 2), math.log(4096) - 8), 1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_compiled(device, seed):
    call = Draw(seed).call()
    named = on(device, call.named)
    torch.compiler.reset()
    compiled = torch.compile(lambda: run(flash_mla, call, named), fullgraph=True, backend="eager")
    assert_results(call, compiled())


def test_a_backward_pass_raises():
    named = Draw(0).prefill().named | {"out": None}
    named["q"].requires_grad_()
    for result in flash_mla.flash_mla_sparse_fwd(**named):
        with pytest.raises(NotImplementedError, match="backward"):
            result.sum().backward()


def listed_call():
    rng = random.Random(0)
    return {
        "q": torch.ones(2, 1, 4, 576).bfloat16(), "k_cache": torch.zeros(3, 8, 1, 656).byte(),
        "block_table": None, "cache_seqlens": None, "head_dim_v": 512,
        "tile_scheduler_metadata": None, "is_fp8_kvcache": True,
        "indices": [[rng.sample(range(24), 5)] for _ in range(2)],
        "out": torch.ones(2, 1, 4, 512).bfloat16(),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": torch.ones(2, 4, 576)}, ValueError, r"q has shape.*\(batch, queries, heads, dim\)"),
        ({"q": torch.ones(2, 1, 4, 576).half()}, TypeError, "q has type.*bfloat16"),
        ({"k_cache": None}, TypeError, "k_cache is a NoneType"),
        ({"k_cache": torch.zeros(3, 8, 1, 352).byte()}, ValueError, "656 bytes for 576"),
        ({"k_cache": torch.zeros(3, 8, 1, 576)}, TypeError, "needs bytes"),
        ({"k_cache": torch.zeros(3, 656, 1, 8).byte().transpose(1, 3)}, ValueError, "contiguous"),
        ({"is_fp8_kvcache": False}, TypeError, "is_fp8_kvcache"),
        ({"head_dim_v": 576}, ValueError, "head sizes 576 and 576"),
        ({"indices": torch.zeros(2, 5).int()}, ValueError, r"\(batch=2, queries=1, topk\)"),
        ({"indices": torch.zeros(2, 1, 5)}, TypeError, "indices has type.*int32"),
        ({"indices": None}, ValueError, "needs block_table and cache_seqlens"),
        ({"indices": None, "block_table": [[0], [3]], "cache_seqlens": [1, 1]}, ValueError,
         r"^block_table\[1, 0\] is 3"),
        ({"indices": None, "topk_length": [1, 1]}, ValueError, "topk_length is given"),
        ({"causal": True}, ValueError, "causal"),
        ({"topk_length": [1]}, ValueError, r"topk_length has shape.*batch=2"),
        ({"attn_sink": torch.zeros(3)}, ValueError, r"attn_sink has shape.*heads=4"),
        ({"extra_topk_length": [1, 1]}, ValueError, "needs extra_k_cache"),
        ({"extra_k_cache": torch.zeros(3, 8, 1, 656).byte()}, ValueError, "extra_indices_in"),
        ({"softmax_scale": math.nan}, ValueError, "^softmax_scale"),
        ({"k_cache": torch.ones(4, 64, 1, 512).bfloat16(), "is_fp8_kvcache": False}, ValueError,
         r"shape \(4, 64, 1, 512\); it needs q's head size"),
        ({"out": torch.ones(2, 1, 4, 512)}, TypeError, "out has type"),
        ({"out": torch.ones(2, 1, 4, 576).bfloat16()}, ValueError, r"needs \(2, 1, 4, 512\)"),
    ],
)  # fmt: skip
def test_a_bad_call_names_its_cause_and_writes_nothing(changes, error, words):
    named = listed_call() | changes
    with pytest.raises(error, match=words):
        flash_mla.flash_mla_with_kvcache(**named)
    assert (named["out"] == 1).all()
