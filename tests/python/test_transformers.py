"""`attn_implementation="rapt"` against "eager", on small models with random weights."""

import copy

import pytest
import torch

SIZES = {
    "vocab_size": 97, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
PADDINGS = {
    "none": [[1] * 9] * 3,
    "left": [[1] * 9, [0] * 4 + [1] * 5, [0] * 8 + [1]],
    "right": [[1] * 9, [1] * 5 + [0] * 4, [1] + [0] * 8],
    "holes": [[1] * 9, [1, 0, 1] * 3, [0, 1, 1] * 3],
}


def models(device, family="llama", auto="AutoModelForCausalLM", sizes=SIZES, **settings):
    """The same weights under rapt and under eager attention."""
    # Imported here, so that each pytest-xdist worker need not pay for it.
    import transformers

    import rapt.transformers  # noqa: F401

    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    pair = []
    for name in ("rapt", "eager"):
        torch.manual_seed(0)
        make = getattr(transformers, auto).from_config
        pair.append(make(copy.deepcopy(config), attn_implementation=name).to(device).eval())
    return pair


def batch(device, padding):
    tokens = torch.randint(2, 97, (3, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.tensor(PADDINGS[padding])
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device)}


@torch.no_grad()
def assert_same_outputs(pair, inputs, valid=...):
    got, want = (model(**inputs)[0][valid] for model in pair)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


def assert_same_generation(pair, inputs, **options):
    options |= {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
    got, want = (model.generate(**inputs, **options, disable_compile=True) for model in pair)
    assert torch.equal(got.sequences, want.sequences)
    torch.testing.assert_close(got.logits, want.logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("padding", PADDINGS)
def test_padded_forward(device, padding, rapt_calls):
    inputs = batch(device, padding)
    assert_same_outputs(models(device), inputs, inputs["attention_mask"].bool())
    assert len(rapt_calls) == 2
    assert all(("mask" in call) == (padding == "holes") for call in rapt_calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", PADDINGS)
def test_generation(device, padding, cache, rapt_calls):
    assert_same_generation(models(device), batch(device, padding), cache_implementation=cache)
    assert len(rapt_calls) == 2 * 6
    if padding in ("none", "left"):
        assert not any("mask" in call for call in rapt_calls)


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


def test_a_custom_four_axis_mask():
    inputs = batch("cpu", "none") | {"attention_mask": torch.randn(3, 1, 9, 9)}
    assert_same_outputs(models("cpu"), inputs)


def test_sequences_packed_by_their_positions():
    positions = torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]])
    inputs = {"input_ids": batch("cpu", "none")["input_ids"], "position_ids": positions}
    assert_same_outputs(models("cpu"), inputs | {"use_cache": False})


def test_a_mask_that_the_model_changes_in_place():
    def hide_key_1(_module, _args, kwargs):
        kwargs["attention_mask"][:, :, :, 1] = torch.finfo(torch.float32).min

    pair = models("cpu")
    for model in pair:
        model.model.layers[1].register_forward_pre_hook(hide_key_1, with_kwargs=True)
    inputs = batch("cpu", "right")
    assert_same_outputs(pair, inputs, inputs["attention_mask"].bool())


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {}),
        ("gemma2", {"attn_logit_softcapping": 0.5}),
        ("gpt_oss", {"num_local_experts": 2, "num_experts_per_tok": 1}),
    ],
)
def test_windows_softcaps_and_sinks(family, settings, cache):
    pair = models("cpu", family, sliding_window=4, **settings)
    assert_same_generation(pair, batch("cpu", "left"), cache_implementation=cache)


@pytest.mark.parametrize("padding", ["none", "right"])
def test_encoders_cross_attention_and_position_bias(padding, rapt_calls):
    inputs = batch("cpu", padding)
    assert_same_outputs(models("cpu", "bert", "AutoModel"), inputs)
    sizes = {"vocab_size": 97, "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1}
    pair = models("cpu", "t5", "AutoModel", sizes)
    assert_same_outputs(pair, inputs | {"decoder_input_ids": inputs["input_ids"][:, :5]})
    assert rapt_calls


def test_a_compiled_model():
    fast, eager = models("cpu")
    fast.forward = torch.compile(fast.forward, backend="eager")
    assert_same_generation([fast, eager], batch("cpu", "left"), cache_implementation="static")


def test_what_rapt_cannot_do_raises():
    model, _ = models("cpu", attention_dropout=0.1)
    inputs = batch("cpu", "left")
    with pytest.raises(NotImplementedError, match="backward"):
        model(**inputs).logits.sum().backward()
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(**inputs, output_attentions=True)
    with pytest.raises(NotImplementedError, match="cu_seq_lens_q"):
        model(**inputs, cu_seq_lens_q=torch.tensor([0, 4, 27]))
    with pytest.raises(NotImplementedError, match="dropout"):
        model.train()(**inputs)
