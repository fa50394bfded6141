"""PagedAttention, and GroupQueryAttention with quantised caches and norms.

Rounding may put a new key on either side of a step. So each kernel's cache is checked first, and
its output is then compared with float64 attention over that cache.
"""

import ml_dtypes
import numpy as np
import pytest
import torch
from harness.contrib_crosses import GROUPS, HALVES, PEER_ALLOWANCE, Cross, check_group, doubles
from harness.onnx_reference import attend, rotate
from harness.sessions import Profiled, assert_close, on_routes, run

import rapt.ort

FLOAT8 = ml_dtypes.float8_e4m3fn
STORED = {"int8": np.int8, "int4": np.uint8, "fp8": FLOAT8}
LIMITS = {"int8": (-128, 127), "int4": (-8, 7), "fp8": (-448, 448)}


def codes_of(stored):
    if stored.dtype != np.uint8:
        return doubles(stored)
    return doubles(np.stack([stored & 15, stored >> 4], -1).reshape(*stored.shape[:-1], -1)) - 8


class Cached(Cross):
    """Sequence b has `pasts[b]` tokens, and gains the `counts[b]` of `new(b)`."""

    latent = False
    rotary_offset = 0

    def choose_heads(self):
        self.kv_heads = 1 if self.latent else self.pick(1, 2, 3)
        self.heads = self.kv_heads * self.pick(1, 2, 4)
        self.dim = self.v_dim = self.pick(32, 64, 96, 128, *[] if self.plain else [24])
        self.attributes |= {"num_heads": self.heads, "kv_num_heads": self.kv_heads}

    def add_tokens(self, *outer):
        counts = {"query": self.heads, "key": self.kv_heads, "value": self.kv_heads}
        parts = {name: self.normal(*outer, count * self.dim) for name, count in counts.items()}
        self.parts = [doubles(x).unflatten(-1, (-1, self.dim)) for x in parts.values()]
        if self.latent:
            del parts["value"]
        elif self.chance(0.4):
            parts = {"query": np.concatenate(list(parts.values()), -1)}
        self.feeds |= parts

    def add_caches(self, names, *outer):
        self.scales = []
        generator = np.random.default_rng(self.seed)
        granularity = self.pick("PER_TENSOR", "PER_CHANNEL")
        for name, side in zip(names, "kv", strict=False):
            if self.stored is None:
                self.feeds[name] = self.normal(*outer, self.dim)
                continue
            if self.stored == "fp8":
                values = 100 * generator.standard_normal((*outer, self.dim))
                self.feeds[name] = values.clip(-448, 448).astype(FLOAT8)
            else:
                width = self.dim // 2 if self.stored == "int4" else self.dim
                bits = generator.integers(256, size=(*outer, width), dtype=np.uint8)
                self.feeds[name] = bits.view(STORED[self.stored])
            if not self.plain:
                granularity = self.pick("PER_TENSOR", "PER_CHANNEL")
            shape = (1,) if granularity == "PER_TENSOR" else (self.kv_heads, 1, self.dim)
            scale = generator.uniform(1.5, 3, shape).astype(np.float32) / LIMITS[self.stored][1]
            flat = self.operator == "GroupQueryAttention" and self.chance(0.5)
            self.feeds[f"{side}_scale"] = scale.ravel() if flat else scale
            self.scales.append(doubles(scale))
            self.attributes[f"{side}_quant_type"] = granularity

    def add_options(self, norms):
        if self.chance(0.5):
            self.attributes |= {"do_rotary": 1, "rotary_interleaved": self.pick(0, 1)}
            pairs = self.pick(8, (self.dim - self.rotary_offset) // 2)
            angles = 3 * self.normal(self.capacity, pairs).astype(np.float32)
            self.feeds["cos_cache"] = np.cos(angles).astype(self.dtype)
            self.feeds["sin_cache"] = np.sin(angles).astype(self.dtype)
        if norms:
            for name in ("q_norm_weight", "k_norm_weight"):
                self.feeds[name] = (1 + self.normal(self.dim) / 4).astype(self.dtype)
            if self.chance(0.5):
                self.attributes["qk_norm_epsilon"] = 0.3
        optional = {
            "scale": 0.7 * self.dim**-0.5,
            "softcap": self.pick(2.0, 30.0),
            "local_window_size": self.pick(1, 4, 50),
        }
        self.attributes |= {name: value for name, value in optional.items() if self.chance(0.3)}
        if not self.latent and self.chance(0.3):
            self.feeds["head_sink"] = self.normal(self.heads)

    def prepared(self, x, side, past):
        """A query or a key, (H, S, D), after its norm and its rotation."""
        if (weight := self.feeds.get(f"{side}_norm_weight")) is not None:
            epsilon = self.attributes.get("qk_norm_epsilon", 1e-6)
            epsilon = self.attributes.get(f"{side}_norm_epsilon", epsilon)
            x = self.rounded(x * (x.square().mean(-1, True) + epsilon).rsqrt() * doubles(weight))
        if "cos_cache" not in self.feeds:
            return x
        cos, sin = (
            doubles(self.feeds[f"{t}_cache"][past : past + x.shape[1]]) for t in ("cos", "sin")
        )
        kept, turned = x[..., : self.rotary_offset], x[..., self.rotary_offset :]
        turned = rotate(turned, cos, sin, self.attributes["rotary_interleaved"])
        return self.rounded(torch.cat([kept, turned], -1))

    def check_stored(self, codes, want, side, allowance):
        if self.stored is None:
            if want.numel():
                assert_close(codes.numpy().astype(self.dtype), want.numpy(), "cached", allowance)
            return
        exact = (want / self.scales[side]).clamp(*LIMITS[self.stored])
        step = (exact.abs() / 8).clamp(min=2**-9) if self.stored == "fp8" else 1
        # Another kernel may round the value that it quantises, or its terms, in another way.
        rounding = 4 * allowance * float(ml_dtypes.finfo(self.dtype).eps) / self.scales[side]
        assert ((codes - exact).abs() <= step / 2 + rounding).all(), "a new token is badly stored"

    def check(self, outputs, allowance):
        window = self.attributes.get("local_window_size")
        sinks = doubles(self.feeds["head_sink"]) if "head_sink" in self.feeds else None
        got, want = [], []
        for b, (past, count) in enumerate(zip(self.pasts, self.counts, strict=True)):
            q, k, v = (each.transpose(0, 1) for each in self.new(b))
            new, values = [self.prepared(k, "k", past), v], []
            for side, cache in enumerate(outputs[1:]):
                codes = self.sequence(codes_of(cache), b)[:, : past + count]
                before = self.sequence(codes_of(self.feeds[self.inputs[3 + side]]), b)
                written = self.written(b)
                kept = torch.cat([torch.ones(past, dtype=torch.bool), ~written]).nonzero()[:, 0]
                assert torch.equal(codes[:, kept], before[:, kept]), "an old token has changed"
                self.check_stored(
                    codes[:, past:][:, written], new[side][:, written], side, allowance
                )
                values.append(codes * self.scales[side] if self.stored else codes)
            if self.sees_unrounded():
                values = new
            if count:
                expected = attend(
                    self.prepared(q, "q", past)[None], values[0][None],
                    values[-1][None, ..., : self.v_dim], lens=[past + count], offsets=[past],
                    left=window and window - 1,
                    right=0 if self.attributes.get("is_causal", 1) else None,
                    scale=self.attributes.get("scale"), softcap=self.attributes.get("softcap"),
                    sinks=sinks,
                )  # fmt: skip
                want.append(expected.out[0].transpose(0, 1).flatten(1).numpy())
                got.append(self.rows(outputs[0], b))
        assert_close(np.concatenate(got), np.concatenate(want), "", allowance)

    def compare(self, ours, theirs):
        allowance = PEER_ALLOWANCE if self.peer == "beside" else 2
        self.check(theirs, allowance)
        same_caches = all(
            torch.equal(*(self.sequence(codes_of(x), b)[:, : past + self.counts[b]] for x in pair))
            for pair in zip(ours[1:], theirs[1:], strict=True)
            for b, past in enumerate(self.pasts)
        )
        if same_caches or self.stored is None:
            rows = ([self.rows(x[0], b) for b in range(len(self.pasts))] for x in (ours, theirs))
            assert_close(*map(np.concatenate, rows), allowance=allowance)


class GroupQuery(Cached):
    operator = runs_as = "GroupQueryAttention"
    inputs = (
        "query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length",
        "cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink", "k_scale",
        "v_scale", "q_norm_weight", "k_norm_weight",
    )  # fmt: skip

    def __init__(self, seed, target):
        super().__init__(seed, target)
        # The CPU provider has neither FP8 nor norms, and the CUDA provider's wheel has no int4.
        on_cpu, on_gpu = (not self.plain or self.peer == each for each in ("cpu", "beside"))
        self.dtype = self.pick(*HALVES, *[np.float32] * on_cpu)
        self.stored = self.pick("int8", *["int4"] * on_cpu, *["fp8", None] * on_gpu)
        self.choose_heads()
        self.phase = self.pick("prompt", "chunk", "token", "token")
        batch = 1 if self.phase == "chunk" and self.plain else self.pick(1, 2, 3)
        tokens = 1 if self.phase == "token" else self.pick(2, 5, 33, 140)
        self.pasts = [
            0 if self.phase == "prompt" else self.pick(1, 7, 64, 300) for _ in range(batch)
        ]
        self.counts = [tokens] * batch
        if self.phase == "prompt":
            self.counts[1:] = (self.choices.randint(1, tokens) for _ in range(batch - 1))
        total = max(self.pasts) + tokens
        self.feeds["seqlens_k"] = np.int32(self.pasts) + np.int32(self.counts) - 1
        self.feeds["total_sequence_length"] = np.array(total, np.int32)
        self.capacity = total + 9
        self.outputs += ["present_key", "present_value"]
        if self.chance(0.6) or self.phase == "prompt" or (self.plain and self.peer == "beside"):
            self.shared = {"present_key": "past_key", "present_value": "past_value"}
        held = self.capacity if self.shared else max(self.pasts)
        self.add_tokens(batch, tokens)
        self.add_caches(self.inputs[3:5], batch, self.kv_heads, held)
        if self.stored:
            self.attributes["kv_cache_bit_width"] = 4 if self.stored == "int4" else 8
        norms = on_gpu and (self.stored is None or self.chance(0.5))
        self.add_options(norms)
        # With sinks, the CUDA provider of 1.32 is sometimes percents from float64.
        self.plain &= "head_sink" not in self.feeds or self.peer == "cpu"
        if norms and self.chance(0.3):
            self.attributes[self.pick("q_norm_epsilon", "k_norm_epsilon")] = 0.9

    def new(self, b):
        return [each[b, : self.counts[b]] for each in self.parts]

    def written(self, b):
        return torch.ones(self.counts[b], dtype=torch.bool)

    def sequence(self, cache, b):
        return cache[b]

    def rows(self, output, b):
        return output[b, : self.counts[b]]

    def sees_unrounded(self):
        return self.on_gpu and self.phase == "prompt"


class Paged(Cached):
    operator = runs_as = "PagedAttention"
    peers = ("beside",)
    inputs = (
        "query", "key", "value", "key_cache", "value_cache", "cumulative_sequence_length",
        "past_seqlens", "block_table", "cos_cache", "sin_cache", "slot_mapping", "head_sink",
        "q_norm_weight", "k_norm_weight", "k_scale", "v_scale", "attention_metadata",
    )  # fmt: skip

    def __init__(self, seed, target):
        super().__init__(seed, target)
        self.dtype = self.pick(*HALVES)
        self.latent = self.chance(0.15)
        self.stored = self.pick(None, None, "int8", "fp8", *[] if self.plain else ["int4"])
        self.choose_heads()
        batch, longest = self.pick(1, 2, 4), self.pick(1, 1, 4, 70)
        self.counts = [longest, *(self.choices.randint(0, longest) for _ in range(batch - 1))]
        self.choices.shuffle(self.counts)
        self.pasts = [self.pick(0, 1, 7, 64, 300) for _ in range(batch)]
        self.offsets = np.int32([0, *np.cumsum(self.counts)])
        self.feeds["cumulative_sequence_length"] = self.offsets
        self.feeds["past_seqlens"] = np.int32(self.pasts)
        self.add_tokens(self.offsets[-1])
        self.add_pages(self.pick(16, 64, 256, *[] if self.plain else [1, 5]))
        if self.latent:
            self.v_dim = self.rotary_offset = self.dim - 16
            self.attributes |= {"kv_cache_layout": "LATENT", "v_head_size": self.v_dim}
            self.attributes |= {"rotary_offset": self.v_dim, "scale": 0.11}
        elif self.dim > 32 and self.chance(0.2):
            self.attributes["rotary_offset"] = self.rotary_offset = 16
        self.add_options(norms=not self.latent and self.chance(0.3))
        # For ONNX Runtime, only its kernel for plain caches and long pages may be bidirectional.
        if (
            not self.plain or (self.page == 256 and not self.latent and not self.stored)
        ) and self.chance(0.3):
            self.attributes["is_causal"] = 0
        if self.chance(0.3):
            self.feeds["attention_metadata"] = np.int32([longest, self.capacity])

    def add_pages(self, page):
        width = -(-max(np.add(self.pasts, self.counts)) // page)
        self.page, self.capacity, pool = page, width * page, len(self.pasts) * width + 2
        entries = self.choices.sample(range(pool), pool - 2)
        self.feeds["block_table"] = self.table = np.int32(entries).reshape(-1, width)
        names = self.inputs[3 : 5 - self.latent]
        self.add_caches(names, pool, page, self.kv_heads)
        if self.stored == "int4":
            self.attributes |= {f"{side}_cache_dtype": "int4" for side in "kv"[: len(names)]}
        self.outputs += [f"{name}_out" for name in names]
        if self.plain or self.chance(0.5):
            self.shared = {f"{name}_out": name for name in names}
        self.skipped = np.zeros(self.offsets[-1], bool)
        if self.chance(0.4):
            self.skipped = np.random.default_rng(self.seed).random(self.offsets[-1]) < 0.3
            keys = [past + np.arange(n) for past, n in zip(self.pasts, self.counts, strict=True)]
            slots = [self.table[b, x // page] * page + x % page for b, x in enumerate(keys)]
            self.feeds["slot_mapping"] = np.int32(np.where(self.skipped, -1, np.concatenate(slots)))

    def new(self, b):
        return [self.rows(each, b) for each in self.parts]

    def written(self, b):
        return torch.from_numpy(~self.rows(self.skipped, b))

    def sequence(self, cache, b):
        return cache[self.table[b].tolist()].flatten(0, 1).transpose(0, 1)

    def rows(self, packed, b):
        return packed[self.offsets[b] : self.offsets[b + 1]]

    def sees_unrounded(self):
        return False


@on_routes
@pytest.mark.parametrize("kind", [GroupQuery, Paged])
@pytest.mark.parametrize("group", range(GROUPS))
def test_random_cases(kind, group, target, capfd):
    check_group(kind, group, target, capfd)


def paged_case(target, *needs):
    cases = (Paged(seed, target) for seed in range(9999))
    return next(
        case
        for case in cases
        if len(case.pasts) == 2 and min(case.counts) > 1 and case.stored == "int8"
        and all(name in case.feeds for name in needs) and case.shared
        and ("slot_mapping" in needs or "slot_mapping" not in case.feeds)
        and "local_window_size" not in case.attributes
    )  # fmt: skip


BAD_VALUES = [
    ("past_seqlens", 1, -1, r"past_seqlens\[1\] is -1; it needs"),
    ("past_seqlens", 1, 2**31 - 1, r"past_seqlens\[1\] is 2147483647; it needs"),
    ("block_table", (1, 0), 10**6, r"\[1, 0\] is 1000000; it needs a page of the pool"),
    ("slot_mapping", -1, 10**6, r"slot_mapping\[\d+\] is 1000000; it needs a row of the pool"),
]


@on_routes
@pytest.mark.parametrize(("name", "place", "value", "message"), BAD_VALUES)
def test_a_bad_value_is_an_error_on_the_host_and_nan_on_a_gpu(target, name, place, value, message):
    case = paged_case(target, name)
    model = rapt.ort.rewrite(case.model(case.feeds).SerializeToString())
    spoilt = case.feeds | {name: case.feeds[name].copy()}
    spoilt[name][place] = value
    with Profiled(model, target) as ours:
        if not case.on_gpu:
            with pytest.raises(Exception, match=message):
                case.run(ours.session, target, spoilt)
            return
        good, bad = (case.run(ours.session, target, feeds)[0] for feeds in (case.feeds, spoilt))
    assert_close(case.rows(bad, 0), case.rows(good, 0))
    assert np.isnan(case.rows(bad, 1).astype(np.float32)).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k_scale": np.ones(3, "f")}, r"k_scale has shape \(3,?\); it needs to broadcast to"),
        ({"v_scale": None}, "v_scale is missing; it is needed with a quantised cache"),
        ({"k_norm_weight": None}, "k_norm_weight is missing; it is needed with q_norm_weight"),
        ({"past_seqlens": np.int32([0])}, r"past_seqlens has shape \(1,?\); it needs"),
    ],
)
def test_a_bad_input_is_named(changes, message):
    case = paged_case("cpu", "q_norm_weight")
    feeds = {name: array for name, array in (case.feeds | changes).items() if array is not None}
    session = rapt.ort.session(rapt.ort.rewrite(case.model(feeds).SerializeToString()))
    with pytest.raises(Exception, match=message):
        run(session, feeds)
