"""Seeded random shapes, to find where a peer is ahead."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from rapt.bench.footprint import flops_of, moved_bytes, reached_pairs
from rapt.bench.formats import FORMATS
from rapt.bench.results import Result
from rapt.bench.rows import Options, Row
from rapt.bench.shapes import parse_shape

DTYPES = {"bfloat16": 9, "float16": 6, "float32": 4, "float64": 1}  # and how often each is drawn
USUAL_HEAD_SIZES = (
    (32, 32), (64, 64), (64, 64), (72, 72), (80, 80), (96, 96), (128, 128), (128, 128), (128, 128),
    (192, 128), (256, 256),
)  # fmt: skip
MOST_HEADS = 128
LEAST_CHECKED_VALUES = 32  # of a query, since fewer can cancel by chance
LATENT_LIMITS = {"cuda": (256, 1e9, 4e12), "cpu": (4, 4e7, 2e10)}  # batch, cache elements, FLOPs


@dataclass(frozen=True)
class Ranges:
    queries: int  # the most of a chunk
    keys: int
    prompt: int
    batch: int
    most_flops: dict[int, float]  # by the bytes of an element; larger shapes are drawn again
    most_bytes: float
    packed_dtypes: tuple[str, ...]  # those in which some peer takes packed inputs
    paged_dtypes: tuple[str, ...]
    rounds: int
    margin: float  # by which a peer must be faster to count as ahead
    close_rounds: int = 0  # for a second race, where a few rounds put a peer ahead


RANGES = {
    "cuda": Ranges(
        queries=2048, keys=131072, prompt=8192, batch=256,
        most_flops={2: 4e11, 4: 3e10, 8: 5e9}, most_bytes=5e8,
        packed_dtypes=("bfloat16", "float16", "float32"), paged_dtypes=("bfloat16", "float16"),
        rounds=5, margin=0.05,
    ),
    "cpu": Ranges(
        queries=512, keys=32768, prompt=2048, batch=16,
        most_flops={2: 5e9, 4: 5e9, 8: 2e9}, most_bytes=1e8,
        packed_dtypes=tuple(DTYPES), paged_dtypes=tuple(DTYPES),
        rounds=3, margin=0.25, close_rounds=11,
    ),
}  # fmt: skip


def log_uniform(rng: random.Random, least: int, most: int) -> int:
    return min(int(least * ((most + 1) / least) ** rng.random()), most)


def shortest(rng: random.Random, longest: int, least: int = 1) -> int:
    return max(least, longest // rng.choice((2, 4, 16, 64)))


def draw_prompts(rng: random.Random, ranges: Ranges) -> Options:
    tokens = log_uniform(rng, 257, ranges.prompt)
    words = {"batch": log_uniform(rng, 1, ranges.batch), "sq": tokens}
    if words["batch"] > 1 and rng.random() < 0.35:
        words["least_sq"] = shortest(rng, tokens)
    return words | {"causal": int(rng.random() < 0.6)}


def draw_short(rng: random.Random, _ranges: Ranges) -> Options:
    """Many short texts or windows of an image, or many queries over a short text."""
    keys = log_uniform(rng, 1 if rng.random() < 0.3 else 16, 256)
    if rng.random() < 0.2:
        queries = log_uniform(rng, 1, 4096)
        return {"batch": log_uniform(rng, 1, 2048), "sq": queries, "skv": keys, "causal": 0}
    words = {"batch": log_uniform(rng, 8, 20000), "sq": keys}
    if rng.random() < 0.35:
        words |= {"least_sq": shortest(rng, keys), "packed": 1}
    return words | {"causal": int(rng.random() < 0.3)}


def draw_chunk(rng: random.Random, ranges: Ranges) -> Options:
    queries = log_uniform(rng, 5, ranges.queries)
    keys = log_uniform(rng, max(queries, 64), ranges.keys)
    batch = log_uniform(rng, 1, ranges.batch)
    return {"batch": batch, "sq": queries, "skv": keys, "causal": int(rng.random() < 0.8)}


def draw_decode(rng: random.Random, ranges: Ranges) -> Options:
    queries, keys = rng.choice((1, 1, 1, 1, 2, 4)), log_uniform(rng, 64, ranges.keys)
    words: Options = {"batch": log_uniform(rng, 1, ranges.batch), "sq": queries, "skv": keys}
    if words["batch"] > 1 and rng.random() < 0.35:
        words["least_skv"] = shortest(rng, keys, queries)
    elif rng.random() < 0.15:
        words["token_innermost"] = rng.choice(("k", "k", "kv"))
    return words | {"causal": 1}


def draw_step(rng: random.Random, ranges: Ranges) -> Options:
    """Decodes, chunks or both over pages, at times with a graph's padding."""
    keys = log_uniform(rng, 128, ranges.keys // 4)
    words = {"batch": log_uniform(rng, 1, ranges.batch), "sq": 1, "skv": keys}
    if rng.random() < 0.7:
        queries = log_uniform(rng, 2, min(keys, ranges.queries))
        words |= {"batch": rng.choice((1, 1, 2, 4)), "sq": queries}
        if rng.random() < 0.7:
            decodes, most = log_uniform(rng, 1, ranges.batch), log_uniform(rng, 64, keys)
            words |= {"decodes": decodes, "decode_skv": most}
            words["least_decode_skv"] = shortest(rng, most)
    if words["batch"] > 1:
        words["least_skv"] = shortest(rng, keys, words["sq"])
    if rng.random() < 0.3:
        words |= {"empty": log_uniform(rng, 1, 256), "spare_rows": log_uniform(rng, 1, 256)}
    page_size = rng.choice((1, 16, 16, 16, 32, 64, 256, rng.randint(2, 100)))
    return words | {"packed": 1, "page_size": page_size, "causal": 1}


KINDS = {draw_prompts: 4, draw_short: 6, draw_chunk: 2, draw_decode: 4, draw_step: 5}


def draw_heads(rng: random.Random, grouped: bool, sizes: tuple[int, int]) -> Options:
    while True:
        kv_heads = rng.choice((1, 2, 3, 4, 8, 8, 12, 16, 32))
        heads = kv_heads * (rng.choice((1, 2, 4, 4, 8, rng.randint(1, 16))) if grouped else 1)
        if heads <= MOST_HEADS and heads * sizes[1] >= LEAST_CHECKED_VALUES:
            return {"heads": heads, "kv_heads": kv_heads, "d": sizes[0], "dv": sizes[1]}


def draw_head_sizes(rng: random.Random) -> tuple[int, int]:
    if rng.random() < 0.65:
        return rng.choice(USUAL_HEAD_SIZES)
    size = rng.randint(1, 256) if rng.random() < 0.6 else log_uniform(rng, 2, 64)
    return size, size


def draw_visibility(rng: random.Random, words: Options) -> Options:
    keys, chance = words.get("skv") or words["sq"], rng.random()
    if chance < 0.15 and keys >= max(16, words["sq"]):
        return {"window": log_uniform(rng, max(4, keys // 64), keys // 2)}
    plain = not {"packed", "least_sq", "least_skv", "token_innermost"} & set(words)
    if chance < 0.4 and plain and words["sq"] * keys <= 1 << 20:
        return {"mask": rng.choice(("padding", "padding", "bias", "head_bias")), "causal": 0}
    return {}


def row_of(words: Options) -> Row:
    return parse_shape(",".join(f"{name}={value}" for name, value in words.items()))


def is_quick(row: Row, ranges: Ranges) -> bool:
    flops = flops_of(row, reached_pairs(row))
    return moved_bytes(row) <= ranges.most_bytes and flops <= ranges.most_flops[row.dtype.itemsize]


def draw_shape(rng: random.Random, device: str) -> str:
    """The kind, the type and the head size are kept while sizes are drawn again."""
    ranges = RANGES[device]
    (kind,) = rng.choices(list(KINDS), list(KINDS.values()))
    dtypes = ranges.paged_dtypes if kind is draw_step else tuple(DTYPES)
    (dtype,) = rng.choices(dtypes, [DTYPES[name] for name in dtypes])
    sizes = draw_head_sizes(rng)
    while True:
        words = kind(rng, ranges)
        words |= draw_heads(rng, bool(words["causal"]), sizes) | draw_visibility(rng, words)
        row = row_of(words | {"dtype": dtype})
        if (dtype in ranges.packed_dtypes or not row.packed) and is_quick(row, ranges):
            return row.name


KINDS_IN_8_BITS = {draw_prompts: 4, draw_chunk: 2, draw_decode: 3, draw_step: 3}


def draw_8_bit_shape(rng: random.Random, device: str) -> str:
    """A prompt has all its inputs in 8 bits. Half of the other calls have only their cache so."""
    ranges = RANGES[device]
    (kind,) = rng.choices(list(KINDS_IN_8_BITS), list(KINDS_IN_8_BITS.values()))
    sizes, format = rng.choice(USUAL_HEAD_SIZES), rng.choice(FORMATS)
    formats: Options = {"kv": format}
    if kind is draw_prompts or rng.random() < 0.5:
        formats["q"] = format
    if format == "mxfp8" and kind is draw_prompts and rng.random() < 0.5:
        formats["v_blocks"] = "tokens"  # which a cache cannot be appended to
    while True:
        words = kind(rng, ranges)
        words.pop("token_innermost", None)
        row = row_of(words | draw_heads(rng, bool(words["causal"]), sizes) | formats)
        if is_quick(row, ranges):
            return row.name


def draw_cache(rng: random.Random) -> tuple[int, int, int, str]:
    """The most keys, those that a query reads, the elements of each, and the cache's words."""
    keys = log_uniform(rng, 256, 32768)
    kind = rng.choice(("latent", "latent", "lists", "records", "wide"))
    if kind == "wide":  # with equal lengths, since no peer takes others
        kv_heads, dim = rng.choice((1, 2, 4, 8)), rng.choice((320, 384, 512))
        return keys, keys, 2 * kv_heads * dim, f"kv_heads={kv_heads},d={dim},causal=1"
    if kind == "latent":
        dim, v_dim = rng.choice(((576, 512), (576, 512), (320, 256)))
        words = f"least_skv={keys // rng.choice((2, 8, 32))},kv_heads=1,d={dim},dv={v_dim}"
        return keys, keys, dim, f"{words},latent=1,page_size=64"
    listed = rng.choice((512, 1024, 1536, 2048))
    keys = listed * rng.choice((2, 4, 8))
    words = f"least_skv={listed // 2},kv_heads=1,d=576,dv=512,latent=1,listed={listed}"
    return keys, listed, 576, words + (",kv=records" if kind == "records" else "")


def draw_latent_shape(rng: random.Random, device: str) -> str:
    """A decode over a latent cache, with or without lists, or over wide heads."""
    most_batch, most_elements, most_flops = LATENT_LIMITS[device]
    while True:
        batch, queries = log_uniform(rng, 1, most_batch), rng.choice((1, 1, 2, 3, 4))
        heads = rng.choice((8, 16, 16, 24, 32, 40, 64, 96, 128, 128))
        keys, read, elements, words = draw_cache(rng)
        if (
            batch * keys * elements <= most_elements
            and 4 * batch * queries * heads * read * elements <= most_flops
        ):
            return f"batch={batch},sq={queries},skv={keys},heads={heads},{words}"


FAMILIES = {"general": draw_shape, "latent": draw_latent_shape, "8-bit": draw_8_bit_shape}


def sample_rows(device: str, count: int, seed: int, family: str = "general") -> list[Row]:
    rng = random.Random(seed)
    return [parse_shape(FAMILIES[family](rng, device)) for _ in range(count)]


def measure_shape(measure: Callable[[int], Result], device: str) -> Result:
    """`measure` takes a count of rounds. A second race replaces the first, whoever wins it."""
    ranges = RANGES[device]
    result = measure(ranges.rounds)
    is_close = result.lead is not None and result.lead < 1
    return measure(ranges.close_rounds) if is_close and ranges.close_rounds else result


def summarise(results: list[Result], device: str) -> str:
    """The spread of rapt's lead, and each shape on which a peer is ahead, worst first."""
    races = []
    for result in results:
        if result.lead is not None:
            peer = min(result.peer_seconds, key=result.peer_seconds.__getitem__)
            races.append((result.lead, peer, result.entries["rapt"].kernel, result.row))
    if not races:
        return "No shape was timed beside a peer"
    races.sort()
    margin = RANGES[device].margin
    behind = [race for race in races if race[0] * (1 + margin) < 1]
    mean = math.exp(sum(math.log(race[0]) for race in races) / len(races))
    lines = [
        f"Timed {len(races)} of {len(results)} shapes. Lead: least {races[0][0]:.2f}x, "
        f"geometric mean {mean:.2f}x, most {races[-1][0]:.2f}x",
        f"A peer is ahead by over {margin:.0%} on {len(behind)}",
    ]
    lines += [f"{lead:.2f}x {peer} {kernel} --shape {row}" for lead, peer, kernel, row in behind]
    return "\n".join(lines)
