"""Attention whose MatMuls join the batch and the heads into one axis, as `torch.bmm` needs.

Its scores are reshaped to four axes for a mask, and back. Seen from outside all those Reshapes, it
is attention on four axes.
"""

import itertools
from dataclasses import replace

import onnx_ir as ir

from rapt.ort._graph.extents import Shape, product
from rapt.ort._graph.facts import Facts
from rapt.ort._graph.match import Match, NotFusedError
from rapt.ort._graph.operands import Operand, made_by, sources, unchanged_input
from rapt.ort._graph.scores import Mask

_IN_ORDER = (0, 1, 2, 3)
_REASON = "it reshapes its scores, and is not known to keep each head's together"


def reshapes_of(steps: list[ir.Value], facts: Facts) -> list[ir.Value]:
    return [x for x in steps if made_by(x, "Reshape") and unchanged_input(x, facts) is None]


def _separate(value: ir.Value, axes: tuple[int, ...], outer: Shape, facts: Facts) -> Operand:
    for joined in sources(Operand(value, axes), facts):
        shape, reshape = facts[joined.value].shape or (), made_by(joined.value, "Reshape")
        is_joined = reshape and joined.axes[0] == 0 and shape[0] == product(*outer)
        if reshape and is_joined and facts[reshape.inputs[0]].shape == (*outer, *shape[1:]):
            rest = (axis + 1 for axis in joined.axes[1:])
            return Operand(reshape.inputs[0], (0, 1, *rest), joined.factor)
    raise NotFusedError(_REASON)


def _separate_mask(mask: Mask, outer: Shape, facts: Facts) -> Mask:
    shape = facts[mask.value].shape or ()
    if len(facts[mask.scores].shape or ()) == 4 or len(shape) < 3 or shape[0] == 1:
        return mask
    if shape[0] != product(*outer) or not isinstance(outer[1], int):
        raise NotFusedError(_REASON)
    return replace(mask, heads=outer[1])


def with_separate_heads(found: Match, steps: list[ir.Value], facts: Facts) -> Match:
    """`steps` are its scores and weights."""
    shapes = [facts[each].shape or () for each in steps]
    joined, reshapes = shapes[0], reshapes_of(steps, facts)
    outer = next((shape[:2] for shape in shapes if len(shape) == 4), ())
    # A mask that widened the scores would make the last Reshape fail.
    proven = (
        len(joined) == len(shapes[-1]) == 3
        and outer
        and product(*outer) == joined[0]
        and all(facts[each].shape in (joined, (*outer, *joined[1:])) for each in reshapes)
        and all(
            len(a) == len(b) or value in reshapes
            for value, (a, b) in zip(steps[1:], itertools.pairwise(shapes), strict=True)
        )
        and shapes[-1] == joined
    )
    results = (node.outputs[0] for node in found.y.consumers() if node.graph is found.softmax.graph)
    wanted = (*outer, *(facts[found.y].shape or ())[1:])
    y = next((x for x in results if made_by(x, "Reshape") and facts[x].shape == wanted), None)
    if not proven or y is None:
        raise NotFusedError(_REASON)
    q, k, v = (_separate(x.value, x.axes, outer, facts) for x in (found.q, found.k, found.v))
    if v.factor != 1 or v.axes != _IN_ORDER or q.axes != _IN_ORDER:
        raise NotFusedError(_REASON)
    masks = tuple(_separate_mask(mask, outer, facts) for mask in found.scores.masks)
    return Match(found.softmax, replace(found.scores, masks=masks), q, k, v, y, _IN_ORDER)
