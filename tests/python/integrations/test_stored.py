"""What users have stored with an earlier release still loads, and is right. See stored/make.py."""

import pickle
from pathlib import Path

import numpy as np
import torch
from harness.checks import assert_right
from harness.simple import normal

import rapt
import rapt.torch

STORED = Path(__file__).with_name("stored")


def test_an_exported_program():
    program = torch.export.load(STORED / "program.pt2")
    graphs = [module.graph for module in program.graph_module.modules()]
    called = {str(node.target) for graph in graphs for node in graph.nodes}
    operators = ("attention", "attention_into", "merge", "append", "step_cache")
    assert called >= {f"rapt.{name}.default" for name in operators}

    shapes = [(2, 2, 4, 8), (2, 2, 2, 8), (2, 2, 2, 8), (2, 9, 2, 8), (2, 9, 2, 8), (4,)]
    q, k, v, k_cache, v_cache, sinks = (
        normal("cpu", *shape, dtype=torch.float32, seed=seed) for seed, shape in enumerate(shapes)
    )
    lens, keys, values = torch.tensor([5, 1], dtype=torch.int32), k_cache.clone(), v_cache.clone()
    for index, first in enumerate(lens.tolist()):
        keys[index, first : first + 4] = torch.cat([k[index], v[index]])
        values[index, first : first + 4] = torch.cat([v[index], k[index]])

    merged, lse, stepped = program.module()(q, k, v, k_cache, v_cache, lens, sinks)
    assert torch.equal(k_cache, keys) and torch.equal(v_cache, values)
    options = {"causal": True, "softcap": 5.0, "sinks": sinks}
    assert_right(merged, lse, q, keys, values, layout="bshd", kv_lens=lens + 2, **options)
    assert_right(stepped, None, q, keys, values, layout="bshd", kv_lens=lens + 4)


def test_pickled_quantized_tensors():
    x, *stored = pickle.loads((STORED / "quantized.pickle").read_bytes())
    fp8, mxfp8 = (each.data.astype(np.float64) for each in stored)
    exact = [fp8 * stored[0].scale[:, None, None], mxfp8 * 2.0 ** (stored[1].scale - 127.0)]
    for each, values in zip(stored, exact, strict=True):
        assert type(each) is rapt.Quantized and (each.layout, each.per) == (None, None)
        np.testing.assert_allclose(each.dequantize(), values, rtol=2**-23)
        assert np.linalg.norm(values - x) < 4e-2 * np.linalg.norm(x)
    result = rapt.attention(x, *stored, return_lse=True)
    tensors = (torch.from_numpy(each.astype(np.float32)) for each in (*result, x, *exact))
    assert_right(*tensors)
