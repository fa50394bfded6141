"""The seeded generator's problems with a shared prefix."""

import random

from harness.draws import PAGE_SIZES, draw_case, draw_length, fit_formats
from harness.sparse_draws import draw_sparse_case

FAMILY = "prefix"


def repeat_sequences(case, times):
    for name in ("q_lens", "kv_lens", "kv_starts", "q_offset"):
        if isinstance(values := getattr(case, name), list):
            setattr(case, name, values * times)


def keep_sharable(rng, case):
    """Leaves out what makes a call, or most of its sequences, go the ordinary way."""
    case.mask = case.alibi = case.ranges = case.list_length = None
    case.batch_invariant = False
    if rng.random() < 0.7:
        case.window, case.q_offset = (-1, case.window[1]), None
    if case.kv_starts:
        case.kv_starts = [rng.choice([0, 0, start]) for start in case.kv_starts]
    if case.forms[0] == "sequence_head":
        case.forms = ("head", *case.forms[1:])
    if case.qv_form == "sequence_head":
        case.qv_form = "tensor"


def draw_prefix_case(kernel, seed, size="light"):
    """Most keep the promise. Some sequences are too short for it, or have pages of their own."""
    rng = random.Random(f"{FAMILY}/{kernel.name}/{seed}")
    family = rng.choice(["plain", "plain", "plain", "latent", "latent", "sparse"])
    if family == "plain" or "qv" not in kernel.options:
        case = draw_case(kernel, f"{FAMILY}/{seed}", size)
    else:
        case = draw_sparse_case(family, kernel, f"{FAMILY}/{seed}", size)
    case.seed = seed
    if case.batch == 1:
        repeat_sequences(case, rng.choice([1, 2, 2, 3]))
    if rng.random() < 0.85:
        keep_sharable(rng, case)
    # A page that several sequences read has the same values for all of them.
    case.forms = (case.forms[0], *(f if f != "sequence_head" else "head" for f in case.forms[1:]))
    case.page_size, case.kv_form = case.page_size or rng.choice(PAGE_SIZES[:-3]), "lens"
    if kernel.tensor_cores and any(case.forms):
        fit_formats(rng, case, kernel)

    prefix = draw_length(rng, max(*case.kv_lens, 8))
    if rng.random() < 0.5:
        prefix = max(prefix - prefix % case.page_size, case.page_size)
    case.kv_lens = [
        keys if rng.random() < 0.1 else max(keys, prefix + rng.choice([0, 1, queries, queries]))
        for queries, keys in zip(case.q_lens, case.kv_lens, strict=True)
    ]
    case.shared_prefix = prefix
    case.prefix_form = rng.choice(["number", "number", "int32", "int64"])
    case.strangers = [index for index in range(case.batch) if rng.random() < 0.08]
    return case
