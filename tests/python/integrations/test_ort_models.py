"""Models as people have them give the same answers, with every attention on rapt."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from harness import exported_models
from harness.sessions import CPU, Profiled, assert_close, on_routes, run, without_rapt
from huggingface_hub import hf_hub_download
from onnxruntime.transformers import fusion_options, optimizer

import rapt.ort

FUSED = "ScaledDotProductAttention"
# PyTorch's newer exporter fails on T5's SDPA.
EXPORTS = [
    (name, implementation, exporter)
    for name in exported_models.MODELS
    for implementation in ("eager", "sdpa")
    for exporter in ("dynamo", "torchscript")
    if (name, implementation, exporter) != ("t5", "sdpa", "dynamo")
]


def assert_all_on_rapt(profiled, operator, count):
    assert profiled.on_rapt().count(operator) == count
    left = [name for name, provider in profiled.placed if provider != rapt.ort.PROVIDER]
    assert not [name for name in left if "Softmax" in name or "Attention" in name]


@pytest.fixture(scope="module", params=EXPORTS, ids="-".join)
def exported(request, tmp_path_factory):
    name, implementation, exporter = request.param
    model = exported_models.MODELS[name](implementation)
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    exported_models.export(model, path, dynamo=exporter == "dynamo")
    return model.double(), path


@on_routes
def test_an_export_of_pytorch(exported, target):
    model, path = exported
    theirs = without_rapt(path)
    with Profiled(path, target) as ours:
        for batch, length in ((3, 40), (1, 1)):
            inputs = model.inputs(batch, length)
            feeds = {name: tensor.numpy() for name, tensor in inputs.items()}
            with torch.no_grad():
                exact = model(
                    *(x.double() if x.is_floating_point() else x for x in inputs.values())
                )
            exact = [exact] if torch.is_tensor(exact) else exact
            for got, by_runtime, want in zip(
                ours.run(feeds), run(theirs, feeds), exact, strict=True
            ):
                assert_close(got, by_runtime)
                assert_close(got, want.numpy())
    assert_all_on_rapt(ours, FUSED, 2 * model.attentions)


@pytest.mark.parametrize(
    "exported", [x for x in EXPORTS if x[0] == "llama"], indirect=True, ids="-".join
)
def test_a_decoder_neither_repeats_nor_joins_its_cache_outside_the_node(exported):
    graph = onnx.load_model_from_string(rapt.ort.rewrite(exported[1])).graph
    [node] = [each for each in graph.node if each.domain == "ai.rapt"]
    assert len(node.input) == 6 and node.input[5] == "values"
    assert node.output[1:] == [each.name for each in graph.output[1:]]
    assert [each.i for each in node.attribute if each.name == "repeats"] == [2]
    users = [x.op_type for x in graph.node if x is not node and set(x.input) & set(node.output[1:])]
    assert users == []


def optimised(source, path, multi_head):
    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    model = optimizer.optimize_model(str(source), "bert", 12, 384, options, opt_level=0)
    model.save_model_to_file(str(path))


def saved_by_a_session(source, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(source, options, [CPU])


@pytest.mark.parametrize(
    ("change", "operator"),
    [
        (lambda source, path: path.symlink_to(source), FUSED),
        (saved_by_a_session, FUSED),
        (lambda *paths: optimised(*paths, multi_head=False), "ProjectedAttention"),
        (lambda *paths: optimised(*paths, multi_head=True), "MultiHeadAttention"),
    ],
    ids=["hub", "saved", "attention", "multi_head"],
)
def test_minilm(change, operator, tmp_path):
    source, path = (
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
        tmp_path / "m.onnx",
    )
    change(source, path)
    tokens = np.random.default_rng(0).integers(1000, 20000, (3, 70))
    mask = np.arange(70) < np.array([[70], [33], [1]])
    feeds = {"input_ids": tokens, "attention_mask": 1 * mask, "token_type_ids": 0 * tokens}
    with Profiled(path, "cpu") as ours:
        assert_close(ours.run(feeds)[0], run(without_rapt(path), feeds)[0])
    assert_all_on_rapt(ours, operator, 6)
