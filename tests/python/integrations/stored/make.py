"""Writes the files of this folder, which stand for what users have stored with an earlier rapt.

They were made by running this with a CPU build of commit c595cd9 on PYTHONPATH, under PyTorch 2.10
and onnx 1.24. Never make them again with a later rapt: add files for a later release instead.

    python make.py torch    # program.pt2, and quantized.pickle
    python make.py onnx     # model.onnx
"""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import rapt
from rapt.flash_attn2 import flash_attn_with_kvcache

FOLDER = Path(__file__).parent


class Step(torch.nn.Module):
    """Calls each of the operators attention, attention_into, merge, append and step_cache."""

    def forward(self, q, k, v, k_cache, v_cache, lens, sinks):
        rapt.append(k_cache, v_cache, k, v, kv_lens=lens, layout="bshd")
        options = {"layout": "bshd", "softcap": 5.0, "return_lse": True}
        old, old_lse = rapt.attention(q, k_cache, v_cache, kv_lens=lens, sinks=sinks, **options)
        new = torch.empty_like(q)
        _, new_lse = rapt.attention(q, k, v, causal=True, out=new, **options)
        merged = rapt.merge([old, new], [old_lse, new_lse], layout="bshd")
        stepped = flash_attn_with_kvcache(q, k_cache, v_cache, v, k, cache_seqlens=lens + 2)
        return *merged, stepped


def write_program():
    shapes = [(2, 2, 4, 8), (2, 2, 2, 8), (2, 2, 2, 8), (2, 9, 2, 8), (2, 9, 2, 8)]
    inputs = (*map(torch.zeros, shapes), torch.zeros(2, dtype=torch.int32), torch.zeros(4))
    with torch.no_grad():  # without it, PyTorch 2.10 cannot load what it has saved
        program = torch.export.export(Step(), inputs)
    for module in program.graph_module.modules():
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds paths
    program.example_inputs = None
    torch.export.save(program, FOLDER / "program.pt2")


def write_pickle():
    x = np.random.default_rng(0).standard_normal((1, 2, 5, 32), np.float32)
    stored = x, rapt.quantize(x, "fp8", per="head"), rapt.quantize(x, "mxfp8", block_axis=2)
    (FOLDER / "quantized.pickle").write_bytes(pickle.dumps(stored))


def write_model():
    import onnx.parser

    model = onnx.parser.parse_model("""
        <ir_version: 11, opset_import: ["": 24, "com.microsoft": 1]>
        stored (float[2, 3, 64] q, float[2, 3, 32] k, float[2, 3, 32] v, float[2, 2, 4, 16] past_k,
                float[2, 2, 4, 16] past_v, int32[2] seqlens_k, int32 total)
            => (float[2, 3, 64] y, float[2, 3, 64] z, float[2, 2, 7, 16] new_k,
                float[2, 2, 7, 16] new_v) {
            y = Attention <q_num_heads = 4, kv_num_heads = 2, is_causal = 1> (q, k, v)
            z, new_k, new_v = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2> (
                q, k, v, past_k, past_v, seqlens_k, total)
        }
    """)
    (FOLDER / "model.onnx").write_bytes(rapt.ort.rewrite(model.SerializeToString()))


if __name__ == "__main__":
    for write in {"torch": (write_program, write_pickle), "onnx": (write_model,)}[sys.argv[1]]:
        write()
