"""`attn_implementation="rapt"` against "eager", on small models with random weights."""

import contextlib

import pytest
import torch
from harness.checks import assert_right
from harness.graphs import capture_any, no_waiting
from harness.simple import assert_rows, normal, ramp
from harness.tiny_models import (
    DECODERS,
    PADDINGS,
    assert_same_outputs,
    attend_directly,
    batch,
    models,
)

import rapt


def assert_same_generation(pair, inputs, **options):
    options |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    got, want = (model.generate(**inputs, **options, disable_compile=True) for model in pair)
    assert torch.equal(got.sequences, want.sequences) and len(got.logits) == 6
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)


def assert_lengths_not_masks(calls, holes=False):
    """Only holes in the padding need a mask: one over the keys."""
    masks = [call["mask"] for call in calls if "mask" in call]
    assert calls and all(mask.shape[1:3] == (1, 1) for mask in masks)
    assert bool(masks) == holes


@pytest.mark.parametrize("padding", PADDINGS)
def test_padded_forward(device, padding, rapt_calls):
    inputs = batch(device, padding)
    assert_same_outputs(models(device), inputs, inputs["attention_mask"].bool())
    assert len(rapt_calls) == 2
    assert_lengths_not_masks(rapt_calls, holes=padding == "holes")


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_generation(device, padding, cache, rapt_calls):
    assert_same_generation(models(device), batch(device, padding), cache_implementation=cache)
    assert len(rapt_calls) == 2 * 6
    assert_lengths_not_masks(rapt_calls, holes=padding in ("right", "holes"))


@torch.no_grad()
@pytest.mark.parametrize("static", [False, True])
def test_a_chunk_over_a_cache_with_no_padding_mask(static):
    from transformers import DynamicCache, StaticCache

    tokens, logits = batch("cpu", "none")["input_ids"], []
    for model in models("cpu"):
        cache = StaticCache(model.config, max_cache_len=20) if static else DynamicCache()
        chunks = [model(chunk, past_key_values=cache).logits for chunk in tokens.split(4, dim=1)]
        logits.append(torch.cat(chunks, dim=1))
    torch.testing.assert_close(*logits, rtol=1e-4, atol=1e-4)


def test_a_layer_that_is_given_no_mask_is_causal_from_the_first_key():
    assert_rows(attend_directly(*ramp("cpu", 2, 4)), [1, 1.5])
    assert_rows(attend_directly(*ramp("cpu", 1, 4)), [2.5])
    assert_rows(attend_directly(*ramp("cpu", 4, 4), sliding_window=2), [1, 1.5, 2.5, 3.5])


def test_a_position_bias_keeps_a_boolean_mask():
    mask = torch.tensor([True, False, True, False]).expand(1, 1, 1, 4)
    bias = torch.tensor([3.0, 1, 1, 1]).log()
    assert_rows(attend_directly(*ramp("cpu", 1, 4), mask, position_bias=bias), [1.5])


def test_a_single_hole_in_the_padding():
    inputs = batch("cpu", "none")
    inputs["attention_mask"][1, 4] = 0
    assert_same_outputs(models("cpu"), inputs, inputs["attention_mask"].bool())


def test_a_custom_four_axis_mask():
    inputs = batch("cpu", "none") | {"attention_mask": torch.randn(3, 1, 9, 9)}
    assert_same_outputs(models("cpu"), inputs)


def test_sequences_packed_by_their_positions(rapt_calls):
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]])
    inputs = {"input_ids": batch("cpu", "none")["input_ids"], "position_ids": positions}
    assert_same_outputs(models("cpu"), inputs | {"use_cache": False})
    assert all("key_ranges" in call and "mask" not in call for call in rapt_calls)


def test_a_mask_that_the_model_changes_in_place():
    def hide_key_1(_module, _args, kwargs):
        kwargs["attention_mask"][:, :, :, 1] = torch.finfo(torch.float32).min

    pair = models("cpu")
    for model in pair:
        model.model.layers[1].register_forward_pre_hook(hide_key_1, with_kwargs=True)
    inputs = batch("cpu", "right")
    assert_same_outputs(pair, inputs, inputs["attention_mask"].bool())


@pytest.mark.parametrize("family", DECODERS)
def test_decoders(device, family, rapt_calls):
    pair = models(device, family, **DECODERS[family])
    for padding in ("left", "right"):
        inputs = batch(device, padding)
        assert_same_outputs(pair, inputs, inputs["attention_mask"].bool())
    for cache in ("dynamic", "static"):
        assert_same_generation(pair, batch(device, "left"), cache_implementation=cache)
    assert len(rapt_calls) == 2 * (2 + 2 * 6)
    assert_lengths_not_masks(rapt_calls)
    slides = "sliding_window" in DECODERS[family]
    assert any(call["window"] == (3, 0) for call in rapt_calls) == slides

    # Less padding than a window, so that the last token of every prompt sees a key.
    inputs = batch(device, "none")
    inputs["attention_mask"][1, -2:] = 0
    assert_same_generation(pair, inputs)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "holes"])
def test_a_window_that_fills_during_generation(device, padding, cache):
    pair = models(device, "gemma2", sliding_window=11)
    assert_same_generation(pair, batch(device, padding), cache_implementation=cache)


def test_a_window_on_both_sides(rapt_calls):
    pair = models("cpu", "mistral", sliding_window=2, is_causal=False)
    inputs = batch("cpu", "right")
    assert_same_outputs(pair, inputs, inputs["attention_mask"].bool())
    assert_lengths_not_masks(rapt_calls)
    assert all(call["window"] == (2, 2) for call in rapt_calls)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_bert(device, padding, rapt_calls):
    assert_same_outputs(models(device, "bert", "AutoModel"), batch(device, padding))
    assert len(rapt_calls) == 2
    assert_lengths_not_masks(rapt_calls)


@pytest.mark.parametrize("padding", ["left", "right"])
def test_t5(device, padding, rapt_calls):
    sizes = {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2}
    settings = {"decoder_start_token_id": 0, "eos_token_id": None}
    pair = models(device, "t5", "AutoModelForSeq2SeqLM", sizes, **settings)
    inputs = batch(device, padding)
    assert_same_outputs(pair, inputs | {"decoder_input_ids": inputs["input_ids"][:, :5]})
    assert len(rapt_calls) == 3 * 2
    for cache in ("dynamic", "static"):
        assert_same_generation(pair, inputs, cache_implementation=cache)


def test_vit(device, rapt_calls):
    pair = models(device, "vit", "AutoModel", image_size=16, patch_size=4)
    assert_same_outputs(pair, {"pixel_values": normal(device, 2, 3, 16, 16, dtype=torch.float32)})
    assert len(rapt_calls) == 2
    assert not any("mask" in call or call.get("causal") for call in rapt_calls)


def test_whisper(device, rapt_calls):
    sizes = {
        "vocab_size": 97, "num_mel_bins": 8, "d_model": 32, "max_source_positions": 10,
        "max_target_positions": 32, "init_std": 0.2, "pad_token_id": 0, "bos_token_id": 1,
        "eos_token_id": 2, "decoder_start_token_id": 1, "begin_suppress_tokens": None,
        "suppress_tokens": [2],
    }  # fmt: skip
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    pair = models(device, "whisper", "AutoModelForSpeechSeq2Seq", sizes)
    audio = {"input_features": normal(device, 3, 8, 20, dtype=torch.float32)}
    for padding in ("left", "right"):
        text = {f"decoder_{name}": given for name, given in batch(device, padding).items()}
        assert_same_outputs(pair, audio | text, text["decoder_attention_mask"].bool())
    assert len(rapt_calls) == 2 * 3 * 2
    for cache in ("dynamic", "static"):
        assert_same_generation(pair, audio, cache_implementation=cache)
    assert_lengths_not_masks(rapt_calls)


@pytest.mark.gpu
@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_gpu_gets_tuned_kernels_and_no_wait(family, rapt_kernels, rapt_calls):
    """No layer waits. Making the masks, which comes before them, does."""
    fast, eager = models("cuda", family, **DECODERS[family])
    inputs = batch("cuda", "left") | {"use_cache": False}  # making a sliding cache waits
    fast.half()(**inputs)
    with contextlib.ExitStack() as stack:
        fast.model.layers[0].register_forward_pre_hook(lambda *_: stack.enter_context(no_waiting()))
        got = fast(**inputs).logits
    assert_lengths_not_masks(rapt_calls)
    assert rapt_kernels and "cuda_general" not in rapt_kernels
    want = eager.half().float()(**inputs).logits
    valid = inputs["attention_mask"].bool()
    assert (got - want)[valid].norm() < 1e-2 * want[valid].norm()


@pytest.mark.gpu
def test_a_captured_mask_serves_padding_that_gains_holes():
    from rapt._integrations.transformers_masks import make_mask

    q, k, v = (normal("cuda", 3, 2, 9, 64, seed=seed) for seed in range(3))
    padding = batch("cuda", "left")["attention_mask"].bool()

    def attend():
        mask = make_mask(3, 9, 9, attention_mask=padding, device="cuda")
        return rapt.attention(q, k, v, return_lse=True, **mask.options)

    replay = capture_any(attend)
    padding.copy_(batch("cuda", "holes")["attention_mask"])
    assert_right(*replay(), q, k, v, causal=True, mask=padding[:, None, None, :])


def test_an_exported_model_serves_padding_that_gains_holes():
    fast, eager = models("cpu", use_cache=False)
    exported = torch.export.export(fast, (), batch("cpu", "left")).module()
    inputs = batch("cpu", "holes")
    assert_same_outputs([exported, eager], inputs, inputs["attention_mask"].bool())


def test_an_encoder_without_padding_is_one_graph():
    fast, eager = models("cpu", "vit", "AutoModel", image_size=16, patch_size=4)
    compiled = torch.compile(fast, fullgraph=True, backend="eager")
    pixels = normal("cpu", 2, 3, 16, 16, dtype=torch.float32)
    assert_same_outputs([compiled, eager], {"pixel_values": pixels})


def compile_whole(model):
    """Gives the list that gains, for each graph, the arguments of its calls of rapt by name."""
    graphs, operator = [], torch.ops.rapt.attention.default
    names = [each.name for each in operator._schema.arguments]

    def backend(graph, inputs):
        calls = graph.graph.find_nodes(op="call_function", target=operator)
        graphs.append([dict(zip(names, call.args, strict=False)) for call in calls])
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    return graphs


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_padded_decoder_is_one_graph(family):
    pair = models("cpu", family, **DECODERS[family])
    graphs = compile_whole(pair[0])
    for padding in ("left", "holes"):
        inputs = batch("cpu", padding)
        assert_same_outputs(pair, inputs, inputs["attention_mask"].bool())
    ((first, second),) = graphs
    assert all(call["window"][1] == 0 and call["kv_starts"] for call in (first, second))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_generation_with_a_static_cache_compiles_whole(family):
    pair = models("cpu", family, **DECODERS[family])
    graphs = compile_whole(pair[0])
    assert_same_generation(pair, batch("cpu", "left"), cache_implementation="static")
    # The prompt's and a token's; and a sliding cache counts in numbers, which become symbols.
    assert len(graphs) <= (2 if family == "llama" else 3)
    assert all(len(calls) == 2 for calls in graphs)
    assert all(call["kv_starts"] and not call["mask"] for calls in graphs for call in calls)


def test_what_rapt_cannot_do_raises():
    model, _ = models("cpu", attention_dropout=0.1)
    inputs = batch("cpu", "left")
    with pytest.raises(NotImplementedError, match="backward"):
        model(**inputs).logits.sum().backward()
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(**inputs, output_attentions=True)
    with pytest.raises(ValueError, match="cu_seq_lens_q and cu_seq_lens_k"):
        model(**inputs, cu_seq_lens_q=torch.tensor([0, 4, 27]))
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(**inputs)
