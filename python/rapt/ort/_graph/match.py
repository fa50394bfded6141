"""One attention that is spelt out, and can be fused."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from rapt.ort._graph.operands import Axes, Operand
from rapt.ort._graph.scores import Scores

# A score adds nothing to the first, and beside the second a score of any real size has all weight.
ABSORBS_SCORES, HIDES_SCORES = -1e30, -1e4


class NotFusedError(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Match:
    softmax: ir.Node
    scores: Scores
    q: Operand
    k: Operand  # in q's form
    v: Operand
    y: ir.Value  # is Transpose(output, y_axes)
    y_axes: Axes

    @property
    def mask_inputs(self) -> list[ir.Value]:
        return [mask.value for mask in self.scores.masks]


def reaches(start: ir.Value, end: ir.Value | None, targets: Collection[ir.Value] | None) -> bool:
    """Whether `start` flows, other than through `end`, into one of `targets` or out of a subgraph.

    Without `targets`, the question is whether it flows into any output.
    """
    pending, seen = [start], {start, end}
    while pending:
        value = pending.pop()
        leaves = value.is_graph_output() and (targets is None or value.graph is not start.graph)
        if leaves or value in (targets or ()):
            return True
        fresh = {x for node in value.consumers() for x in node.outputs} - seen
        seen |= fresh
        pending += fresh
    return False
