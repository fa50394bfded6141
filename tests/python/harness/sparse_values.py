"""The key lists and key ranges of a `Case`, with every axis that they can have."""

import math

import torch

# None names a key, but some would if they were cut to 32 bits, or multiplied there.
JUNK_INT32 = [-1, -1, -1, -2, -(2**31), 2**31 - 1, 2**30, 2**25 + 1]
JUNK_INT64 = [*JUNK_INT32, 2**31, 2**32, 2**32 + 1, 1 - 2**32, 2**57, 2**63 - 1, -(2**63)]


def junk_like(values, dtype, generator):
    junk = torch.tensor(JUNK_INT64 if dtype == torch.int64 else JUNK_INT32)
    return junk[torch.randint(len(junk), values.shape, generator=generator)]


def draw_lists(case, generator):
    """(B or 1, Hkv or 1, lists or 1, n). No list names a key twice, and none names some keys."""
    (rows, width), length = case.index_block, case.list_length
    heads = case.kv_heads if "h" in case.list_axes else 1
    count = math.ceil(max(case.q_lens) / rows) if "q" in case.list_axes else 1
    lists = []
    for keys in case.kv_lens if "b" in case.list_axes else [max(case.kv_lens)]:
        entries = math.ceil(keys / width) + (case.list_pattern == "holes")  # one is past the keys
        kept = math.ceil(entries * 0.8)
        pools = torch.rand(heads, 1, max(entries, 1), generator=generator).argsort()
        places = torch.randint(max(kept, 1), (heads, count, 1), generator=generator)
        places = (places + torch.arange(length)) % max(kept, 1)
        own = pools.expand(-1, count, -1).gather(2, places)
        own[..., kept:] = -1
        lists.append(own)
    lists = torch.stack(lists)
    if case.list_pattern == "sorted":
        lists = lists.masked_fill(lists < 0, 2**40).sort().values
        lists[lists == 2**40] = -1
    elif case.list_pattern == "holes":
        holes = torch.rand(lists.shape, generator=generator) < 0.2
        lists = torch.where(
            holes | (lists < 0), junk_like(lists, case.list_dtype, generator), lists
        )
    elif case.list_pattern == "ragged":
        ends = torch.randint(length + 1, (*lists.shape[:3], 1), generator=generator)
        lists[torch.arange(length) >= ends] = -1
    return lists.to(case.list_dtype)


def named_keys(case, lists, index):
    """(Hkv, keys): whether a list of one of the sequence's queries names the key."""
    (rows, width), keys = case.index_block, case.kv_lens[index]
    own = lists[index if len(lists) > 1 else 0, :, : math.ceil(case.q_lens[index] / rows)]
    entries = torch.arange(keys) // width
    return torch.stack([torch.isin(entries, each.long()) for each in own]).expand(case.kv_heads, -1)


def draw_ranges(case, generator):
    """(B or 1, queries or 1, 2)."""
    queries = max(case.q_lens) if "q" in case.range_axes else 1

    def below(limit, *shape):
        return torch.randint(max(limit, 1), shape, generator=generator)

    ranges = []
    for keys in case.kv_lens if "b" in case.range_axes else [max(case.kv_lens)]:
        position = torch.arange(queries) * keys // max(queries, 1)
        if case.ranges == "chunks":
            size = int(below(keys, 1)) // 3 + 1
            own = torch.stack([position // size * size, position // size * size + size], -1)
        elif case.ranges == "prefix":
            own = torch.stack([0 * position, (position + 1).clamp(min=int(below(keys, 1)))], -1)
        elif case.ranges == "far_apart":
            begin = below(2, queries) * (keys - 9)
            own = torch.stack([begin, begin + 9], -1)
        else:  # a half are reversed
            own = below(keys + 40, queries, 2) - 20
        if case.ranges == "extremes":
            junk = junk_like(own, case.list_dtype, generator)
            own = torch.where(below(2, queries, 2) == 0, junk, own)
        ranges.append(own)
    return torch.stack(ranges).to(case.list_dtype)
