"""The seeded generator's latent and sparse problems: wide heads, qv, key lists and key ranges."""

import math
import random
from functools import partial

import torch

from harness.cases import BY_HEAD
from harness.draws import WIDE_DIMS, draw_case

FAMILIES = ("sparse", "latent")
QV_DIMS = [(64, 512), (64, 512), (64, 256), (32, 128), (64, 64)]


def draw_latent_shape(rng, case, kernel):
    case.qv = rng.random() < 0.55
    usual = rng.random() < 0.6
    if usual:
        case.dim, case.v_dim = rng.choice(QV_DIMS if case.qv else WIDE_DIMS)
    elif kernel.tensor_cores:
        case.dim = 8 * rng.randint(1, 64 if case.qv else 72)
        room = 9 - math.ceil(case.dim / 64) if case.qv else 9
        case.v_dim = 8 * rng.randint(1, 8 * room)
    else:
        case.dim, case.v_dim = (rng.choice([1, 46, rng.randint(1, 576)]) for _ in "kv")
        if not kernel.takes(**case.needs):
            case.dim, case.v_dim = min(case.dim, 256), min(case.v_dim, 384)
    if rng.random() < 0.5:
        case.kv_heads, case.group = 1, rng.choice([8, 16, 16, 20, 32, 40, 64, 96, 128])
    if rng.random() < 0.5:
        case.q_lens = [min(length, 4) for length in case.q_lens]


def draw_latent_formats(rng, case, kernel):
    """Each operand has a format of its own, as a cache with a 16-bit rotary part does."""
    if kernel.tensor_cores:
        case.dtype = torch.bfloat16
        case.dim, case.v_dim = (16 * math.ceil(dim / 16) for dim in (case.dim, case.v_dim))
        if not kernel.takes(**case.needs):
            case.dim, case.v_dim = QV_DIMS[0]

    def form(dim, chance, has_blocks=True):
        blocks = [64, 128, 128, dim] + ([] if kernel.tensor_cores else [5, 16])
        blocks = blocks if has_blocks or not kernel.tensor_cores else []
        return rng.choice([*BY_HEAD, "dims", *blocks]) if rng.random() < chance else None

    of_queries = 0 if case.dtype == torch.float64 else 0.3
    case.forms = (form(case.dim, of_queries, False), form(case.dim, 0.6), form(case.v_dim, 0.85))
    case.qv_form = form(case.v_dim, of_queries, False) if case.qv else None
    case.elements = tuple(rng.choices(["e4m3", "e4m3", "e5m2"], k=3))


def reshape(family, kernel, rng, case):
    case.shift = 0
    if "qv" in kernel.options and (family == "latent" or rng.random() < 0.3):
        case.forms = (None, None, None)
        draw_latent_shape(rng, case, kernel)
        if (kernel.eight_bits or kernel.name == "sm90_latent") and rng.random() < 0.35:
            draw_latent_formats(rng, case, kernel)
    elif kernel.name == "sm90_latent" and rng.random() < 0.25:
        draw_latent_formats(rng, case, kernel)
    elif kernel.name == "sm90_prefill" or (kernel.tensor_cores and rng.random() < 0.75):
        case.forms = (None, None, None)
    if kernel.most_dim > 256 and family == "sparse" and not case.qv and rng.random() < 0.4:
        case.dim, case.v_dim = rng.choice([(64, 64), (128, 128), (192, 128), (256, 256)])


def draw_list_shape(rng, case, kernel):
    rows, width = (1, 1)
    if kernel.name == "sm90_prefill":
        rows, width = rng.choice([1, 3, 64, 128, 128, 256]), rng.choice([128, 128, 256])
    elif rng.random() < 0.5:
        rows, width = (rng.choice([1, 3, 7, 16, 64, 128, 256]) for _ in "qk")
    case.index_block = (1 if case.layout == "thd" else rows, width)
    entries = math.ceil(max(case.kv_lens) / width)
    lengths = [1, rng.randint(0, entries), entries // 2 + 1, entries, entries + 3]
    case.list_length = 0 if rng.random() < 0.03 else rng.choice(lengths)
    case.list_axes = rng.choice(["bhq", "bhq", "bhq", "bq", "bq", "hq", "q", "bh", "b", ""])
    case.list_pattern = rng.choice(["shuffled", "sorted", "holes", "holes", "ragged"])


def draw_sparse_case(family, kernel, seed, size="light"):
    """A problem that suits `kernel`. Every "sparse" one has lists or ranges, and some "latent"."""
    rng = random.Random(f"{family}/{kernel.name}/{seed}")
    # The stream of seeds is apart from that of the plain cases.
    case = draw_case(kernel, f"{family}/{seed}", size, partial(reshape, family, kernel))
    case.seed = seed
    if case.qv and case.scale:
        case.scale *= math.sqrt(case.dim / (case.dim + case.v_dim))
    if case.v_dim <= case.dim and not case.trend and case.forms[1] and rng.random() < 0.6:
        case.v_inside_k, case.forms = True, (*case.forms[:2], case.forms[1])
        case.elements = (*case.elements[:2], case.elements[1])
    if family == "latent" and rng.random() < 0.55:
        return case

    has_whole_tiles = case.dim <= 192 and case.v_dim <= 128
    can_list = "indices" in kernel.options and (kernel.name != "sm90_prefill" or has_whole_tiles)
    if can_list and rng.random() < 0.7:
        draw_list_shape(rng, case, kernel)
    if case.list_length is None or rng.random() < 0.25:
        case.ranges = rng.choice(["chunks", "chunks", "prefix", "far_apart", "random", "extremes"])
        case.range_axes = rng.choice(["bq", "bq", "bq", "q", "b", ""])
    case.list_dtype = rng.choice([torch.int32, torch.int64])
    return case
