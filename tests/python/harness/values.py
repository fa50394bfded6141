"""The numbers of a `Case`. They follow from its seed and lengths, however it is stored."""

import math
import random

import torch

from harness.sparse_values import draw_lists, draw_ranges, named_keys


class Values:
    """`q`, `k` and `v` list the sequences. `mask` has four axes, and covers just the longest."""

    def __init__(self, case, device):
        self.case, self.device = case, device
        self.rng = random.Random(case.seed)
        self.generator = torch.Generator(device).manual_seed(case.seed)
        self.q, self.k, self.v = self.draw_tokens()
        self.sinks = (3 * self.normal(case.heads)).to(case.head_dtype) if case.sinks else None
        self.slopes = self.draw_slopes().to(case.head_dtype) if case.alibi else None
        self.mask = self.draw_mask() if case.mask else None
        self.qv = self.draw_rows(case.heads, case.q_lens, case.v_dim) if case.qv else None
        on_host = torch.Generator().manual_seed(case.seed)
        self.ranges = draw_ranges(case, on_host).to(device) if case.ranges else None
        self.lists = None
        if case.list_length is not None:
            lists = draw_lists(case, on_host)
            for index, (keys, values) in enumerate(zip(self.k, self.v, strict=True)):
                unnamed = ~named_keys(case, lists, index).to(device)
                keys[unnamed] = values[unnamed] = math.nan
            self.lists = lists.to(device)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, device=self.device)

    def draw_rows(self, heads, lens, dim):
        values = self.normal(heads, sum(lens), dim)
        if self.case.dtype == torch.float64:
            values = values.double() * (1 + 2**-30)  # fills the bits that float32 lacks
        return values.to(self.case.dtype).split(lens, dim=1)

    def draw_tokens(self):
        """q, k and v as lists of (heads, length, dim) tensors."""
        case, draw = self.case, self.draw_rows
        q = draw(case.heads, case.q_lens, case.dim)
        k = draw(case.kv_heads, case.kv_lens, case.dim)
        v = draw(case.kv_heads, case.kv_lens, case.v_dim)
        if case.v_inside_k:
            v = [keys[..., : case.v_dim] for keys in k]
        if case.trend:
            edge = case.trend / 2 / (8 * (case.scale or case.dim**-0.5))
            for queries, keys in zip(q, k, strict=True):
                queries[..., 0] = 8
                keys[..., 0] = torch.linspace(-edge, edge, keys.shape[1], device=self.device)
        for keys, values, start in zip(k, v, case.kv_starts or [], strict=False):
            keys[:, :start] = values[:, :start] = math.nan
        return q, k, v

    def visible(self, shape):
        pattern = self.case.mask_pattern
        if pattern != "tiles":
            return self.uniform(*shape) < {"random": 0.7, "sparse": 0.02, "open": 2}[pattern]
        rows, columns = (self.rng.choice([64, 128, 200, 256]) for _ in "qk")
        tiles = self.uniform(*shape[:2], shape[2] // rows + 1, shape[3] // columns + 1) < 0.5
        tiles = tiles.repeat_interleave(min(rows, shape[2]), 2)[:, :, : shape[2]]
        return tiles.repeat_interleave(min(columns, shape[3]), 3)[..., : shape[3]]

    def draw_mask(self):
        case = self.case
        extents = (case.batch, case.heads, max(case.q_lens), max(case.kv_lens))
        shape = [
            n if axis in case.mask_axes else 1 for axis, n in zip("bhqk", extents, strict=True)
        ]
        mask = self.visible(shape)
        if case.mask == "bool":
            return mask
        mask = self.normal(*shape).masked_fill(~mask, -math.inf)
        for index in range(case.batch if "b" in case.mask_axes else 0):
            if "q" in case.mask_axes:
                mask[index, :, case.q_lens[index] :] = math.nan
            if "k" in case.mask_axes:
                mask[index, :, :, case.kv_lens[index] :] = math.nan
        return mask.to(case.dtype if case.mask == "same" else getattr(torch, case.mask))

    def draw_slopes(self):
        case = self.case
        # If all near keys are hidden, steep slopes make scores too large for float32's bound.
        hides = case.mask or case.ranges or case.list_length is not None
        steepest = 8 / max(*case.kv_lens, 16) if hides else 0.5
        shape = (case.batch, case.heads) if case.alibi == "sequence" else (case.heads,)
        return steepest * 2 ** (-7 * self.uniform(*shape))
