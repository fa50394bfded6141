"""Moves nodes into rapt's own operator domain."""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rapt.ort._plugin import library_path, require

Model = str | os.PathLike[str] | bytes

DOMAIN = "ai.rapt"
_STANDARD_DOMAINS = ("", "ai.onnx")
_WINDOW_ATTRIBUTES = ("left_window_size", "right_window_size")


def _all_nodes(nodes: Sequence[Any]) -> Iterator[Any]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _all_nodes(graph.node)


def _move(model: Model, chosen: Callable[[Any], bool]) -> bytes:
    onnx = require("onnx")
    if isinstance(model, bytes):
        proto = onnx.load_model_from_string(model)
    else:
        proto = onnx.load_model(os.fspath(model), load_external_data=False)
    # The model imports what its functions do, as they are inlined into it.
    scopes = [(proto.graph, [proto]), *((each, [each, proto]) for each in proto.functions)]
    for scope, importers in scopes:
        for node in filter(chosen, _all_nodes(scope.node)):
            node.domain = DOMAIN
            for importer in importers:
                if all(opset.domain != DOMAIN for opset in importer.opset_import):
                    importer.opset_import.add(domain=DOMAIN, version=1)
    return proto.SerializeToString()


def _present_bits(names: Sequence[str]) -> ctypes.c_uint64:
    return ctypes.c_uint64(sum(1 << index for index, name in enumerate(names) if name))


def _is_off(attribute: Any) -> bool:
    is_zero = attribute.type == attribute.INT and attribute.i == 0
    return not attribute.ref_attr_name and (is_zero or attribute.s == b"NONE")


def rewrite(model: Model) -> bytes:
    """The model, with every node that rapt serves moved to the domain "ai.rapt".

    Such nodes run in any session that has `library_path()` as a custom-operator library, ONNX
    Runtime's CUDA provider included. Weights in external files stay there.
    """
    serves = ctypes.CDLL(library_path()).RaptServesNode
    serves.restype = ctypes.c_bool

    def is_served(node: Any) -> bool:
        names = [each.name.encode() for each in node.attribute if not _is_off(each)]
        return serves(
            node.domain.encode(),
            node.op_type.encode(),
            _present_bits(node.input),
            _present_bits(node.output),
            (ctypes.c_char_p * len(names))(*names),
            ctypes.c_size_t(len(names)),
        )

    return _move(model, is_served)


def is_about_windows(error: Exception) -> bool:
    """Whether ONNX Runtime refused a model because it has no schema for Attention 25."""
    return any(f"Unrecognized attribute: {name}" in str(error) for name in _WINDOW_ATTRIBUTES)


def rewrite_windows(model: Model) -> bytes:
    """Moves only the Attention nodes that use what opset 25 added."""

    def has_window(node: Any) -> bool:
        is_attention = node.domain in _STANDARD_DOMAINS and node.op_type == "Attention"
        return is_attention and any(each.name in _WINDOW_ATTRIBUTES for each in node.attribute)

    return _move(model, has_window)
