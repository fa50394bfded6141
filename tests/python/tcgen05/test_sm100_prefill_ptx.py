"""sm100_prefill's real PTX through the interpreter: its results, and that it needs each wait."""

import collections
import functools
import os
import re

import pytest
import torch
from harness import interpreted, tcgen05
from harness.cases import Case
from harness.checks import reported_in_one_line
from harness.draws import draw_case
from harness.interpreted import InterpretedTrial
from harness.kernels import SM100

SEEDS = int(os.environ.get("RAPT_TEST_SEEDS", "250")) // 2  # each takes a tenth of a second
GROUPS = 4
MX = {"forms": ("dims", "dims", "tokens"), "dim": 192, "v_dim": 128}
# One block takes all work tiles: with one half and with two, with no keys, one step and several.
RAGGED = {
    "q_lens": [140, 30, 3, 130, 9, 150], "kv_lens": [700, 300, 0, 100, 20, 130],
    "dtype": torch.bfloat16, "kv_spare": 40,
}  # fmt: skip
CASES = [
    Case(**RAGGED, **MX),
    Case(**RAGGED, dim=192, v_dim=128, scale=2.0),
    Case(**RAGGED | {"dtype": torch.float16}, dim=64, v_dim=64, page_size=32, out_style="columns"),
    Case(**RAGGED, forms=("head",) * 3, dim=64, v_dim=64, page_size=32, num_splits=2, scale=2.0),
]
ASYNCHRONOUS = re.compile(r"(?<![\w./])(tcgen05|mbarrier|fence|cp\.async|bar|barrier)\.[\w.:]+")
ORDERING = re.compile(r"try_wait|wait::|wait_group|fence|tcgen05\.commit|^bar(rier)?\.sync")


@pytest.fixture(autouse=True)
def nothing_dropped():
    tcgen05.configure()


@pytest.mark.parametrize("group", range(GROUPS))
def test_random_crosses(group):
    for seed in range(group, SEEDS, GROUPS):
        case, mode = draw_case(SM100, seed, "light"), tcgen05.MODES[seed % 3]
        with reported_in_one_line(f"{case} || {mode}"):
            InterpretedTrial(case).check(mode, seed, multiprocessors=(1, 3, 16, 3)[seed % 4])


@functools.cache
def trial(index):
    return InterpretedTrial(CASES[index])


def asynchronous_lines():
    lines = interpreted.ptx_lines().items()
    found = {number: ASYNCHRONOUS.search(line) for number, line in lines}
    return {number: match[0] for number, match in found.items() if match}


def lines_run_by(index, mode):
    tcgen05.configure()
    trial(index).check(mode, multiprocessors=1)
    return set(filter(tcgen05.interpreter().tcgen05_has_run, asynchronous_lines()))


@pytest.mark.parametrize("mode", tcgen05.MODES)
def test_each_instruction_runs_at_each_place_in_the_source(mode):
    ran = set().union(*(lines_run_by(index, mode) for index in range(len(CASES))))
    places = interpreted.source_places()
    uses = {number: (name, places[number]) for number, name in asynchronous_lines().items()}
    assert {"tcgen05.mma.cta_group::1.kind::f16", "tcgen05.wait::st.sync.aligned"} < {
        name for name, _ in uses.values()
    }
    assert set(uses.values()) == {uses[number] for number in ran}


def is_missed(lines, runs):
    """Whether some case that runs one of these lines fails without them."""
    for seed, mode in enumerate(("late", "random", "at_once", "late")):
        for index in (index for index, ran in enumerate(runs) if ran & set(lines)):
            tcgen05.configure(dropped=lines)
            try:
                trial(index).check(mode, seed, multiprocessors=1)
            except tcgen05.Fault:
                return True
    return False


def test_dropping_any_wait_or_fence_is_a_fault():
    """Each use in the source is dropped by itself, with all the copies that nvcc has made of it."""
    runs = [lines_run_by(index, "late") for index in range(len(CASES))]
    uses = collections.defaultdict(list)
    for number, name in asynchronous_lines().items():
        if ORDERING.search(name):
            uses[name, interpreted.source_places()[number]].append(number)
    assert len(uses) > 40
    needless = [use for use, lines in uses.items() if not is_missed(lines, runs)]
    assert not needless
