"""FlashAttention 3's `attention_chunk`, as a range of keys for each query."""

from typing import Any

import torch
from torch import Tensor

from rapt._torch.tensors import as_tensor


def chunk_ranges(q: Tensor, k: Tensor, options: dict[str, Any], chunk: int) -> Tensor | None:
    """For options whose shapes have been checked. Chunks are counted from the first valid key."""

    def given(name: str) -> Any:
        return as_tensor(options.get(name), q, torch.int64)

    def lengths(side: str, dense: Tensor) -> Any:
        lens, sums = given(f"{side}_lens"), given(f"cu_seqlens_{side}")
        return lens if lens is not None else dense.shape[1] if sums is None else sums.diff()

    sums, starts = given("cu_seqlens_q"), given("kv_starts")
    batch = q.shape[0] if sums is None else len(sums) - 1
    if batch == 0:
        return None
    zeros = torch.zeros(batch, dtype=torch.int64, device=q.device)
    starts = zeros if starts is None else starts
    # The position of each sequence's first query, counted from its first valid key.
    firsts = zeros + lengths("kv", k) - lengths("q", q) - starts
    if sums is None:
        positions = firsts[:, None] + torch.arange(q.shape[1], device=q.device)
        starts = starts[:, None]
    else:
        rows = torch.arange(q.shape[0], device=q.device)
        sequences = torch.searchsorted(sums[1:-1].contiguous(), rows, right=True)
        positions, starts = (firsts - sums[:-1])[sequences] + rows, starts[sequences]
    begins = starts + positions - positions % chunk
    return torch.stack([begins, begins + chunk], -1)
