"""Runs clang-tidy on the project's own sources in a build. Arguments: clang-tidy, build folder."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDERS = [ROOT / name for name in ("examples", "integrations", "python", "src", "tests", "tools")]


def main(program: str, build: str) -> int:
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    files = {Path(command["file"]).resolve() for command in commands}
    ours = sorted(file for file in files if any(map(file.is_relative_to, FOLDERS)))

    def passes(file: Path) -> bool:
        command = [program, "--quiet", "-p", build, str(file)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            print(done.stdout, done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = sum(pool.map(passes, ours))
    print(f"clang-tidy: {passed} of {len(ours)} files pass")
    return 0 if ours and passed == len(ours) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
