"""PyTorch's private names are in one module, which also holds the oldest version."""

import ast
import re
import tomllib
from pathlib import Path

from harness.processes import run_python

from rapt._torch.private import FLOOR

ROOT = Path(__file__).parents[3]


def private_names(source):
    """Dotted names with a private part, that start from PyTorch or from something it exports."""
    nodes = list(ast.walk(ast.parse(source)))
    imports = {}
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imports |= {each.asname or each.name: prefix + each.name for each in node.names}
    imports = {name: path for name, path in imports.items() if path.split(".")[0] == "torch"}
    names = list(imports.values())
    for node in nodes:
        if isinstance(node, ast.Attribute):
            name = ast.unparse(node).replace("sys.modules['torch']", "torch")
            if name.split(".")[0] in ("torch", *imports):
                names.append(name)
    return sorted({name for name in names if re.search(r"\._[A-Za-z]", name)})


def test_private_names_are_in_one_module():
    users = [
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "python/rapt").rglob("*.py")
        if private_names(path.read_text())
    ]
    assert users == ["python/rapt/_torch/private.py"]


def test_the_extras_and_the_floor_test_name_the_floor():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for extra in ("torch", "transformers", "bench"):
        assert f"torch>={FLOOR}" in project["project"]["optional-dependencies"][extra]
    assert f"torch=={FLOOR}.0" in project["dependency-groups"]["floors"]


def test_an_older_pytorch_gets_a_clear_error():
    printed = run_python("""
        import torch
        torch.__version__ = type(torch.__version__)("2.5.1+cpu")
        q = torch.ones(1, 1, 2, 8)
        for use in (lambda: rapt.attention(q, q, q), lambda: rapt.torch, lambda: rapt.flash_attn2):
            try:
                use()
            except ImportError as error:
                print(error)
    """)
    assert (
        printed.splitlines() == [f"PyTorch is version 2.5.1+cpu; rapt needs {FLOOR} or later"] * 3
    )
