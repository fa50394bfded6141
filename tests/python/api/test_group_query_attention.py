"""GroupQueryAttention through the C ABI, against float64."""

import math

import pytest
import torch
from harness import onnx_abi, onnx_reference
from harness.checks import BOUNDS, reported_in_one_line
from harness.kernels import on_kernels
from harness.memory import ALIGNED_STYLES, UNALIGNED_STYLES, Guarded, poison, restrided, same_bits
from harness.onnx_reference import draws_for, split_heads

OPERATOR = "group_query_attention"


def rotary_tables(positions, pairs, dtype):
    angles = torch.rand(positions, pairs, dtype=torch.float64) * 2 * math.pi
    return {
        "cos_cache": angles.cos().to(dtype),
        "sin_cache": angles.sin().to(dtype),
        "do_rotary": 1,
    }


def draw_lengths(draw, stage, batch):
    """(new tokens, the past of each sequence, the valid new tokens of each)."""
    tokens = 1 if stage == "decode" else draw.choice([1, 2, 9, 40])
    pasts = [0 if stage == "prompt" else draw.choice([1, 7, 64, 140]) for _ in range(batch)]
    fewest = {"prompt": 1, "padded_chunk": 0}.get(stage, tokens)
    return tokens, pasts, [draw.randint(fewest, tokens) for _ in range(batch)]


def draw_case(draw, kernel):
    dtype = draw.choice(kernel.dtypes)
    normal = lambda *shape: torch.randn(shape).to(dtype)  # noqa: E731
    dim = draw.choice([16, 64, 80, 128] + [2, 13] * (not kernel.tensor_cores))
    batch, kv_heads = draw.randint(1, 3), draw.randint(1, 2)
    heads = kv_heads * draw.choice([1, 2, 5])
    stage = draw.choice(
        ["prompt", "prompt", "decode", "decode", "chunk", "padded_chunk", "no_keys"]
    )
    tokens, pasts, counts = draw_lengths(draw, stage, batch)
    lens = [past + count for past, count in zip(pasts, counts, strict=True)]
    total = max(pasts) + tokens
    case = {
        "seqlens_k": torch.tensor(lens, dtype=torch.int32).reshape(draw.choice([(-1,), (-1, 1)]))
        - 1,
        "total_sequence_length": total,
        "num_heads": heads,
        "kv_num_heads": kv_heads,
        "scale": draw.choice([0.0, 0.05]),
        "softcap": draw.choice([0.0, 0.0, 1.5]),
        "smooth_softmax": draw.choice([0, 0, 1]),
        **draw.choice([{}, {"local_window_size": draw.choice([1, 5, 70])}, {"bidirectional": 1}]),
    }
    if stage != "no_keys" and draw.random() < 0.4:
        case["query"] = normal(batch, tokens, (heads + 2 * kv_heads) * dim)
    else:
        case["query"] = normal(batch, tokens, heads * dim)
        case["key"], case["value"] = normal(2, batch, tokens * (stage != "no_keys"), kv_heads * dim)
    if stage == "padded_chunk":
        case["query_seqlens"] = torch.tensor(counts, dtype=torch.int32)
    if stage != "prompt" or draw.random() < 0.7:
        held = draw.choice([total, total + 30] + [max(pasts)] * (stage != "no_keys"))
        case["past_key"], case["past_value"] = past = normal(2, batch, kv_heads, held, dim)
        for b, length in enumerate(lens if stage == "no_keys" else pasts):
            past[:, b, :, length:] = math.nan
    for b, count in enumerate(counts):
        for name in {"query", "key", "value"} & case.keys():
            case[name][b, count:] = math.nan
    if draw.random() < 0.7:
        pairs = draw.choice([dim // 2, min(8, dim // 2), draw.randint(1, dim // 2)])
        case |= rotary_tables(total + 50, pairs, dtype) | {"rotary_interleaved": draw.randrange(2)}
        if draw.random() < 0.4:
            case["position_ids"] = torch.randint(50, (batch, tokens))
    if draw.random() < 0.3:
        case["attention_bias"] = normal(
            draw.choice([1, batch]), draw.choice([1, heads]), tokens, total
        )
    if draw.random() < 0.3:
        case["head_sink"] = normal(heads)
    return case


def on(device, case):
    return {name: x.to(device, copy=True) if torch.is_tensor(x) else x for name, x in case.items()}


def check_random_case(case, kernel, draw):
    styles = ("compact",) * 6 + ALIGNED_STYLES + UNALIGNED_STYLES * (not kernel.tensor_cores)
    dtype, call = case["query"].dtype, on(kernel.device, case)
    for name in ("query", "key", "value", "cos_cache", "sin_cache", "head_sink"):
        if name in call:
            call[name] = restrided(call[name], draw.choice(styles))
    names = ("output", "present_key", "present_value")[: draw.choice([1, 3, 3, 3, 3])]
    shapes = zip(names, onnx_abi.shapes(OPERATOR, **call), strict=False)
    guarded = {
        name: Guarded(shape, dtype, kernel.device, draw.choice(styles)) for name, shape in shapes
    }
    outputs = {name: each.tensor for name, each in guarded.items()}
    for present, past in zip(names[1:], ("past_key", "past_value"), strict=False):
        if past in call and call[past].shape == outputs[present].shape and draw.random() < 0.7:
            call[past] = outputs[present].copy_(call[past])

    assert (
        onnx_abi.run(OPERATOR, kernel.device, **call, **outputs, kernel=kernel.name) == kernel.name
    )
    expected, *presents = onnx_reference.group_query_attention(**case)
    expected.assert_matches(split_heads(outputs["output"], case["num_heads"]), dtype)
    assert not any(each.broken_guards() for each in guarded.values())
    for name, present in zip(names[1:], presents, strict=False):
        # A rotated key may round to the other side of a tie, or be a sum that cancels.
        step = torch.finfo(dtype).eps * (name == "present_key" and "do_rotary" in case)
        atol = 8 * min(step, torch.finfo(torch.float32).eps)
        torch.testing.assert_close(
            outputs[name].cpu(), present, rtol=step, atol=atol, equal_nan=True
        )


@on_kernels()
def test_random_cases(kernel):
    for seed, draw in draws_for(kernel):
        case = draw_case(draw, kernel)
        words = {name: tuple(x.shape) if torch.is_tensor(x) else x for name, x in case.items()}
        with reported_in_one_line(f"seed {seed} {case['query'].dtype} {words}"):
            check_random_case(case, kernel, draw)


def decoder(device, dtype=torch.float16):
    """A call for one token of two sequences, with guarded caches of 32 that it updates in place."""
    torch.manual_seed(0)
    call = on(
        device, {"query": torch.randn(2, 1, 8 * 64).to(dtype), **rotary_tables(32, 32, dtype)}
    )
    guarded = [Guarded((2, 2, 32, 64), dtype, device) for _ in range(2)]
    return guarded, call | {
        "past_key": guarded[0].tensor,
        "present_key": guarded[0].tensor,
        "past_value": guarded[1].tensor,
        "present_value": guarded[1].tensor,
        "output": poison(torch.empty(2, 1, 4 * 64, dtype=dtype, device=device)),
        "seqlens_k": torch.zeros(2, dtype=torch.int32, device=device),
        "total_sequence_length": 32,
        "num_heads": 4,
        "kv_num_heads": 2,
    }


@pytest.mark.parametrize("dtype", list(BOUNDS)[1:])
def test_decoding_in_place_equals_one_prompt(device, dtype):
    _, call = decoder(device, dtype)
    prompt = torch.randn(2, 32, 8 * 64).to(dtype)
    step = lambda: onnx_abi.run(OPERATOR, device, **call)  # noqa: E731
    assert step().endswith(("_decode", "_float32", "_general", "cudnn"))
    if device == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    outputs = []
    for token in range(32):
        call["query"].copy_(prompt[:, token : token + 1])
        call["seqlens_k"].fill_(token)
        step()
        outputs.append(call["output"].clone())

    names = "seqlens_k total_sequence_length num_heads kv_num_heads cos_cache sin_cache do_rotary"
    whole = on("cpu", {name: call[name] for name in names.split()})
    expected, _, values = onnx_reference.group_query_attention(query=prompt, **whole)
    expected.assert_matches(split_heads(torch.cat(outputs, 1), 4), dtype)
    assert same_bits(call["present_value"].cpu(), values)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def integers(*values):
    return torch.tensor(values, dtype=torch.int32)


SHORT_PAST = {"past_key": halves(2, 2, 4, 64), "past_value": halves(2, 2, 4, 64)}
BAD_CALLS = [
    ({"seqlens_k": integers(0, 32)}, ValueError, r"seqlens_k\[1\] is 32.*0 to 31"),
    ({"seqlens_k": integers(0, -1)}, ValueError, r"seqlens_k\[1\] is -1"),
    ({"seqlens_k": integers(0, 0, 0)}, ValueError, r"seqlens_k has shape \(3,\)"),
    ({"seqlens_k": halves(2)}, TypeError, "seqlens_k has type float16"),
    ({"seqlens_k": None}, ValueError, "seqlens_k is missing"),
    (SHORT_PAST | {"seqlens_k": integers(4, 5)}, ValueError, r"seqlens_k\[1\] is 5.*holds 4"),
    ({"query_seqlens": integers(1, 2)}, ValueError, r"query_seqlens\[1\] is 2"),
    (
        {"position_ids": torch.tensor([[0], [32]])},
        ValueError,
        "position_ids.*sequence 1 position 32",
    ),
    ({"position_ids": torch.tensor([0, 0])}, ValueError, "position_ids has shape"),
    ({"cos_cache": halves(32, 33)}, ValueError, "cos_cache has shape.*32 pairs"),
    ({"sin_cache": halves(31, 32)}, ValueError, "sin_cache has shape"),
    ({"sin_cache": None}, ValueError, "sin_cache is missing"),
    ({"attention_bias": halves(1, 1, 1, 3), "seqlens_k": integers(2, 3)}, ValueError, "at least 4"),
    ({"attention_bias": halves(1, 3, 1, 32)}, ValueError, "attention_bias has shape"),
    ({"head_sink": halves(2)}, ValueError, "head_sink has shape"),
    ({"kv_num_heads": 3}, ValueError, "kv_num_heads is 3"),
    ({"num_heads": 6}, ValueError, "query has shape"),
    ({"value": halves(2, 1, 128)}, ValueError, "value is given"),
    ({"total_sequence_length": 0}, ValueError, "total_sequence_length is 0"),
    ({"total_sequence_length": 33}, ValueError, "present_key has shape"),
    ({"local_window_size": 4, "bidirectional": 1}, ValueError, "local_window_size is 4"),
    ({"past_key": halves(2, 2, 32, 64).char()}, TypeError, "past_value has type float16"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_errors_name_their_cause_and_write_nothing(device, change, error, message, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    _, call = decoder(device)
    with pytest.raises(error, match=message):
        onnx_abi.run(OPERATOR, device, **call | on(device, change))
    assert all(call[name].isnan().all() for name in ("output", "present_key", "present_value"))


def test_a_present_may_not_be_the_other_past():
    _, call = decoder("cpu")
    with pytest.raises(ValueError, match="present_key overlaps past_value"):
        onnx_abi.run(OPERATOR, "cpu", **call | {"past_value": call["past_key"]})


def step_of_two(tokens=1, **changes):
    """A step whose first sequence is sound, with 2 past tokens, over caches of 32."""
    torch.manual_seed(0)
    past_key, past_value = torch.randn(2, 2, 2, 32, 64).half()
    return {
        "query": torch.randn(2, tokens, 8 * 64).half(), **rotary_tables(64, 32, torch.float16),
        "past_key": past_key, "past_value": past_value, "num_heads": 4, "kv_num_heads": 2,
        "seqlens_k": integers(tokens + 1, tokens + 1), "total_sequence_length": 32,
    } | changes  # fmt: skip


def run_guarded(device, case):
    call = on(device, case)
    shapes = onnx_abi.shapes(OPERATOR, **call)
    guarded = [Guarded(shape, torch.float16, device) for shape in shapes[:3]]
    names = ("output", "present_key", "present_value")
    outputs = {name: each.tensor.zero_() for name, each in zip(names, guarded, strict=True)}
    kernel = onnx_abi.run(OPERATOR, device, **call, **outputs)
    assert kernel.startswith("cpu_" if device == "cpu" else "sm")
    assert not any(each.broken_guards() for each in guarded)
    return [each.cpu() for each in outputs.values()]


def ids_ending_in(last, tokens):
    ids = torch.arange(tokens).repeat(2, 1)
    ids[1, -1] = last
    return ids


BAD_VALUES = {
    "negative": lambda n: {"seqlens_k": integers(n + 1, -5)},
    "no_keys": lambda n: {"seqlens_k": integers(n + 1, -1)},
    "capacity": lambda n: {"seqlens_k": integers(n + 1, 32)},
    "largest": lambda n: {"seqlens_k": integers(n + 1, 2**31 - 1)},
    "short_past": lambda n: {"seqlens_k": integers(n + 1, 60), "total_sequence_length": 64},
    "many_queries": lambda n: {"query_seqlens": integers(n, n + 1)},
    "negative_queries": lambda n: {"query_seqlens": integers(n, -1)},
    "short_bias": lambda n: {
        "seqlens_k": integers(n + 1, 30), "attention_bias": halves(1, 1, n, 30)
    },
    "short_tables": lambda n: {
        "seqlens_k": integers(n + 1, 30), **rotary_tables(30, 32, torch.float16)
    },
    "negative_id": lambda n: {"position_ids": ids_ending_in(-1, n)},
    "large_id": lambda n: {"position_ids": ids_ending_in(2**62, n)},
}  # fmt: skip


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("fault", BAD_VALUES)
def test_a_bad_value_raises_on_the_cpu_and_gives_nan_on_a_gpu(device, fault, tokens, monkeypatch):
    monkeypatch.delenv("RAPT_CHECK", raising=False)
    case = step_of_two(tokens, **BAD_VALUES[fault](tokens))
    if device == "cpu":
        with pytest.raises(ValueError, match=r"\[1\]|sequence 1"):
            run_guarded(device, case)
        return
    output, _, values = run_guarded(device, case)
    assert output[1].isnan().all()
    tables = ("cos_cache", "sin_cache")
    first = {n: x[:1] if torch.is_tensor(x) and n not in tables else x for n, x in case.items()}
    expected, _, want = onnx_reference.group_query_attention(**first)
    expected.assert_matches(split_heads(output[:1], 4), torch.float16)
    assert same_bits(values[:1], want)


@pytest.mark.parametrize("has_past", [False, True])
@pytest.mark.parametrize("tokens", [1, 4])
def test_a_first_prompt_may_give_its_length_for_its_last_key(device, tokens, has_past):
    case = step_of_two(tokens, total_sequence_length=tokens)
    if not has_past:
        del case["past_key"], case["past_value"]
    output, _, values = run_guarded(device, case | {"seqlens_k": integers(tokens, tokens - 1)})
    case["seqlens_k"] = integers(tokens - 1, tokens - 1)
    expected, _, want = onnx_reference.group_query_attention(**case)
    expected.assert_matches(split_heads(output, 4), torch.float16)
    assert same_bits(values, want)
