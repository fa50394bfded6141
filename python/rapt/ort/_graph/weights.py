"""The tensors that a model keeps in other files."""

import itertools
import os
from pathlib import Path
from typing import Any

import onnx_ir as ir


def _at(tensor: ir.ExternalTensor, file: Path, folder: Path) -> ir.ExternalTensor:
    return ir.ExternalTensor(
        file.relative_to(folder), tensor.offset, tensor.length, tensor.dtype,
        shape=tensor.shape, name=tensor.name, base_dir=folder,
    )  # fmt: skip


class ExternalWeights:
    def __init__(self, model: ir.Model, path: Path | None) -> None:
        self._model, self._path = model, path

    def tensors(self) -> list[ir.ExternalTensor]:
        graphs, nodes = self._model.graphs(), self._model.graph.all_nodes()
        weights = (each.const_value for graph in graphs for each in graph.initializers.values())
        constants = (each.value for node in nodes for each in node.attributes.values())
        return [x for x in itertools.chain(weights, constants) if isinstance(x, ir.ExternalTensor)]

    def readable(self, tensor: Any) -> Any:
        """As in ONNX Runtime, a file may be beside the model, or beside what that links to."""
        if not isinstance(tensor, ir.ExternalTensor):
            return tensor
        if self._path is None:
            raise ValueError("a model that is given as bytes does not say where its weights are")
        file = (self._path.parent / tensor.location).resolve()
        for folder in (self._path.parent.resolve(), self._path.resolve().parent):
            if file.is_relative_to(folder):
                return _at(tensor, file, folder)
        raise ValueError(f"the weights in {file} lie outside the model's folder")

    def are_in(self, file: Path) -> bool:
        if self._path is None or not file.exists():
            return False
        files = {self._path.parent / each.location for each in self.tensors()}
        return any(each.exists() and each.samefile(file) for each in files)

    def are_beside(self, file: Path) -> bool:
        """Whether a model in `file` finds them. It follows no link out of its folder."""
        folder = file.parent.resolve()
        if self._path is None or self._path.parent.resolve() != folder:
            return False
        locations = {each.location for each in self.tensors()}
        return all((folder / each).resolve().is_relative_to(folder) for each in locations)

    def follow_links(self) -> Path | None:
        """Makes the model name their real files, from the folder that it gives, if there are any.

        ONNX Runtime follows no link for a model that is bytes, and the hub's cache is all links.
        """
        if self._path is None or not (tensors := self.tensors()):
            return None
        real = list(map(self.readable, tensors))
        folder = Path(os.path.commonpath([each.base_dir for each in real]))
        self._replace([_at(each, Path(each.path), folder) for each in real])
        self._path = folder / self._path.name
        return folder

    def copy_to(self, file: Path) -> None:
        """Makes the model read them all from `file`, which it writes if there are any."""
        if sources := list(map(self.readable, self.tensors())):
            convert = ir.external_data.convert_tensors_to_external
            self._replace(convert(sources, file.parent, file.name))

    def _replace(self, replacements: list[ir.ExternalTensor]) -> None:
        copied = {id(old): new for old, new in zip(self.tensors(), replacements, strict=True)}
        for graph in self._model.graphs():
            for value in graph.initializers.values():
                value.const_value = copied.get(id(value.const_value), value.const_value)
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if id(attribute.value) in copied:
                        node.attributes[name] = ir.AttrTensor(name, copied[id(attribute.value)])
