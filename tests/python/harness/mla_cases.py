"""Random calls of the FlashMLA front end, and what each must give, in float64."""

import math
import random
from dataclasses import dataclass

import torch

from harness.checks import BOUNDS, ROW_ALLOWANCE
from harness.quantized import block_factors

RECORDS = {656: 576, 584: 512, 528: 512}  # a token's bytes, and its head size
E4M3 = torch.float8_e4m3fn


@dataclass
class Call:
    function: str
    named: dict
    keys: list  # for each query in turn, the float64 keys that it sees
    v_dim: int
    scale: float

    def __str__(self):
        shapes = {name: tuple(x.shape) for name, x in self.named.items() if torch.is_tensor(x)}
        return f"{self.function} {shapes}"


class Draw:
    """One seed's choices. Tensors are made on the CPU, and slots that no query sees hold NaN."""

    def __init__(self, seed, heads=None, record=None, as_flash_mla_needs=False):
        self.random = rng = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.strict = as_flash_mla_needs
        self.heads = heads or rng.choice([1, 3, 8, 16, 20, 64, 72])
        self.record = record if self.strict else rng.choice([None, None, 656, 656, 584, 528])
        self.batch, self.queries = rng.randint(1, 3), rng.randint(1, 3)
        self.dim, self.v_dim, self.dtype = RECORDS.get(self.record, 576), 512, torch.bfloat16
        if not self.record and not self.strict:
            self.dim, self.v_dim = rng.choice([(576, 512), (512, 512), (320, 256)])
            self.dtype = rng.choice([torch.bfloat16, torch.float16])
        self.named = {}

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def integers(self, values):
        wide = not self.strict and self.chance(0.2)
        return torch.tensor(values, dtype=torch.int64 if wide else torch.int32)

    def tokens(self, count):
        """The parts of each token as they are stored, and its values."""
        if not self.record:
            keys = self.normal(count, self.dim).to(self.dtype)
            return [keys], keys.double()
        width, block = {656: (512, 128), 584: (448, 64), 528: (512, 32)}[self.record]
        data = (self.normal(count, width) * 64).clamp(-448, 448).to(E4M3)
        scale = torch.randint(119, 122, (count, width // block), generator=self.generator).byte()
        if self.record == 656:
            scale = (0.25 + torch.rand(scale.shape, generator=self.generator)) / 64
        rotary = self.normal(count, self.dim - width).bfloat16()
        values = torch.cat([data.float() * block_factors(scale, 1, width, block), rotary], 1)
        return [data, scale, rotary], values.double()

    def cache(self, pages, page_size, used):
        """The cache, and each slot's values."""
        parts, values = self.tokens(pages * page_size)
        parts = [part.view(torch.uint8) for part in parts if part.shape[1]]
        if not self.strict:
            unused = ~torch.isin(torch.arange(len(values)), torch.tensor(used, dtype=torch.int64))
            parts = [part.masked_fill(unused[:, None], 0xFF) for part in parts]
        if self.record == 584:
            data, scale, rotary = parts
            halves = (torch.cat([data, rotary], 1), torch.nn.functional.pad(scale, (0, 1)))
            stored = torch.cat([half.reshape(pages, -1) for half in halves], 1)
        else:
            stored = torch.cat(parts, 1).view(pages, -1)
        # FlashMLA wants pages of 584-byte records a multiple of 576 bytes apart.
        step = 576 if self.record == 584 else 1 if self.strict else self.random.choice([1, 1, 4096])
        room = torch.full((pages, stored.shape[1] + -stored.shape[1] % step), 0xFF).byte()
        cache = room[:, : stored.shape[1]].copy_(stored).unflatten(1, (page_size, 1, -1))
        return cache.view(
            self.random.choice([torch.uint8, E4M3]) if self.record else self.dtype
        ), values

    def page_size(self):
        return 64 if self.strict else self.random.choice([2, 16, 64])

    def lists(self, slots, batch, queries, lengths_name):
        """Distinct slots among entries that name none, and those that count for each query."""
        size = 128 if self.strict else self.random.choice([1, 5, 64, 100])
        nothing = [-1] if self.strict else [-1, -7, slots, slots + 1000]
        lists = []
        for _ in range(batch * queries):
            count = self.random.choice([0, size // 2, size, size])
            entries = self.random.sample(range(slots), min(count, slots))
            entries += self.random.choices(nothing, k=size - len(entries))
            lists.append(self.random.sample(entries, size))
        lengths = [size] * batch
        if self.chance() and not (self.strict and self.record == 656):
            lengths = [self.random.randint(0, size) for _ in range(batch)]
            self.named[lengths_name] = self.integers(lengths)
        seen = [
            [slot for slot in each[: lengths[index // queries]] if 0 <= slot < slots]
            for index, each in enumerate(lists)
        ]
        return self.integers(lists).view(batch, queries, size), seen

    def finish(self, function, tokens, keys, scale_name, has_sink=True):
        q = self.named["q"] = self.normal(*tokens, self.heads, self.dim).to(self.dtype)
        scale = self.dim**-0.5
        if scale_name == "sm_scale" or self.chance():
            scale = self.named[scale_name] = 0.05
        if has_sink and self.chance():
            self.named["attn_sink"] = sink = self.normal(self.heads) * 3
            sink[1::5], sink[2::5] = math.inf, -math.inf
        if self.chance(0.3):
            self.named["out"] = q.new_full((*q.shape[:-1], self.v_dim), math.nan)
        return Call(function, self.named, keys, self.v_dim, scale)

    def with_kvcache(self, keys, has_sink=True):
        self.named |= {"head_dim_v": self.v_dim, "is_fp8_kvcache": bool(self.record)}
        if not self.strict and self.chance(0.2):
            self.named["enable_batch_invariant"] = True
        tokens = (self.batch, self.queries)
        return self.finish("flash_mla_with_kvcache", tokens, keys, "softmax_scale", has_sink)

    def dense(self):
        size, causal = self.page_size(), self.chance()
        lens = [self.random.choice([0, 1, self.random.randint(2, 150)]) for _ in range(self.batch)]
        lens[0] = self.random.randint(3, 150)
        width = math.ceil(max(lens) / size)
        table = torch.randperm(self.batch * width, generator=self.generator).view(self.batch, -1)
        slots = [
            [int(pages[key // size]) * size + key % size for key in range(length)]
            for pages, length in zip(table, lens, strict=True)
        ]
        cache, values = self.cache(table.numel(), size, [slot for own in slots for slot in own])
        self.named |= {"k_cache": cache, "block_table": table.int(), "causal": causal}
        self.named["cache_seqlens"] = self.integers(lens)
        keys = [
            values[own[: max(len(own) - causal * (self.queries - 1 - query), 0)]]
            for own in slots
            for query in range(self.queries)
        ]
        return self.with_kvcache(keys, has_sink=not self.strict)

    def listed(self):
        self.named |= {"block_table": None, "cache_seqlens": None}
        caches = [("k_cache", "indices", "topk_length")]
        if self.chance() and not (self.strict and self.record == 656):
            caches.append(("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length"))
        parts = []
        for cache_name, lists_name, lengths_name in caches:
            size = self.page_size()
            pages = math.ceil(self.random.choice([100, 200] + [1] * (not self.strict)) / size)
            self.named[lists_name], seen = self.lists(
                pages * size, self.batch, self.queries, lengths_name
            )
            used = [slot for own in seen for slot in own]
            self.named[cache_name], values = self.cache(pages, size, used)
            parts.append([values[own] for own in seen])
        return self.with_kvcache([torch.cat(each) for each in zip(*parts, strict=True)])

    def prefill(self):
        self.record = None
        count, queries = self.random.randint(1, 300), self.batch * self.queries
        self.named["indices"], seen = self.lists(count, queries, 1, "topk_length")
        cache, values = self.cache(1, count, [slot for own in seen for slot in own])
        self.named |= {"kv": cache[0], "d_v": self.v_dim}
        keys = [values[own] for own in seen]
        return self.finish("flash_mla_sparse_fwd", (queries,), keys, "sm_scale")

    def call(self):
        return self.random.choice([self.dense, self.listed, self.listed, self.prefill])()


def assert_close(got, want, bound):
    torch.testing.assert_close(got.cpu().double(), want.double(), rtol=0, atol=bound)


def assert_results(call, results):
    q, (out, *max_logits, lse) = call.named["q"], results
    assert out.dtype == q.dtype and lse.dtype == torch.float32
    lse = lse if max_logits else lse.transpose(1, 2)
    assert out.shape == (*q.shape[:-1], call.v_dim) and lse.shape == q.shape[:-1]
    bound, sink = BOUNDS[q.dtype], call.named.get("attn_sink", torch.tensor(-math.inf)).double()
    rows = zip(q.flatten(0, -3), call.keys, out.cpu().flatten(0, -3), strict=True)
    for index, (query, keys, got) in enumerate(rows):
        scores = query.double() @ keys.T * call.scale
        total = scores.logsumexp(1) if len(keys) else torch.full((len(query),), math.inf)
        assert_close(lse.flatten(0, -2)[index], total, ROW_ALLOWANCE * bound)
        for most in max_logits:
            assert_close(most[index], scores.amax(1) if len(keys) else -total, 1e-4)
        if not len(keys):
            assert not got.any(), f"query {index} sees no key"
            continue
        want = (scores - torch.logaddexp(total, sink)[:, None]).exp() @ keys[:, : call.v_dim]
        errors = (got - want).norm(dim=1)
        # A dominant sink leaves outputs in float16's subnormals.
        sizes = want.norm(dim=1).clamp(min=2e-3 * (q.dtype == torch.float16))
        assert (errors <= ROW_ALLOWANCE * bound * sizes).all(), f"query {index}: {errors / sizes}"
        assert errors.norm() <= bound * sizes.norm(), f"query {index}"
