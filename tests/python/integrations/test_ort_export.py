"""A transformer from torch.onnx.export gives the same logits with and without the plugin."""

import copy

import numpy as np
import pytest
import torch
from harness.sessions import Profiled, assert_close, on_routes, run, without_rapt
from torch import nn

LAYERS, WIDTH, HEADS, KV_HEADS, WORDS = 2, 128, 4, 2, 97


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * WIDTH // HEADS)
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        heads = self.qkv(self.norm(x)).unflatten(2, (-1, WIDTH // HEADS)).transpose(1, 2)
        q, k, v = heads.split([HEADS, KV_HEADS, KV_HEADS], dim=1)
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.mix(y.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    blocks = (Block() for _ in range(LAYERS))
    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)).eval()
    path = tmp_path_factory.mktemp("export") / "transformer.onnx"
    torch.onnx.export(
        model, (torch.zeros(2, 9, dtype=torch.int64),), path, input_names=["tokens"],
        dynamic_shapes=({1: "length"},), opset_version=23, dynamo=True, verbose=False,
    )  # fmt: skip
    return path, copy.deepcopy(model).double()


@on_routes
def test_the_logits_are_the_same(exported, target):
    path, model64 = exported
    theirs = without_rapt(path)
    with Profiled(path, target) as ours:
        for length in (70, 3):
            tokens = np.random.default_rng(length).integers(WORDS, size=(2, length))
            (logits,) = ours.run({"tokens": tokens})
            assert_close(logits, run(theirs, {"tokens": tokens})[0])
            assert_close(logits, model64(torch.from_numpy(tokens)).detach().numpy())
    attention = [provider for name, provider in ours.placed if name == "Attention"]
    assert attention == ["RaptExecutionProvider"] * (2 * LAYERS)
