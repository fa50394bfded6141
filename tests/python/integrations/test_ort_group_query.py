"""GroupQueryAttention through the plugin, against float64 and ONNX Runtime's own float32 kernel."""

import random

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from harness import onnx_reference
from harness.sessions import (
    Profiled,
    assert_close,
    assert_tuned_kernels_ran,
    logged_kernels,
    make_model,
    normal,
    on_routes,
    on_targets,
    run,
    run_in_place,
    without_rapt,
)
from onnx import helper

import rapt.ort

OPERATOR = "GroupQueryAttention"
INPUTS = [
    "query", "key", "value", "past_key", "past_value", "seqlens_k", "total_sequence_length",
    "cos_cache", "sin_cache", "position_ids", "attention_bias", "head_sink",
]  # fmt: skip
OUTPUTS = ["output", "present_key", "present_value"]
SHARED = {"present_key": "past_key", "present_value": "past_value"}
GROUPS, CASES_IN_GROUP = 20, 25


class Case:
    def __init__(self, seed):
        self.choices = choices = random.Random(seed)
        self.dtype = choices.choice([np.float32, np.float16, ml_dtypes.bfloat16])
        self.phase = choices.choice(["prompt", "chunk", "token", "token"])
        # ONNX Runtime takes a later chunk of several tokens for one sequence only.
        self.batch = 1 if self.phase == "chunk" else choices.randint(1, 3)
        self.tokens = 1 if self.phase == "token" else choices.choice([2, 5, 33, 140])
        self.kv_heads = choices.randint(1, 3)
        self.heads = self.kv_heads * choices.choice([1, 2, 4])
        self.dim = choices.choice([16, 32, 64, 80, 128])
        self.attributes = {"num_heads": self.heads, "kv_num_heads": self.kv_heads}
        self.feeds = {}
        self.add_tokens()
        self.add_cache()
        if self.chance(0.5):
            self.add_rotary()
        self.add_scores()

    def chance(self, probability):
        return self.choices.random() < probability

    def normal(self, *shape):
        return normal(self.choices.getrandbits(32), self.dtype, *shape)

    def add_tokens(self):
        heads = {"query": self.heads, "key": self.kv_heads, "value": self.kv_heads}
        if self.chance(0.4):
            heads = {"query": sum(heads.values())}
        for name, count in heads.items():
            self.feeds[name] = self.normal(self.batch, self.tokens, count * self.dim)

    def add_cache(self):
        longest_past = 0 if self.phase == "prompt" else self.choices.choice([1, 7, 64, 300])
        self.total = longest_past + self.tokens
        others = [self.choices.randint(1, self.total) for _ in range(self.batch - 1)]
        self.lengths = [*others, self.total]
        self.choices.shuffle(self.lengths)
        self.feeds["seqlens_k"] = np.array(self.lengths, np.int32) - 1
        self.feeds["total_sequence_length"] = np.array(self.total, np.int32)
        self.shared = self.chance(0.5)
        capacity = self.total + self.choices.choice([0, 9]) if self.shared else longest_past
        for name in ("past_key", "past_value") if capacity else ():
            self.feeds[name] = self.normal(self.batch, self.kv_heads, capacity, self.dim)

    def add_rotary(self):
        self.attributes |= {"do_rotary": 1, "rotary_interleaved": self.choices.randint(0, 1)}
        pairs = self.choices.choice([8, self.dim // 2])
        angles = 3 * self.normal(self.total + 20, pairs).astype(np.float32)
        self.feeds["cos_cache"] = np.cos(angles).astype(self.dtype)
        self.feeds["sin_cache"] = np.sin(angles).astype(self.dtype)
        if self.phase != "prompt" and self.chance(0.3):
            positions = self.choices.choices(range(len(angles)), k=self.batch * self.tokens)
            self.feeds["position_ids"] = np.reshape(positions, (self.batch, self.tokens))

    def add_scores(self):
        optional = {
            "scale": 0.7 * self.dim**-0.5,
            "softcap": self.choices.choice([2.0, 30.0]),
            "local_window_size": self.choices.choice([1, 4, 50]),
            "smooth_softmax": 1,
        }
        self.attributes |= {name: value for name, value in optional.items() if self.chance(0.3)}
        if self.chance(0.3):
            self.feeds["head_sink"] = self.normal(self.heads)
        if self.chance(0.2):
            outer = [self.choices.choice([1, extent]) for extent in (self.batch, self.heads)]
            self.feeds["attention_bias"] = self.normal(*outer, self.tokens, self.total)

    def model(self, feeds, outputs=OUTPUTS, **attributes):
        last = max(index for index, name in enumerate(INPUTS) if name in feeds)
        inputs = [name if name in feeds else "" for name in INPUTS[: last + 1]]
        node = helper.make_node(
            OPERATOR, inputs, outputs, domain="com.microsoft", **self.attributes, **attributes
        )
        return make_model([node], feeds, dict.fromkeys(outputs, feeds["query"]))

    def upcast_feeds(self):
        return {
            name: array.astype(np.float32) if array.dtype == self.dtype else array
            for name, array in self.feeds.items()
        }

    def reference(self):
        tensors = {
            name: torch.from_numpy(array.astype(np.float64) if array.dtype == self.dtype else array)
            for name, array in self.feeds.items()
        }
        tensors["total_sequence_length"] = self.total
        expected, *caches = onnx_reference.group_query_attention(**tensors, **self.attributes)
        return [each.numpy() for each in (expected.out.transpose(1, 2).flatten(2), *caches)]

    def valid_parts(self, outputs):
        """What a padded prompt gives past a sequence's end is not defined."""
        output, *caches = outputs
        rows = [output[entry, :length] for entry, length in enumerate(self.lengths)]
        keys = [
            np.concatenate([cache[entry, :, :n] for entry, n in enumerate(self.lengths)], axis=1)
            for cache in caches
        ]
        return [np.concatenate(rows), *keys]

    def __str__(self):
        shapes = {name: array.shape for name, array in self.feeds.items()}
        kind = f"{np.dtype(self.dtype)} {self.phase} shared={self.shared} lengths={self.lengths}"
        return f"{kind} {self.attributes} {shapes}"


def check(seed, target):
    case = Case(seed)
    upcast = case.upcast_feeds()
    theirs = without_rapt(case.model(upcast))
    by_runtime = run_in_place(theirs, "cpu", upcast, SHARED) if case.shared else run(theirs, upcast)

    model = case.model(case.feeds).SerializeToString()
    if seed % 5 == 0:
        model = rapt.ort.rewrite(model)
    with Profiled(model, target, log_kernels=1, cudnn="forbid") as ours:
        if case.shared:
            got = run_in_place(ours.session, target, case.feeds, SHARED)
        else:
            got = ours.run(case.feeds)
    note = f"|| seed {seed}: {case}"
    assert ours.placed == [(OPERATOR, rapt.ort.PROVIDER)], note
    for oracle, want in (("float64", case.reference()), ("ONNX Runtime", by_runtime)):
        assert [each.shape for each in got] == [each.shape for each in want], note
        for name, *pair in zip(OUTPUTS, case.valid_parts(got), case.valid_parts(want), strict=True):
            assert_close(*pair, note=f"in {name}, against {oracle} {note}")


@on_routes
@pytest.mark.parametrize("group", range(GROUPS))
def test_random_cases(target, group, capfd):
    for seed in range(group * CASES_IN_GROUP, (group + 1) * CASES_IN_GROUP):
        check(seed, target)
    kernels = logged_kernels(capfd)
    assert len(kernels) == CASES_IN_GROUP
    assert_tuned_kernels_ran(kernels, target in ("cuda", "beside"))


@on_targets
def test_a_first_prompt_may_give_its_length_for_its_last_key(target):
    feeds = {
        name: normal(seed, np.float32, *shape)
        for seed, (name, shape) in enumerate(
            zip(INPUTS, [(1, 4, 32)] * 3 + [(1, 2, 16, 16)] * 2, strict=False)
        )
    }
    feeds |= {"seqlens_k": np.int32([4]), "total_sequence_length": np.array(4, np.int32)}
    node = helper.make_node(
        OPERATOR, list(feeds), OUTPUTS, domain="com.microsoft", num_heads=2, kv_num_heads=2
    )
    model = make_model([node], feeds, dict.fromkeys(OUTPUTS, feeds["query"]))
    want = run_in_place(without_rapt(model), "cpu", feeds, SHARED)
    with Profiled(model, target) as ours:
        got = run_in_place(ours.session, target, feeds, SHARED)
    assert ours.placed == [(OPERATOR, rapt.ort.PROVIDER)]
    for pair in zip(got, want, strict=True):
        assert_close(*pair)


@on_targets
def test_a_node_that_gives_its_scores_stays_with_onnx_runtime(target):
    case = next(case for case in map(Case, range(99)) if case.phase == "prompt" and not case.shared)
    feeds = case.upcast_feeds()
    model = case.model(feeds, [*OUTPUTS, "output_qk"], qk_output=1)
    with Profiled(model, target) as profiled:
        got = profiled.run(feeds)
    assert profiled.placed == [(OPERATOR, "CPUExecutionProvider")]
    want = run(without_rapt(model), feeds)
    assert np.array_equal(case.valid_parts(got[:3])[0], case.valid_parts(want[:3])[0])


@pytest.mark.parametrize(
    ("more_inputs", "outputs", "attributes", "moves"),
    [
        ([], OUTPUTS, {"qk_output": 0, "k_quant_type": "NONE", "qk_norm_epsilon": 1e-6}, True),
        ([], [*OUTPUTS, "output_qk"], {}, False),
        ([], OUTPUTS, {"k_quant_type": "PER_TENSOR"}, True),
        ([], OUTPUTS, {"k_quant_type": "PER_TOKEN"}, False),
        ([], OUTPUTS, {"sliding_window_cache": 1}, False),
        ([], OUTPUTS, {"from_a_later_release": 0.5}, False),
        (["k_scale"], OUTPUTS, {}, True),
        (["", "", "q_norm_weight", "k_norm_weight"], OUTPUTS, {}, True),
        (["", "", "", "", "", "from_a_later_release"], OUTPUTS, {}, False),
    ],
)
def test_only_served_nodes_are_rewritten(more_inputs, outputs, attributes, moves):
    node = helper.make_node(
        OPERATOR, INPUTS + more_inputs, outputs, domain="com.microsoft", **attributes
    )
    rewritten = rapt.ort.rewrite(make_model([node], {}, {}).SerializeToString())
    domain = onnx.load_model_from_string(rewritten).graph.node[0].domain
    assert domain == ("ai.rapt" if moves else "com.microsoft")
