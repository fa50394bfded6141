"""Graphs that spell attention out, written in ONNX's text form."""

import re

import numpy as np
import onnx
from onnx import helper, numpy_helper

from harness.sessions import normal, onnx_type

FUSED = "ScaledDotProductAttention"
LOWEST = np.finfo(np.float32).min
PLAIN = """
    kt = Transpose<perm = [0, 1, 3, 2]>(k)
    products = MatMul(q, kt)
    scaled = Mul(products, quarter)
    scores = Add(scaled, mask)
    weights = Softmax<axis = -1>(scores)
    y = MatMul(weights, v)
"""
FEEDS = {name: normal(seed, np.float32, 2, 4, 9, 16) for seed, name in enumerate("qkv")}
FEEDS["mask"] = normal(3, np.float32, 2, 1, 9, 9)
CONSTANTS = {"quarter": np.float32(0.25), "zero": np.float32(0), "lowest": LOWEST}


def model_of(body, feeds=FEEDS, constants=CONSTANTS, outputs=("y",), opset=17, open_axes=()):
    """`open_axes` of each input get a name of their own, in place of their extent."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} test () => () {{ {body} }}")
    used = set(re.findall(r"\w+", body))
    for name, array in feeds.items():
        shape = [f"{name}_{x}" if x in open_axes else n for x, n in enumerate(array.shape)]
        model.graph.input.append(helper.make_tensor_value_info(name, onnx_type(array), shape))
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(constants[name]), name) for name in used & set(constants)
    )
    model.graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    return model
