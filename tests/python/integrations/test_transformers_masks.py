"""Models that compute with their mask, or go without one, also while they are traced."""

import copy
import pickle

import pytest
import torch
from harness.simple import normal
from harness.tiny_models import assert_same_outputs, attend_directly, batch, models
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace

PATTERNS = {
    "causal": {},
    "or": {"or_mask_function": lambda _batch, _head, _query, key: key < 3},
    "and": {"and_mask_function": lambda _batch, _head, query, key: query - key < 3},
}
USES = {
    "sum": lambda mask: mask + 0,
    "list": lambda mask: torch.tensor(mask.tolist()),
    "numpy": lambda mask: torch.from_numpy(mask.numpy()),
    "copy": copy.deepcopy,
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
    "join": lambda mask: torch.cat([mask, mask], -1),
    "convert": lambda mask: mask.to(torch.float64),
    "map": lambda mask: torch.vmap(lambda row: row + mask)(torch.zeros(2)),
}
TRACERS = {
    "jit": lambda module, inputs: jit_trace(module, inputs, check_trace=False),
    "export": lambda module, inputs: torch.export.export(module, inputs, strict=False).module(),
    "strict": lambda module, inputs: torch.export.export(module, inputs, strict=True).module(),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "compile": lambda module, _inputs: torch.compile(module, backend="aot_eager", fullgraph=True),
}


def config_for(attention):
    import transformers

    import rapt.transformers  # noqa: F401

    return transformers.LlamaConfig(attn_implementation=attention)


def causal_mask(config, padding, **pattern):
    from transformers.masking_utils import create_causal_mask

    return create_causal_mask(config, torch.zeros(*padding.shape, 1), padding, None, **pattern)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_model_sees_the_mask_of_eager_attention(pattern, use):
    padding = batch("cpu", "holes")["attention_mask"]
    got, want = (
        USES[use](causal_mask(config_for(name), padding, **PATTERNS[pattern]))
        for name in ("rapt", "eager")
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_a_mask_keeps_the_padding_that_it_was_made_from():
    padding = batch("cpu", "left")["attention_mask"].bool()
    got, want = (causal_mask(config_for(name), padding) for name in ("rapt", "eager"))
    padding.fill_(True)
    assert torch.equal(got, want)


def test_a_mask_that_is_moved_nowhere_stays_lengths(rapt_calls):
    mask = causal_mask(config_for("rapt"), batch("cpu", "left")["attention_mask"])
    q = normal("cpu", 3, 2, 9, 8, dtype=torch.float32)
    attend_directly(q, q, q, mask.to("cpu", torch.float32).contiguous())
    assert "kv_starts" in rapt_calls[0] and "mask" not in rapt_calls[0]


class Layer(torch.nn.Module):
    def __init__(self, computes):
        from transformers import AttentionInterface
        from transformers.masking_utils import create_causal_mask

        super().__init__()
        self.config, self.computes = config_for("rapt"), computes
        self.make_mask, self.attend = create_causal_mask, AttentionInterface()["rapt"]

    def forward(self, x, padding):
        mask = self.make_mask(self.config, x[:, 0], padding, None)
        if self.computes:
            mask = mask.to(x.dtype) + torch.arange(9.0)
        return self.attend(self, x, x, x, mask)[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("computes", [False, True])
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_mask_follows_new_padding(tracer, computes, rapt_calls):
    first, x = (normal("cpu", 3, 2, 9, 8, dtype=torch.float32, seed=seed) for seed in range(2))
    example = (first, batch("cpu", "none")["attention_mask"])
    traced = TRACERS[tracer](Layer(computes), example)
    traced(*example)
    padding = batch("cpu", "holes")["attention_mask"]
    mask = causal_mask(config_for("eager"), padding) + computes * torch.arange(9.0)
    want = torch.nn.functional.scaled_dot_product_attention(x, x, x, mask).transpose(1, 2)
    torch.testing.assert_close(traced(x, padding)[padding.bool()], want[padding.bool()])
    assert rapt_calls or "rapt.attention" in traced.print_readable(print_output=False)


@pytest.mark.parametrize("assigns", [False, True])
def test_a_mask_that_is_changed_while_it_is_compiled(assigns):
    layer, x = Layer(False), normal("cpu", 3, 2, 9, 8, dtype=torch.float32)

    def attend(padding):
        mask = layer.make_mask(layer.config, x[:, 0], padding, None)
        if assigns:
            mask[..., 1] = -1e30
        else:
            mask.masked_fill_(torch.arange(9) == 1, -1e30)
        return layer.attend(layer, x, x, x, mask)[0]

    padding = batch("cpu", "right")["attention_mask"]
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    if assigns:
        with pytest.raises(Exception, match="does not support assigning to elements of a mask"):
            compiled(padding)
    else:
        torch.testing.assert_close(compiled(padding), attend(padding))


def test_an_exported_mask_follows_new_shapes():
    fast, eager = models("cpu", use_cache=False)
    inputs = batch("cpu", "left")
    axes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    exported = torch.export.export(fast, (), inputs, dynamic_shapes=dict.fromkeys(inputs, axes))
    inputs = {name: each[1:, :6] for name, each in batch("cpu", "holes").items()}
    assert_same_outputs([exported.module(), eager], inputs, inputs["attention_mask"].bool())


@pytest.mark.parametrize("family", ["gemma4_audio", "nemotron_asr_streaming_encoder"])
def test_audio_encoders_that_compute_with_their_mask(family):
    """Gemma 4's adds it up in attention of its own, and Nemotron's reads it as booleans."""
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.2)
    default = transformers.AutoModel.from_config(config).eval()
    pair = copy.deepcopy(default), default
    pair[0].config._attn_implementation = config_for("rapt")._attn_implementation  # as in a part
    bins = getattr(pair[0].config, "num_mel_bins", 128)
    features = normal("cpu", 2, 160, bins, dtype=torch.float32)
    padding = torch.arange(160) < torch.tensor([[160], [70]])
    assert_same_outputs(pair, {"input_features": features, "attention_mask": padding})


@pytest.mark.parametrize("padding", ["none", "right"])
def test_a_layer_that_is_not_causal_under_a_causal_mask(padding, rapt_calls):
    """This is PaliGemma's language model, for which "sdpa" and "eager" differ."""
    pair = models("cpu", "gemma", against=None, use_bidirectional_attention=True)
    inputs = batch("cpu", padding)
    assert_same_outputs(pair, inputs, inputs["attention_mask"].bool())
    assert len(rapt_calls) == 2


def test_an_encoder_with_no_sdpa_and_no_mask_is_not_causal(rapt_calls):
    pair = models("cpu", "splinter", "AutoModel", against=None)
    inputs = {"input_ids": batch("cpu", "none")["input_ids"]}
    assert_same_outputs(pair, inputs)
    for layer in pair[0].modules():
        layer.is_causal = True  # as in BridgeTower
    assert_same_outputs(pair, inputs)
    assert len(rapt_calls) == 2 * 2
