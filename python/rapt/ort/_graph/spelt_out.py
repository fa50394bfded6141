"""Finds attention that is spelt out around a Softmax."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from rapt.ort._graph.facts import Facts
from rapt.ort._graph.operands import (
    Axes,
    last_two_swapped,
    made_by,
    scaled_input,
    unchanged_input,
)

MOST_HEAD_SIZE = 1024
_MOST_STEPS = 12  # between a MatMul and the Softmax
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
# A score adds nothing to the first, and beside the second a score of any real size has all weight.
ABSORBS_SCORES, _HIDES_SCORES = -1e30, -1e4


class NotFusedError(Exception):
    """Its text says why."""


@dataclass(frozen=True)
class Fill:
    """Where `condition` is not `keeps`, the score becomes `number`."""

    condition: ir.Value
    keeps: bool
    number: float


@dataclass(frozen=True)
class Scores:
    product: ir.Node
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[ir.Value | Fill, ...] = ()  # in their order; a value is added
    values: tuple[ir.Value, ...] = ()  # from the product on


@dataclass(frozen=True)
class SpeltOut:
    softmax: ir.Node
    scores: Scores
    q: ir.Value
    k: ir.Value
    k_axes: Axes  # that give it q's form
    v: ir.Value
    y: ir.Value  # is Transpose(output, y_axes)
    y_axes: Axes

    @property
    def mask_inputs(self) -> list[ir.Value]:
        return [x.condition if isinstance(x, Fill) else x for x in self.scores.masks]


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


def _is_product(node: ir.Node | None) -> bool:
    kinds = (("", "MatMul"), ("com.microsoft", "FusedMatMul"))
    return node is not None and (node.domain, node.op_type) in kinds


def _without_expand(mask: ir.Value, scores: Scores) -> ir.Value:
    """Leaves out `expand_as(scores)`, which broadcasting does anyway."""
    expand = made_by(mask, "Expand")
    shape = expand and made_by(expand.inputs[1], "Shape")
    like_scores = shape and not shape.attributes and shape.inputs[0] in scores.values
    return expand.inputs[0] if expand and like_scores else mask


def _earlier_scores(value: ir.Value, facts: Facts, steps: int) -> Iterator[Scores]:
    """Each way to read `value` as a product and what is then done to it."""

    def before(source: ir.Value) -> Iterator[Scores]:
        for scores in _earlier_scores(source, facts, steps - 1) if steps else ():
            yield replace(scores, values=(*scores.values, value))

    if _is_product(node := value.producer()):
        yield Scores(node, node.attributes.get_float("alpha", 1.0), values=(value,))
    elif source := unchanged_input(value, facts):
        yield from before(source)
    elif node := made_by(value, "Cast", "CastLike"):
        yield from before(node.inputs[0])
    elif scaled := scaled_input(value, facts):
        source, factor = scaled
        for x in before(source):
            if not x.masks and (factor > 0 or not x.softcap):
                yield replace(x, scale=x.scale * factor, softcap=x.softcap * factor)
    elif node := made_by(value, "Tanh"):
        yield from (
            replace(x, softcap=1.0) for x in before(node.inputs[0]) if not (x.masks or x.softcap)
        )
    elif node := made_by(value, "Add"):
        for source, bias in (node.inputs, node.inputs[::-1]):
            yield from (
                replace(x, masks=(*x.masks, _without_expand(bias, x))) for x in before(source)
            )
    elif node := made_by(value, "Where"):
        condition, *sides = node.inputs
        while source := unchanged_input(condition, facts):
            condition = source
        for keeps, (source, other) in ((True, sides), (False, sides[::-1])):
            if (number := facts.scalar(other)) is not None:
                for x in before(source):
                    fill = Fill(_without_expand(condition, x), keeps, number)
                    yield replace(x, masks=(*x.masks, fill))


def _is_nan_guard(node: ir.Node, weights: ir.Value, facts: Facts) -> bool:
    """Where(IsNaN(weights), 0, weights), which gives zeros for a row that sees no key."""
    if made_by(node.outputs[0], "Where") is None or node.inputs[2] is not weights:
        return False
    test = made_by(node.inputs[0], "IsNaN")
    return test is not None and test.inputs[0] is weights and facts.scalar(node.inputs[1]) == 0


def _to_second_product(weights: ir.Value, facts: Facts) -> list[ir.Value]:
    """The values from `weights` to their product with v, or none."""
    for node, index in weights.uses():
        output = node.outputs[0]
        if made_by(output, "MatMul") and index == 0:
            return [weights, output]
        is_cast = made_by(output, "Cast", "CastLike") and index == 0
        passes = is_cast or unchanged_input(output, facts) is weights
        if (passes or _is_nan_guard(node, weights, facts)) and (
            rest := _to_second_product(output, facts)
        ):
            return [weights, *rest]
    return []


def _with_transposed_output(found: SpeltOut, facts: Facts) -> SpeltOut:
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


def _check_types(found: SpeltOut, steps: list[ir.Value], facts: Facts) -> None:
    dtype = facts[found.q].dtype
    if dtype not in _FLOATS or facts[found.v].dtype != dtype:
        raise NotFusedError("its q, k and v are not known to be of one float type")
    wider = _FLOATS[max(2, _FLOATS.index(dtype)) :]
    for value in steps:
        if made_by(value, "Cast", "CastLike") and facts[value].dtype not in (dtype, *wider):
            raise NotFusedError("it rounds its scores or weights to a narrower type")


def _check_shapes(found: SpeltOut, facts: Facts) -> None:
    rank = len(found.y_axes)
    q, k, v = (facts[each].shape or () for each in (found.q, found.k, found.v))
    if not 2 <= rank <= 4 or len(k) != rank or len(v) != rank:
        raise NotFusedError("its q, k and v are not known to have the same rank, from 2 to 4")
    others = [x for value in found.scores.values[1:] for x in value.producer().inputs]
    for value in [*found.mask_inputs, *(x for x in others if facts.scalar(x) is not None)]:
        # A Transpose of the result names its rank, which no mask can then have raised.
        shape = facts[value].shape
        if made_by(found.y, "MatMul") if shape is None else len(shape) > rank:
            raise NotFusedError("its mask is not known to have at most the scores' rank")
    # Before opset 13, a Softmax spans all axes from its own on.
    if found.softmax.attributes.get_int("axis", -1 if facts.opset >= 13 else 1) % rank != rank - 1:
        raise NotFusedError("its Softmax is not along the keys")
    for sizes in ((q[-1], k[found.k_axes[-1]]), v[-1:]):
        if not any(isinstance(size, int) and size <= MOST_HEAD_SIZE for size in sizes):
            raise NotFusedError(f"its head size is not known to be at most {MOST_HEAD_SIZE}")


def _check_scores(scores: Scores) -> None:
    if any(scores.product.attributes.get_int(x) for x in ("transA", "transBatchA", "transBatchB")):
        raise NotFusedError("its FusedMatMul transposes more than the keys")
    if not math.isfinite(scores.scale + scores.softcap):
        raise NotFusedError("its scale is not finite")
    highest = _HIDES_SCORES if len(scores.masks) == 1 else ABSORBS_SCORES
    for mask in scores.masks:
        if isinstance(mask, Fill) and not mask.number <= highest:
            raise NotFusedError(f"it fills scores with {mask.number:g}, which need not hide them")


def find(softmax: ir.Node, facts: Facts) -> SpeltOut | None:
    """None if the Softmax is no attention's. Raises NotFusedError for one that has to stay."""
    scores = next(_earlier_scores(softmax.inputs[0], facts, _MOST_STEPS), None)
    weights = _to_second_product(softmax.outputs[0], facts)
    if not weights and (scores is None or scores.product.inputs[1].is_initializer()):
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
    k_axes = axes if scores.product.attributes.get_int("transB") else last_two_swapped(len(axes))
    found = SpeltOut(softmax, scores, q, k, k_axes, y.producer().inputs[1], y, axes)
    found = _with_transposed_output(found, facts)
    _check_scores(scores)
    _check_types(found, steps, facts)
    _check_shapes(found, facts)
    if reaches(steps[0], y, None) or reaches(steps[0], y, [found.v, *found.mask_inputs]):
        raise NotFusedError("the graph uses its scores or weights elsewhere")
    return found
