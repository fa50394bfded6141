"""One layer's backend with no engine round it, and steps as vLLM's runner lays them out."""

import math
from types import SimpleNamespace

import torch
from vllm.v1.attention.backend import CommonAttentionMetadata

PAGE, PAGES, WIDTH = 16, 300, 24
MOST_SEQUENCES, MOST_TOKENS = 40, 256


class Runner:
    """Has buffers that each step rewrites in place, as a CUDA graph needs."""

    def __init__(self, backend, *, window=None, use_mm_prefix=True, is_draft_layer=False):
        self.layer = SimpleNamespace(
            sliding_window=window,
            use_mm_prefix=use_mm_prefix,
            is_draft_layer=is_draft_layer,
            _k_scale=torch.tensor(0.02),
            _v_scale=torch.tensor(0.05),
        )
        config = SimpleNamespace(
            compilation_config=SimpleNamespace(static_forward_context={"layer": self.layer}),
            cache_config=SimpleNamespace(enable_prefix_caching=True),
            scheduler_config=SimpleNamespace(max_num_batched_tokens=MOST_TOKENS),
        )
        spec = SimpleNamespace(block_size=PAGE)
        self.builder = backend.get_builder_cls()(spec, ["layer"], config, torch.device("cpu"))
        self._starts = torch.zeros(MOST_SEQUENCES + 1, dtype=torch.int32)
        self._lengths = torch.zeros(MOST_SEQUENCES, dtype=torch.int32)
        self._table = torch.zeros(MOST_SEQUENCES, WIDTH, dtype=torch.int32)

    def lay_out(self, sequences, *, shared_pages=0, padded=None, **more):
        """For pairs of a query count and a key count. `padded` is a graph's sequences and tokens.

        Its slots are those of all the keys, so that one update fills the cache.
        """
        queries, keys = zip(*sequences, strict=True)
        count, tokens = padded or (len(sequences), sum(queries))
        for buffer in (self._starts, self._lengths, self._table):
            buffer.zero_()
        self._starts[1 : len(queries) + 1] = torch.tensor(queries)
        self._starts.cumsum_(0)
        self._lengths[: len(keys)] = torch.tensor(keys)
        free = iter(torch.randperm(PAGES - 1, generator=torch.Generator().manual_seed(0)) + 1)
        slots = []
        for row, length in zip(self._table, keys, strict=False):
            for page in range(math.ceil(length / PAGE)):
                is_shared = page < shared_pages and slots
                row[page] = self._table[0, page] if is_shared else next(free)
            positions = torch.arange(length)
            own = (positions >= shared_pages * PAGE) | (not slots)
            slots.append(torch.where(own, row[positions // PAGE] * PAGE + positions % PAGE, -1))
        return CommonAttentionMetadata(
            query_start_loc=self._starts[: count + 1],
            query_start_loc_cpu=self._starts[: count + 1].clone(),
            seq_lens=self._lengths[:count],
            seq_lens_cpu_upper_bound=self._lengths[:count].clone(),
            num_reqs=count,
            num_actual_tokens=tokens,
            max_query_len=max(queries),
            max_seq_len=max(keys),
            block_table_tensor=self._table[:count],
            slot_mapping=torch.cat(slots),
            **more,
        )


def each_sequence(sequences, *, of_queries, of_keys):
    """Each sequence's part of some packed tensors, with a batch axis of one."""
    queries, keys = (list(each) for each in zip(*sequences, strict=True))
    parts = [each[: sum(queries)].split(queries) for each in of_queries]
    parts += [each.split(keys) for each in of_keys]
    return [[part[None] for part in sequence] for sequence in zip(*parts, strict=True)]


def visible(queries, keys, *, causal=True, window=None, images=(), clamps=False):
    """vLLM's rule: what causality and the window allow, or else the query's own image."""
    query, key = torch.arange(keys - queries, keys)[:, None], torch.arange(keys)
    reach = window or math.inf
    seen = ((query - key).abs() < reach) & ((key <= query) | (not causal))
    for first, last in images:
        inside = (query >= first) & (query <= last) & (key >= first) & (key <= last)
        seen |= inside & ((query - key < reach) | (not clamps))
    return seen
