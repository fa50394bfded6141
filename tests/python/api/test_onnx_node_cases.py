"""Every Attention node test of the installed onnx package, through rapt.onnx_attention."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from harness.onnx_nodes import assert_passes, attention_node_cases

import rapt


def to_gpu(array):
    if array.dtype != ml_dtypes.bfloat16:
        return torch.tensor(array, device="cuda")
    return torch.tensor(array.astype(np.float32), device="cuda").bfloat16()


def from_gpu(tensor):
    if tensor.dtype != torch.bfloat16:
        return tensor.cpu().numpy()
    return tensor.float().cpu().numpy().astype(ml_dtypes.bfloat16)


@pytest.mark.parametrize("case", attention_node_cases(), ids=lambda case: case.name)
def test_node_case(device, case):
    [node], [(arrays, _)] = case.model.graph.node, case.data_sets
    given = map(to_gpu, arrays) if device == "cuda" else iter(arrays)
    inputs = [next(given) if name else None for name in node.input]
    options = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    options["num_outputs"] = len(node.output)

    kernel = rapt.explain_onnx_attention(*inputs, **options).kernel
    assert kernel.startswith("cpu_") == (device == "cpu")
    outputs = rapt.onnx_attention(*inputs, **options)
    named = [output for name, output in zip(node.output, outputs, strict=True) if name]
    assert_passes(case, list(map(from_gpu, named)) if device == "cuda" else named)
