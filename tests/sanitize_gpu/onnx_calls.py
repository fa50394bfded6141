"""The steps of com.microsoft's operators, which Python reaches only through ONNX Runtime."""

import numpy as np
from onnx import helper

import rapt.ort


def _model(operator, inputs, attributes):
    """`inputs` are by position. The node gives only its first output."""
    feeds = {f"input_{index}": array for index, array in inputs.items()}
    names = [f"input_{index}" if index in inputs else "" for index in range(max(inputs) + 1)]
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    node = helper.make_node(operator, names, ["y"], domain="ai.rapt", **attributes)
    graph = helper.make_graph([node], "call", declared, [helper.make_empty_tensor_value_info("y")])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.rapt", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString(), feeds


def _compare_with_the_cpu(operator, inputs, attributes):
    def call(gpu):
        model, feeds = _model(operator, inputs, attributes)
        got, want = (
            rapt.ort.session(model, device=device).run(
                None, {n: x.copy() for n, x in feeds.items()}
            )
            for device in ("cpu" if gpu is None else "cuda", "cpu")
        )
        np.testing.assert_allclose(got[0], want[0], rtol=2e-2, atol=2e-2)
        return "right"

    return call


def operator_calls():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float16)

    def stored(dtype, *shape):
        return rng.integers(256, size=shape, dtype=np.uint8).view(dtype)

    heads, scale = {"num_heads": 4, "kv_num_heads": 2}, np.full((2, 1, 24), 0.01, np.float32)
    tokens = dict(enumerate(normal(3, 2, 5, 96)))
    padded = tokens | {3: normal(288), 4: np.int32([[1, 0, 1, 1, 0]] * 2), 5: normal(1, 4, 5, 5)}
    grouped = {0: normal(2, 1, 192), 5: np.int32([40, 3]), 6: np.array(41, np.int32)}
    grouped |= {3: stored(np.uint8, 2, 2, 40, 12), 4: stored(np.uint8, 2, 2, 40, 12)}
    grouped |= {12: 30 * scale, 13: scale, 14: normal(24), 15: normal(24)}
    paged = {0: normal(5, 192), 3: stored(np.int8, 6, 16, 2, 24), 4: stored(np.int8, 6, 16, 2, 24)}
    paged |= {5: np.int32([0, 1, 5]), 6: np.int32([40, 14]), 7: np.int32([[5, 1, 2], [0, 3, -1]])}
    paged |= {8: normal(48, 8) / 2, 9: normal(48, 8) / 2, 14: scale, 15: scale}
    calls = {
        "bias and padding": ("MultiHeadAttention", padded, {"num_heads": 4}),
        "norms and an int4 cache": ("GroupQueryAttention", grouped, heads),
        "int8 pages": ("PagedAttention", paged, heads | {"do_rotary": 1, "rotary_offset": 8}),
    }
    return [(name, _compare_with_the_cpu(*call)) for name, call in calls.items()]
