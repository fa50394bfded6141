"""Goes through a model, and readies for rapt each attention that it can take."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from rapt.ort._graph import fusion, projection, spelt_out
from rapt.ort._graph.editing import declare
from rapt.ort._graph.facts import Facts
from rapt.ort._graph.host import Host
from rapt.ort._graph.match import NotFusedError
from rapt.ort._graph.served import why_not_served
from rapt.ort._graph.sizes import Sizes, sizes_of
from rapt.ort._graph.weights import ExternalWeights
from rapt.ort._plugin import DOMAIN, Model, UnreadableModelError

_RUNTIME_DOMAINS = ("", "com.microsoft", DOMAIN)


@dataclass(frozen=True)
class Finding:
    """One attention. It has `sizes` if rapt takes it, and otherwise a `reason`."""

    name: str
    operator: str
    sizes: Sizes | None = None
    reason: str | None = None


def _inline_functions(model: ir.Model) -> None:
    """As ONNX Runtime will, but for those that it has kernels of its own for."""

    def is_inlined(function: ir.Function) -> bool:
        imports = function.opset_imports.items()
        agrees = all(model.opset_imports.get(name, version) == version for name, version in imports)
        return agrees and function.domain not in _RUNTIME_DOMAINS

    if model.functions:
        InlinePass(is_inlined)(model)


class Plan:
    def __init__(self, source: Model, host: Host) -> None:
        self._host = host
        self.changed = False
        self.findings: list[Finding] = []
        self.served: list[ir.Node] = []
        self._read(source)
        path = None if isinstance(source, bytes) else Path(source).absolute()
        self.weights = ExternalWeights(self._model, path)
        self._facts = Facts(self._model, self.weights)
        for scope in self._scopes():
            for node in list(scope.all_nodes()):
                if node.graph is not None and node.domain in _RUNTIME_DOMAINS:
                    self._visit(node, may_change=scope is self._model.graph)

    def _read(self, source: Model) -> None:
        data = source if isinstance(source, bytes) else Path(source).read_bytes()
        try:
            proto = onnx.load_model_from_string(data)
            if not proto.HasField("graph"):
                raise ValueError("it has no graph")
            self._model = ir.from_proto(proto)
            _inline_functions(self._model)
            self._model.graph.sort()
        except (DecodeError, RuntimeError, ValueError) as error:
            name = "the model" if isinstance(source, bytes) else os.fspath(source)
            raise UnreadableModelError(f"{name} cannot be read as ONNX: {error}") from error
        self._sparse_weights = proto.graph.sparse_initializer  # onnx-ir leaves them out

    def _scopes(self) -> list[ir.Graph | ir.Function]:
        return [self._model.graph, *self._model.functions.values()]

    def _visit(self, node: ir.Node, may_change: bool) -> None:
        operator = f"{node.domain}.{node.op_type}".lstrip(".")
        name = node.name or next((each.name for each in node.outputs), "")
        try:
            if operator == "Softmax" and may_change:
                if (found := spelt_out.find(node, self._facts)) is None:
                    return
                node, self.changed = fusion.fuse(found, self._facts), True
            elif operator == "com.microsoft.Attention" and may_change:
                node, self.changed = projection.split(node, self._facts), True
            elif "Attention" not in operator and node.op_type != "TensorScatter":
                return
            reason = why_not_served(node, self._facts) or self._host.why_it_keeps(node, self._facts)
        except NotFusedError as error:
            reason = str(error)
        if reason is None:
            self.served.append(node)
        if node.op_type != "TensorScatter":
            sizes = None if reason else sizes_of(node, self._facts)
            self.findings.append(Finding(name, operator, sizes, reason))

    def move(self, chosen: Callable[[ir.Node], bool] = lambda node: True) -> None:
        """Moves nodes that rapt serves to its own domain."""
        for node in filter(chosen, self.served):
            self.changed |= node.domain != DOMAIN
            node.domain = DOMAIN
            for value in node.outputs:
                declare(value, self._facts[value])

    def to_bytes(self) -> bytes:
        for scope in self._scopes():
            scope.sort()
            if any(node.domain == DOMAIN for node in scope.all_nodes()):
                # The model imports what its functions do, as they are inlined into it.
                scope.opset_imports[DOMAIN] = self._model.opset_imports[DOMAIN] = 1
        proto = ir.to_proto(self._model)
        proto.graph.sparse_initializer.extend(self._sparse_weights)
        return proto.SerializeToString()

    def save(self, path: Path) -> None:
        """In another folder than the model's, external weights are copied to `path`.data."""
        data = path.with_name(f"{path.name}.data")
        copies = not self.weights.are_beside(path)
        for file in [path, data] if copies else [path]:
            if self.weights.are_in(file):
                raise ValueError(f"{file} holds the model's weights; the output needs another name")
        with tempfile.TemporaryDirectory(dir=path.parent) as name:
            staging = Path(name)
            if copies:
                self.weights.copy_to(staging / data.name)
            (staging / path.name).write_bytes(self.to_bytes())
            for written in sorted(staging.iterdir(), reverse=True):  # the weights first
                written.replace(path.parent / written.name)
