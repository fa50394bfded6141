"""Turns a `Case` into the arguments of `rapt.attention`, with NaN in all unused memory."""

import math
import random

import torch

from harness.memory import UNALIGNED_STYLES, amid_nan, restrided, storage_of
from harness.reference import heads_first, locate
from harness.values import Values


def integers(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


class Builder:
    """Stores the values as the case says."""

    def __init__(self, case, values):
        self.case, self.values, self.device = case, values, values.device
        self.rng = random.Random(case.seed)
        self.generator = torch.Generator(self.device).manual_seed(case.seed)

    def lengths(self, values):
        dtype = self.rng.choice([torch.int32, torch.int64])
        return self.strided(integers(values, self.device, dtype))

    def strided(self, tensor):
        return restrided(tensor, "every_second" if self.rng.random() < 0.15 else "compact")

    def blank(self, outer, rows, like, style):
        heads, _, dim = like.shape
        shape = (heads, rows, dim) if self.case.layout == "bhsd" else (rows, heads, dim)
        shape = shape if outer is None else (outer, *shape)
        tensor = amid_nan(shape, self.case.dtype, self.device, style)
        if self.case.spare_value is not None:
            storage_of(tensor).view(tensor.dtype).fill_(self.case.spare_value)
        return tensor

    def side(self, lens, form, spare, operands):
        """Stores each (sequences, style) densely or packed. Returns tensors, lens, prefix sums."""
        packed = self.case.layout == "thd"
        starts = [self.rng.choice([0, 0, 3, 130]) if "cu" in form else 0]
        for length in lens:
            gap = self.rng.choice([0, 1, 9, 70]) if form == "cu+lens" else 0
            starts.append(starts[-1] + length + gap)
        rows = (starts[-1] if packed else max(lens)) + spare
        tensors = []
        for sequences, style in operands:
            tensors.append(self.blank(None if packed else len(lens), rows, sequences[0], style))
            view = heads_first(tensors[-1], self.case.layout)
            for index, sequence in enumerate(sequences):
                outer, first = (0, starts[index]) if packed else (index, 0)
                view[outer, :, first : first + lens[index]] = sequence
        given_lens = self.lengths(lens) if "lens" in form else None
        return tensors, given_lens, self.lengths(starts) if "cu" in form else None

    def reached_pages(self, index):
        case = self.case
        queries, keys = case.q_lens[index], case.kv_lens[index]
        offset = case.q_offset[index] if isinstance(case.q_offset, list) else case.q_offset
        offset = keys - queries if offset is None else offset
        left, right = case.window[0], 0 if case.causal else case.window[1]
        begin = case.kv_starts[index] if case.kv_starts else 0
        begin = max(begin, offset - left) if left >= 0 else begin
        end = min(keys, offset + queries + right) if right >= 0 else keys
        if queries == 0 or end <= begin:
            return range(0)
        return range(begin // case.page_size, math.ceil(end / case.page_size))

    def pools(self, operands):
        """Stores the reached pages in shuffled pools, whose page 0 stays NaN. Others get -1."""
        case, size = self.case, self.case.page_size
        reached = [self.reached_pages(index) for index in range(case.batch)]
        shared = math.ceil(min(case.shared_prefix or 0, max(case.kv_lens)) / size)
        count = sum(map(len, reached)) + shared + 3
        free = 1 + torch.randperm(count - 1, generator=self.generator, device=self.device)
        width = max(math.ceil((max(case.kv_lens) + case.kv_spare) / size), 1)
        table = torch.full((case.batch, width), -1, dtype=torch.int32, device=self.device)
        pools = [self.blank(count, size, sequences[0], style) for sequences, style in operands]
        for index, pages in enumerate(reached):
            table[index, pages.start : pages.stop], free = free[: len(pages)], free[len(pages) :]
            first = pages.start * size
            end = min(pages.stop * size, case.kv_lens[index])
            key = torch.arange(first, end, device=self.device)
            page, slot = table[index, key // size].long(), key % size
            for pool, (sequences, _) in zip(pools, operands, strict=True):
                view = heads_first(pool, case.layout)
                view[page, :, slot] = sequences[index][:, first:end].transpose(0, 1)
        if shared:
            self.share_pages(pools, table[:, :shared], free[:shared])
        return pools, restrided(table, self.rng.choice(["compact", "odd_rows", "columns"]))

    def share_pages(self, pools, entries, pages):
        """Fills `pages`, and has the reached `entries` name them. Strangers keep one of theirs."""
        case = self.case
        key = torch.arange(min(len(pages) * case.page_size, max(case.kv_lens)), device=self.device)
        for pool in pools:
            view = heads_first(pool, case.layout)
            values = self.values.draw_rows(case.kv_heads, [len(key)], view.shape[-1])[0]
            view[pages[key // case.page_size], :, key % case.page_size] = values.transpose(0, 1)
        kept = entries < 0
        for index in case.strangers:
            kept[index, self.rng.randrange(len(pages))] = True
        entries[:] = torch.where(kept, entries, pages)

    def prefix_argument(self):
        prefix, form = self.case.shared_prefix, self.case.prefix_form
        if prefix is not None and form != "number":
            values = self.rng.choice([prefix, [prefix], [[prefix]]])
            prefix = integers(values, self.device, getattr(torch, form))
        return {} if prefix is None else {"shared_prefix": prefix}

    def mask(self):
        """With NaN, or True, past the longest sequence."""
        case, values = self.case, self.values.mask
        packed = case.layout == "thd"
        shape = list(values.shape)
        if "q" in case.mask_axes:
            shape[2] += self.rng.choice([0, 3]) if packed else case.q_spare
        if "k" in case.mask_axes:
            shape[3] += self.rng.choice([0, 3, 64]) if packed or case.page_size else case.kv_spare
        mask = amid_nan(shape, values.dtype, self.device, case.mask_style)
        if case.mask == "bool":
            mask.fill_(True)
        mask[:, :, : values.shape[2], : values.shape[3]] = values
        return self.without_leading_ones(mask, 4)

    def by_query(self, values, queries, rows=1):
        """Lists or ranges of (B, H, queries, n), laid out as `queries` are. Padding names key 0."""
        case, (q, q_lens, prefix_sums) = self.case, queries
        batch, heads, count, length = values.shape
        view = heads_first(q, case.layout)
        if case.layout == "thd" and (batch, count) != (1, 1):
            laid = values.new_zeros(1, heads, view.shape[2], length)
            for index, (_, first, own) in enumerate(locate(view, True, q_lens, prefix_sums)):
                laid[0, :, first : first + own] = values[index if batch > 1 else 0, :, :own]
        elif case.layout != "thd" and count != 1:
            laid = values.new_zeros(batch, heads, math.ceil(view.shape[2] / rows), length)
            laid[:, :, :count] = values
        else:
            laid = values
        return restrided(laid, self.rng.choice(["compact"] * 4 + list(UNALIGNED_STYLES)))

    def without_leading_ones(self, tensor, most_axes):
        while tensor.dim() > most_axes or (
            tensor.dim() > 1 and len(tensor) == 1 and self.rng.random() < 0.6
        ):
            tensor = tensor[0]
        return tensor

    def sparse_arguments(self, queries):
        case, values, given = self.case, self.values, {}
        packed = case.layout == "thd"
        if values.lists is not None:
            lists = self.by_query(values.lists, queries, case.index_block[0])
            given["indices"] = self.without_leading_ones(lists, 4 - packed)
            given["index_block"] = case.index_block
        if values.ranges is not None:
            ranges = self.by_query(values.ranges[:, None], queries)[:, 0]
            given["key_ranges"] = self.without_leading_ones(ranges, 3 - packed)
        return given

    def arguments(self):
        case, values = self.case, self.values
        q, k, v = values.q, values.k, values.v
        operands = [(q, case.q_style), *([(values.qv, case.k_style)] if case.qv else [])]
        (q, *qv), q_lens, cu_q = self.side(case.q_lens, case.q_form, case.q_spare, operands)
        operands = [(k, case.k_style), (v, case.v_style)]
        sinks = self.strided(values.sinks) if case.sinks else None
        slopes = self.strided(values.slopes) if case.alibi else None
        table = cu_kv = None
        if case.page_size:
            (k, v), table = self.pools(operands)
            kv_lens = self.lengths(case.kv_lens)
        else:
            (k, v), kv_lens, cu_kv = self.side(case.kv_lens, case.kv_form, case.kv_spare, operands)
        v = k[..., : case.v_dim] if case.v_inside_k else v
        offset = self.lengths(case.q_offset) if isinstance(case.q_offset, list) else case.q_offset
        return {
            "q": q, "k": k, "v": v, "layout": case.layout, "scale": case.scale,
            "causal": case.causal, "window": case.window, "q_offset": offset,
            "softcap": case.softcap, "mask": self.mask() if case.mask else None,
            "alibi_slopes": slopes, "sinks": sinks, "q_lens": q_lens, "kv_lens": kv_lens,
            "kv_starts": self.lengths(case.kv_starts) if case.kv_starts else None,
            "cu_seqlens_q": cu_q, "cu_seqlens_kv": cu_kv, "page_table": table,
            "num_splits": case.num_splits, "batch_invariant": case.batch_invariant,
            "out_dtype": case.out_dtype, **({"qv": qv[0]} if qv else {}),
            **self.sparse_arguments((q, q_lens, cu_q)), **self.prefix_argument(),
        }  # fmt: skip


def build(case, device):
    """With q, k and v in the case's float type: `quantized_operands` makes them 8-bit."""
    return Builder(case, Values(case, device)).arguments()
