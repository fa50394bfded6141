"""The examples of every page run, and its links lead somewhere."""

import contextlib
import os
import re
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from harness import doc_fragments

import rapt
from rapt import _native
from rapt._cli import make_parser

ROOT = Path(__file__).parents[3]
PACKAGE = Path(_native.__file__).parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)
NEEDS_GPU = re.compile(r"""^(?!.*is_available)[^#\n]*(cuda|"gpu")""", re.M)


@dataclass(frozen=True)
class Example:
    page: Path
    line: int
    language: str
    code: str


def find_examples(page):
    text = page.read_text()
    for block in FENCED.finditer(text):
        yield Example(page, text.count("\n", 0, block.start()) + 1, *block.groups())


EXAMPLES = [example for page in PAGES for example in find_examples(page)]


def on_examples(*languages):
    chosen = []
    for each in EXAMPLES:
        if each.language in languages:
            on_gpu = each.language == "python" and NEEDS_GPU.search(each.code)
            marks = [pytest.mark.gpu] if on_gpu else []
            chosen.append(pytest.param(each, id=f"{each.page.name}:{each.line}", marks=marks))
    return pytest.mark.parametrize("example", chosen)


def test_no_example_is_in_a_language_that_nothing_checks():
    # tests/install runs the CMake ones.
    assert {each.language for each in EXAMPLES} <= {"python", "c", "cpp", "sh", "cmake", "text", ""}


@on_examples("python")
def test_a_python_example_runs(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    surroundings = [
        make()
        for (page, words), make in doc_fragments.PYTHON.items()
        if page == example.page.name and words in example.code
    ]
    with surroundings[0] if surroundings else contextlib.nullcontext({}) as names:
        if surroundings:
            names |= {"rapt": rapt, "torch": torch}
        exec(compile("\n" * example.line + example.code, example.page, "exec"), names)
    assert surroundings or "assert" in example.code or capsys.readouterr().out, "it shows nothing"


def onnx_runtime_headers():
    cache = PACKAGE.parents[1] / "CMakeCache.txt"
    if found := cache.exists() and re.search(r"RAPT_ORT_INCLUDE_DIR:\w+=(/.+)", cache.read_text()):
        return found[1]
    pytest.skip("this rapt does not lie in a build folder that has ONNX Runtime's headers")


@on_examples("c", "cpp")
def test_a_native_example_compiles_and_runs(example, tmp_path):
    before, after = ("", "") if "main(" in example.code else doc_fragments.NATIVE[example.page.name]
    source, program = tmp_path / f"example.{example.language}", tmp_path / "example"
    source.write_text(before + example.code + after)
    name, usual, standard = (
        ("CC", "cc", "c99") if example.language == "c" else ("CXX", "c++", "c++20")
    )
    command = [os.environ.get(name, usual), f"-std={standard}", "-Wall", "-Werror", source]
    if "onnxruntime" in before:
        subprocess.run([*command, "-fsyntax-only", "-isystem", onnx_runtime_headers()], check=True)
        return
    libraries = [f"-L{PACKAGE}", f"-Wl,-rpath,{PACKAGE}", "-lrapt"]
    subprocess.run([*command, f"-I{ROOT / 'include'}", *libraries, "-o", program], check=True)
    printed = subprocess.check_output([program], text=True)
    assert printed.splitlines() == re.findall(r"prints (.+?)(?: \*/)?$", example.code, re.M)


def test_commands_use_only_flags_and_targets_that_exist():
    lines = [line for each in EXAMPLES if each.language == "sh" for line in each.code.splitlines()]
    commands = [re.sub(r".*python -m rapt bench(?= |$)", "rapt bench", line) for line in lines]
    ours = [shlex.split(line, comments=True)[1:] for line in commands if line.startswith("rapt ")]
    assert ours and all(make_parser().parse_args(words).run for words in ours)
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
    named = {
        name for page in PAGES for name in re.findall(r"(?m)(?:^|`)make ([\w-]+)", page.read_text())
    }
    assert named <= targets


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", FENCED.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", FENCED.sub("", page.read_text())):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors_of(target)), link


def test_the_references_name_every_function():
    python, native = ((ROOT / "docs" / name).read_text() for name in ("api.md", "c_api.md"))
    assert [name for name in rapt.__all__ if not re.search(rf"[`.]{name}\b", python)] == []
    declared = re.findall(r"^RAPT_API .* (\w+)\(", (ROOT / "include/rapt/rapt.h").read_text(), re.M)
    assert declared and [name for name in declared if f"`{name}`" not in native] == []
