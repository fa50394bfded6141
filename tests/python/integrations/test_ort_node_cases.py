"""Every Attention node test of the onnx package, through the plugin."""

import pytest
from harness.onnx_nodes import assert_passes, attention_node_cases
from harness.sessions import on_routes, run_on_rapt

import rapt.ort

on_cases = pytest.mark.parametrize("case", attention_node_cases(), ids=lambda case: case.name)


def check(case, model, target):
    [(inputs, _)] = case.data_sets
    feeds = {each.name: array for each, array in zip(case.model.graph.input, inputs, strict=True)}
    assert_passes(case, run_on_rapt(model, feeds, target))


@on_routes
@on_cases
def test_as_it_is(case, target):
    check(case, case.model, target)


@on_routes
@on_cases
def test_rewritten_as_for_the_cuda_provider(case, target):
    model = rapt.ort.rewrite(case.model.SerializeToString())
    assert b"ai.rapt" in model
    check(case, model, target)


def test_all_three_opsets_are_among_them():
    assert {23, 24, 25} <= {case.model.opset_import[0].version for case in attention_node_cases()}
