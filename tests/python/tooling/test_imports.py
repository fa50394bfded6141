"""The package's modules import one another in one direction, also inside functions."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

SOURCES = Path(__file__).parents[3] / "python"
# Each may import only from those before it, and from modules that are in none of them.
LAYERS = ["_core", "_torch", "_api", "_integrations", "_selftest", "bench", "_cli"]


def imports_of(source, modules):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "a relative import would escape this test"
            for each in node.names:
                name = f"{node.module}.{each.name}"
                yield name if name in modules else node.module


def import_graph(sources):
    return {name: set(imports_of(text, sources)) & set(sources) for name, text in sources.items()}


def package_sources():
    sources = {
        ".".join(path.relative_to(SOURCES).with_suffix("").parts).removesuffix(".__init__"): text
        for path in (SOURCES / "rapt").rglob("*.py")
        for text in [path.read_text()]
    }
    binding = "".join(path.read_text() for path in (SOURCES / "binding").iterdir())
    loaded = re.findall(r'import_\("([\w.]+)"\)', binding)
    assert loaded
    return sources | {"rapt._native": f"import {', '.join(loaded)}"}


def test_there_is_no_import_cycle():
    graphlib.TopologicalSorter(import_graph(package_sources())).prepare()


def test_a_cycle_through_a_function_is_found():
    sources = {"p.a": "from p import b", "p.b": "def late():\n    from p.a import name"}
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(import_graph(sources)).prepare()


def test_a_package_imports_only_from_lower_layers():
    def layer(module):
        package = f"{module}.".split(".")[1]
        return LAYERS.index(package) if package in LAYERS else None

    upward = [
        (module, imported)
        for module, imports in import_graph(package_sources()).items()
        for imported in imports
        if None not in (layer(module), layer(imported)) and layer(imported) > layer(module)
    ]
    assert upward == []
