"""Adds nodes to a graph, and takes out those that they make needless."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from rapt.ort._graph.facts import Fact, Facts


class Editor:
    """Puts new nodes before `place`. The graph needs sorting afterwards."""

    def __init__(self, place: ir.Node, facts: Facts) -> None:
        self._place, self._facts = place, facts
        # A graph's own fresh names may be in use in a graph around it, or inside it.
        self._names = (f"{place.outputs[0].name}/rapt_{index}" for index in itertools.count())
        self._replaced: list[ir.Value] = []

    def node(
        self,
        operator: str,
        inputs: Sequence[ir.Value | None],
        attributes: Any = None,
        domain: str = "",
        outputs: int = 1,
    ) -> ir.Node:
        node = ir.node(operator, inputs, attributes, domain=domain, num_outputs=outputs)
        for named in (node, *node.outputs):
            named.name = next(self._names)
        self._place.graph.insert_before(self._place, node)
        return node

    def value(self, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return self.node(operator, inputs, attributes).outputs[0]

    def constant(self, numbers: Any, dtype: ir.DataType = ir.DataType.INT64) -> ir.Value:
        return self.value("Constant", value=ir.tensor(np.array(numbers, dtype.numpy())))

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        fact = self._facts[new] = self._facts[old]
        name, old.name = old.name, next(self._names)
        new.name, new.type, new.shape = name, old.type, old.shape
        declare(new, fact)
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        self._replaced.append(old)

    def finish(self) -> None:
        _remove_unused(self._replaced)


def declare(value: ir.Value, fact: Fact) -> None:
    """States what ONNX Runtime cannot infer for a custom operator's output."""
    if value.type is None and fact.dtype is not None:
        value.dtype = fact.dtype
    if value.shape is None and value.type is not None and fact.shape is not None:
        value.shape = ir.Shape([each if isinstance(each, int) else None for each in fact.shape])


def _remove_unused(values: Iterable[ir.Value]) -> None:
    def is_unused(value: ir.Value) -> bool:
        return not (value.uses() or value.is_graph_output() or value.is_graph_input())

    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.producer()
        if value.is_initializer() and is_unused(value):
            del value.graph.initializers[value.name]
        elif node is not None and node.graph is not None and all(map(is_unused, node.outputs)):
            pending += filter(None, node.inputs)
            node.graph.remove(node, safe=True)
