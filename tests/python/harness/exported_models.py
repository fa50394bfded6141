"""Tiny Transformers models as torch.onnx.export writes them, with padded batches to feed them."""

import warnings

import torch
import transformers
from torch import nn

LAYERS, WIDTH, HEADS, KV_HEADS, WORDS = 1, 64, 4, 2, 50
SIZES = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": HEADS}
ANY = torch.export.Dim.DYNAMIC


def tokens(batch, length):
    return torch.randint(WORDS, (batch, length))


def padding(batch, length, left=False):
    """The first sequence is whole, and each later one is shorter."""
    mask = torch.arange(length) < (length - 2 * torch.arange(batch))[:, None]
    return (mask.flip(1) if left else mask).long()


class Exported(nn.Module):
    """`inputs(batch, length)` gives the arguments, and `dynamic` their axes that may change."""

    attentions = LAYERS

    def __init__(self, implementation):
        super().__init__()
        torch.manual_seed(0)
        self.model = transformers.AutoModel.from_config(
            self.config(), attn_implementation=implementation
        )
        with torch.no_grad():  # as they start, all scores are near 0 and all biases are 0
            for weight in self.model.parameters():
                weight += 0.1 * torch.randn_like(weight)
        self.eval()


class Bert(Exported):
    dynamic = ((0, 1), (0, 1))

    def config(self):
        return transformers.BertConfig(vocab_size=WORDS, num_hidden_layers=LAYERS, **SIZES)

    def inputs(self, batch, length):
        return {"ids": tokens(batch, length), "mask": padding(batch, length)}

    def forward(self, ids, mask):
        return self.model(ids, mask).last_hidden_state


class Vit(Exported):
    dynamic = ((0,),)

    def config(self):
        return transformers.ViTConfig(
            image_size=16, patch_size=4, num_hidden_layers=LAYERS, **SIZES
        )

    def inputs(self, batch, length):
        return {"pixels": torch.randn(batch, 3, 16, 16)}

    def forward(self, pixels):
        return self.model(pixels).last_hidden_state


class Llama(Exported):
    dynamic = ((0, 1), (0, 1), (0, 2), (0, 2))

    def config(self):
        return transformers.LlamaConfig(
            vocab_size=WORDS, num_hidden_layers=1, num_key_value_heads=KV_HEADS, **SIZES
        )

    def inputs(self, batch, length):
        past = length + 4
        keys, values = torch.randn(2, batch, KV_HEADS, past, WIDTH // HEADS)
        mask = padding(batch, past + length, left=True)
        return {"ids": tokens(batch, length), "mask": mask, "keys": keys, "values": values}

    def forward(self, ids, mask, keys, values):
        cache = transformers.DynamicCache()
        cache.update(keys, values, 0)
        hidden = self.model(ids, mask, past_key_values=cache).last_hidden_state
        return hidden, cache.layers[0].keys, cache.layers[0].values


class T5(Exported):
    dynamic = ((0, 1), (0, 1), (0, 1))
    attentions = 3 * LAYERS

    def config(self):
        return transformers.T5Config(
            vocab_size=WORDS, d_model=WIDTH, d_kv=16, d_ff=WIDTH, num_layers=LAYERS, num_heads=HEADS
        )

    def inputs(self, batch, length):
        source = {"ids": tokens(batch, length + 4), "mask": padding(batch, length + 4)}
        return source | {"targets": tokens(batch, length)}

    def forward(self, ids, mask, targets):
        return self.model(ids, mask, targets, use_cache=False).last_hidden_state


class Whisper(Exported):
    dynamic = ((0,), (0, 1), (0, 1))
    attentions = 3 * LAYERS

    def config(self):
        sides = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": WIDTH}
        return transformers.WhisperConfig(
            vocab_size=WORDS, d_model=WIDTH, num_mel_bins=8, max_source_positions=20,
            pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1,
            **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sides.items()},
        )  # fmt: skip

    def inputs(self, batch, length):
        targets = {"targets": tokens(batch, length), "mask": padding(batch, length)}
        return {"audio": torch.randn(batch, 8, 40)} | targets

    def forward(self, audio, targets, mask):
        return self.model(audio, None, targets, mask, use_cache=False).last_hidden_state


MODELS = {each.__name__.lower(): each for each in (Bert, Vit, Llama, T5, Whisper)}


def export(model, path, dynamo, **options):
    example = model.inputs(3, 7)
    axes = dict(zip(example, model.dynamic, strict=True))
    if dynamo:
        options["dynamic_shapes"] = [dict.fromkeys(each, ANY) for each in axes.values()]
    else:
        options["dynamic_axes"] = {
            name: {axis: f"{name}_{axis}" for axis in each} for name, each in axes.items()
        }
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model, tuple(example.values()), path, input_names=list(example), dynamo=dynamo,
            verbose=False, **options,
        )  # fmt: skip
