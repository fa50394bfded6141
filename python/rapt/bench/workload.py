"""A row's inputs, in enough copies to keep the caches cold, and the work that they stand for."""

import itertools
import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from rapt._core.reference import values_of
from rapt.bench.footprint import caches_overlap, count_sets, moved_bytes
from rapt.bench.formats import RECORDS, from_records
from rapt.bench.rows import Options, Row

DOCUMENT_TOKENS = 1000


@dataclass(frozen=True)
class Inputs:
    """Each is a tensor or a rapt.Quantized. Records are bytes, and stand for both k and v."""

    q: Any
    k: Any
    v: Any


class Workload:
    """Token-major on a GPU and head-major on a CPU, as models keep them."""

    def __init__(self, row: Row, device: str) -> None:
        self.row, self.device = row, device
        self.layout = "thd" if row.packed else "bshd" if device == "cuda" else "bhsd"
        self.generator = torch.Generator(device).manual_seed(0)
        self.q_starts = [0, *itertools.accumulate(row.q_lens)]
        self.kv_starts = [0, *itertools.accumulate(row.kv_lens)]
        self.mask = self.make_mask()
        self.page_table = self.make_page_table()
        self.indices = self.make_lists()
        self.flops = 2 * self.visible_pairs() * row.heads * (row.dim + row.v_dim)
        self.bytes = moved_bytes(row)

        count = count_sets(row, device)
        store = partial(row.formats.store, token_axis=-2 if self.layout == "bhsd" else -3)
        queries = [store(self.make_queries(), "q") for _ in range(count)]
        keys: list[Any] = [store(cache, "k") for cache in self.make_caches(count, row.dim)]
        if row.formats.kv == RECORDS:
            values = keys
        elif row.v_inside_k:
            values = [cache[..., : row.v_dim] for cache in keys]
        else:
            values = [store(cache, "v") for cache in self.make_caches(count, row.v_dim)]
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

    def make_mask(self) -> torch.Tensor | None:
        tokens = self.row.q_lens[0]
        if self.row.mask == "bias":
            return self.normal(tokens, tokens)
        if self.row.mask == "documents":
            document = torch.arange(tokens, device=self.device) // DOCUMENT_TOKENS
            return (document[:, None] == document[None, :]).tril()
        return None

    def make_page_table(self) -> torch.Tensor | None:
        if not self.row.page_size:
            return None
        counts = [math.ceil(keys / self.row.page_size) for keys in self.row.kv_lens]
        self.pool_pages = sum(counts)
        pages = torch.randperm(self.pool_pages, generator=torch.Generator().manual_seed(0))
        table = torch.nn.utils.rnn.pad_sequence(list(pages.split(counts)), batch_first=True)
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
        if self.mask is not None and self.mask.dtype == torch.bool:
            return int(self.mask.sum()) * self.row.batch
        pairs = 0
        for queries, keys in zip(self.row.q_lens, self.row.kv_lens, strict=True):
            seeing = min(queries, keys)
            causal_pairs = seeing * keys - seeing * (seeing - 1) // 2
            pairs += causal_pairs if self.row.causal else queries * keys
        return pairs

    def make_queries(self) -> torch.Tensor:
        row = self.row
        if row.packed:
            return self.normal(sum(row.q_lens), row.heads, row.dim)
        return self.dense(row.batch, row.q_lens[0], row.heads, row.dim)

    def make_caches(self, count: int, dim: int) -> list[torch.Tensor]:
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
            options["mask"] = self.mask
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
            stored = self.token_major(tensor)[self.page_table[index].long()].flatten(0, 1)
        elif self.row.packed:
            stored = tensor[self.kv_starts[index] :]
        else:
            stored = self.token_major(tensor)[index]
        return stored[: self.row.kv_lens[index]]
