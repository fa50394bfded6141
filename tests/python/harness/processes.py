"""Programs in processes of their own, and a process's memory. It imports no PyTorch."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import rapt


def python_path():
    """A PYTHONPATH under which another process finds this rapt and this harness."""
    folders = (str(Path(file).parents[1]) for file in (rapt.__file__, __file__))
    return os.pathsep.join([*folders, os.environ.get("PYTHONPATH", "")])


def run_python(*parts):
    """What a program of these parts prints, once it has exited cleanly."""
    prelude = "import sys, threading\nimport numpy as np\nimport rapt\n"
    done = subprocess.run(
        [sys.executable, "-c", prelude + "".join(map(textwrap.dedent, parts))],
        env=os.environ | {"PYTHONPATH": python_path()},
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, ""), f"status {done.returncode}: {done.stderr}"
    return done.stdout.strip()


def status_bytes(field):
    """One of this process's sizes in /proc, such as "VmRSS"."""
    return 1024 * int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])
