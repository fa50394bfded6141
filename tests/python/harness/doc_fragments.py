"""What the docs' fragments take for granted. An example that is not listed here must be whole.

A Python fragment's function yields the names that it needs, and then checks what it made of them.
"""

import contextlib
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper

import rapt
from harness import spelt_out
from harness.reference import reference

PYTHON = {}

# By page: the code before and after a fragment.
NATIVE = {
    "quantization.md": (
        """#include <rapt/rapt.hpp>
        int main() {
          constexpr int64_t batch = 1, heads = 1, tokens = 1;
          uint8_t bits[128], scales[4];
          float ones[128], result[128];
          std::fill_n(ones, 128, 1.0F);
          const rapt::Tensor q(ones, {1, 1, 1, 128}), k = q, v = q, out(result, {1, 1, 1, 128});
        """,
        "return result[127] == 1 ? 0 : 1; }",
    ),
    # Only compiled: examples/ort_session.cpp runs the same steps.
    "onnx.md": (
        """#include <onnxruntime_cxx_api.h>
        void open(Ort::Env& env, Ort::SessionOptions& options,
                  const Ort::KeyValuePairs& provider_options) {
        """,
        "}",
    ),
}


def around(page, words):
    """Registers the surroundings of the fragment that has these words."""
    return lambda function: PYTHON.setdefault((page, words), contextlib.contextmanager(function))


def assert_attends(out, q, k, v, **options):
    """For one sequence."""
    (want,) = reference(q, k, v, **options)
    got = out.transpose(0, 1) if options.get("layout") == "thd" else out[0]
    torch.testing.assert_close(got.double(), want.out, atol=1e-5, rtol=1e-5)


def serving_step(device):
    q, k, v = torch.randn(3, 3, 2, 16, device=device)
    k_pool, v_pool = torch.randn(2, 4, 4, 2, 16, device=device)
    integers = {"cached": [5], "cu_seqlens": [0, 3], "table": [[3, 1]]}
    tensors = {name: torch.tensor(values, device=device) for name, values in integers.items()}
    names = {"q": q, "k": k, "v": v, "k_pool": k_pool, "v_pool": v_pool, **tensors}
    options = {"layout": "thd", "causal": True, "cu_seqlens_q": tensors["cu_seqlens"]}
    return names, options | {"kv_lens": tensors["cached"] + 3, "page_table": tensors["table"]}


@around("serving.md", "slots=")
def at_slots():
    names, _ = serving_step("cpu")
    yield (names := names | {"slots": torch.tensor([5, 6, 7])})
    assert torch.equal(names["v_pool"][1, 1:], names["v"])


@around("serving.md", "rapt.append")
def step():
    names, options = serving_step("cpu")
    yield names
    assert torch.equal(names["v_pool"][1, 1:], names["v"])
    assert_attends(*(names[name] for name in ("out", "q", "k_pool", "v_pool")), **options)


@around("serving.md", '["shared_prefix"]')
def shared_pages():
    q, (k_pool, v_pool) = torch.randn(8, 2, 16), torch.randn(2, 264, 16, 2, 16)
    table = torch.cat([torch.arange(256).expand(8, -1), torch.arange(256, 264)[:, None]], 1)
    options = {"layout": "thd", "q_lens": [1] * 8, "kv_lens": [4100] * 8, "page_table": table}
    names = {"q": q, "k_pool": k_pool, "v_pool": v_pool, "step_options": dict(options)}
    yield names
    assert rapt.explain(q, k_pool, v_pool, **names["step_options"]).prefix_kernel
    torch.testing.assert_close(names["out"], rapt.attention(q, k_pool, v_pool, **options))


@around("serving.md", "CUDAGraph")
def graph():
    names, options = serving_step("cuda")
    names |= {"step_options": options, "next_lens": options["kv_lens"] - 2}
    yield names
    assert_attends(*(names[name] for name in ("out", "q", "k_pool", "v_pool")), **options)


@around("serving.md", "rapt.merge")
def shared_prefix():
    q, (k, v) = torch.randn(1, 2, 3, 16), torch.randn(2, 1, 2, 9, 16)
    names = {"q": q}
    names["k_prefix"], names["k_own"] = k.split(5, dim=2)
    names["v_prefix"], names["v_own"] = v.split(5, dim=2)
    yield names
    assert_attends(names["out"], q, k, v, causal=True)


@around("quantization.md", "rapt.append")
def eight_bit_cache():
    q, k, v = torch.randn(3, 1, 2, 8, 32)
    new = torch.zeros(1, 2, 1, 32)
    names = {"q": q, "k": k, "v": v, "new_k": new, "new_v": new, "kv_lens": [7]}
    yield names
    k8, v8 = names["k8"].dequantize(), names["v8"].dequantize()
    assert not v8[:, :, 7].any()
    assert_attends(*(x[:, :, :7] for x in (names["out"], q, k8, v8)), causal=True)


@around("quantization.md", "out=out8")
def eight_bit_output():
    names = dict(zip("qkv", torch.randn(3, 1, 2, 8, 32), strict=True))
    (want,) = reference(**names, causal=True)
    yield names
    torch.testing.assert_close(
        names["out8"].dequantize()[0].double(), want.out, atol=1e-3, rtol=1 / 16
    )


@around("operators.md", "rapt.onnx_attention")
def operator():
    q, k, v, past_key, past_value = torch.randn(5, 1, 2, 3, 16)
    names = {"q": q, "k": k, "v": v, "past_key": past_key, "past_value": past_value}
    names |= {"k_cache": k, "v_cache": v, "lens": torch.tensor([3])}
    yield names
    keys, values = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    assert torch.equal(names["present_key"], keys)
    assert_attends(names["y"], q, keys, values, causal=True)


def onnx_model(node, input_type, shape):
    (source, *_), (result,) = node.input, node.output
    inputs = [helper.make_tensor_value_info(source, input_type, shape)]
    graph = helper.make_graph(
        [node], "model", inputs, [helper.make_empty_tensor_value_info(result)]
    )
    opsets = [helper.make_opsetid("", 23)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def attention_model(source, result, element=TensorProto.FLOAT):
    return onnx_model(helper.make_node("Attention", [source] * 3, [result]), element, [1, 2, 3, 16])


@around("onnx.md", "exported.onnx")
def explained():
    Path("exported.onnx").write_bytes(spelt_out.model_of(spelt_out.PLAIN).SerializeToString())
    names = {}
    yield names
    assert names["attention"].kernel in rapt.kernels()


@around("onnx.md", "model.onnx")
def session():
    Path("model.onnx").write_bytes(attention_model("input_ids", "logits"))
    x = torch.randn(1, 2, 3, 16)
    names = {"tokens": x.numpy()}
    yield names
    assert names["session"].get_providers()[0] == "RaptExecutionProvider"
    assert_attends(torch.from_numpy(names["logits"]), x, x, x)


@around("onnx.md", "log_kernels")
def logged_session():
    names = {"model": attention_model("x", "y")}
    yield names
    assert names["session"].get_providers()[0] == "RaptExecutionProvider"


@around("onnx.md", "bind_ortvalue_input")
def bound_cache():
    model = attention_model("k_past", "k_present", TensorProto.FLOAT16)
    session = rapt.ort.session(model, device="cuda")
    names = {"onnxruntime": onnxruntime, "np": np, "shape": [1, 2, 3, 16]}
    names["binding"] = session.io_binding()
    yield names
    assert names["binding"].get_outputs()[0].data_ptr() == names["cache"].data_ptr()
