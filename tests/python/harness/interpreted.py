"""sm100_prefill on the CPU: its own host code, and its real PTX through the interpreter."""

import contextlib
import ctypes
import functools
import os
import re
from pathlib import Path
from unittest import mock

from harness import c_abi, tcgen05
from harness.checks import assert_right
from harness.kernels import SM100
from harness.randomised import Trial, precision_for


@functools.cache
def library():
    loaded = tcgen05.load("librapt_on_model.so")
    loaded.rapt_last_error.restype = ctypes.c_char_p
    return loaded


def ptx_lines():
    """Of the last call's kernels, by their number."""
    return dict(enumerate(tcgen05.interpreter().tcgen05_last_ptx().decode().split("\n"), 1))


@functools.cache
def source_places():
    """For each line of that PTX, where it is written in the kernel's folder: the innermost place,
    and then its callers."""
    lines = ptx_lines()
    named = (re.match(r'\s*\.file\s+(\d+)\s+"([^"]+)', line) for line in lines.values())
    files = {each[1]: Path(each[2]) for each in named if each}
    chains, chain, places = {}, (), {}
    for number, line in lines.items():
        if line.lstrip().startswith(".loc\t") or line.lstrip().startswith(".loc "):
            own, *caller = re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+) (\d+)", line)
            path = files[own[0]]
            place = (f"{path.name}:{own[1]}",) if "sm100" in path.parts[-3:] else ()
            chain = chains[own] = place + (chains.get(caller[0], ()) if caller else ())
        places[number] = chain
    return places


def with_source_places(fault):
    def spell(line):
        return f"{line[0]} ({' from '.join(source_places().get(int(line[1]), ()))})"

    return fault if ", in _Z" in fault else re.sub(r"line (\d+)", spell, fault)


@contextlib.contextmanager
def on_model(multiprocessors=3):
    """Makes `c_abi` take tensors on the CPU as those of a small SM100."""
    with (
        mock.patch.multiple(c_abi, LIBRARY=library(), HOST_IS_GPU=True),
        mock.patch.dict(os.environ, RAPT_MODEL_MULTIPROCESSORS=str(multiprocessors)),
    ):
        try:
            yield
        except RuntimeError as error:
            if "launching a kernel failed" not in str(error):
                raise
            raise tcgen05.Fault(with_source_places(str(error))) from None


class InterpretedTrial(Trial):
    def __init__(self, case):
        super().__init__(case, "cpu")

    def check(self, mode, seed=0, multiprocessors=3):
        case, call = self.case, self.call
        with on_model(multiprocessors), tcgen05.completing(mode, seed):
            styles = case.out_style, case.lse_style
            name, (out, lse) = c_abi.attend(**call, kernel=SM100.name, styles=styles)
        assert name == SM100.name
        precision = precision_for(SM100, case, call["q"])
        assert_right(out, lse, **self.values, precision=precision, results=self.results)
