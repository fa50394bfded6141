"""Seeded random shapes, to find where a peer is ahead."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass

from rapt.bench.results import Result
from rapt.bench.rows import Row
from rapt.bench.shapes import parse_shape

SQUARE_SHARE = 0.25
CAUSAL_KEYS_PER_QUERY = 16
CLOSE_LEAD = 1.25


@dataclass(frozen=True)
class Ranges:
    queries: tuple[int, int]
    keys: tuple[int, int]
    square: tuple[int, int]
    batch: tuple[int, int]
    groups: tuple[int, ...]  # query heads for each KV head
    head_sizes: tuple[tuple[int, int], ...]
    dtypes: tuple[str, ...]
    most_flops: float  # larger shapes are drawn again
    most_cache_elements: float
    rounds: int
    margin: float  # by which a peer must be faster to count as ahead
    close_rounds: int = 0  # for a second race, where a few rounds cannot tell who is ahead


RANGES = {
    "cuda": Ranges(
        queries=(1, 512), keys=(64, 131072), square=(128, 16384), batch=(1, 256),
        groups=tuple(range(1, 17)),
        head_sizes=((64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (256, 256)),
        dtypes=("bfloat16", "float16"),
        most_flops=4e12, most_cache_elements=1e9, rounds=7, margin=0.05,
    ),
    "cpu": Ranges(
        queries=(1, 2048), keys=(64, 32768), square=(64, 2048), batch=(1, 4),
        groups=(1, 1, 2, 3, 4, 6, 7, 8),
        head_sizes=((64, 64), (80, 80), (96, 96), (128, 128), (256, 256)),
        dtypes=("float32", "bfloat16", "float16"),
        most_flops=2e10, most_cache_elements=4e7, rounds=3, margin=0, close_rounds=21,
    ),
}  # fmt: skip


def log_uniform(rng: random.Random, least: int, most: int) -> int:
    return min(int(least * ((most + 1) / least) ** rng.random()), most)


def draw_shape(rng: random.Random, ranges: Ranges) -> str:
    """In the words of --shape, so that one row can be run again alone."""
    square = rng.random() < SQUARE_SHARE
    dtype = rng.choice(ranges.dtypes)
    while True:
        queries = log_uniform(rng, *(ranges.square if square else ranges.queries))
        keys = queries if square else log_uniform(rng, *ranges.keys)
        batch, kv_heads = log_uniform(rng, *ranges.batch), rng.choice((1, 2, 3, 4, 8, 12, 16))
        heads, (dim, v_dim) = kv_heads * rng.choice(ranges.groups), rng.choice(ranges.head_sizes)
        # Some peers run a chunk over a cache unmasked, which is fair only if little is hidden.
        causal = rng.random() < 0.7 if square else keys >= CAUSAL_KEYS_PER_QUERY * queries
        elements = batch * keys * (dim + v_dim)
        if (
            heads <= 128
            and elements * kv_heads <= ranges.most_cache_elements
            and 2 * elements * heads * queries <= ranges.most_flops
        ):
            return (
                f"batch={batch},sq={queries},skv={keys},heads={heads},kv_heads={kv_heads},"
                f"d={dim},dv={v_dim},dtype={dtype},causal={int(causal)}"
            )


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


def draw_latent_shape(rng: random.Random, ranges: Ranges) -> str:
    """A decode over a latent cache, with or without lists, or over wide heads."""
    while True:
        batch, queries = log_uniform(rng, *ranges.batch), rng.choice((1, 1, 2, 3, 4))
        heads = rng.choice((8, 16, 16, 24, 32, 40, 64, 96, 128, 128))
        keys, read, elements, words = draw_cache(rng)
        if (
            batch * keys * elements <= ranges.most_cache_elements
            and 4 * batch * queries * heads * read * elements <= ranges.most_flops
        ):
            return f"batch={batch},sq={queries},skv={keys},heads={heads},{words}"


FAMILIES = {"general": draw_shape, "latent": draw_latent_shape}


def sample_rows(device: str, count: int, seed: int, family: str = "general") -> list[Row]:
    rng = random.Random(seed)
    return [parse_shape(FAMILIES[family](rng, RANGES[device])) for _ in range(count)]


def measure_shape(measure: Callable[[int], Result], device: str) -> Result:
    """`measure` takes a count of rounds. A second race replaces the first, whoever wins it."""
    ranges = RANGES[device]
    result = measure(ranges.rounds)
    is_close = result.lead is not None and result.lead < CLOSE_LEAD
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
        f"A peer is ahead{f' by over {margin:.0%}' if margin else ''} on {len(behind)}",
    ]
    lines += [f"{lead:.2f}x {peer} {kernel} --shape {row}" for lead, peer, kernel, row in behind]
    return "\n".join(lines)
