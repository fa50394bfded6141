"""The Attention node tests of the installed onnx package."""

import functools
import importlib

import onnx.backend.test.case.node as node_tests
from onnx.backend.test.runner import Runner


@functools.cache
def attention_node_cases():
    """Those of one Attention node, without their expansions into other operators."""
    # Importing a module makes its cases. collect_testcases imports every operator's, for a minute.
    importlib.import_module(f"{node_tests.__name__}.attention")
    cases = [
        case
        for case in node_tests._NodeTestCases
        if [node.op_type for node in case.model.graph.node] == ["Attention"]
    ]
    assert len(cases) >= 80, f"onnx has only {len(cases)} cases; 1.23 or later is needed"
    return cases


def assert_passes(case, outputs):
    """Compares NumPy outputs as onnx's own runner does."""
    [(_, expected)] = case.data_sets
    Runner.assert_similar_outputs(expected, outputs, rtol=case.rtol, atol=case.atol)
