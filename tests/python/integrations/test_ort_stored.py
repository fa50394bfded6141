"""A model that an earlier release rewrote still opens, and is right. See stored/make.py."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from harness.sessions import (
    assert_close,
    attention64,
    logged_kernels,
    normal,
    session_options,
)

import rapt

MODEL = Path(__file__).with_name("stored") / "model.onnx"


def as_provider():
    return rapt.ort.session(MODEL, options=session_options(), provider_options={"log_kernels": 1})


def as_custom_operators():
    options = session_options()
    options.register_custom_ops_library(rapt.ort.library_path())
    options.add_session_config_entry("ep.raptexecutionprovider.log_kernels", "1")
    return onnxruntime.InferenceSession(MODEL, options, ["CPUExecutionProvider"])


def by_head(x):
    return x.reshape(2, 3, -1, 16).swapaxes(1, 2)


@pytest.mark.parametrize("open_session", [as_provider, as_custom_operators])
def test_a_rewritten_model(open_session, capfd):
    model = onnx.load(MODEL)
    nodes = [(node.domain, node.op_type) for node in model.graph.node]
    assert nodes == [("ai.rapt", "Attention"), ("ai.rapt", "GroupQueryAttention")]
    assert ("ai.rapt", 1) in [(each.domain, each.version) for each in model.opset_import]

    shapes = {"q": (2, 3, 64), "k": (2, 3, 32), "v": (2, 3, 32)}
    shapes |= dict.fromkeys(("past_k", "past_v"), (2, 2, 4, 16))
    feeds = {name: normal(seed, np.float32, *shapes[name]) for seed, name in enumerate(shapes)}
    lengths = {"seqlens_k": np.int32([6, 6]), "total": np.array(7, np.int32)}
    y, z, new_k, new_v = open_session().run(None, feeds | lengths)

    q, k, v = (by_head(feeds[name]) for name in "qkv")
    assert np.array_equal(new_k, np.concatenate([feeds["past_k"], k], 2))
    assert np.array_equal(new_v, np.concatenate([feeds["past_v"], v], 2))
    assert_close(by_head(y), attention64(q, k, v, causal=True))
    assert_close(by_head(z), attention64(q, new_k, new_v, causal=True))
    kernels = logged_kernels(capfd)
    assert len(kernels) == 2 and all(name.startswith("cpu_") for name in kernels)
