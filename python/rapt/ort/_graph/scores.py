"""Follows the scores back from a Softmax to their product, and its weights on to theirs."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import onnx_ir as ir

from rapt.ort._graph.facts import Facts
from rapt.ort._graph.operands import made_by, scaled_input, unchanged_input

_MOST_STEPS = 12  # between a MatMul and the Softmax
# With any leading axes: "id,jd->ij" is a MatMul with its second input transposed.
_EINSUM_OF_ROWS = re.compile(r"(\w*|\.{3})(\w)(\w),\1(\w)\3->\1\2\4")
_EINSUM_AS_MATMUL = re.compile(r"(\w*|\.{3})(\w)(\w),\1\3(\w)->\1\2\4")


@dataclass(frozen=True)
class Mask:
    """It is added; or, where it is not `keeps`, the score becomes `fill`."""

    value: ir.Value
    scores: ir.Value  # that it applies to
    fill: float | None = None
    keeps: bool = True
    heads: int = 0  # if its first axis joins the batch and so many heads


@dataclass(frozen=True)
class Scores:
    product: ir.Node
    scale: float = 1.0
    softcap: float = 0.0
    masks: tuple[Mask, ...] = ()  # in their order
    values: tuple[ir.Value, ...] = ()  # from the product on


def _is_einsum(node: ir.Node, form: re.Pattern[str]) -> bool:
    if not made_by(node.outputs[0], "Einsum"):
        return False
    found = form.fullmatch(node.attributes.get_string("equation", "").replace(" ", ""))
    letters = "".join(found.groups()).replace(".", "") if found else ""
    return found is not None and len(set(letters)) == len(letters)


def is_matmul(node: ir.Node) -> bool:
    return made_by(node.outputs[0], "MatMul") is not None or _is_einsum(node, _EINSUM_AS_MATMUL)


def transposes_keys(product: ir.Node) -> bool:
    return bool(product.attributes.get_int("transB")) or _is_einsum(product, _EINSUM_OF_ROWS)


def _is_product(node: ir.Node) -> bool:
    is_fused = (node.domain, node.op_type) == ("com.microsoft", "FusedMatMul")
    return is_fused or is_matmul(node) or _is_einsum(node, _EINSUM_OF_ROWS)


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

    if (node := value.producer()) and _is_product(node):
        yield Scores(node, node.attributes.get_float("alpha", 1.0), values=(value,))
    elif source := unchanged_input(value, facts):
        yield from before(source)
    elif node := made_by(value, "Cast", "CastLike", "Reshape"):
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
                replace(x, masks=(*x.masks, Mask(_without_expand(bias, x), source)))
                for x in before(source)
            )
    elif node := made_by(value, "Where"):
        condition, *sides = node.inputs
        while source := unchanged_input(condition, facts):
            condition = source
        for keeps, (source, other) in ((True, sides), (False, sides[::-1])):
            if (number := facts.scalar(other)) is not None:
                for x in before(source):
                    fill = Mask(_without_expand(condition, x), source, number, keeps)
                    yield replace(x, masks=(*x.masks, fill))


def scores_of(softmax: ir.Node, facts: Facts) -> Scores | None:
    return next(_earlier_scores(softmax.inputs[0], facts, _MOST_STEPS), None)


def _is_nan_guard(node: ir.Node, weights: ir.Value, facts: Facts) -> bool:
    """Where(IsNaN(weights), 0, weights), which gives zeros for a row that sees no key."""
    if made_by(node.outputs[0], "Where") is None or node.inputs[2] is not weights:
        return False
    test = made_by(node.inputs[0], "IsNaN")
    return test is not None and test.inputs[0] is weights and facts.scalar(node.inputs[1]) == 0


def to_second_product(weights: ir.Value, facts: Facts) -> list[ir.Value]:
    """The values from `weights` to their product with v, or none."""
    for node, index in weights.uses():
        output = node.outputs[0]
        if is_matmul(node) and index == 0:
            return [weights, output]
        keeps_order = made_by(output, "Cast", "CastLike", "Reshape") and index == 0
        passes = keeps_order or unchanged_input(output, facts) is weights
        if (passes or _is_nan_guard(node, weights, facts)) and (
            rest := to_second_product(output, facts)
        ):
            return [weights, *rest]
    return []


def lies_between_products(softmax: ir.Node) -> bool:
    """Whether it looks like an attention's: classifiers and routers multiply by weights instead."""

    def is_near(nodes: list[ir.Node], step: Callable[[ir.Node], list[ir.Node]], reach: int) -> bool:
        for _ in range(reach):
            nodes = list(dict.fromkeys(each for node in nodes for each in step(node)))
            products = [x for x in nodes if x.op_type in ("MatMul", "FusedMatMul", "Einsum")]
            if any(not node.inputs[-1].is_initializer() for node in products):
                return True
            nodes = [x for x in nodes if x not in products and x.op_type != "Shape"]
        return False

    return is_near([softmax], ir.Node.predecessors, 8) and is_near([softmax], ir.Node.successors, 4)
