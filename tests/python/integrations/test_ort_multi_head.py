"""com.microsoft's MultiHeadAttention and Attention, against float64 and ONNX Runtime's kernels."""

import numpy as np
import pytest
import torch
from harness.contrib_crosses import GROUPS, HALVES, PEER_ALLOWANCE, Cross, check_group, doubles
from harness.onnx_reference import attend, split_heads
from harness.sessions import CPU, Profiled, assert_close, on_routes, run

import rapt.ort


class MultiHead(Cross):
    operator = runs_as = "MultiHeadAttention"
    inputs = (
        "query", "key", "value", "bias", "mask", "attention_bias", "past_key", "past_value",
        "past_sequence_length",
    )  # fmt: skip

    def __init__(self, seed, target):
        super().__init__(seed, target)
        self.dtype = self.pick(*self.types())
        self.batch, self.heads = self.pick(1, 2, 3), self.pick(1, 2, 5)
        self.tokens = self.pick(1, 1, 3, 33, 140)
        self.dim = self.pick(16, 32, 64, 80, *[] if self.plain else [5])
        self.past = self.pick(0, 0, 1, 7, 130)
        self.v_dim = self.dim if self.past else self.pick(self.dim, self.dim, 24)
        # With another head size for v, the CUDA provider of 1.32 is often far from float64.
        self.plain &= self.v_dim == self.dim or self.peer == "cpu"
        self.attributes["num_heads"] = self.heads
        self.q, self.k, self.v = self.add_operands()
        self.total = self.past + self.k.shape[2]
        self.add_past()
        self.bias = torch.zeros(self.batch, self.heads, self.tokens, self.total).double()
        self.add_scores()
        self.valid = torch.ones(self.batch, self.tokens, self.total, dtype=torch.bool)
        if self.chance(0.6):
            self.add_mask(self.pick(*self.mask_forms()))

    def types(self):
        return [np.float32, *HALVES]

    def add_operands(self):
        forms = ["hidden"] * 4 + ["heads"] * (not self.past)
        gpu_takes = self.peer == "beside" and self.dtype == np.float16
        if (gpu_takes or not self.plain) and not self.past and self.dim == self.v_dim:
            forms += ["packed_qkv", "packed_kv"]
        self.form = form = self.pick(*forms)
        keys = self.tokens if self.past or form == "packed_qkv" else self.pick(self.tokens, 70)
        sizes = (self.tokens, self.dim), (keys, self.dim), (keys, self.v_dim)
        q, k, v = parts = [self.normal(self.batch, n, self.heads, dim) for n, dim in sizes]
        hidden = [each.reshape(self.batch, each.shape[1], -1) for each in parts]
        given = {
            "hidden": lambda: hidden,
            "heads": lambda: [hidden[0], k.swapaxes(1, 2), v.swapaxes(1, 2)],
            "packed_qkv": lambda: [np.stack([q, k, v], 3)],
            "packed_kv": lambda: [hidden[0], np.stack([k, v], 3)],
        }
        self.feeds |= dict(zip(self.inputs, given[form](), strict=False))
        operands = [doubles(each) for each in hidden]
        if form != "packed_kv" and self.chance(0.5):
            biased = self.with_bias(operands)
            operands = [biased[0], *operands[1:]] if form == "heads" else biased
        return [split_heads(each, self.heads) for each in operands]

    def with_bias(self, operands):
        widths = [each.shape[2] for each in operands]
        self.feeds["bias"] = self.normal(sum(widths)) / self.dtype(2)
        biases = doubles(self.feeds["bias"]).split(widths)
        q, k, v = (x + bias for x, bias in zip(operands, biases, strict=True))
        return self.rounded(q), k, self.rounded(v)  # k is rounded only if it is kept

    def add_past(self):
        presents = self.past or (
            self.form == "hidden" and self.dim == self.v_dim and self.chance(0.3)
        )
        self.k = self.rounded(self.k) if presents else self.k
        self.presents = [self.k, self.v]
        if not self.past:
            if presents:
                self.feed_past(None)
            return
        spare = self.pick(None, None, 0, 9) if self.may_share() else None
        room = self.past if spare is None else self.total + spare
        past = self.normal(2, self.batch, self.heads, room, self.dim)
        self.presents = [
            torch.cat([old[:, :, : self.past], new, old[:, :, self.total :]], 2)
            for old, new in zip(doubles(past), self.presents, strict=True)
        ]
        self.k, self.v = (each[:, :, : self.total] for each in self.presents)
        self.feed_past(past)
        if spare is not None:
            self.feeds["past_sequence_length"] = np.int32([self.past])
            self.share_past()

    def may_share(self):
        return not self.plain

    def feed_past(self, past):
        self.outputs += ["present_key", "present_value"]
        if past is not None:
            self.feeds["past_key"], self.feeds["past_value"] = past

    def share_past(self):
        if self.chance(0.7):
            self.shared = {"present_key": "past_key", "present_value": "past_value"}

    def add_scores(self):
        # ONNX Runtime's kernels disagree on where queries stand among other keys than their own.
        own_keys = self.total == self.past + self.tokens and self.form in ("hidden", "packed_qkv")
        if (own_keys or not self.plain) and self.chance(0.4):
            self.attributes["unidirectional"] = 1
        if self.chance(0.3):
            self.attributes["scale"] = 0.7 * self.dim**-0.5
        if self.chance(0.3):
            outer = [self.pick(1, extent) for extent in (self.batch, self.heads)]
            self.feeds["attention_bias"] = self.normal(*outer, self.tokens, self.total)
            self.bias += doubles(self.feeds["attention_bias"])

    def mask_forms(self):
        others = [] if self.plain else ["ends_and_starts", "square", "none"]
        return [
            "ends",
            "keys",
            "pairs",
            *others,
            *["sums"] * (self.peer == "cpu" or not self.plain),
        ]

    def add_mask(self, form):
        generator = np.random.default_rng(self.seed)
        batch, tokens, total = self.valid.shape
        ends = generator.integers(1, total + 1, batch)
        starts = generator.integers(0, np.minimum(ends, max(total - tokens, 0) + 1))
        flags = generator.random((batch, 1, total + 3, total + 3)) < 0.7
        flags[..., 0] = True
        keys = np.arange(total)
        if form == "square" and tokens > total:
            form = "none"
        sums = [np.arange(batch + 1) * count for count in (tokens, total)]
        pairs = flags[:, 0, np.arange(tokens) % total, :total]
        mask, valid = {
            "none": (np.ones((batch, 1)), True),
            "ends": (ends, keys < ends[:, None, None]),
            "sums": (np.concatenate([ends, *sums]), keys < ends[:, None, None]),
            "ends_and_starts": (
                np.concatenate([ends, starts]),
                (keys < ends[:, None, None]) & (keys >= starts[:, None, None]),
            ),
            "keys": (flags[:, 0, 0, :total], flags[:, 0, :1, :total]),
            "pairs": (pairs, pairs),
            "square": (flags, flags[:, 0, max(total - tokens, 0) : total, :total]),
        }[form]
        self.feeds["mask"] = mask.astype(np.int32)
        self.valid &= torch.as_tensor(valid)
        filters = [-10000.0, -3.4e38, *[-2.0] * (self.peer == "cpu" or not self.plain)]
        if self.chance(0.5):
            self.attributes["mask_filter_value"] = self.pick(*filters)
        self.bias += ~self.valid[:, None] * self.attributes.get("mask_filter_value", -10000.0)

    def presents_of(self, outputs):
        return outputs[1:]

    def check(self, outputs, allowance):
        expected = attend(
            self.q, self.k, self.v, lens=[self.total] * self.batch,
            offsets=[self.total - self.tokens] * self.batch, left=None,
            right=0 if self.attributes.get("unidirectional") else None,
            scale=self.attributes.get("scale"), softcap=0, bias=self.bias,
        )  # fmt: skip
        assert_close(outputs[0], expected.out.transpose(1, 2).flatten(2).numpy(), "", allowance)
        for got, want in zip(self.presents_of(outputs), self.presents, strict=False):
            assert_close(got, want.numpy(), "in a present", allowance)

    def compare(self, ours, theirs):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair, allowance=PEER_ALLOWANCE if self.peer == "beside" else 2)


class Projecting(MultiHead):
    operator, runs_as = "Attention", "ProjectedAttention"
    inputs = ("input", "weights", "bias", "mask", "past", "attention_bias", "past_sequence_length")

    def types(self):
        return [np.float32, np.float16]  # the CPU provider has no MatMul in bfloat16

    def add_operands(self):
        self.form = "hidden"
        widths = [self.heads * dim for dim in (self.dim, self.dim, self.v_dim)]
        if self.dim != self.v_dim or self.chance(0.3):
            self.attributes["qkv_hidden_sizes"] = widths
        # With few bits in each factor, every kernel gets the same products.
        coarse = [
            np.round(4 * self.normal(*x)) / 4
            for x in ((self.batch, self.tokens, 16), (16, sum(widths)))
        ]
        source, weights = coarse[0].astype(self.dtype), (coarse[1] / 4).astype(self.dtype)
        self.feeds |= {"input": source, "weights": weights}
        operands = self.rounded(doubles(source) @ doubles(weights)).split(widths, 2)
        if self.plain or self.chance(0.5):
            operands = self.with_bias(operands)
        return [split_heads(each, self.heads) for each in operands]

    def feed_past(self, past):
        self.outputs.append("present")
        if past is not None:
            self.feeds["past"] = past

    def share_past(self):
        self.attributes["past_present_share_buffer"] = 1
        if self.chance(0.7):
            self.shared = {"present": "past"}

    def mask_forms(self):
        return [*super().mask_forms(), "ends_and_starts", "none"]

    def presents_of(self, outputs):
        return outputs[1] if len(outputs) > 1 else []


@on_routes
@pytest.mark.parametrize("kind", [MultiHead, Projecting])
@pytest.mark.parametrize("group", range(GROUPS))
def test_random_cases(kind, group, target, capfd):
    check_group(kind, group, target, capfd)


def plain_case(kind, **changes):
    case = next(
        case
        for case in (kind(seed, "cpu") for seed in range(1, 999))
        if case.plain and case.dtype == np.float32 and case.form == "hidden" and not case.past
        and case.batch == 2 and case.tokens == 3 and case.outputs == ["output"]
    )  # fmt: skip
    case.feeds |= changes
    return case


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (MultiHead, {"mask": np.int32([1, 999])}, r"key_padding_mask\[1\] is 999; it needs"),
        (MultiHead, {"mask": np.int32([1, 1, 0, -1])}, r"key_padding_mask\[3\] is -1; it needs"),
        (MultiHead, {"mask": np.int32([1, 1, 1])}, r"key_padding_mask has shape \(3,?\); it needs"),
        (MultiHead, {"bias": np.float32([1, 2])}, r"bias has shape \(2,?\); it needs"),
        (MultiHead, {"past_sequence_length": np.int32([1])}, "past_key is missing"),
        (Projecting, {"past": np.ones((3, 1, 1, 1, 1), "f")}, r"past has shape \(3, 1, 1, 1, 1\)"),
    ],
)
def test_a_bad_input_is_named(kind, changes, message):
    case = plain_case(kind, **changes)
    session = rapt.ort.session(rapt.ort.rewrite(case.model(case.feeds).SerializeToString()))
    with pytest.raises(Exception, match=message):
        run(session, case.feeds)


def test_a_node_that_gives_its_scores_stays_with_onnx_runtime():
    case = plain_case(MultiHead)
    case.outputs = ["output", "present_key", "present_value", "qk"]
    with pytest.warns(UserWarning, match="it has output 3"):
        profiled = Profiled(case.model(case.feeds), "cpu")
    with profiled:
        case.check(profiled.run(case.feeds)[:1], 1)
    assert profiled.placed == [("MultiHeadAttention", CPU)]


def test_a_node_that_rotates_is_left_whole():
    case = plain_case(Projecting)
    case.attributes["do_rotary"] = 1
    model = case.model(case.feeds).SerializeToString()
    assert [each.reason for each in rapt.ort.explain(model)] == ["it sets do_rotary=1"]
    assert b"MatMul" not in rapt.ort.rewrite(model)
