"""Runs random cases of com.microsoft's operators on rapt, and on ONNX Runtime's own kernels."""

import random

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import helper

import rapt.ort
from harness.sessions import (
    Profiled,
    assert_tuned_kernels_ran,
    logged_kernels,
    make_model,
    normal,
    run,
    run_in_place,
    without_rapt,
)

GROUPS, CASES_IN_GROUP = 16, 32
HALVES = [np.float16, ml_dtypes.bfloat16]
# Some of ONNX Runtime's GPU kernels keep scores and weights in the inputs' type.
PEER_ALLOWANCE = 4


def doubles(array):
    return torch.from_numpy(array.astype(np.float64))


class Cross:
    """One node with its feeds. `plain` keeps it to what ONNX Runtime's kernel on the target takes.

    A subclass has `operator`, `inputs` in their order, and `check(outputs, allowance)`.
    """

    peers = ("cpu", "beside")  # the targets where ONNX Runtime has a kernel
    stored = None  # the format of a quantised cache

    def __init__(self, seed, target):
        self.seed, self.choices = seed, random.Random(seed)
        self.on_gpu = target in ("cuda", "beside")
        self.peer = "beside" if target == "beside" else "cpu"
        self.plain = seed % 5 != 0
        self.feeds, self.attributes, self.outputs, self.shared = {}, {}, ["output"], {}

    def pick(self, *options):
        return self.choices.choice(options)

    def chance(self, probability):
        return self.choices.random() < probability

    def normal(self, *shape):
        return normal(self.choices.getrandbits(32), self.dtype, *shape)

    def rounded(self, tensor):
        return doubles(tensor.numpy().astype(self.dtype))

    def model(self, feeds):
        last = max(index for index, name in enumerate(self.inputs) if name in feeds)
        inputs = [name if name in feeds else "" for name in self.inputs[: last + 1]]
        node = helper.make_node(
            self.operator, inputs, self.outputs, domain="com.microsoft", **self.attributes
        )
        first = feeds[self.inputs[0]]
        cache = feeds.get("past_key", feeds.get("key_cache", first))
        types = {name: first if name == "output" else cache for name in self.outputs}
        return make_model([node], feeds, types)

    def run(self, session, target, feeds):
        if self.shared:
            return run_in_place(session, target, feeds, self.shared)
        return run(session, feeds)

    def by_peer(self):
        """Its CPU kernels take float32 alone."""
        widened = self.dtype if self.peer == "cpu" else None
        feeds = {
            name: array.astype(np.float32) if widened and array.dtype == widened else array
            for name, array in self.feeds.items()
        }
        outputs = self.run(without_rapt(self.model(feeds), self.peer), self.peer, feeds)
        return [x.astype(self.dtype) if x.dtype == np.float32 else x for x in outputs]

    def __str__(self):
        shapes = {name: array.shape for name, array in self.feeds.items()}
        kind = f"{np.dtype(self.dtype)} shared={bool(self.shared)}"
        return f"seed {self.seed}: {kind} {self.attributes} {shapes}"


def _by_rapt(case, target):
    model = case.model(case.feeds).SerializeToString()
    # An older ONNX Runtime has no schema for some of the inputs, and a session would leave a
    # quantised cache to the CUDA provider.
    if case.seed % 7 == 0 or target == "cuda" or (target == "beside" and case.stored):
        model = rapt.ort.rewrite(model)
    with Profiled(model, target, log_kernels=1, cudnn="forbid") as ours:
        got = case.run(ours.session, target, case.feeds)
    assert [x for x in ours.on_rapt() if "Memcpy" not in x] == [case.runs_as], ours.placed
    case.check(got, 1)
    return got


def check_group(kind, group, target, capfd):
    """Goes on until ONNX Runtime has run enough cases too, where it has a kernel."""
    if target == "mock" and group > 0:
        pytest.skip("the mock runs the CPU's kernels")
    has_peer = target in kind.peers
    failures, refusals, cases, counted = [], [], 0, 0
    while counted < CASES_IN_GROUP and cases < 3 * CASES_IN_GROUP:
        case, who = kind(1000 * group + cases, target), "rapt"
        cases += 1
        try:
            ours = _by_rapt(case, target)
            if has_peer and not case.plain:
                continue
            if has_peer:
                who = "ONNX Runtime"
                try:
                    theirs = case.by_peer()
                except Exception as error:  # ONNX Runtime's errors share no narrower base
                    refusals.append(f"refused: {str(error)[-150:]} || {case}")
                    continue
                case.compare(ours, theirs)
        except AssertionError as error:
            failures.append(f"{who}: {error} || {case}")
        counted += 1
    assert not failures and counted == CASES_IN_GROUP, "\n".join(failures + refusals)
    kernels = logged_kernels(capfd)
    assert len(kernels) == cases
    assert_tuned_kernels_ran(kernels, case.on_gpu)
