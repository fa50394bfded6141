"""Random calls of the FlashAttention front ends, and what each must give, in float64."""

import itertools
import math
import random
from dataclasses import dataclass, field

import torch

from harness.checks import BOUNDS, ROW_ALLOWANCE, Comparison
from harness.memory import restrided, same_bits
from harness.reference import Expected, attend_sequence

FLOAT8 = torch.float8_e4m3fn
FLOAT8_BOUND = 4e-2
PAGE_SIZES = (1, 3, 16, 64, 256)


@dataclass
class Sequence:
    """The tokens that count, as (tokens, heads, dim), and where their results lie."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    outer: int
    first_row: int = 0
    qv: torch.Tensor | None = None


@dataclass
class Call:
    function: str
    positional: list
    named: dict
    sequences: list
    caches: list = field(default_factory=list)  # what each must hold, and where it was rotated


def prefix_sums(lens):
    return [0, *itertools.accumulate(lens)]


def rotate(x, cos, sin, positions, interleaved):
    """Each pair as a complex number, times its position's."""
    pairs, rotated = cos.shape[1], x.double().clone()
    real = slice(0, 2 * pairs, 2) if interleaved else slice(0, pairs)
    imaginary = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    turn = torch.complex(cos.double(), sin.double())[positions][:, None]
    turned = torch.complex(rotated[..., real], rotated[..., imaginary]) * turn
    rotated[..., real], rotated[..., imaginary] = turned.real, turned.imag
    return rotated


class Draw:
    """One seed's choices. Tensors are made on the CPU."""

    def __init__(self, version, seed):
        self.version = version
        self.random = rng = random.Random(f"{version} {seed}")
        self.generator = torch.Generator().manual_seed(seed)
        dtypes = [torch.float16, torch.bfloat16] * 3 + [torch.float32] + [FLOAT8] * (version == 3)
        self.dtype = rng.choice(dtypes)
        self.batch, self.kv_heads = rng.randint(1, 3), rng.randint(1, 2)
        self.heads = self.kv_heads * rng.choice([1, 1, 2, 3])
        self.dim = self.v_dim = rng.choice([16, 32, 64, 64, 128, 36])
        self.most_queries = rng.choice([1, 4, 20, 140])
        self.options = {}

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def lens(self, most, least=0):
        return [self.random.randint(least, most) for _ in range(self.batch)]

    def integers(self, values):
        return torch.tensor(values, dtype=self.random.choice([torch.int32] * 3 + [torch.int64]))

    def maybe(self, name, *choices):
        if self.chance():
            self.options[name] = self.random.choice(choices)

    def score_options(self):
        self.maybe("causal", True)
        self.maybe("softmax_scale", 0.05, 0.15)
        self.maybe("softcap", 0.0, 2.0, 30.0)
        sides = [self.random.choice([-1, -2, 0, 3, 50]) for _ in range(2)]
        self.maybe("window_size", tuple(sides), sides)
        if self.version == 3 and self.chance(0.25):
            self.options["attention_chunk"] = self.random.choice([1, 7, 64, 1000])
        shape = self.random.choice([(self.heads,), (self.batch, self.heads)])
        if self.version == 2 and self.chance(0.3):
            self.options["alibi_slopes"] = torch.rand(shape, generator=self.generator) * 0.3
        for name in "qkv" if self.dtype == FLOAT8 else "":
            descale = torch.rand(self.batch, self.kv_heads, generator=self.generator) + 0.25
            self.maybe(f"{name}_descale", descale)

    def pool(self, rows, capacity):
        """Caches of pages, their table, and the place of a row's token in them."""
        size = self.random.choice(PAGE_SIZES)
        width = math.ceil(capacity / size)
        order = torch.randperm(rows * width + 1, generator=self.generator)
        table = order[1:].view(rows, width)
        caches = [self.normal(len(order), size, self.kv_heads, d) for d in (self.dim, self.v_dim)]
        return caches, table.int(), lambda row, token: (table[row, token // size], token % size)

    def fused(self, tokens, kv_tokens, kind):
        """The tensors to pass, and q, k and v. `tokens` are the extents before the heads."""
        if kind == "qkvpacked_":
            self.heads = self.kv_heads
            qkv = self.normal(*tokens, 3, self.heads, self.dim)
            return [qkv], qkv.unbind(-3)
        q = self.normal(*tokens, self.heads, self.dim)
        if kind == "kvpacked_":
            kv = self.normal(*kv_tokens, 2, self.kv_heads, self.dim)
            return [q, kv], (q, *kv.unbind(-3))
        self.other_v_dim()
        k, v = (self.normal(*kv_tokens, self.kv_heads, dim) for dim in (self.dim, self.v_dim))
        return [q, k, v], (q, k, v)

    def other_v_dim(self):
        if self.version == 3 and self.chance(0.3):
            self.v_dim = self.random.choice([32, 96])

    def tuning(self):
        self.maybe("deterministic", True)
        if self.version == 3:
            self.maybe("sm_margin", 4)

    def dense(self):
        kind = self.random.choice(["", "", "qkvpacked_", "kvpacked_"][: 6 - self.version])
        tokens = (self.batch, self.random.randint(1, self.most_queries))
        if kind and self.version == 3 and self.chance():
            heads = [self.heads, self.kv_heads, self.kv_heads]
            given = [self.normal(*tokens, sum(heads), self.dim)]
            q, k, v = given[0].split(heads, 2)
            self.options["num_heads_q"] = self.heads
        else:
            given, (q, k, v) = self.fused(tokens, (self.batch, self.random.randint(1, 200)), kind)
        if self.version == 3 and not kind:
            self.maybe("num_splits", 0, 3)
            self.maybe("pack_gqa", True, False)
        self.score_options()
        self.tuning()
        sequences = [Sequence(q[index], k[index], v[index], index) for index in range(self.batch)]
        return Call(f"flash_attn_{kind}func", given, self.options, sequences)

    def varlen2(self):
        kind = self.random.choice(["", "", "qkvpacked_", "kvpacked_"])
        q_lens = self.lens(self.most_queries)
        kv_lens = q_lens if kind == "qkvpacked_" else self.lens(200)
        cu_q, cu_k = prefix_sums(q_lens), prefix_sums(kv_lens)
        given, (q, k, v) = self.fused(cu_q[-1:], cu_k[-1:], kind)
        keys = [slice(*ends) for ends in itertools.pairwise(cu_k)]
        if not kind and self.chance():
            (k, v), self.options["block_table"], place = self.pool(self.batch, 200)
            given = [q, k, v]
            keys = [place(row, torch.arange(length)) for row, length in enumerate(kv_lens)]
        if kind == "qkvpacked_":
            given += [self.integers(cu_q), max(q_lens)]
        else:
            given += [self.integers(cu_q), self.integers(cu_k), max(q_lens), max(kv_lens)]
        self.score_options()
        self.tuning()
        sequences = [
            Sequence(q[first:end], k[own], v[own], 0, first)
            for (first, end), own in zip(itertools.pairwise(cu_q), keys, strict=True)
        ]
        return Call(f"flash_attn_varlen_{kind}func", given, self.options, sequences)

    def side(self, most, packed, used_name=None):
        """The extents of a side's tokens, its prefix sums, and each sequence's tokens in it."""
        room = self.lens(most) if packed else [self.random.randint(1, most)] * self.batch
        used = room
        if used_name and self.chance():
            used = [self.random.randint(0, length) for length in room]
            self.options[used_name] = self.integers(used)
        if not packed:
            return (self.batch, room[0]), None, [(row, slice(0, n)) for row, n in enumerate(used)]
        sums = prefix_sums(room)
        places = [(slice(first, first + n),) for first, n in zip(sums, used, strict=False)]
        return sums[-1:], self.integers(sums), places

    @staticmethod
    def sequence(q, k, v, place):
        return Sequence(q, k, v, place[0] if len(place) == 2 else 0, place[-1].start)

    def varlen3(self):
        tokens, cu_q, queries = self.side(self.most_queries, self.chance(0.8), "seqused_q")
        kv_tokens, cu_k, keys = self.side(200, self.chance(0.8), "seqused_k")
        given, (q, k, v) = self.fused(tokens, kv_tokens, "")
        self.maybe("num_splits", 0, 3)
        self.score_options()
        self.tuning()
        sequences = [
            self.sequence(q[rows], k[own], v[own], rows)
            for rows, own in zip(queries, keys, strict=True)
        ]
        given += [cu_q, cu_k, self.most_queries, 200]
        return Call("flash_attn_varlen_func", given, self.options, sequences)

    def cache(self, capacity):
        """The caches, and the place of a sequence's tokens in them."""
        rows, chosen = self.batch, range(self.batch)
        if self.chance(0.4):
            rows += 2
            chosen = self.random.sample(range(rows), self.batch)
            self.options["cache_batch_idx"] = self.integers(chosen)
        if self.chance():
            caches, table, place = self.pool(rows, capacity)
            self.options["block_table" if self.version == 2 else "page_table"] = table
            capacity = table.shape[1] * caches[0].shape[1]
            return caches, capacity, lambda index, tokens: place(chosen[index], tokens)
        caches = [self.normal(rows, capacity, self.kv_heads, d) for d in (self.dim, self.v_dim)]
        return caches, capacity, lambda index, tokens: (chosen[index], tokens)

    def rotary(self, held):
        """Functions that rotate a sequence's new keys and its queries."""
        pairs = self.random.choice([self.dim // 2, 8, 3])
        angles = torch.rand(400, pairs, generator=self.generator) * 2 * math.pi
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        self.options |= {"rotary_cos": cos, "rotary_sin": sin}
        self.maybe("rotary_interleaved", False)
        first = held
        if self.version == 3 and self.chance():
            first = self.lens(200)
            self.options["rotary_seqlens"] = self.integers(first)
        local = max(self.options.get("window_size", (-1,))) >= 0
        local |= "attention_chunk" in self.options

        def turn(x, index, is_query):
            advances = not is_query or local or self.options.get("causal", False)
            positions = first[index] + torch.arange(len(x)) * advances
            return rotate(x, cos, sin, positions, self.options.get("rotary_interleaved", True))

        return turn

    def kvcache(self):
        options, third = self.options, self.version == 3
        self.other_v_dim()
        self.score_options()
        self.maybe("num_splits", 1, 4)
        tokens, cu_q, queries = self.side(self.most_queries, third and self.chance(0.4))
        q = self.normal(*tokens, self.heads, self.dim)
        if cu_q is not None:
            options |= {"cu_seqlens_q": cu_q, "max_seqlen_q": self.most_queries}
        appends = self.chance(0.7)
        caches, capacity, place = self.cache(self.random.choice([170, 256]))
        held = self.lens(150) if self.chance(0.8) else [self.random.randint(0, 150)] * self.batch
        if appends or self.chance(0.8):
            options["cache_seqlens"] = held[0] if len(set(held)) == 1 else self.integers(held)
        else:
            held = [capacity] * self.batch
        pads = [0] * self.batch
        if self.chance(0.4):
            pads = [self.random.randint(0, length) for length in held]
            options["cache_leftpad"] = self.integers(pads)

        after = [cache.double() for cache in caches]
        rotated = [torch.zeros(cache.shape[:2], dtype=torch.bool) for cache in caches]
        own_queries, ends = [q[rows] for rows in queries], held
        if appends:
            new_tokens, cu_new, fresh = self.side(20, third and self.chance(0.4))
            k, v = (self.normal(*new_tokens, self.kv_heads, d) for d in (self.dim, self.v_dim))
            options |= {"k": k, "v": v} | ({} if cu_new is None else {"cu_seqlens_k_new": cu_new})
            turn = self.rotary(held) if self.chance(0.6) else None
            ends = [length + len(k[rows]) for length, rows in zip(held, fresh, strict=True)]
            for index, rows in enumerate(fresh):
                target = place(index, torch.arange(held[index], ends[index]))
                after[0][target], after[1][target] = k[rows].double(), v[rows].double()
                if turn:
                    # FlashAttention rounds both to their type before it attends.
                    after[0][target] = turn(k[rows], index, False).to(self.dtype).double()
                    own_queries[index] = turn(own_queries[index], index, True).to(self.dtype)
                    rotated[0][target] = True

        sequences = []
        for index, rows in enumerate(queries):
            own = place(index, torch.arange(pads[index], ends[index]))
            sequences.append(self.sequence(own_queries[index], after[0][own], after[1][own], rows))
        checks = list(zip(after, rotated, strict=True))
        return Call("flash_attn_with_kvcache", [q, *caches], options, sequences, checks)

    def call(self):
        varlen = self.varlen2 if self.version == 2 else self.varlen3
        call = self.random.choice([self.dense, varlen, self.kvcache, self.kvcache])()
        if self.version == 3 and "packed" not in call.function and self.chance(0.25):
            qv = call.named["qv"] = self.normal(*call.positional[0].shape[:-1], self.v_dim)
            for each in call.sequences:
                own = qv if qv.dim() == 3 else qv[each.outer]
                each.qv = own[each.first_row :][: len(each.q)]
        return call

    def to(self, device, given):
        if not isinstance(given, torch.Tensor):
            return given
        given = given.to(device, copy=True)
        loose = given.dtype == self.dtype != FLOAT8 and self.chance(0.1)
        return restrided(given, "permuted") if loose else given


def expected(sequence, index, options):
    q = sequence.q.double()
    if sequence.qv is not None:
        q = torch.cat([q, sequence.qv.double()], -1)
    q, k, v = (tensor.double().transpose(0, 1) for tensor in (q, sequence.k, sequence.v))
    q, k, v = (
        tensor * descale[index].double().repeat_interleave(len(tensor) // len(k))[:, None, None]
        if (descale := options.get(f"{name}_descale")) is not None
        else tensor
        for name, tensor in (("q", q), ("k", k), ("v", v))
    )
    if sequence.qv is not None:
        k = torch.cat([k, v], -1)
    mask = None
    if chunk := options.get("attention_chunk"):
        positions = torch.arange(k.shape[1] - q.shape[1], k.shape[1])
        same_chunk = positions[:, None] // chunk == torch.arange(k.shape[1]) // chunk
        mask = same_chunk.expand(len(q), -1, -1)
    slopes = options.get("alibi_slopes")
    result = attend_sequence(
        q, k, v, scale=options.get("softmax_scale", q.shape[2] ** -0.5),
        offset=k.shape[1] - q.shape[1], start=0, causal=options.get("causal", False),
        window=options.get("window_size", (-1, -1)), softcap=options.get("softcap", 0.0),
        slopes=slopes if slopes is None or slopes.dim() == 1 else slopes[index],
        mask=mask, sinks=None,
    )  # fmt: skip
    rows = slice(sequence.first_row, sequence.first_row + q.shape[1])
    return Expected(sequence.outer, rows, *result)


def assert_results(draw, call, out, lse):
    assert out.dtype == (torch.bfloat16 if draw.dtype == FLOAT8 else draw.dtype)
    assert lse.dtype == torch.float32
    out, lse = out.cpu().transpose(-3, -2), lse.cpu()
    assert lse.shape == out.shape[:-1]
    if out.dim() == 3:
        out, lse = out[None], lse[None]
    bound = FLOAT8_BOUND if draw.dtype == FLOAT8 else BOUNDS[draw.dtype]
    for index, sequence in enumerate(call.sequences):
        want = expected(sequence, index, call.named)
        if draw.version == 2:
            want.lse = want.lse.masked_fill(want.lse == -math.inf, math.inf)
        place = (want.outer, slice(None), want.rows)
        found = Comparison(want, out[place], lse[place], bound)
        assert not found.bad_rows.any(), f"sequence {index}: {found.describe_rows()}"
        assert not found.bad_lse.any(), f"sequence {index}: {found.describe_lse()}"
        assert found.row_errors.norm() <= bound * found.size.norm()


def assert_cache(got, want, rotated):
    """Rotated tokens are right to rounding, and every other bit is as expected."""
    got = got.cpu()
    if got.dtype == FLOAT8:  # whose products are exact
        rotated = torch.zeros_like(rotated)
    if rotated.any():
        error = (got.double() - want)[rotated].norm(dim=-1)
        assert (error <= ROW_ALLOWANCE * BOUNDS[got.dtype] * want[rotated].norm(dim=-1)).all()
    assert same_bits(got.double()[~rotated], want[~rotated])
