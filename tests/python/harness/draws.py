"""The seeded generator of legal problems, across every option, type, layout and format."""

import math
import random

import torch

from harness.cases import BUCKET_DIMS, BY_HEAD, Case
from harness.kernels import CUDNN, FLOAT32, FLOATS, HOPPER_FLOAT32, SHORT_KERNELS, SM100, SM120
from harness.memory import ALIGNED_STYLES, CONTIGUOUS_STYLES, UNALIGNED_STYLES
from harness.sm100 import draw_sm100_inputs, fit_to_sm100

FORMS = [*BY_HEAD, "dims", "dims", "dims"]
TILE_EDGES = [1, 2, 8, 16, 32, 64, 80, 96, 128, 176, 192, 256, 384, 512, 1024, 2048]
WIDE_DIMS = [(576, 512), (576, 512), (512, 512), (320, 256), (384, 384), (576, 576)]
PAGE_SIZES = [1, 2, 3, 7, 8, 16, 16, 16, 24, 32, 48, 64, 100, 128, 256, 512]


def draw_dims(rng, kernel):
    kind, tensor_cores = rng.random(), kernel.tensor_cores
    if kernel.most_dim > 256:
        return rng.choice(WIDE_DIMS) if kind < 0.7 else [8 * rng.randint(1, 72) for _ in "kv"]
    if kernel in (HOPPER_FLOAT32, FLOAT32) and rng.random() < 0.6:
        # Whole vectors of four, in each width of slice.
        most = rng.choice([8, 16, 32, 64] + [160] * (kernel == FLOAT32))
        dims = [4 * rng.choice([most, rng.randint(1, most)]) for _ in "kv"]
        return dims[0], rng.choice(dims)
    if kernel in SHORT_KERNELS:
        most = rng.choice([128, kernel.most_dim])
        dims = [8 * rng.randint(1, most // 8) for _ in "kv"]
        return [32 * rng.randint(1, most // 32)] * 2 if kind < 0.6 else dims
    if kind < (0.65 if tensor_cores else 0.3):
        return rng.choice(BUCKET_DIMS)
    if tensor_cores or kind < 0.5:
        dims = [8 * rng.randint(1, 32) for _ in range(2)]
    elif kind < 0.9:
        dims = [rng.choice([1, 2, 3, 46, rng.randint(1, 40), rng.randint(1, 256)]) for _ in "kv"]
    else:
        dims = [rng.choice([257, 512, 576, 1024, rng.randint(257, 1024)]) for _ in "kv"]
    return min(dims[0], kernel.widest), min(rng.choice(dims), kernel.widest)


def draw_length(rng, most):
    kind = rng.random()
    if kind < 0.06:
        return 0
    if kind < 0.3:
        edge = rng.choice([edge for edge in TILE_EDGES if edge <= most])
        return min(edge + rng.choice([-1, 0, 1]), most)
    if kind < 0.45:
        return round(most ** rng.random())
    return rng.randint(math.ceil(most / 3), most)


def draw_lengths(rng, decodes):
    batch = rng.choice([1, 1, 1, 2, 2, 3, 3, 4, 5, 8, 13] * 3 + [40, 150])
    short = rng.random() < (0.85 if decodes else 0.15)
    most_queries = rng.choice([1, 1, 1, 2, 4, 8, 16] if short else [40, 150, 300, 700, 2100])
    most_keys = rng.choice([20, 150, 300, 700, 1500, 3000, 5000])
    q_lens = [draw_length(rng, most_queries) for _ in range(batch)]
    kv_lens = [draw_length(rng, most_keys) for _ in range(batch)]
    kind = rng.random()
    if short and kind < 0.6:
        q_lens = [most_queries] * batch
    elif not short and kind < 0.25:
        kv_lens = list(q_lens)
    elif not short and kind < 0.45:
        q_lens = [length if rng.random() < 0.3 else 1 for length in q_lens]
        q_lens[0] = most_queries
    return q_lens, kv_lens


def draw_short_lengths(rng):
    batch = rng.choice([1, 2, 3, 5, 13, 33, 70, 150])
    most_queries, most_keys = (rng.choice([1, 8, 20, 50, 130, 260, 520]) for _ in "qk")
    q_lens = [draw_length(rng, most_queries) for _ in range(batch)]
    kv_lens = [draw_length(rng, most_keys) for _ in range(batch)]
    for lens in (q_lens, kv_lens):
        if rng.random() < 0.25:  # a short mean does not make all short
            lens[rng.randrange(batch)] = draw_length(rng, 1500)
    return q_lens, list(q_lens) if rng.random() < 0.3 else kv_lens


def draw_storage(rng, case, pages=True):
    case.layout = rng.choice(["bhsd", "bshd", "thd"])
    if case.layout == "thd":
        case.q_form, case.kv_form = (rng.choice(["lens", "cu", "cu+lens"]) for _ in "qk")
    else:
        case.q_form, case.kv_form = rng.choice(
            [("full", "full"), ("full", "full"), ("full", "lens"), ("full", "lens"),
             ("lens", "lens"), ("lens", "lens"), ("lens", "full")]
        )  # fmt: skip
    if pages and rng.random() < 0.33:
        case.page_size, case.kv_form = rng.choice(PAGE_SIZES), "lens"
    if case.q_form == "full":
        case.q_lens = [max(case.q_lens)] * case.batch
    else:
        case.q_spare = rng.choice([0, 0, 0, 1, 5, 140])
    if case.kv_form == "full":
        case.kv_lens = [max(case.kv_lens)] * case.batch
    else:
        case.kv_spare = rng.choice([0, 0, 1, 30, 300, 2000])


def cost(case):
    """Roughly the multiplications of the reference, plus the work of filling the buffers."""
    width = case.dim + case.v_dim
    pairs = sum(q * k for q, k in zip(case.q_lens, case.kv_lens, strict=True))
    queries, keys = max(case.q_lens) + case.q_spare, max(case.kv_lens) + case.kv_spare
    keys += case.page_size or 0
    stored = case.batch * width * (queries * case.heads + keys * case.kv_heads)
    per_element = 450 if any(case.forms) else 150
    return pairs * case.heads * (width + 128) + stored * per_element + case.batch * 1e6


def shrink_to(rng, case, budget):
    for _ in range(200):  # the widest heads are over a light budget at any length
        if cost(case) <= budget:
            return
        part = rng.choice(["batch", "kv_heads", "group", "q", "kv"])
        if part == "batch":
            keep = math.ceil(case.batch / 2)
            case.q_lens, case.kv_lens = case.q_lens[:keep], case.kv_lens[:keep]
        elif part in ("kv_heads", "group"):
            setattr(case, part, math.ceil(getattr(case, part) / 2))
        else:
            lens = getattr(case, f"{part}_lens")
            setattr(case, f"{part}_lens", [math.ceil(length * 0.6) for length in lens])
            setattr(case, f"{part}_spare", getattr(case, f"{part}_spare") // 2)
            if part == "kv" and (case.page_size or 0) > 2 * max(*case.kv_lens, 8):
                case.page_size //= 2


def draw_visibility(rng, case):
    longest = max(*case.kv_lens, 1)

    def reach():
        return rng.choice([0, 1, 63, 128, rng.randint(0, longest), rng.randint(0, longest)])

    def offset(keys):
        return rng.choice([0, rng.randint(0, keys), rng.randint(-max(case.q_lens), keys + 20)])

    case.causal = rng.random() < 0.5
    if rng.random() < 0.3:
        case.window = rng.choice([(reach(), -1), (reach(), reach()), (-1, reach())])
    if rng.random() < 0.25:
        case.q_offset = rng.choice([offset(longest), [offset(keys) for keys in case.kv_lens]])
    if rng.random() < 0.17:
        case.kv_starts = [
            rng.choice([0, keys, *[rng.randint(0, keys)] * 6]) for keys in case.kv_lens
        ]


def draw_scores(rng, case):
    case.sinks = rng.random() < 0.25
    if rng.random() < 0.3:
        case.scale = rng.uniform(0.2, 2) / math.sqrt(case.dim)
    # Half of all cases keep plain scores, for which tuned kernels have a variant of their own.
    if rng.random() < 0.5:
        extras = rng.sample(["mask", "mask", "softcap", "alibi", "scale"], rng.choice([1, 1, 2, 4]))
        if "scale" in extras:
            case.scale = rng.choice([0.0, -1.0, -0.4]) / math.sqrt(case.dim)
        if "softcap" in extras:
            case.softcap = rng.choice([0.5, 2.0, 30.0])
        if "alibi" in extras:
            case.alibi = rng.choice(["head", "sequence"])
        if "mask" in extras:
            draw_mask(rng, case)
    if case.scale != 0 and not case.softcap and rng.random() < 0.25:
        # float32's bound is as fine as the rounding of a large score.
        fine = case.dtype == torch.float32 or case.forms[0]
        case.trend = rng.choice([-1, 1]) * (8 if fine else 60)


def draw_mask(rng, case):
    case.mask = rng.choice(["bool", "bool", "float32", "same"])
    case.mask_pattern = rng.choice(["random", "random", "tiles", "tiles", "sparse", "open"])
    case.mask_style = rng.choice(["compact"] * 6 + [*ALIGNED_STYLES, *UNALIGNED_STYLES])
    case.mask_axes = rng.choice(["qk", "qk", "qk", "bqk", "bhqk", "hqk", "bk", "k", "hk", "bq"])
    area = (max(case.q_lens) + case.q_spare) * (max(case.kv_lens) + case.kv_spare)
    if "qk" in case.mask_axes and area * case.batch * case.heads > 4e6:
        case.mask_axes = "qk" if area * case.batch > 4e6 else "bqk"


def draw_formats(rng, case, kernel):
    """Makes some of q, k and v 8-bit, in a mix that `kernel` takes."""
    elements = rng.choices(["e4m3", "e5m2"], k=3)
    q = rng.choice(FORMS) if case.dtype != torch.float64 and rng.random() < 0.65 else None
    k, v = rng.choice(FORMS), rng.choice([*FORMS, "tokens", "tokens", "tokens"])
    usual = rng.random()  # the mixes that people use have variants of their own
    if not kernel.tensor_cores:
        q, k, v = rng.choice([(q, k, v)] * 8 + [(q, k, None), (q, None, v)])
    elif kernel == SM120:
        q, k, v = "dims", "dims", "tokens" if usual < 0.75 else "dims"
        elements = ["e4m3"] * 3 if usual < 0.5 else elements
    elif usual < 0.3:
        q, k, v = q and rng.choice(BY_HEAD), rng.choice(BY_HEAD), rng.choice(BY_HEAD)
    elif usual < 0.6:
        q, k = q and "dims", "dims"
    if kernel.tensor_cores:
        case.dim, case.v_dim = (16 * math.ceil(dim / 16) for dim in (case.dim, case.v_dim))
        if usual < 0.6:
            elements[:2] = "e4m3", "e4m3"
    if kernel.name == "sm90_prefill" and not q and {k, v} - set(BY_HEAD):
        case.dtype = torch.bfloat16
    if not kernel.tensor_cores and rng.random() < 0.25:
        blocks = (rng.choice([3, 16, 24, 64, 128, case.dim]) for _ in "qkv")
        q, k, v = (form and block for form, block in zip((q, k, v), blocks, strict=True))
    case.forms, case.elements = (q, k, v), tuple(elements)
    if (q, k) == ("dims", "dims"):
        case.shift = rng.choice([0, 20, -20])


def make_scores_plain(case):
    case.mask, case.alibi, case.softcap = None, None, 0.0
    case.scale = abs(case.scale) if case.scale else None


def fit_formats(rng, case, kernel):
    """Keeps an 8-bit case to the options that a tensor-core kernel takes with it."""
    # Half of SM120's cases lean towards the variant whose second matmul is block-scaled too.
    scaled = kernel == SM120 and rng.random() < 0.5
    if scaled or kernel.name == "sm90_prefill":
        make_scores_plain(case)
    if case.forms[2] == "tokens" and case.page_size:
        step = 32 if scaled else 16
        case.page_size = step * math.ceil(case.page_size / step)


def draw_narrow_rows(rng, case, kernel):
    """Head sizes and strides that 16-byte loads cannot serve."""
    if rng.random() < 0.7:
        less = rng.choice([1, 2, 4, 4, 7])
        case.dim, case.v_dim = case.dim - less, case.v_dim - less
    if rng.random() < 0.5:
        styles = ALIGNED_STYLES + UNALIGNED_STYLES if kernel.strided_rows else CONTIGUOUS_STYLES
        case.q_style, case.k_style, case.v_style = rng.choices(styles, k=3)


def fit_to_cudnn(rng, case):
    make_scores_plain(case)
    case.num_splits = case.out_dtype = None
    case.page_size = case.page_size and 2 ** round(math.log2(case.page_size))
    if case.out_style not in ALIGNED_STYLES:
        case.out_style = "compact"
    # Where NaN reaches a sequence, another kernel redoes it, and cuDNN's result goes unchecked.
    if rng.random() < 0.75:
        case.spare_value = 100.0
    if rng.random() < 0.25:  # short chunks over long caches, whose keys are split
        case.kv_heads = min(case.kv_heads, 2)
        case.q_lens = [min(length, 600) for length in case.q_lens[:3]]
        stretch = rng.randint(3000, 7000) / max(*case.kv_lens[:3], 1)
        case.kv_lens = [round(length * stretch) for length in case.kv_lens[:3]]
        case.window, case.q_offset = (-1, -1), None
        case.kv_starts = case.kv_starts and case.kv_starts[:3]


def draw_budget(rng, kernel, case, size):
    if size == "light":
        usual = 1e7 if kernel.device == "cpu" else 6e7
        usual *= 3 if kernel == SM100 else 1  # its tiles are the largest
        return usual * rng.choice([1] * 12 + [3] * 3 + [12])
    if kernel.device == "cpu":
        return 2e8
    # The 8-bit elements are made on the CPU.
    return 2e9 if any(case.forms) else 3e10 if kernel.tensor_cores else 4e9


def draw_case(kernel, seed, size="full", reshape=None):
    """A problem that `kernel` must take; only cuDNN may decline. `size` is "full" or "light".

    The same kernel name, seed and size give the same case. `reshape(rng, case)` may change its
    heads and formats before its lengths are fitted to them.
    """
    rng = random.Random(f"{kernel.name}/{seed}")
    decodes = rng.random() < 0.4 if kernel == FLOAT32 else kernel.decodes
    short = kernel in SHORT_KERNELS and rng.random() < 0.8
    lengths = draw_short_lengths(rng) if short else draw_lengths(rng, decodes)
    case = Case(*lengths, dtype=rng.choice(kernel.dtypes), seed=seed)
    case.dim, case.v_dim = draw_dims(rng, kernel)
    case.kv_heads = rng.choice([1, 1, 2, 2, 3, 4, 8])
    case.group = rng.choice([1, 1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 16, 24, rng.randint(1, 24)])
    if kernel.most_dim > 256 and rng.random() < 0.4:
        case.kv_heads, case.group = 1, rng.choice([16, 20, 32, 40, 64, 96, 128])
    if kernel == FLOAT32 and rng.random() < 0.8:
        case.dtype = torch.float32
    elif kernel == SM100:
        draw_sm100_inputs(rng, case)
    elif kernel == SM120 or (kernel.eight_bits and rng.random() < 0.45):
        draw_formats(rng, case, kernel)
    if reshape:
        reshape(rng, case)
    draw_storage(rng, case, pages="page_table" not in kernel.lacks)
    budget = draw_budget(rng, kernel, case, size)
    if reshape and size == "light":  # these would seldom have more than a tile or two of keys
        budget *= max((case.dim + case.v_dim) / 256, 1) * (3 if kernel.device == "cuda" else 1)
    shrink_to(rng, case, budget)
    draw_visibility(rng, case)
    draw_scores(rng, case)

    case.num_splits = rng.choice([None] * 8 + [1, 1, 2, 3, 4, 7, 16, 300])
    if case.num_splits and case.num_splits * case.batch * case.heads * max(case.q_lens) > 4e5:
        case.num_splits = min(case.num_splits, 3)
    if "num_splits" in kernel.lacks and case.num_splits != 1:
        case.num_splits = None
    case.batch_invariant = kernel.batch_invariant and rng.random() < 0.15
    if rng.random() < (0.75 if case.forms[0] else 0.12):
        case.out_dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
    any_style = ALIGNED_STYLES + UNALIGNED_STYLES
    if rng.random() < 0.45:
        styles = ALIGNED_STYLES if kernel.tensor_cores else any_style
        case.q_style, case.k_style, case.v_style = rng.choices(styles, k=3)
    if rng.random() < 0.3:
        case.out_style, case.lse_style = rng.choices(any_style, k=2)
    if kernel.device == "cpu":
        case.threads = rng.choice([1, 1, 2, 2, 3, 8])
    case.head_dtype = rng.choice([torch.float32, *FLOATS])
    if case.mask == "float32":
        case.mask = rng.choice(["float32", "float32", "float16", "bfloat16", "float64"])
    if case.v_dim <= case.dim and not any(case.forms) and not case.trend:
        case.v_inside_k = rng.random() < (0.6 if kernel.most_dim > 256 or reshape else 0.1)
    if kernel.narrow_loads and not any(case.forms) and not reshape and rng.random() < 0.3:
        draw_narrow_rows(rng, case, kernel)
    if kernel == CUDNN:
        fit_to_cudnn(rng, case)
    elif kernel == SM100:
        make_scores_plain(case)
        fit_to_sm100(case)
    elif kernel.tensor_cores and any(case.forms):
        fit_formats(rng, case, kernel)
    return case


def draw_plain_case(kernel, seed, size):
    """As `draw_case`, with the formats that a kernel takes only in some calls."""
    case = draw_case(kernel, seed, size)
    rows = (max(case.q_lens) + case.q_spare) * case.group
    suits = rows <= 16 and case.layout != "thd" and not (case.mask or case.batch_invariant)
    if kernel.name == "sm80_decode" and suits and case.forms[1] and not case.forms[0] and seed % 2:
        case.forms = (None, case.dim, case.v_dim)
    return case
