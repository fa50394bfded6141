"""A legal problem as plain numbers, and a seeded draw of one across every option."""

import dataclasses
import math
import random
from dataclasses import dataclass

import torch

from harness.memory import ALIGNED_STYLES, UNALIGNED_STYLES


@dataclass
class Case:
    q_lens: list
    kv_lens: list
    dtype: torch.dtype = torch.float16
    kv_heads: int = 1
    group: int = 1
    dim: int = 64
    v_dim: int = 64
    layout: str = "bhsd"
    # How lengths are given: "full" (by a dense shape), "lens", "cu" or "cu+lens".
    q_form: str = "lens"
    kv_form: str = "lens"
    q_spare: int = 0  # unused rows after the longest (dense, paged) or last (packed) sequence
    kv_spare: int = 0
    page_size: int | None = None
    kv_starts: list | None = None
    scale: float | None = None
    causal: bool = False
    window: tuple = (-1, -1)
    q_offset: int | list | None = None
    softcap: float = 0.0
    alibi: str | None = None  # "head" or "sequence"
    sinks: bool = False
    mask: str | None = None  # "bool", "float32" or "same" (q's type)
    mask_axes: str = "bhqk"  # those that are not broadcast
    mask_pattern: str = "random"  # or "tiles", "sparse", "open"
    trend: int = 0  # how much the scores rise from the first key to the last
    num_splits: int | None = None
    batch_invariant: bool = False
    out_dtype: torch.dtype | None = None
    q_style: str = "compact"
    k_style: str = "compact"
    v_style: str = "compact"
    mask_style: str = "compact"
    out_style: str = "compact"
    seed: int = 0

    @property
    def batch(self):
        return len(self.q_lens)

    @property
    def heads(self):
        return self.kv_heads * self.group

    @property
    def needs(self):
        """What a kernel must take to run this."""
        return {
            "dtype": self.dtype,
            "dims": (self.dim, self.v_dim),
            "aligned": {self.q_style, self.k_style, self.v_style} <= set(ALIGNED_STYLES),
            "batch_invariant": self.batch_invariant,
        }

    def __str__(self):
        """Every field that is not at its default, on one line."""
        words = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value == field.default:
                continue
            if isinstance(value, list) and len(value) > 8:
                value = f"{value[:4]}..x{len(value)},max{max(value)}"
            value = f"{value:.3g}" if isinstance(value, float) else str(value)
            words.append(f"{field.name}={value.replace(' ', '').removeprefix('torch.')}")
        return " ".join(words)


BUCKET_DIMS = [(64, 64), (96, 96), (128, 128), (128, 128), (192, 128), (256, 256)]
TILE_EDGES = [1, 2, 8, 16, 32, 64, 80, 96, 128, 176, 192, 256, 384, 512, 1024, 2048]
PAGE_SIZES = [1, 2, 3, 7, 8, 16, 16, 16, 24, 32, 48, 64, 100, 128, 256, 512]


def draw_dims(rng, tensor_cores):
    kind = rng.random()
    if kind < (0.65 if tensor_cores else 0.3):
        return rng.choice(BUCKET_DIMS)
    if tensor_cores or kind < 0.5:
        dims = [8 * rng.randint(1, 32) for _ in range(2)]
    elif kind < 0.9:
        dims = [rng.choice([1, 2, 3, 46, rng.randint(1, 40), rng.randint(1, 256)]) for _ in "kv"]
    else:
        dims = [rng.choice([257, 512, 576, 1024, rng.randint(257, 1024)]) for _ in "kv"]
    return dims[0], rng.choice(dims)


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


def draw_storage(rng, case):
    case.layout = rng.choice(["bhsd", "bshd", "thd"])
    if case.layout == "thd":
        case.q_form, case.kv_form = (rng.choice(["lens", "cu", "cu+lens"]) for _ in "qk")
    else:
        case.q_form, case.kv_form = rng.choice(
            [("full", "full"), ("full", "full"), ("full", "lens"), ("full", "lens"),
             ("lens", "lens"), ("lens", "lens"), ("lens", "full")]
        )  # fmt: skip
    if rng.random() < 0.33:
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
    stored = case.batch * width * (queries * case.heads + keys * case.kv_heads)
    return pairs * case.heads * (width + 128) + stored * 150


def shrink_to(rng, case, budget):
    while cost(case) > budget:
        part = rng.choice(["batch", "batch", "kv_heads", "kv_heads", "group", "q", "kv"])
        if part == "batch":
            keep = math.ceil(case.batch / 2)
            case.q_lens, case.kv_lens = case.q_lens[:keep], case.kv_lens[:keep]
        elif part in ("kv_heads", "group"):
            setattr(case, part, math.ceil(getattr(case, part) / 2))
        else:
            lens = getattr(case, f"{part}_lens")
            setattr(case, f"{part}_lens", [math.ceil(length * 0.6) for length in lens])
            setattr(case, f"{part}_spare", getattr(case, f"{part}_spare") // 2)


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
        case.trend = rng.choice([-1, 1]) * (8 if case.dtype == torch.float32 else 60)


def draw_mask(rng, case):
    case.mask = rng.choice(["bool", "bool", "float32", "same"])
    case.mask_pattern = rng.choice(["random", "random", "tiles", "tiles", "sparse", "open"])
    case.mask_style = rng.choice(["compact"] * 6 + [*ALIGNED_STYLES, *UNALIGNED_STYLES])
    case.mask_axes = rng.choice(["qk", "qk", "qk", "bqk", "bhqk", "hqk", "bk", "k", "hk", "bq"])
    area = (max(case.q_lens) + case.q_spare) * (max(case.kv_lens) + case.kv_spare)
    if "qk" in case.mask_axes and area * case.batch * case.heads > 4e6:
        case.mask_axes = "qk" if area * case.batch > 4e6 else "bqk"


def draw_case(kernel, seed, budget=None):
    """A problem that `kernel` must take. The same kernel name and seed give the same case."""
    rng = random.Random(f"{kernel.name}/{seed}")
    case = Case(*draw_lengths(rng, kernel.decodes), dtype=rng.choice(kernel.dtypes), seed=seed)
    case.dim, case.v_dim = draw_dims(rng, kernel.tensor_cores)
    case.kv_heads = rng.choice([1, 1, 2, 2, 3, 4, 8])
    case.group = rng.choice([1, 1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 16, 24, rng.randint(1, 24)])
    draw_storage(rng, case)
    gpu_budget = 3e10 if kernel.tensor_cores else 4e9
    shrink_to(rng, case, budget or (gpu_budget if kernel.device == "cuda" else 3e8))
    draw_visibility(rng, case)
    draw_scores(rng, case)

    case.num_splits = rng.choice([None] * 8 + [1, 1, 2, 3, 4, 7, 16, 300])
    if case.num_splits and case.num_splits * case.batch * case.heads * max(case.q_lens) > 4e5:
        case.num_splits = min(case.num_splits, 3)
    case.batch_invariant = kernel.batch_invariant and rng.random() < 0.15
    if rng.random() < 0.12:
        case.out_dtype = rng.choice([torch.float32, torch.float32, torch.float16, torch.bfloat16])
    styles = ALIGNED_STYLES if kernel.tensor_cores else ALIGNED_STYLES + UNALIGNED_STYLES
    if rng.random() < 0.45:
        case.q_style, case.k_style, case.v_style = (rng.choice(styles) for _ in "qkv")
    if rng.random() < 0.3:
        case.out_style = rng.choice(ALIGNED_STYLES + UNALIGNED_STYLES)
    return case
