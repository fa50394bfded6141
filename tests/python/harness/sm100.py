"""Keeps a generated problem to what sm100_prefill takes."""

import math

from harness.cases import BY_HEAD

HEAD_SIZES = [(64, 64), (128, 128), (192, 128)]


def draw_sm100_inputs(rng, case):
    """Head sizes and formats. Half of all cases have 8-bit inputs."""
    narrow = rng.random() < 0.5
    step = 16 if narrow else 8
    any_sizes = [step * rng.randint(1, most // step) for most in HEAD_SIZES[-1]]
    case.dim, case.v_dim = rng.choice([*HEAD_SIZES, any_sizes])
    if not narrow:
        return
    blocks, heads = ("dims", "dims", "tokens"), tuple(rng.choices(BY_HEAD, k=3))
    mixed = tuple(map(rng.choice, zip(blocks, heads, strict=True)))
    case.forms = rng.choice([blocks, blocks, heads, mixed])
    if rng.random() < 0.3:
        case.elements = tuple(rng.choices(["e4m3", "e5m2"], k=3))
    if case.forms[:2] == blocks[:2]:
        case.shift = rng.choice([0, 20, -20])


def fit_to_sm100(case):
    along_tokens = case.forms[2] == "tokens"
    if case.page_size:
        step = 32 if along_tokens else 8
        case.page_size = step * math.ceil(case.page_size / step)
    elif along_tokens and case.layout == "thd":
        case.batch_invariant = False
