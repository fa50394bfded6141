"""Runs the `rapt` command, and reads what it prints."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path


def run_rapt(*words, prelude=""):
    """Runs the command without its optional packages. `prelude` runs in each of its processes."""
    absent = dict.fromkeys(["torch", "rich", "matplotlib"])
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "sitecustomize.py").write_text(
            f"import sys\nsys.modules |= {absent}\n{prelude}"
        )
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([folder, *sys.path])}
        command = [sys.executable, "-m", "rapt", *words]
        return subprocess.run(command, env=variables, capture_output=True, text=True)


def counts_of(kernel, printed):
    """Its result, and its cases that passed, failed and were declined."""
    result, *counts = re.search(rf"{kernel} +(\w+) +(\d+) +(\d+) +(\d+)", printed).groups()
    return result, *map(int, counts)
