"""The work and the memory that a row takes, found before any of it is allocated."""

import math
import re
import resource
from collections import Counter
from pathlib import Path

import torch

from rapt.bench.formats import row_bytes
from rapt.bench.rows import Row

MOST_SETS = 256
MOST_SETS_AFTER_MATMULS = 16  # whose weights clear the cache
ROTATED_BYTES = {"cuda": 240e6, "cpu": 160e6}
MOST_ALLOCATED_BYTES = {"cuda": 16e9, "cpu": 4e9}
MEMORY_STATISTICS = Path("/proc/meminfo")
CONTAINER_LIMITS = (
    Path("/sys/fs/cgroup/memory.max"),
    Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"),
)
CHECKED_QUERIES = 8
NOMINAL_FLOPS, NOMINAL_BYTES = 8e14, 3.1e12  # an H100's, each second


def query_bytes(row: Row) -> int:
    """Of one token's q and result."""
    out_bytes = row.v_dim * (torch.bfloat16 if row.formats.q else row.dtype).itemsize
    return int(row.heads * (row_bytes(row.formats.q, row.dim, row.dtype) + out_bytes))


def key_bytes(row: Row) -> int:
    """Of one token's k and v."""
    dims = (row.dim,) if row.v_inside_k else (row.dim, row.v_dim)
    return row.kv_heads * sum(row_bytes(row.formats.kv, dim, row.dtype) for dim in dims)


def read_keys(row: Row) -> int:
    """With lists this is an upper bound, since two may name the same key."""
    if not row.listed:
        left, pairs = row.reach[0], zip(row.q_lens, row.kv_lens, strict=True)
        seen = [min(keys, queries + left) for queries, keys in pairs if queries]
        return sum(seen) - (0 if row.windowed else (len(seen) - 1) * row.shared_prefix)
    named = math.ceil(row.q_lens[0] / row.index_block[0]) * row.listed * row.index_block[1]
    return sum(min(keys, named) for keys in row.kv_lens)


def moved_bytes(row: Row) -> int:
    """What one call reads and writes."""
    return sum(row.q_lens) * query_bytes(row) + read_keys(row) * key_bytes(row)


def reached_pairs(row: Row) -> int:
    """The pairs of a query and a key that causality and the window leave."""

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    (left, right), pairs = row.reach, 0
    for (queries, keys), count in Counter(zip(row.q_lens, row.kv_lens, strict=True)).items():
        before = triangle(keys - 1 - left) - triangle(keys - 1 - left - queries)
        after = triangle(queries - 1 - right) - triangle(queries - 1 - right - keys)
        pairs += count * (queries * keys - before - after)
    return pairs


def flops_of(row: Row, pairs: int) -> int:
    return 2 * pairs * row.heads * (row.dim + row.v_dim)


def nominal_seconds(row: Row) -> float:
    """About the least that a GPU takes, if no mask hides anything."""
    listed = sum(row.q_lens) * row.listed * row.index_block[1]
    flops = flops_of(row, listed or reached_pairs(row))
    return max(flops / NOMINAL_FLOPS, moved_bytes(row) / NOMINAL_BYTES)


def caches_overlap(row: Row, device: str) -> bool:
    """A lone cache's unused tail can hold the next sets' keys, so capacity costs no memory."""
    plain = not (row.packed or row.page_size or row.formats.kv or row.token_innermost)
    return device == "cuda" and row.batch == 1 and plain


def count_sets(row: Row, device: str) -> int:
    """How many copies of the inputs keep the caches cold."""
    if device == "cpu" and max(row.q_lens) > 16:
        return 1
    spare = 0 if caches_overlap(row, device) else row.batch * (row.capacity or 0) * key_bytes(row)
    spare = max(spare, sum(row.kv_lens) * key_bytes(row))  # of which lists name only some
    affordable = int(MOST_ALLOCATED_BYTES[device]) // max(moved_bytes(row), spare)
    wanted = -(-int(ROTATED_BYTES[device]) // moved_bytes(row))
    most = MOST_SETS_AFTER_MATMULS if row.after_matmul and device == "cuda" else MOST_SETS
    return max(2, min(wanted, affordable, most))


def needed_bytes(row: Row, device: str) -> int:
    """To time and check rapt on a row, at its longest length. A peer may need more."""
    sets, keys = count_sets(row, device), max(row.kv_lens)
    slots = -(-keys // row.page_size) * row.page_size if row.page_size else row.capacity or keys
    held = (sets - 1) * keys + slots if caches_overlap(row, device) else sets * row.batch * slots
    if row.packed and not row.page_size:
        held = sets * sum(row.kv_lens)
    queries = sum(row.q_lens) + row.spare_rows
    inputs = sets * queries * query_bytes(row) + held * key_bytes(row)
    if row.mask:
        planes = {"padding": 0, "head_bias": row.heads}.get(row.mask, 1)
        inputs += planes * max(row.q_lens) * keys * row.dtype.itemsize
    key_values = row.kv_heads * (row.dim + row.v_dim)
    # The check holds 8-bit inputs in float32, and one sequence's keys and scores in float64.
    quantized = queries * row.heads * row.dim if row.formats.q else 0
    quantized += row.batch * slots * key_values if row.formats.kv else 0
    scores = 3 * min(row.q_lens[0], CHECKED_QUERIES) * row.heads
    lists = row.kv_heads * math.ceil(queries / row.index_block[0])
    # Lists are drawn by sorting a random number for each block.
    inputs += lists * (4 * row.listed + 24 * keys // row.index_block[1]) if row.listed else 0
    return inputs + 2 * 4 * quantized + 8 * keys * (key_values + scores)


def free_bytes(device: str) -> int:
    if device == "cuda":
        return int(torch.cuda.mem_get_info()[0])
    (kibibytes,) = re.findall(r"MemAvailable:\s*(\d+)", MEMORY_STATISTICS.read_text())
    limits = [path.read_text().strip() for path in CONTAINER_LIMITS if path.exists()]
    limits.append(str(resource.getrlimit(resource.RLIMIT_AS)[0]))
    # "max" and -1 stand for no limit.
    return min([int(kibibytes) << 10, *(int(limit) for limit in limits if limit.isdigit())])


def require_room(row: Row, device: str) -> None:
    if (needed := needed_bytes(row, device)) > (free := free_bytes(device)):
        raise ValueError(
            f"{row.name} is too large: it needs {math.ceil(needed / 2**30):,} GiB of memory, "
            f"and {device} has {free / 2**30:.1f} GiB free"
        )
