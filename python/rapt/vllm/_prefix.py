"""Finding the keys that most of a step's sequences share with its first, which vLLM does not say.

rapt compares the pages again, and lets each other sequence go by itself.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm import envs

# A captured graph takes the steps of sharing whether or not there is a prefix. Below this many
# sequences, that would cost more than a usual prefix saves.
LEAST_SEQUENCES = 32


class PrefixFinder:
    """Keeps the length in one tensor on the device, so that a CUDA graph follows it."""

    def __init__(self, page_size: int, vllm_config: Any, device: torch.device) -> None:
        self._page_size = page_size
        self._is_on = (
            vllm_config.cache_config.enable_prefix_caching and not envs.VLLM_BATCH_INVARIANT
        )
        self._keys = torch.zeros(1, dtype=torch.int64, device=device)
        self._found: Tensor | None = None
        self._lengths = np.empty(0)

    def for_graph(self, sequences: int) -> Tensor | None:
        return self._keys if self._is_on and sequences >= LEAST_SEQUENCES else None

    def find(self, common: Any) -> Tensor | None:
        """None where the host sees that there is none."""
        if self.for_graph(common.num_reqs) is None:
            return None
        queries = np.diff(common.query_start_loc_cpu.numpy()[: common.num_reqs + 1])
        queries = np.trim_zeros(queries, "b")  # a graph's padding
        known = common.seq_lens_cpu_upper_bound
        lengths = (queries if known is None else known.numpy())[: len(queries)].copy()
        cached = lengths - queries
        # Sequences that go on from the last step share what they did, and counting takes launches.
        if not np.array_equal(cached, self._lengths):
            self._found = self._count(common.block_table_tensor, cached)
        self._lengths = lengths
        return self._found

    def _count(self, table: Tensor, cached: np.ndarray) -> Tensor | None:
        """Looks at the full pages that most sequences had before this step."""
        active = len(cached)
        pages = int(np.sort(cached)[(active - 1) // 2]) // self._page_size if active > 1 else 0
        if pages <= 0:
            self._keys.zero_()  # for a graph that is replayed in this step
            return None
        table = table[:active, :pages]
        leading = ((table == table[0]).sum(0) > active // 2).cumprod(0)
        return torch.mul(leading.sum(0, keepdim=True), self._page_size, out=self._keys)
