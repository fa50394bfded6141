"""A user's folder outside the checkout, and the things that the docs tell a user to do there."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
TOOLS = Path(sys.executable).parent
PROGRAMS = {"C": "prefill.c", "CXX": "paged_decode.cpp"}


def block(page, language, holding):
    """The first code block of a page that has these words."""
    blocks = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)
    return next(code for code in blocks if holding in code)


class Outside:
    def __init__(self, folder, **variables):
        assert not folder.is_relative_to(ROOT)
        self.folder = folder
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables |= variables
        self.python, self.rapt = folder / "env/bin/python", folder / "env/bin/rapt"

    def run(self, *command):
        done = subprocess.run(
            command, cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
        return done.stdout + done.stderr

    def pip_install(self, *requirements):
        if not self.python.exists():
            self.run(sys.executable, "-m", "venv", "--without-pip", "env")
        pip = [sys.executable, "-m", "pip", "--python", self.python]
        return self.run(*pip, "install", "--no-compile", *requirements)

    def check_readme_example(self):
        printed = self.run(self.python, "-c", block("README.md", "python", "rapt.attention"))
        assert re.match(r"cpu_\w+_decode runs this call", printed)

    def check_selftest(self):
        kernels = self.run(self.python, "-c", "import rapt; print(*rapt.kernels())").split()
        printed = self.run(self.rapt, "selftest")
        assert kernels and set(kernels) <= set(re.findall(r"(\w+) +ok ", printed))

    def check_plugin(self):
        shutil.copy(ROOT / "examples/onnx_decode.py", self.folder)
        printed = self.run(self.python, "onnx_decode.py")
        assert "runs on rapt kernel cpu_" in printed
        assert float(re.search(r"from one prefill: (\S+)", printed)[1]) <= 1e-3

    def check_cmake_project(self, recipe, language, *options):
        """Builds an example with a recipe of the docs, in a project that has no other language."""
        source = self.folder / "project"
        source.mkdir(exist_ok=True)
        shutil.copy(ROOT / "examples" / PROGRAMS[language], source)
        (source / "CMakeLists.txt").write_text(
            f"cmake_minimum_required(VERSION 3.24)\nproject(app {language})\n"
            f"add_executable(app {PROGRAMS[language]})\n{block('docs/install.md', 'cmake', recipe)}"
        )
        ninja = ["-GNinja", f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}", "-DCMAKE_BUILD_TYPE=Release"]
        self.run(TOOLS / "cmake", "-S", source, "-B", "build", *ninja, *options)
        self.run(TOOLS / "cmake", "--build", "build")
        assert "3: 1.5" in self.run(self.folder / "build/app")  # it checks its own result
