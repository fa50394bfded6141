"""com.microsoft's Attention projects its input first. That MatMul stays with ONNX Runtime."""

import onnx_ir as ir

from rapt.ort._graph.editing import Editor
from rapt.ort._graph.facts import Fact, Facts
from rapt.ort._graph.match import NotFusedError
from rapt.ort._graph.served import why_not_served
from rapt.ort._plugin import DOMAIN

OPERATOR = "ProjectedAttention"


def split(attention: ir.Node, facts: Facts) -> ir.Node:
    """Gives the node that attends, or raises NotFusedError."""
    if len(attention.inputs) < 2 or None in attention.inputs[:2]:
        raise NotFusedError("it has no weights")
    source, weights, *rest = attention.inputs
    shape = (*(facts[source].shape or ())[:2], *(facts[weights].shape or ())[1:])
    fact = Fact(facts[weights].dtype, shape if len(shape) == 3 else None)
    # A stand-in outside the graph, since the answer may be no.
    facts[stand_in := ir.Value()] = fact
    outputs = [ir.Value(name=each.name) for each in attention.outputs]
    inputs = [stand_in, *(x and ir.Value() for x in rest)]
    asked = ir.Node(DOMAIN, OPERATOR, inputs, attention.attributes.values(), outputs=outputs)
    if reason := why_not_served(asked, facts):
        raise NotFusedError(reason)

    editor = Editor(attention, facts)
    facts[projected := editor.value("MatMul", source, weights)] = fact
    results = [each for each in attention.outputs if each.name]
    node = editor.node(OPERATOR, [projected, *rest], attention.attributes, DOMAIN, len(results))
    node.name = attention.name or node.name
    for old, new in zip(results, node.outputs, strict=True):
        editor.replace(old, new)
    editor.finish()
    return node
