"""The elements of the small tensors from which a graph works out its shapes and scales.

An element is a number, an Unknown, or None where nothing can be said of it.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from rapt.ort._graph.extents import Unknown, product, quotient, total


def _arithmetic(of_numbers: Callable[..., Any], of_extents: Any = None) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if all(isinstance(each, int | float) for each in operands):
            return of_numbers(*operands)
        extents = (isinstance(x, Unknown) or (isinstance(x, int) and x >= 0) for x in operands)
        return of_extents(*operands) if of_extents and all(extents) else None

    return apply


def _divide(a: float, b: float) -> float:
    return math.trunc(a / b) if isinstance(a, int) else a / b


def _equal(a: Any, b: Any) -> bool | None:
    if isinstance(a, Unknown) and isinstance(b, int) and b < 0:
        return False
    return _arithmetic(operator.eq)(a, b)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": _arithmetic(operator.add, total),
    "Sub": _arithmetic(operator.sub),
    "Mul": _arithmetic(operator.mul, product),
    "Div": _arithmetic(_divide, quotient),
    "Mod": _arithmetic(lambda a, b: a % b if min(a, b) >= 0 else None),
    "Pow": _arithmetic(math.pow),
    "Neg": _arithmetic(operator.neg),
    "Sqrt": _arithmetic(math.sqrt),
    "Reciprocal": _arithmetic(lambda x: 1 / x),
    "Equal": _equal,
    "Where": lambda chosen, a, b: None if chosen is None else a if chosen else b,
    **dict.fromkeys(("Cast", "CastLike", "Identity"), lambda x: x),
}


def _slice(x: Any, starts: Any, ends: Any, axes: Any = (0,), steps: Any = (1,)) -> Any:
    return x[starts[0] : ends[0] : steps[0]] if x.ndim == 1 and steps[0] > 0 else None


def _rearranged(node: ir.Node, inputs: list[Any], shape: tuple[int, ...]) -> Any:
    attributes = {name: each.value for name, each in node.attributes.items()}
    x = inputs[0]
    match node.op_type:
        case "Reshape" | "Squeeze" | "Unsqueeze":
            return x.reshape(shape)
        case "Expand":
            return np.broadcast_to(x, shape)
        case "ConstantOfShape":
            value = attributes["value"].numpy().item() if "value" in attributes else 0.0
            return np.full(shape, value, object)
        case "Concat":
            return np.concatenate(inputs, attributes["axis"])
        case "Gather":
            return np.take(x, inputs[1].astype(int), attributes.get("axis", 0))
        case "Slice":
            return _slice(*inputs, **attributes)
    return None


def _as_type(element: Any, dtype: ir.DataType) -> Any:
    if isinstance(element, int | float):
        return np.array(element).astype(dtype.numpy()).item()
    return element if dtype in (ir.DataType.INT64, ir.DataType.INT32) else None


def fold(node: ir.Node, inputs: list[Any], dtype: ir.DataType, shape: tuple[int, ...]) -> Any:
    """The node's output, which has this type and shape, as an array of objects; or None."""
    if node.op_type == "CastLike":
        inputs = inputs[:1]
    if not inputs or any(each is None for each in inputs):
        return None
    try:
        if function := _ELEMENTWISE.get(node.op_type):
            typed = np.frompyfunc(lambda *xs: _as_type(function(*xs), dtype), len(inputs), 1)
            with np.errstate(all="ignore"):
                result = typed(*inputs)
        else:
            result = _rearranged(node, inputs, shape)
    except (ArithmeticError, IndexError, TypeError, ValueError):  # not numbers, or bad ones
        return None
    return None if result is None else np.asarray(result, object)
