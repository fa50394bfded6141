"""rapt.record and RAPT_LOG."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness.doc_fragments import attention_model
from harness.processes import python_path

import rapt


def test_an_entry_has_the_kernel_the_sizes_and_the_features(device):
    q = torch.randn(5, 4, 32, device=device).half()
    k, v = (torch.randn(6, 8, 2, dim, device=device).half() for dim in (32, 16))
    options = {"layout": "thd", "cu_seqlens_q": [0, 2, 5], "kv_lens": [9, 3], "softcap": 5.0}
    options["page_table"] = [[0, 1, 2], [3, 4, 5]]
    with rapt.record() as calls:
        kernel = rapt.explain(q, k, v, **options).kernel
        assert calls == []
        rapt.attention(q, k, v, **options)
        with pytest.raises(ValueError):
            rapt.attention(q, k, v)
    rapt.attention(q, k, v, **options)
    (call,) = calls
    assert call == rapt.Call(kernel, 2, 4, 2, 5, 24, 32, 16, call.features)
    assert {"float16", "softcap", "page_table"} <= set(call.features)
    assert "mask" not in call.features


def routed(x):
    with rapt.torch.route():
        torch.nn.functional.scaled_dot_product_attention(x, x, x)


FRONT_ENDS = {
    "route": routed,
    "flash": lambda x: rapt.flash_attn2.flash_attn_func(*[x.transpose(1, 2)] * 3),
    "onnx": lambda x: rapt.onnx_attention(x, x, x),
    "session": lambda x: rapt.ort.session(attention_model("x", "y")).run(None, {"x": x.numpy()}),
    "compiled": lambda x: torch.compile(rapt.attention, backend="aot_eager")(x, x, x),
    "thread": lambda x: ThreadPoolExecutor(1).submit(rapt.attention, x, x, x).result(),
}


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_each_front_end_is_seen(name):
    with rapt.record() as calls:
        FRONT_ENDS[name](torch.randn(1, 2, 3, 16))
    assert [(each.q_heads, each.queries, each.head_size) for each in calls] == [(2, 3, 16)]


def test_records_nest_and_end_at_an_error():
    x = torch.randn(1, 1, 2, 8)
    with rapt.record() as outer:
        with pytest.raises(KeyError), rapt.record() as inner:
            rapt.attention(x, x, x)
            raise KeyError
        rapt.attention(x, x, x)
    assert (len(inner), len(outer)) == (1, 2)


def test_the_log_prints_each_shape_and_kernel_once():
    program = """if True:
        import numpy as np, rapt
        for length, kernel in [(3, "decode"), (4, "decode"), (3, "decode"), (3, "prefill")]:
            x = np.ones((1, 2, length, 8), np.float32)
            rapt.attention(x, x, x, kernel="cpu_portable_" + kernel)
    """
    environment = os.environ | {"PYTHONPATH": python_path(), "RAPT_LOG": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    line = "rapt: cpu_portable_{0} for batch 1, heads 2/2, queries {1}, keys {1}, head size 8/8 "
    printed = [("decode", 3), ("decode", 4), ("prefill", 3)]
    assert done.stderr.splitlines() == [line.format(*each) + "(float32)" for each in printed]
