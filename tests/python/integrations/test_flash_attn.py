"""The FlashAttention 2 and 3 front ends."""

import inspect
import math

import pytest
import torch
from harness.checks import BOUNDS, assert_right, reported_in_one_line
from harness.flash_cases import FLOAT8, Draw, assert_cache, assert_results, rotate
from harness.graphs import capture_any
from harness.memory import same_bits
from harness.reference import reference
from harness.simple import normal

from rapt import flash_attn2, flash_attn3

MODULES = {2: flash_attn2, 3: flash_attn3}
SEEDS_A_TEST = 50
SCORES2 = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic"
DESCALES = "q_descale k_descale v_descale"
SCORES3 = (
    f"softmax_scale causal qv {DESCALES} window_size attention_chunk softcap num_splits pack_gqa "
    "deterministic sm_margin return_attn_probs"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (flash_attn2.flash_attn_func, f"q k v {SCORES2} return_attn_probs"),
        (flash_attn2.flash_attn_kvpacked_func, f"q kv {SCORES2} return_attn_probs"),
        (flash_attn2.flash_attn_qkvpacked_func, f"qkv {SCORES2} return_attn_probs"),
        (flash_attn2.flash_attn_varlen_func,
         f"q k v {LENGTHS} {SCORES2} return_attn_probs block_table"),
        (flash_attn2.flash_attn_varlen_kvpacked_func,
         f"q kv {LENGTHS} {SCORES2} return_attn_probs"),
        (flash_attn2.flash_attn_varlen_qkvpacked_func,
         f"qkv cu_seqlens max_seqlen {SCORES2} return_attn_probs"),
        (flash_attn2.flash_attn_with_kvcache,
         f"q k_cache v_cache k v {CACHE} block_table softmax_scale causal window_size softcap "
         "rotary_interleaved alibi_slopes num_splits return_softmax_lse"),
        (flash_attn3.flash_attn_func, f"q k v {SCORES3}"),
        (flash_attn3.flash_attn_qkvpacked_func,
         f"qkv softmax_scale causal {DESCALES} window_size attention_chunk softcap deterministic "
         "num_heads_q sm_margin return_attn_probs"),
        (flash_attn3.flash_attn_varlen_func, f"q k v {LENGTHS} seqused_q seqused_k {SCORES3}"),
        (flash_attn3.flash_attn_with_kvcache,
         f"q k_cache v_cache k v qv {CACHE} page_table cu_seqlens_q cu_seqlens_k_new max_seqlen_q "
         f"rotary_seqlens {DESCALES} softmax_scale causal window_size attention_chunk softcap "
         "rotary_interleaved scheduler_metadata num_splits pack_gqa sm_margin return_softmax_lse"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)  # fmt: skip
def test_argument_order(function, names):
    parameters = inspect.signature(function).parameters.values()
    assert [each.name for each in parameters if each.kind != each.KEYWORD_ONLY] == names.split()


def prepare(version, seed, device):
    """A drawn call, a function that makes it, and the tensors that it takes first."""
    draw = Draw(version, seed)
    call = draw.call()
    positional = [draw.to(device, given) for given in call.positional]
    named = {name: draw.to(device, given) for name, given in call.named.items()}
    named["return_softmax_lse" if call.caches else "return_attn_probs"] = True
    function = getattr(MODULES[version], call.function)
    return draw, call, lambda: function(*positional, **named), positional


def assert_all(draw, call, results, positional):
    out, lse, *rest = results
    spare = {(2, False): 1, (2, True): 0, (3, False): 0, (3, True): 2}
    assert [each.numel() for each in rest] == [0] * spare[draw.version, bool(call.caches)]
    assert out.shape == (*positional[0].shape[: out.dim() - 2], draw.heads, draw.v_dim)
    assert_results(draw, call, out, lse)
    for cache, check in zip(positional[1:], call.caches, strict=False):
        assert_cache(cache, *check)


@pytest.mark.parametrize("version", MODULES)
@pytest.mark.parametrize("first", range(0, 500, SEEDS_A_TEST))
def test_random_cases(device, version, first, rapt_kernels):
    for seed in range(first, first + SEEDS_A_TEST):
        draw, call, run, positional = prepare(version, seed, device)
        with reported_in_one_line(f"seed {seed} {call.function} {draw.dtype} {list(call.named)}"):
            assert_all(draw, call, run(), positional)
            tuned = draw.dtype.itemsize == 2 and draw.dim % 8 == 0
            has_work = any(len(each.q) and len(each.k) for each in call.sequences)
            assert not (tuned and has_work) or rapt_kernels[-1] != "cuda_general"
    assert len(rapt_kernels) == SEEDS_A_TEST
    assert {"prefill", "decode"} <= {name.rpartition("_")[2] for name in rapt_kernels}


@pytest.mark.gpu
@pytest.mark.parametrize("version", MODULES)
@pytest.mark.parametrize("seed", range(24))
def test_in_a_cuda_graph(version, seed):
    draw, call, run, positional = prepare(version, seed, "cuda")
    assert_all(draw, call, capture_any(run)(), positional)


@pytest.mark.parametrize("version", MODULES)
def test_compiled(device, version):
    functions = set()
    for seed in range(6):
        draw, call, run, positional = prepare(version, seed, device)
        torch.compiler.reset()
        results = torch.compile(run, fullgraph=True, backend="aot_eager")()
        assert_all(draw, call, results, positional)
        functions.add(call.function)
    assert len(functions) > 1 and "flash_attn_with_kvcache" in functions


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
@pytest.mark.parametrize("into", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_combine(device, dtype, into, compiled):
    q, k, v = (normal(device, 2, 9, 3, 32, dtype=torch.float32, seed=seed) for seed in range(3))
    parts = [
        flash_attn3.flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True)
        for keys in (slice(0, 4), slice(4, 4), slice(4, 9))
    ]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    given = torch.empty_like(q, dtype=dtype) if into else None
    combine = flash_attn3.flash_attn_combine
    if compiled:
        torch.compiler.reset()
        combine = torch.compile(combine, fullgraph=True, backend="aot_eager")
    out, lse = combine(outs, lses.transpose(2, 3), given, dtype)
    assert out.dtype == (dtype or torch.float32) and (out is given) == into
    for want in reference(q, k, v, layout="bshd"):
        error = out[want.outer].transpose(0, 1) - want.out
        assert error.norm() <= BOUNDS[out.dtype] * want.out.norm()
        torch.testing.assert_close(lse[want.outer].T, want.lse.float())


def decode_step():
    angles = normal("cpu", 8, 4)
    return {
        "q": normal("cpu", 2, 1, 4, 16), "k_cache": normal("cpu", 2, 8, 2, 16, seed=1),
        "v_cache": normal("cpu", 2, 8, 2, 16, seed=2), "k": normal("cpu", 2, 1, 2, 16, seed=3),
        "v": normal("cpu", 2, 1, 2, 16, seed=4), "cache_seqlens": torch.tensor([3, 7]),
        "rotary_cos": angles.cos(), "rotary_sin": angles.sin(),
    }  # fmt: skip


@pytest.mark.parametrize("module", MODULES.values())
def test_lists_serve_as_tensors(module):
    lists = {"cache_seqlens": [3, 7], "cache_batch_idx": [1, 0], "cache_leftpad": [1, 2]}
    tensors = {name: torch.tensor(values) for name, values in lists.items()}
    got, want = (
        module.flash_attn_with_kvcache(**decode_step() | each) for each in (lists, tensors)
    )
    assert same_bits(got, want)


@pytest.mark.parametrize("module", MODULES.values())
def test_a_negative_softcap_is_off(module):
    q = torch.randn(1, 9, 2, 16)
    assert same_bits(module.flash_attn_func(q, q, q, softcap=-1.0), module.flash_attn_func(q, q, q))


def test_version_2_uses_the_first_rows_of_a_larger_cache():
    exact, larger = decode_step(), decode_step()
    caches = ("k_cache", "v_cache")
    larger |= {name: larger[name].repeat(2, 1, 1, 1) for name in caches}
    got, want = (flash_attn2.flash_attn_with_kvcache(**step) for step in (larger, exact))
    assert same_bits(got, want)
    for name in caches:
        assert same_bits(larger[name], torch.cat([exact[name], decode_step()[name]]))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"q": normal("cpu", 2, 1, 3, 16)}, ValueError, "heads"),
        ({"cache_seqlens": torch.tensor([3, 8])}, ValueError, "capacity"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens"),
        ({"q": normal("cpu", 2, 1, 4, 16).numpy()}, TypeError, "q is a ndarray"),
        ({"v": None}, ValueError, "needs v"),
        ({"k": None, "v": None}, ValueError, "rotary_cos is given"),
        ({"rotary_sin": None}, ValueError, "rotary_sin"),
        ({"rotary_cos": None}, ValueError, "rotary_sin"),
        ({"rotary_cos": torch.ones(8, 4)}, TypeError, "rotary_cos"),
        ({"rotary_cos": normal("cpu", 8, 9)}, ValueError, "pairs"),
        ({"rotary_seqlens": torch.tensor([0, 8])}, ValueError, "8 positions"),
        ({"cache_batch_idx": torch.tensor([0])}, ValueError, "cache_batch_idx"),
        ({"cache_batch_idx": torch.tensor([0, 2])}, ValueError, "is 2"),
        ({"cache_batch_idx": torch.tensor([True, True])}, TypeError, "cache_batch_idx"),
        ({"cache_batch_idx": [0, -1], "page_table": [[0], [1]]}, ValueError, "page of the pool"),
        ({"cache_batch_idx": [0, 2], "page_table": [[0], [1]]}, ValueError, "page of the pool"),
        ({"cache_batch_idx": [0, 1], "page_table": [0, 1]}, ValueError, "rows of pages"),
        ({"window_size": None}, ValueError, "window_size"),
        ({"softcap": math.nan}, ValueError, "softcap"),
        ({"qv": normal("cpu", 2, 1, 4, 8)}, ValueError, "qv has shape"),
        ({"attention_chunk": 1.5}, TypeError, "attention_chunk"),
    ],
)
def test_a_bad_call_leaves_the_cache_alone(changes, error, words):
    step = decode_step()
    with pytest.raises(error, match=words):
        flash_attn3.flash_attn_with_kvcache(**step | changes)
    assert all(same_bits(step[name], decode_step()[name]) for name in ("k_cache", "v_cache"))


BAD_VALUES = [
    ({"cache_seqlens": [3, 8]}, r"cache_seqlens\[1\] is 8"),
    ({"cache_seqlens": [3, -1]}, r"cache_seqlens\[1\] is -1"),
    ({"cache_seqlens": [3, 2**32 + 1]}, r"cache_seqlens\[1\] is 4294967297"),
    ({"cache_leftpad": [0, -1]}, r"cache_leftpad\[1\] is -1"),
    ({"cache_batch_idx": [0, -1]}, r"cache_batch_idx\[1, 0\] is -1"),
    ({"cache_batch_idx": [0, 2]}, r"cache_batch_idx\[1, 0\] is 2"),
    ({"cache_batch_idx": [0, 2], "page_table": [[0], [1]]}, r"page_table\[cache_batch_idx\]"),
    ({"page_table": [[0], [-1]]}, r"page_table\[1, 0\] is -1"),
    ({"rotary_seqlens": [3, 8]}, "sequence 1 needs those from 8"),
    ({"rotary_seqlens": [3, -1]}, "sequence 1 needs those from -1"),
]


@pytest.mark.parametrize(("changes", "words"), BAD_VALUES)
def test_a_bad_value_raises_on_the_cpu_and_gives_nan_on_a_gpu(device, changes, words, monkeypatch):
    monkeypatch.delenv("RAPT_CHECK", raising=False)
    step, sound = ({name: x.to(device) for name, x in decode_step().items()} for _ in range(2))
    step |= {name: torch.tensor(values, device=device) for name, values in changes.items()}
    if device == "cpu":
        with pytest.raises(ValueError, match=words):
            flash_attn3.flash_attn_with_kvcache(**step)
        assert all(same_bits(step[name], sound[name]) for name in ("k_cache", "v_cache"))
        return
    out, lse, *_ = flash_attn3.flash_attn_with_kvcache(**step, return_softmax_lse=True)
    want = flash_attn3.flash_attn_with_kvcache(**sound)
    assert out[1].isnan().all() and lse[1].isnan().all()
    assert (out[0] - want[0]).float().norm() <= BOUNDS[out.dtype] * want[0].float().norm()
    assert all(same_bits(step[name][0], sound[name][0]) for name in ("k_cache", "v_cache"))


@pytest.mark.gpu
@pytest.mark.parametrize("used", [-1, 4])
def test_a_bad_seqused_q_over_packed_keys_gives_nan(used):
    q, keys = normal("cuda", 2, 3, 2, 16), normal("cuda", 8, 2, 16, seed=1)
    out = flash_attn3.flash_attn_varlen_func(q, keys, keys, None, [0, 4, 8], 3, 4, [3, used])
    assert out[0].isfinite().all() and out[1].isnan().all()


@pytest.mark.parametrize("appends", [False, True])
def test_what_flash_attention_3_ignores_changes_nothing(appends):
    unused = ("rotary_cos", "rotary_sin") + ("k", "v") * (not appends)
    ignored = dict.fromkeys(DESCALES.split(), torch.full((2, 2), 3.0))
    ignored |= {"rotary_seqlens": torch.tensor([3, 7]), "attention_chunk": -1}
    if not appends:
        ignored["cu_seqlens_k_new"] = torch.tensor([0, 1, 2])
    got, want = (
        flash_attn3.flash_attn_with_kvcache(**decode_step() | dict.fromkeys(unused) | extra)
        for extra in (ignored, {})
    )
    assert same_bits(got, want)


def test_errors_use_the_callers_names():
    q = normal("cpu", 1, 4, 2, 16)
    packed = (q[0], q[0], q[0], [0, 4])
    for call, words in (
        (lambda: flash_attn2.flash_attn_varlen_func(*packed, [0, 5], 4, 4), r"^cu_seqlens_k\[1\]"),
        (lambda: flash_attn3.flash_attn_varlen_func(*packed, [0, 4], 4, 4, [5]), "^seqused_q"),
        (lambda: flash_attn3.flash_attn_varlen_func(*packed, [0, 4], 4, 4, [4], [5]), "^seqused_k"),
        (lambda: flash_attn2.flash_attn_with_kvcache(q, q, q, block_table=[[1]]), "^block_table"),
        (lambda: flash_attn2.flash_attn_with_kvcache(q, q, q[:, :2]), "^v_cache has shape"),
        (lambda: flash_attn2.flash_attn_func(q, q, q, softmax_scale=math.nan), "^softmax_scale"),
    ):
        with pytest.raises(ValueError, match=words):
            call()


@pytest.mark.parametrize("compiled", [False, True])
def test_dense_queries_over_packed_keys_give_zeros_past_their_lengths(device, compiled):
    q, keys = normal(device, 2, 3, 2, 16), normal(device, 2, 4, 2, 16, seed=1)
    packed, used = keys.flatten(0, 1), torch.tensor([1, 2], device=device)
    attend = flash_attn3.flash_attn_varlen_func
    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    arguments = (q, packed, packed, None, [0, 4, 8], 3, 4, used)
    out, lse = attend(*arguments, causal=True, return_attn_probs=True)
    assert_right(out, lse, q, keys, keys, layout="bshd", q_lens=used, causal=True)
    assert same_bits(attend(*arguments, causal=True), out)


def test_what_is_no_tensor_is_named():
    q = normal("cpu", 1, 4, 2, 16)
    for name, call in (
        ("k_cache", lambda: flash_attn2.flash_attn_with_kvcache(q, None, q)),
        ("k_cache", lambda: flash_attn3.flash_attn_with_kvcache(q, None, q)),
        ("qkv", lambda: flash_attn3.flash_attn_qkvpacked_func(None)),
        ("k", lambda: flash_attn3.flash_attn_varlen_func(q[0], None, q, [0, 4], None, 4, 4)),
        ("lse_partial", lambda: flash_attn3.flash_attn_combine(q[None], None)),
    ):
        with pytest.raises(TypeError, match=f"^{name} is a NoneType"):
            call()
    with pytest.raises(TypeError, match="out_dtype is float16"):
        flash_attn3.flash_attn_combine(q[None], q[None, ..., 0].float(), out_dtype="float16")
    with pytest.raises(ValueError, match="needs cu_seqlens_k"):
        flash_attn2.flash_attn_varlen_func(q[0], q, q, [0, 4], None, 4, 4, block_table=[[0]])


def test_what_is_not_served_raises():
    q = normal("cpu", 1, 4, 2, 16)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn2.flash_attn_func(q, q, q, 0.1)
    with pytest.raises(ValueError, match="qkv has shape"):
        flash_attn2.flash_attn_qkvpacked_func(q)


@pytest.mark.parametrize("dtype", [FLOAT8, torch.float8_e5m2])
@pytest.mark.parametrize("tables", [torch.float16, torch.float32])
def test_a_16_bit_q_is_rotated_beside_a_float8_cache(device, dtype, tables):
    step = decode_step()
    largest = torch.finfo(dtype).max
    step["k"][0, 0, 0, :2], step["q"][0, 0, :2, :2] = largest, 0  # which a rotation saturates
    step |= {name: step[name].to(dtype) for name in ("k", "v", "k_cache", "v_cache")}
    step |= {name: step[name].to(tables) for name in ("rotary_cos", "rotary_sin")}
    step = {name: x.to(device) for name, x in step.items()}
    out, lse, *_ = flash_attn3.flash_attn_with_kvcache(**step, return_softmax_lse=True)

    step = {name: x.cpu() for name, x in step.items()}
    held = step["cache_seqlens"]
    q, k = (rotate(step[x][:, 0], step["rotary_cos"], step["rotary_sin"], held, True) for x in "qk")
    keys, values = step["k_cache"].half(), step["v_cache"].half()
    assert k.abs().max() > largest
    assert same_bits(keys[[0, 1], held], k.clamp(-largest, largest).to(dtype).half())
    assert same_bits(values[[0, 1], held], step["v"][:, 0].half())
    assert_right(
        out.cpu(), lse.cpu(), q[:, None].half(), keys, values, layout="bshd", kv_lens=held + 1
    )


@pytest.mark.parametrize("module", MODULES.values())
def test_a_backward_pass_raises(module):
    q = normal("cpu", 1, 4, 2, 16).requires_grad_()
    step = decode_step()
    step["k"].requires_grad_()
    results = [*module.flash_attn_func(q, q, q, return_attn_probs=True)[:2]]
    for result in (*results, module.flash_attn_with_kvcache(**step)):
        with pytest.raises(NotImplementedError, match="backward"):
            result.sum().backward()
