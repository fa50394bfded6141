"""Compares the machine code of the GPU kernels in two builds, apart from symbol names.

    python tools/compare_sass.py before/librapt.so after/librapt.so

A change that only moves or renames code must leave every kernel the same. Kernels are matched by
their instructions, since their names may have changed. It needs `cuobjdump`, `nvdisasm` and
`c++filt` on the PATH.
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

INSTRUCTION = re.compile(r"^\s*/\*[0-9a-f]{4,}\*/\s*(.*?)\s*;")
# The second word of an encoding has a line to itself. It holds the stall counts and barriers.
CONTROL_WORD = re.compile(r"^\s*/\* (0x[0-9a-f]{16}) \*/$")


@dataclass(frozen=True)
class Kernel:
    name: str = field(compare=False)
    architecture: str
    instructions: tuple[str, ...]
    control_words: tuple[str, ...]


def output_of(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def kernels_in(binary: Path) -> Counter[Kernel]:
    kernels: Counter[Kernel] = Counter()
    for module in output_of("cuobjdump", "-sass", str(binary)).split("code for ")[1:]:
        header, *functions = module.split("Function : ")
        for function in functions:
            name, *lines = function.splitlines()
            instructions = tuple(found[1] for found in map(INSTRUCTION.match, lines) if found)
            words = tuple(found[1] for found in map(CONTROL_WORD.match, lines) if found)
            kernels[Kernel(name.strip(), header.split()[0], instructions, words)] += 1
    if not kernels:
        sys.exit(f"{binary} has no machine code for a GPU")
    return kernels


def report(title: str, kernels: Counter[Kernel]) -> None:
    print(f"{kernels.total()} {title}")
    for kernel in sorted(kernels.elements(), key=lambda each: each.name):
        name = output_of("c++filt", "--no-params", kernel.name).strip()
        print(f"  {kernel.architecture} {len(kernel.instructions):6} instructions  {name}")


def main() -> int:
    parser = argparse.ArgumentParser(description="Compare the SASS of two builds.")
    parser.add_argument("before", type=Path, help="a library, an object file or a cubin")
    parser.add_argument("after", type=Path)
    arguments = parser.parse_args()
    before, after = kernels_in(arguments.before), kernels_in(arguments.after)
    print(f"{(before & after).total()} kernels are the same")
    report(f"are only in {arguments.before}", before - after)
    report(f"are only in {arguments.after}", after - before)
    return int(before != after)


if __name__ == "__main__":
    sys.exit(main())
