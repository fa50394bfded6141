"""Finds attention that is spelt out around a Softmax, and checks that one node is the same."""

import math
from dataclasses import replace

import onnx_ir as ir

from rapt.ort._graph.facts import Facts
from rapt.ort._graph.joined_heads import reshapes_of, with_separate_heads
from rapt.ort._graph.match import ABSORBS_SCORES, HIDES_SCORES, Match, NotFusedError, reaches
from rapt.ort._graph.operands import Operand, last_two_swapped, made_by, unchanged_input
from rapt.ort._graph.scores import (
    Scores,
    lies_between_products,
    scores_of,
    to_second_product,
    transposes_keys,
)

MOST_HEAD_SIZE = 1024
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)


def _with_transposed_output(found: Match, facts: Facts) -> Match:
    value = found.y
    while True:
        users = [x for x in value.consumers() if x.graph is found.softmax.graph]
        outputs = [node.outputs[0] for node in users]
        if transpose := next(filter(None, (made_by(x, "Transpose") for x in outputs)), None):
            axes, y = tuple(transpose.attributes.get_ints("perm", ())), transpose.outputs[0]
            whole_rows = len(axes) == len(found.y_axes) and axes[-1:] == (len(axes) - 1,)
            alone = whole_rows and not reaches(found.y, y, None)
            return replace(found, y=y, y_axes=axes) if alone else found
        same = [x for x in outputs if unchanged_input(x, facts) is value]
        if not same:
            return found
        value = same[0]


def _check_types(found: Match, steps: list[ir.Value], facts: Facts) -> None:
    dtype = facts[found.q.value].dtype
    if dtype not in _FLOATS or facts[found.v.value].dtype != dtype:
        raise NotFusedError("its q, k and v are not known to be of one float type")
    wider = _FLOATS[max(2, _FLOATS.index(dtype)) :]
    for value in steps:
        if made_by(value, "Cast", "CastLike") and facts[value].dtype not in (dtype, *wider):
            raise NotFusedError("it rounds its scores or weights to a narrower type")


def _check_shapes(found: Match, facts: Facts) -> None:
    rank = len(found.y_axes)
    q, k, v = (facts[each.value].shape or () for each in (found.q, found.k, found.v))
    if not 2 <= rank <= 4 or len(k) != rank or len(v) != rank:
        raise NotFusedError("its q, k and v are not known to have the same rank, from 2 to 4")
    others = [x for value in found.scores.values[1:] for x in value.producer().inputs]
    for value in [*found.mask_inputs, *(x for x in others if facts.scalar(x) is not None)]:
        # A Transpose of the result names its rank, which no mask can then have raised.
        shape = facts[value].shape
        if not made_by(found.y, "Transpose") if shape is None else len(shape) > rank:
            raise NotFusedError("its mask is not known to have at most the scores' rank")
    # Before opset 13, a Softmax spans all axes from its own on.
    axis = found.softmax.attributes.get_int("axis", -1 if facts.opset >= 13 else 1)
    if axis not in (-1, len(facts[found.softmax.inputs[0]].shape or q) - 1):
        raise NotFusedError("its Softmax is not along the keys")
    for sizes in ((q[-1], k[found.k.axes[-1]]), v[-1:]):
        if not any(isinstance(size, int) and size <= MOST_HEAD_SIZE for size in sizes):
            raise NotFusedError(f"its head size is not known to be at most {MOST_HEAD_SIZE}")


def _check_scores(scores: Scores) -> None:
    if any(scores.product.attributes.get_int(x) for x in ("transA", "transBatchA", "transBatchB")):
        raise NotFusedError("its FusedMatMul transposes more than the keys")
    if not math.isfinite(scores.scale + scores.softcap):
        raise NotFusedError("its scale is not finite")
    highest = HIDES_SCORES if len(scores.masks) == 1 else ABSORBS_SCORES
    for mask in scores.masks:
        if mask.fill is not None and not mask.fill <= highest:
            raise NotFusedError(f"it fills scores with {mask.fill:g}, which need not hide them")


def find(softmax: ir.Node, facts: Facts) -> Match | None:
    """None if the Softmax is no attention's. Raises NotFusedError for one that has to stay."""
    scores, weights = scores_of(softmax, facts), to_second_product(softmax.outputs[0], facts)
    of_weights = scores is None or scores.product.inputs[1].is_initializer()
    if not weights and of_weights and not lies_between_products(softmax):
        return None
    if scores is None:
        raise NotFusedError("its scores are not a MatMul with a scale, a softcap and then masks")
    if not weights:
        raise NotFusedError("its weights do not go straight into a MatMul with v")
    *steps, y = *scores.values, *weights
    if any(value.graph is not softmax.graph for value in (*steps, y)):
        raise NotFusedError("only a part of it is inside a subgraph")

    q, k = scores.product.inputs
    axes = tuple(range(len(facts[q].shape or ())))
    k_axes = axes if transposes_keys(scores.product) else last_two_swapped(len(axes))
    operands = Operand(q, axes), Operand(k, k_axes), Operand(y.producer().inputs[1], axes)
    found = Match(softmax, scores, *operands, y, axes)
    if reshapes_of(steps, facts):
        found = with_separate_heads(found, steps, facts)
    found = _with_transposed_output(found, facts)
    _check_scores(scores)
    _check_types(found, steps, facts)
    _check_shapes(found, facts)
    if reaches(steps[0], found.y, None) or reaches(
        steps[0], found.y, [found.v.value, *found.mask_inputs]
    ):
        raise NotFusedError("the graph uses its scores or weights elsewhere")
    return found
