"""Asks the plugin whether it serves a node."""

import ctypes

import onnx_ir as ir

from rapt.ort._graph.facts import Facts
from rapt.ort._plugin import library_path


class _Declared(ctypes.Structure):
    """That of integrations/onnxruntime/usage.hpp."""

    _fields_ = (
        ("present", ctypes.c_int32),
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int64),
        ("last_extent", ctypes.c_int64),
    )


def _declared(value: ir.Value | None, facts: Facts) -> _Declared:
    fact = facts[value]
    shape = fact.shape or ()
    last = shape[-1] if shape and isinstance(shape[-1], int) else 0
    return _Declared(value is not None, fact.dtype or 0, len(shape), last)


def _described(attribute: ir.Attr) -> bytes:
    shows = attribute.type in (ir.AttributeType.INT, ir.AttributeType.STRING)
    plain = shows and not attribute.is_ref()
    return (f"{attribute.name}={attribute.value}" if plain else attribute.name).encode()


def why_not_served(node: ir.Node, facts: Facts) -> str | None:
    ask = ctypes.CDLL(library_path()).RaptWhyNotServed
    ask.restype = ctypes.c_char_p
    inputs = [_declared(value, facts) for value in node.inputs]
    outputs = sum(1 << min(index, 63) for index, value in enumerate(node.outputs) if value.name)
    attributes = list(map(_described, node.attributes.values()))
    reason = ask(
        node.domain.encode(),
        node.op_type.encode(),
        (_Declared * len(inputs))(*inputs),
        ctypes.c_size_t(len(inputs)),
        ctypes.c_uint64(outputs),
        (ctypes.c_char_p * len(attributes))(*attributes),
        ctypes.c_size_t(len(attributes)),
    )
    return reason.decode(errors="replace") or None
