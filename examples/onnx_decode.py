"""Decodes with an ONNX model whose KV cache is updated in place, and checks it against a prefill.

TensorScatter writes the new keys and values into the cache, and Attention reads the first
`nonpad_kv_seqlen` of them. Binding one OrtValue to a cache's input and output keeps it in place.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper

import rapt.ort

BATCH, HEADS, KV_HEADS, HEAD_SIZE, CAPACITY = 2, 8, 2, 64, 256
CACHE_SHAPE = [BATCH, KV_HEADS, CAPACITY, HEAD_SIZE]
NVIDIA = 0x10DE

Tokens = dict[str, np.ndarray]


def build_model() -> bytes:
    def floats(name: str, heads: int, tokens: int | str) -> Any:
        shape = [BATCH, heads, tokens, HEAD_SIZE]
        return helper.make_tensor_value_info(name, TensorProto.FLOAT16, shape)

    def integers(name: str) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.INT64, [BATCH])

    attention_inputs = ["q", "k_present", "v_present", "", "", "", "lengths"]
    nodes = [
        helper.make_node("TensorScatter", ["k_past", "k", "starts"], ["k_present"]),
        helper.make_node("TensorScatter", ["v_past", "v", "starts"], ["v_present"]),
        helper.make_node("Attention", attention_inputs, ["y"], "attention", is_causal=1),
    ]
    inputs = [floats("q", HEADS, "new"), integers("starts"), integers("lengths")]
    outputs = [floats("y", HEADS, "new")]
    for name in "kv":
        inputs += [floats(name, KV_HEADS, "new"), floats(f"{name}_past", KV_HEADS, CAPACITY)]
        outputs.append(floats(f"{name}_present", KV_HEADS, CAPACITY))
    graph = helper.make_graph(nodes, "decoder", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 24)], ir_version=11)
    return model.SerializeToString()


class Decoder:
    def __init__(self, session: Any, device: str) -> None:
        self.session, self.device, self.length = session, device, 0
        # What a cache holds past its length never matters, so it needs no clearing.
        place = ("cpu",) if device == "cpu" else ("gpu", 0, NVIDIA)
        allocate = onnxruntime.OrtValue.ortvalue_from_shape_and_type
        self.caches = {name: allocate(CACHE_SHAPE, np.float16, *place) for name in "kv"}
        self.addresses: set[tuple[int, int]] = set()

    def attend(self, tokens: Tokens) -> np.ndarray:
        starts = np.full(BATCH, self.length, np.int64)
        self.length += tokens["q"].shape[2]
        lengths = np.full(BATCH, self.length, np.int64)
        binding = self.session.io_binding()
        for name, array in (tokens | {"starts": starts, "lengths": lengths}).items():
            binding.bind_cpu_input(name, np.ascontiguousarray(array))
        binding.bind_output("y")
        for name, cache in self.caches.items():
            binding.bind_ortvalue_input(f"{name}_past", cache)
            binding.bind_ortvalue_output(f"{name}_present", cache)
        self.session.run_with_iobinding(binding)
        y, k_cache, v_cache = binding.get_outputs()
        self.addresses.add((k_cache.data_ptr(), v_cache.data_ptr()))
        return y.numpy().copy()


def random_tokens(count: int) -> Tokens:
    random = np.random.default_rng(0)
    return {
        name: random.standard_normal((BATCH, heads, count, HEAD_SIZE)).astype(np.float16)
        for name, heads in (("q", HEADS), ("k", KV_HEADS), ("v", KV_HEADS))
    }


def decode(decoder: Decoder, tokens: Tokens) -> np.ndarray:
    steps = [
        decoder.attend({name: array[:, :, step : step + 1] for name, array in tokens.items()})
        for step in range(tokens["q"].shape[2])
    ]
    return np.concatenate(steps, axis=2)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    device = parser.parse_args(argv).device
    session = rapt.ort.session(build_model(), device=device, provider_options={"log_kernels": 1})

    tokens, decoder = random_tokens(100), Decoder(session, device)
    decoded = decode(decoder, tokens).astype(np.float64)
    prefilled = Decoder(session, device).attend(tokens).astype(np.float64)
    difference = np.linalg.norm(decoded - prefilled) / np.linalg.norm(prefilled)
    print(f"{decoder.length} steps on {device}; places of the cache: {len(decoder.addresses)}")
    print(f"relative difference from one prefill: {difference:.1e}")


if __name__ == "__main__":
    main()
