"""Replaces attention that is spelt out by one ScaledDotProductAttention node."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from rapt.ort._graph.editing import Editor
from rapt.ort._graph.facts import Fact, Facts
from rapt.ort._graph.match import ABSORBS_SCORES, Match, reaches
from rapt.ort._graph.operands import Operand, made_by, sources
from rapt.ort._graph.scores import Mask
from rapt.ort._plugin import DOMAIN

OPERATOR = "ScaledDotProductAttention"

Trail = list[Operand]  # one operand, from the product back to the tensor that is to be read


def _trail(start: Operand, facts: Facts, *, scales: bool, repeats: int) -> Trail | None:
    """As far back as kernels can still read its rows in one piece."""
    trail = list(sources(start, facts))
    while trail:
        last = trail[-1]
        if last.has_whole_rows and last.repeats == repeats and (scales or last.factor == 1):
            return trail
        trail.pop()
    return None


def _trails(found: Match, facts: Facts) -> tuple[Trail, Trail, Trail]:
    q, k, v = found.q, found.k, found.v
    queries = _trail(q, facts, scales=True, repeats=1) or [q]
    most = max(each.repeats for each in sources(v, facts))
    keys = _trail(k, facts, scales=True, repeats=most)
    values = _trail(v, facts, scales=False, repeats=most)
    if keys and values:
        return queries, keys, values
    keys = _trail(k, facts, scales=True, repeats=1)
    return queries, keys or [k], _trail(v, facts, scales=False, repeats=1) or [v]


def _shape_nodes(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if made_by(node.outputs[0], "Shape")]


def _answer_shapes(editor: Editor, asked: ir.Value, axes: Sequence[int], shape: ir.Value) -> None:
    """Answers each Shape of `asked` from `shape`, which is that of Transpose(asked, axes)."""
    for node in _shape_nodes(asked):
        part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        indices = editor.constant(np.argsort(axes)[part])
        editor.replace(node.outputs[0], editor.value("Gather", shape, indices))


def _free_of_shapes(editor: Editor, trail: Trail) -> None:
    """So that no tensor that is skipped has to be computed for its shape alone."""
    source = trail[-1]
    for skipped in trail[:-1]:
        if _shape_nodes(skipped.value):
            whole = editor.value("Shape", source.value)
            shape = editor.value("Gather", whole, editor.constant(source.axes))
            if (repeats := source.repeats // skipped.repeats) > 1:
                shape = editor.value("Mul", shape, editor.constant([1, repeats, 1, 1]))
            _answer_shapes(editor, skipped.value, skipped.axes, shape)


def _concat_of_past(operand: Operand, graph: ir.Graph, facts: Facts) -> ir.Node | None:
    concat = made_by(operand.value, "Concat")
    if concat is None or concat.graph is not graph or operand.axes != (0, 1, 2, 3):
        return None
    ranks = [len(facts[each].shape or ()) for each in concat.inputs]
    return concat if ranks == [4, 4] and concat.attributes.get_int("axis") % 4 == 2 else None


def _takeable_concats(
    editor: Editor, found: Match, operands: list[Operand], facts: Facts
) -> list[ir.Node]:
    """The two nodes that join the past to the new keys and values, or none."""
    q, *cached = operands
    joined = (_concat_of_past(each, found.softmax.graph, facts) for each in cached)
    concats = list(dict.fromkeys(filter(None, joined)))
    if len(concats) != 2:
        return []
    for concat in concats:
        if _shape_nodes(present := concat.outputs[0]):
            past, new = (editor.value("Shape", each) for each in concat.inputs)
            added = editor.value("Mul", new, editor.constant([0, 0, 1, 0]))
            _answer_shapes(editor, present, range(4), editor.value("Add", past, added))
    needed = [q.value, *found.mask_inputs, *(x for concat in concats for x in concat.inputs)]
    circular = any(reaches(concat.outputs[0], found.y, needed) for concat in concats)
    return [] if circular else concats


def _new_tokens(concat: ir.Node, cached: Operand, facts: Facts) -> Trail:
    """They go into the present, so they keep their scale."""
    start = Operand(concat.inputs[1], cached.axes)
    trail = _trail(start, facts, scales=False, repeats=1) or [start]
    return [replace(each, factor=cached.factor, repeats=cached.repeats) for each in trail]


def _with_separate_heads(editor: Editor, mask: Mask) -> ir.Value:
    if not mask.heads:
        return mask.value
    inner = editor.value("Gather", editor.value("Shape", mask.value), editor.constant([1, 2]))
    shape = editor.value("Concat", editor.constant([-1, mask.heads]), inner, axis=0)
    return editor.value("Reshape", mask.value, shape)


def _bias(editor: Editor, masks: Sequence[Mask], facts: Facts) -> ir.Value | None:
    added = {facts[mask.scores].dtype for mask in masks}
    dtype = ir.DataType.DOUBLE if ir.DataType.DOUBLE in added else ir.DataType.FLOAT
    if len(added) == 1 and all(mask.fill is None for mask in masks):
        [dtype] = added
    bias = None
    for mask in masks:
        value = _with_separate_heads(editor, mask)
        if mask.fill is not None:
            lowest = float(np.finfo(dtype.numpy()).min)
            absorbs = mask.fill == -np.inf or lowest <= mask.fill <= ABSORBS_SCORES
            sides = (
                bias or editor.constant(0, dtype),
                editor.constant(mask.fill if absorbs else lowest, dtype),
            )
            bias = editor.value("Where", value, *(sides if mask.keeps else sides[::-1]))
        else:
            if facts[mask.scores].dtype != dtype:
                value = editor.value("Cast", value, to=dtype)
            bias = editor.value("Add", bias, value) if bias else value
    return bias


def fuse(found: Match, facts: Facts) -> ir.Node:
    editor = Editor(found.softmax, facts)
    trails = _trails(found, facts)
    for trail in trails:
        _free_of_shapes(editor, trail)
    q, k, v = (trail[-1] for trail in trails)
    if not k.has_whole_rows:
        shape = tuple((facts[k.value].shape or ())[axis] for axis in k.axes)
        rows = editor.value("Transpose", k.value, perm=k.axes)
        facts[rows] = Fact(facts[k.value].dtype, shape)
        k = replace(k, value=rows, axes=tuple(sorted(k.axes)))
    concats = _takeable_concats(editor, found, [q, k, v], facts)
    if concats:
        keys, values = itertools.starmap(
            _new_tokens, [(concats[0], k, facts), (concats[1], v, facts)]
        )
        _free_of_shapes(editor, keys)
        _free_of_shapes(editor, values)
        k, v = keys[-1], values[-1]

    bias = _bias(editor, found.scores.masks, facts)
    attributes = {
        "q_axes": q.axes, "k_axes": k.axes, "v_axes": v.axes, "y_axes": found.y_axes,
        "repeats": k.repeats,
        "scale": found.scores.scale * q.factor * k.factor,
        "softcap": found.scores.softcap,
    }  # fmt: skip
    inputs = [q.value, k.value, v.value, bias, *(concat.inputs[0] for concat in concats)]
    node = editor.node(OPERATOR, inputs, attributes, DOMAIN, outputs=1 + len(concats))
    node.name = found.softmax.name or node.name
    for old, new in zip((found.y, *(x.outputs[0] for x in concats)), node.outputs, strict=True):
        editor.replace(old, new)
    editor.finish()
    return node
