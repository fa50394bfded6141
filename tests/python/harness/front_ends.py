"""A call of `rapt.attention`, said in the words of each other front end.

Each function names the options that its front end can express, and gives (out, lse or None).
"""

import warnings
from functools import partial

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import helper
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface, masking_utils

import rapt
import rapt.torch
import rapt.transformers
from harness import c_abi, sessions
from harness.memory import bits
from rapt import flash_attn2, flash_attn3

OPEN = (-1, -1)


def needs(condition, what):
    if not condition:
        pytest.skip(f"this front end cannot express {what}")


def c_attention(q, k, v, **options):
    return c_abi.attend(q, k, v, **options)[1]


def sdpa(q, k, v, *, scale=None, causal=False, q_offset=None, mask=None):
    lower_right = causal and q_offset is None and q.shape[2] != k.shape[2]
    needs(q_offset in (None, 0) and not (lower_right and mask is not None), "this offset")
    if lower_right:
        with warnings.catch_warnings(action="ignore"):  # that PyTorch gives NaN in keyless rows
            mask, causal = causal_lower_right(q.shape[2], k.shape[2]), False
    options = {"is_causal": causal, "scale": scale, "enable_gqa": True}
    return rapt.torch.scaled_dot_product_attention(q, k, v, mask, **options), None


def prefix_sums(sums, lens):
    return torch.nn.functional.pad(lens.cumsum(0), (1, 0)).int() if sums is None else sums


def flash(
    module, q, k, v, *, layout="bhsd", scale=None, causal=False, window=OPEN, softcap=0.0,
    q_lens=None, kv_lens=None, cu_seqlens_q=None, cu_seqlens_kv=None, page_table=None,
    num_splits=None,
):  # fmt: skip
    second = module is flash_attn2
    options = {"softmax_scale": scale, "causal": causal, "window_size": window, "softcap": softcap}
    options |= {"num_splits": num_splits} if num_splits else {}
    for name, operand in zip("qkv", operands := [q, k, v], strict=True):
        if isinstance(operand, rapt.Quantized):
            needs(not second and operand.format == "fp8", "this format")
            options[f"{name}_descale"] = operand.scale
    q, k, v = (each.data if isinstance(each, rapt.Quantized) else each for each in operands)
    if layout == "bhsd":
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))

    if layout == "thd":
        needs(page_table is None and not (second and num_splits), "this with packing")
        sums = prefix_sums(cu_seqlens_q, q_lens), prefix_sums(cu_seqlens_kv, kv_lens)
        function, arguments = module.flash_attn_varlen_func, (*sums, len(q), len(k))
        options["return_attn_probs"] = True
    elif kv_lens is not None or num_splits:
        needs(q_lens is None, "q_lens")
        function, arguments = module.flash_attn_with_kvcache, ()
        options |= {"cache_seqlens": kv_lens, "return_softmax_lse": True}
        options["block_table" if second else "page_table"] = page_table
    else:
        needs(q_lens is None, "q_lens")
        function, arguments = module.flash_attn_func, ()
        options["return_attn_probs"] = True
    out, lse, *_ = function(q, k, v, *arguments, **options)
    if second:  # its empty rows have +inf
        lse = torch.where(lse.isinf(), -lse, lse)
    return out.transpose(1, 2) if layout == "bhsd" else out, lse


def onnx_operator(
    run, q, k, v, *, scale=None, causal=False, q_offset=None, window=OPEN, softcap=0.0, mask=None,
    kv_lens=None,
):  # fmt: skip
    needs(q_offset is None or (q_offset == 0 and kv_lens is None), "this offset")
    needs(softcap <= torch.finfo(torch.float32).max, "a softcap past float32")
    if kv_lens is None and q_offset is None and (causal or window != OPEN):
        kv_lens = torch.full(q.shape[:1], k.shape[2], device=q.device)
    lens = None if kv_lens is None else kv_lens.long()
    attributes = {"is_causal": int(causal), "softcap": softcap, "scale": scale}
    attributes |= {"left_window_size": window[0], "right_window_size": window[1]}
    return run(q, k, v, mask, None, None, lens, **attributes)[0], None


def to_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return bits(tensor).cpu().numpy().view(np.dtype(getattr(ml_dtypes, name, name)))


def run_in_a_session(*inputs, **attributes):
    names = ["" if each is None else f"input{index}" for index, each in enumerate(inputs)]
    feeds = {name: to_numpy(each) for name, each in zip(names, inputs, strict=True) if name}
    node = helper.make_node("Attention", names, ["y"], **attributes)
    model = sessions.make_model([node], feeds, {"y": feeds["input0"]}, opset=25)
    (y,) = sessions.run_on_rapt(model, feeds, inputs[0].device.type)
    return [torch.from_numpy(y).to(inputs[0].device)]


def transformers_attention(
    q, k, v, *, scale=None, causal=False, q_offset=None, window=OPEN, softcap=None, mask=None,
    sinks=None, kv_lens=None,
):  # fmt: skip
    """Masks are asked for as a model asks, and a float one is given as a position bias."""
    needs(window == OPEN or (causal and window[1] == -1), "this window")
    (batch, _, queries, _), keys = q.shape, k.shape[2]
    pattern = masking_utils.bidirectional_mask_function
    if causal:
        pattern = masking_utils.causal_mask_function
    if window != OPEN:
        pattern = masking_utils.sliding_window_causal_mask_function(window[0] + 1)
    if q_offset is None:
        needs(not causal or kv_lens is None or batch == 1, "an offset for each sequence")
        q_offset = (keys if kv_lens is None else int(kv_lens[0])) - queries
    valid = None if kv_lens is None else torch.arange(keys, device=q.device) < kv_lens[:, None]
    given = masking_utils.AttentionMaskInterface()["rapt"](
        batch, queries, keys, q_offset, 0, pattern, valid, q.dtype, q.device
    )
    bias = None
    if mask is not None and mask.dtype == torch.bool:
        needs(not causal and kv_lens is None, "two masks")
        given = mask.expand(batch, 1, queries, keys)
    else:
        bias = mask
    out, _ = AttentionInterface()["rapt"](
        torch.nn.Module(), q, k, v, given, scaling=scale, softcap=softcap, s_aux=sinks,
        position_bias=bias,
    )  # fmt: skip
    return out.transpose(1, 2), None


FRONT_ENDS = {
    "c_abi": c_attention,
    "torch": sdpa,
    "flash_attn2": partial(flash, flash_attn2),
    "flash_attn3": partial(flash, flash_attn3),
    "onnx_attention": partial(onnx_operator, rapt.onnx_attention),
    "ort": partial(onnx_operator, run_in_a_session),
    "transformers": transformers_attention,
}
TAKE_8_BITS = ("c_abi", "flash_attn3")
