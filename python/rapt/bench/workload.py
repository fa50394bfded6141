"""A row's inputs, in enough copies to keep the caches cold, and the work that they stand for."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from rapt._core.reference import values_of
from rapt.bench.footprint import caches_overlap, count_sets, flops_of, moved_bytes, reached_pairs
from rapt.bench.formats import RECORDS, from_records
from rapt.bench.rows import Options, Row, geometric

DOCUMENT_TOKENS = 1000
MOST_PADDING = 8  # the longest sequence under a padding mask, over the shortest


@dataclass(frozen=True)
class Inputs:
    """Each is a tensor or a rapt.Quantized. Records are bytes, and stand for both k and v."""

    q: Any
    k: Any
    v: Any


class Workload:
    """Token-major on a GPU and head-major on a CPU, as models keep them."""

    def __init__(self, row: Row, device: str, sets: int | None = None) -> None:
        self.row, self.device = row, device
        self.layout = "thd" if row.packed else "bshd" if device == "cuda" else "bhsd"
        self.generator = torch.Generator(device).manual_seed(0)
        self.q_starts = [0, *itertools.accumulate(row.q_lens)]
        self.kv_starts = [0, *itertools.accumulate(row.kv_lens)]
        self.mask = self.make_mask()
        self.page_table = self.make_page_table()
        self.indices = self.make_lists()
        self.flops = flops_of(row, self.visible_pairs())
        self.bytes = moved_bytes(row)

        count = sets or count_sets(row, device)
        store = partial(row.formats.store, token_axis=-2 if self.layout == "bhsd" else -3)
        queries = [store(self.make_queries(), "q") for _ in range(count)]
        keys: list[Any] = [store(cache, "k") for cache in self.make_caches(count, row.dim, "k")]
        if row.formats.kv == RECORDS:
            values = keys
        elif row.v_inside_k:
            values = [cache[..., : row.v_dim] for cache in keys]
        else:
            values = [store(cache, "v") for cache in self.make_caches(count, row.v_dim, "v")]
        self.sets = [Inputs(*tensors) for tensors in zip(queries, keys, values, strict=True)]
        self.options = self.make_options()

    @cached_property
    def first_values(self) -> Inputs:
        first = self.sets[0]
        return Inputs(*(values_of(torch, x) for x in (first.q, first.k, first.v)))

    def integers(self, values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def normal(self, *shape: int) -> torch.Tensor:
        return torch.randn(
            shape, generator=self.generator, dtype=self.row.dtype, device=self.device
        )

    def dense(self, outer: int, tokens: int, heads: int, dim: int) -> torch.Tensor:
        inner = (heads, tokens) if self.layout == "bhsd" else (tokens, heads)
        return self.normal(outer, *inner, dim)

    def token_major(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.transpose(1, 2) if self.layout == "bhsd" else tensor

    def head_major(self, tensor: torch.Tensor) -> torch.Tensor:
        return self.token_major(tensor).transpose(1, 2)

    def distances(self, queries: int, keys: int) -> torch.Tensor:
        """(queries, keys): each query's position less each key's."""
        positions = torch.arange(keys - queries, keys, device=self.device)
        return positions[:, None] - torch.arange(keys, device=self.device)

    def within_reach(self, distances: torch.Tensor) -> torch.Tensor:
        left, right = self.row.reach
        return (distances <= left) & (distances >= -right)

    def make_mask(self) -> torch.Tensor | None:
        """With four axes, which broadcast to (B, Hq, Sq, Skv)."""
        row = self.row
        queries, keys = max(row.q_lens), max(row.kv_lens)
        if row.mask in ("bias", "head_bias"):
            return self.normal(1, row.heads if row.mask == "head_bias" else 1, queries, keys)
        if row.mask == "padding":
            lengths = self.integers(geometric(row.batch, math.ceil(keys / MOST_PADDING), keys))
            return torch.arange(keys, device=self.device) < lengths.view(-1, 1, 1, 1)
        if row.mask == "documents":
            document = torch.arange(keys, device=self.device) // DOCUMENT_TOKENS
            return (document[-queries:, None] == document).tril(keys - queries)[None, None]
        return None

    def mask_of(self, index: int) -> torch.Tensor | None:
        """Sequence `index` of the mask, as (heads or 1, queries, keys)."""
        if self.mask is None:
            return None
        queries, keys = self.row.q_lens[index], self.row.kv_lens[index]
        return self.mask[index % len(self.mask), :, :queries, :keys].expand(-1, queries, -1)

    def make_page_table(self) -> torch.Tensor | None:
        row = self.row
        if not row.page_size:
            return None
        shared = row.shared_prefix // row.page_size
        counts = torch.tensor([math.ceil(keys / row.page_size) for keys in row.kv_lens])
        places = torch.arange(int(counts.max()))
        owned = (places >= shared) & (places < counts[:, None])
        self.pool_pages = shared + int(owned.sum())
        pages = torch.randperm(self.pool_pages, generator=torch.Generator().manual_seed(0))
        table = pages.new_zeros(owned.shape).masked_scatter_(owned, pages[shared:])
        table[:, :shared] = pages[:shared]
        return table.to(self.device, torch.int32)

    def make_lists(self) -> torch.Tensor | None:
        """Distinct blocks in a random order, and then -1 where a sequence has no more."""
        row, (rows, keys) = self.row, self.row.index_block
        if not row.listed:
            return None
        counts = self.integers([math.ceil(length / keys) for length in row.kv_lens])
        blocks = torch.arange(max(row.listed, int(counts.max())), device=self.device)
        shape = (row.batch, row.kv_heads, math.ceil(row.q_lens[0] / rows), len(blocks))
        ranks = torch.rand(shape, generator=self.generator, device=self.device)
        ranks, chosen = ranks.masked_fill_(blocks >= counts.view(-1, 1, 1, 1), -1).topk(row.listed)
        return torch.where(ranks < 0, -1, chosen).int()

    def listed_pairs(self, indices: torch.Tensor) -> int:
        """For each KV head, in the mean."""
        row, (rows, keys) = self.row, self.row.index_block
        lengths = self.integers(row.kv_lens).view(-1, 1, 1, 1)
        named = ((lengths - indices * keys).clamp(max=keys) * (indices >= 0)).sum(-1)
        served = (row.q_lens[0] - rows * torch.arange(named.shape[-1])).clamp(max=rows)
        return int((named.cpu() * served).sum()) // row.kv_heads

    def visible_pairs(self) -> int:
        if self.indices is not None:
            return self.listed_pairs(self.indices)
        row = self.row
        if self.mask is None or self.mask.dtype != torch.bool:
            return reached_pairs(row)
        reached = self.within_reach(self.distances(row.q_lens[0], row.kv_lens[0]))
        return int((self.mask.sum(0) * reached).sum()) * row.batch // len(self.mask)

    def make_queries(self) -> torch.Tensor:
        row = self.row
        if row.packed:
            return self.normal(sum(row.q_lens) + row.spare_rows, row.heads, row.dim)
        return self.dense(row.batch, row.q_lens[0], row.heads, row.dim)

    def make_caches(self, count: int, dim: int, name: str) -> list[torch.Tensor]:
        caches = self.make_plain_caches(count, dim)
        if name not in self.row.token_innermost:
            return caches
        axis = -2 if self.layout == "bhsd" else -3
        return [each.movedim(axis, -1).contiguous().movedim(-1, axis) for each in caches]

    def make_plain_caches(self, count: int, dim: int) -> list[torch.Tensor]:
        row = self.row
        keys = max(row.kv_lens)
        capacity = row.capacity or keys
        if row.page_size:
            shape = (self.pool_pages, row.page_size, row.kv_heads, dim)
            return [self.dense(*shape) for _ in range(count)]
        if row.packed:
            return [self.normal(sum(row.kv_lens), row.kv_heads, dim) for _ in range(count)]
        if caches_overlap(row, self.device):
            whole = self.dense(1, (count - 1) * keys + capacity, row.kv_heads, dim)
            return [whole[0, index * keys :][None, :capacity] for index in range(count)]
        return [self.dense(row.batch, capacity, row.kv_heads, dim) for _ in range(count)]

    def make_options(self) -> Options:
        row = self.row
        options: Options = {"layout": self.layout, "causal": row.causal, **row.options}
        if row.mask_as_ranges:
            last = torch.arange(row.q_lens[0], dtype=torch.int32, device=self.device)
            options["key_ranges"] = torch.stack([last - last % DOCUMENT_TOKENS, last + 1], 1)
        elif self.mask is not None:
            spare = max((row.capacity or 0) - self.mask.shape[-1], 0)
            options["mask"] = torch.nn.functional.pad(self.mask, (0, spare)) if spare else self.mask
        if row.windowed:
            options["window"] = row.window
        if row.shared_prefix:
            options["shared_prefix"] = row.shared_prefix
        if row.listed:
            options |= {"indices": self.indices, "index_block": row.index_block}
        if row.packed:
            options["cu_seqlens_q"] = self.integers(self.q_starts)
        if row.page_size:
            options["page_table"] = self.page_table
        if row.page_size or row.capacity:
            options["kv_lens"] = self.integers(row.kv_lens)
        elif row.packed:
            options["cu_seqlens_kv"] = self.integers(self.kv_starts)
        return options

    def queries_of(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        """Sequence `index` of q or of a result, as (tokens, heads, dim)."""
        if self.row.packed:
            return tensor[self.q_starts[index] : self.q_starts[index + 1]]
        return self.token_major(tensor)[index]

    def exact_keys_and_values(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Those of sequence `index` in the first set, in float64."""
        k, v = (self.keys_of(x, index) for x in (self.first_values.k, self.first_values.v))
        if self.row.formats.kv == RECORDS:
            k = from_records(k)
            v = k[..., : self.row.v_dim]
        return k.double(), v.double()

    def keys_of(self, tensor: torch.Tensor, index: int) -> torch.Tensor:
        """Sequence `index` of k or v, as (tokens, heads, dim)."""
        if self.page_table is not None:
            pool = self.token_major(tensor)
            pages = math.ceil(self.row.kv_lens[index] / pool.shape[1])
            stored = pool[self.page_table[index, :pages]].flatten(0, 1)
        elif self.row.packed:
            stored = tensor[self.kv_starts[index] :]
        else:
            stored = self.token_major(tensor)[index]
        return stored[: self.row.kv_lens[index]]
