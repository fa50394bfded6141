"""What holds for a graph's tensors in every run: their types, shapes and small values.

onnx's own inference does most operators. It cannot follow the shapes that exporters compute inside
the graph, which is what the rules here add.
"""

import contextlib
import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from rapt.ort._graph import extents
from rapt.ort._graph.extents import Extent, Shape, Unknown, symbol
from rapt.ort._graph.folding import fold
from rapt.ort._graph.weights import ExternalWeights

_MOST_ELEMENTS = 16
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Where")
_LOGIC = ("And", "Or", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# ONNX Runtime's own operators, of which onnx knows nothing.
_LIKE_FIRST_INPUT = (
    "BiasGelu", "FastGelu", "Gelu", "QuickGelu", "RotaryEmbedding", "SimplifiedLayerNormalization",
    "SkipLayerNormalization", "SkipSimplifiedLayerNormalization",
)  # fmt: skip
_ATTENTIONS = ("Attention", "GroupQueryAttention", "MultiHeadAttention")


@dataclass(frozen=True)
class Fact:
    """Each field is None if it is not known."""

    dtype: ir.DataType | None = None
    shape: Shape | None = None
    elements: Any = None  # see folding.py

    @property
    def static_shape(self) -> Any:
        known = self.shape is not None and all(isinstance(each, int) for each in self.shape)
        return self.shape if known else None

    @property
    def is_small(self) -> bool:
        return self.static_shape is not None and math.prod(self.static_shape) <= _MOST_ELEMENTS

    def numbers(self) -> Any:
        """The elements in their own type, if all are numbers."""
        if self.elements is None or self.dtype is None:
            return None
        known = all(isinstance(each, int | float) for each in self.elements.flat)
        return self.elements.astype(self.dtype.numpy()) if known else None

    def as_shape(self) -> list[Any] | None:
        """The elements of a vector of known length, with None for those that are not known."""
        if not self.is_small or len(self.static_shape) != 1:
            return None
        return [None] * self.static_shape[0] if self.elements is None else list(self.elements)


def _declared_extent(extent: Any) -> Extent | None:
    if isinstance(extent, int):
        return extent if extent >= 0 else None
    # Tools give these names to extents that they know nothing of.
    anonymous = extent.value in (None, "", "?", "None") or extent.value.startswith("unk__")
    return None if anonymous else symbol(extent.value)


def _with_declared(found: Fact, value: ir.Value) -> Fact:
    shape = found.shape
    if value.shape is not None and (shape is None or len(shape) == len(value.shape)):
        inferred = [symbol() for _ in value.shape] if shape is None else shape
        pairs = zip(inferred, map(_declared_extent, value.shape), strict=True)
        shape = tuple(a if isinstance(a, int) or b is None else b for a, b in pairs)
    return Fact(found.dtype or value.dtype, shape, found.elements)


def _constant(tensor: Any, weights: ExternalWeights) -> Fact:
    elements = None
    if tensor.size <= _MOST_ELEMENTS and tensor.dtype != ir.DataType.STRING:
        with contextlib.suppress(OSError, ValueError):  # ONNX Runtime reports a missing file
            numbers = weights.readable(tensor).numpy().tolist()
            elements = np.array(numbers, object).reshape(tuple(tensor.shape))
    return Fact(tensor.dtype, tuple(tensor.shape), elements)


def _reshaped(old: Shape | None, target: list[Any], zero_copies: bool) -> Shape:
    for axis, extent in enumerate(target):
        if extent == 0 and zero_copies:
            target[axis] = old[axis] if old is not None and axis < len(old) else None
    if -1 in target:
        others = [each for each in target if each != -1]
        target[target.index(-1)] = (
            None
            if old is None or None in others
            else extents.quotient(extents.product(*old), extents.product(*others))
        )
    return _with_symbols(target)


def _with_symbols(shape: list[Any]) -> Shape:
    return tuple(symbol() if each is None else each for each in shape)


def _concatenated(shapes: list[Shape], axis: int) -> Shape:
    columns = list(zip(*shapes, strict=True))
    shape = [next((x for x in column if isinstance(x, int)), column[0]) for column in columns]
    shape[axis] = extents.total(*columns[axis])
    return tuple(shape)


def _by_own_rule(node: ir.Node, inputs: list[Fact]) -> Fact | None:
    first, shapes = inputs[0], [each.shape for each in inputs if each.shape is not None]
    all_shaped = len(shapes) == len(inputs)
    attribute = node.attributes.get_int
    if node.op_type in _LIKE_FIRST_INPUT and node.domain in ("", "com.microsoft"):
        return Fact(first.dtype, first.shape)
    if (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits"):
        return Fact(first.dtype, first.shape and (*first.shape[:-1], attribute("N")))
    if node.domain == "com.microsoft" and node.op_type in _ATTENTIONS and first.shape:
        return Fact(first.dtype, (*first.shape[:2], symbol()))
    if (node.domain, node.op_type) == ("com.microsoft", "EmbedLayerNormalization"):
        words = inputs[2] if len(inputs) > 2 else Fact()
        return Fact(words.dtype, first.shape and words.shape and (*first.shape, words.shape[-1]))
    if node.domain:
        return None
    match node.op_type:
        case "Shape" if first.shape is not None:
            part = first.shape[attribute("start") : attribute("end")]
            return Fact(ir.DataType.INT64, (len(part),), np.array(part, object))
        case "Reshape" if len(inputs) > 1 and (target := inputs[1].as_shape()) is not None:
            return Fact(first.dtype, _reshaped(first.shape, target, not attribute("allowzero")))
        case "Expand" if all_shaped and (target := inputs[1].as_shape()) is not None:
            return Fact(first.dtype, extents.broadcast(shapes[0], _with_symbols(target)))
        case "Tile" if all_shaped and (counts := inputs[-1].as_shape()) is not None:
            pairs = zip(shapes[0], _with_symbols(counts), strict=False)
            return Fact(first.dtype, tuple(extents.product(*pair) for pair in pairs))
        case "ConstantOfShape" if (target := first.as_shape()) is not None:
            value = node.attributes.get_tensor("value")
            return Fact(ir.DataType.FLOAT if value is None else value.dtype, _with_symbols(target))
        case "Concat" if all_shaped and len(set(map(len, shapes))) == 1:
            fits = -len(shapes[0]) <= attribute("axis") < len(shapes[0])
            return Fact(first.dtype, _concatenated(shapes, attribute("axis")) if fits else None)
        case "Transpose" if first.shape is None and "perm" in node.attributes:
            return Fact(first.dtype, tuple(symbol() for _ in node.attributes.get_ints("perm")))
        case "MatMul" if all_shaped and len(shapes) == 2 and min(map(len, shapes)) > 1:
            a, b = shapes
            shape = (*extents.broadcast(a[:-2], b[:-2]), a[-2], b[-1])
            return Fact(first.dtype or inputs[1].dtype, shape)
        case name if name in _ARITHMETIC + _LOGIC and len(inputs) > 1:
            dtype = ir.DataType.BOOL if name in _LOGIC else inputs[-1].dtype or inputs[-2].dtype
            return Fact(dtype, extents.broadcast(*shapes) if all_shaped else None)
    return None


@functools.cache
def _schema(name: str, version: int) -> Any:
    return onnx.defs.get_schema(name, version) if onnx.defs.has(name, version) else None


def _by_onnx(node: ir.Node, inputs: list[Fact], opset: int) -> list[Fact]:
    schema = None if node.domain else _schema(node.op_type, opset)
    given = {value.name: fact for value, fact in zip(node.inputs, inputs, strict=True) if value}
    if schema is None or any(fact.dtype is None for fact in given.values()):
        return []
    names: dict[Unknown, str] = {}

    def named(extent: Extent) -> int | str:
        return extent if isinstance(extent, int) else names.setdefault(extent, str(len(names)))

    types, data = {}, {}
    for name, fact in given.items():
        shape = None if fact.shape is None else list(map(named, fact.shape))
        types[name] = onnx.helper.make_tensor_type_proto(fact.dtype, shape)
        if fact.dtype == ir.DataType.INT64 and (numbers := fact.numbers()) is not None:
            data[name] = onnx.numpy_helper.from_array(numbers)
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, ir.serde.serialize_node(node), types, data
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return []  # ONNX Runtime reports a bad node
    symbols = {name: extent for extent, name in names.items()}

    def fact_of(tensor: Any) -> Fact:
        shape = [
            each.dim_value if each.HasField("dim_value") else symbols.get(each.dim_param)
            for each in tensor.shape.dim
        ]
        dtype = ir.DataType(tensor.elem_type) or None
        return Fact(dtype, _with_symbols(shape) if tensor.HasField("shape") else None)

    return [fact_of(found[x.name].tensor_type) if x.name in found else Fact() for x in node.outputs]


class Facts:
    def __init__(self, model: ir.Model, weights: ExternalWeights) -> None:
        self._weights = weights
        self.opset = model.opset_imports.get("", 0)
        # From IR version 4 on, a run may replace an initializer that is also an input.
        self._inputs_override = model.ir_version >= 4
        self._known: dict[ir.Value, Fact] = {}
        for node in model.graph.all_nodes():
            inferred = self._infer(node)
            self._known |= {
                value: _with_declared(fact, value)
                for value, fact in zip(node.outputs, inferred, strict=False)
            }

    def __getitem__(self, value: ir.Value | None) -> Fact:
        if value is None:
            return Fact()
        if value not in self._known:
            replaceable = self._inputs_override and value.is_graph_input()
            if value.is_initializer() and not replaceable:
                self._known[value] = _constant(value.const_value, self._weights)
            else:
                self._known[value] = _with_declared(Fact(), value)
        return self._known[value]

    def __setitem__(self, value: ir.Value, fact: Fact) -> None:
        self._known[value] = fact

    def scalar(self, value: ir.Value) -> float | None:
        """The value of a constant of one element."""
        numbers = self[value].numbers()
        return float(numbers.item()) if numbers is not None and numbers.size == 1 else None

    def _infer(self, node: ir.Node) -> list[Fact]:
        if (node.domain, node.op_type) == ("", "Constant"):
            return [_constant(ir.convenience.get_const_tensor(node.outputs[0]), self._weights)]
        if not node.inputs or any(
            x.type == ir.AttributeType.GRAPH for x in node.attributes.values()
        ):
            return []
        inputs = [self[value] for value in node.inputs]
        own = _by_own_rule(node, inputs)
        outputs = [own] if own else _by_onnx(node, inputs, self.opset)
        first = outputs[0] if outputs else Fact()
        if first.is_small and first.dtype and first.elements is None and not node.domain:
            elements = fold(node, [x.elements for x in inputs], first.dtype, first.static_shape)
            outputs[0] = Fact(first.dtype, first.shape, elements)
        return outputs
