"""Q, K and V of a trained model, with their outliers and attention sinks, meet the bounds."""

import os
from pathlib import Path

import pytest
import torch
from harness.checks import check
from harness.inputs import integers
from harness.kernels import HALVES, on_kernels
from harness.quantized import check_quantized, values_of

import rapt

ROOT = Path(__file__).parents[3]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 11, 20, 29)
TOKENS = 600


def capture():
    """Head-major bfloat16 q, k and v of some layers, as the model reads the licence."""
    from transformers import AttentionInterface, AutoModel, AutoTokenizer

    layers = {}

    def record(module, q, k, v, mask, **options):
        layers[module.layer_idx] = [x.bfloat16().contiguous() for x in (q, k, v)]
        return AttentionInterface()["sdpa"](module, q, k, v, mask, **options)

    AttentionInterface.register("record", record)
    model = AutoModel.from_pretrained(MODEL, attn_implementation="record", dtype=torch.float32)
    text = " ".join((ROOT / "LICENSE").read_text().split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    with torch.no_grad():
        model(tokens[:, :TOKENS])
    return {layer: layers[layer] for layer in LAYERS}


@pytest.fixture(scope="module")
def activations():
    path = Path(os.environ.get("RAPT_QKV_CAPTURE", ROOT / "build-cache" / "smollm2_qkv.pt"))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        torch.save(capture(), unfinished)
        unfinished.replace(path)
    return torch.load(path)


@on_kernels(dtype=torch.bfloat16)
@pytest.mark.parametrize("layer", LAYERS)
def test_prefill_and_decode(kernel, layer, activations):
    for dtype in (dtype for dtype in HALVES if dtype in kernel.dtypes):
        q, k, v = (x.to(kernel.device, dtype) for x in activations[layer])
        if not kernel.decodes:
            check(kernel, q, k, v, causal=True)
        # Steps of decoding at several lengths, as one batch over one cache.
        ends = [4, 65, 300, TOKENS]
        caches = [x.expand(len(ends), -1, -1, -1) for x in (k, v)]
        for queries in (1, 4):
            last = torch.cat([q[:, :, end - queries : end] for end in ends])
            check(kernel, last, *caches, kv_lens=integers(ends, kernel.device), causal=True)


@on_kernels("cuda", tensor_cores=True, eight_bits=True)
@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
def test_8_bit_inputs(kernel, layer, format, activations):
    inputs = [rapt.quantize(x.to(kernel.device), format) for x in activations[layer]]
    check_quantized(kernel, inputs, [values_of(each) for each in inputs], causal=True)
