"""ONNX's Attention operator, opsets 23 to 25."""

import inspect
from typing import Any

from rapt import _native
from rapt._api.attention import Explanation, explanation_of
from rapt._api.calls import call
from rapt._core.signature import Tensor


def onnx_attention(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    num_outputs: int = 1,
    is_causal: int = 0,
    q_num_heads: int | None = None,
    kv_num_heads: int | None = None,
    qk_matmul_output_mode: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    left_window_size: int = -1,
    right_window_size: int = -1,
    kernel: str | None = None,
) -> tuple[Tensor, ...]:
    """Runs the operator, whose inputs and attributes these are.

    Args:
        Q, K, V: (B, H, S, D), or (B, S, H * D) with `q_num_heads` and `kv_num_heads`.
        attn_mask: Boolean, where True attends; or a float or integer bias. Keys past its last
            extent are hidden, also when that extent is 1.
        past_key, past_value: (B, Hkv, past, D). Queries then stand after the past.
        nonpad_kv_seqlen: (B,): the valid keys of a cache. Queries then stand at their end. With
            neither this nor a past, the first query stands at the first key.
        num_outputs: How many of (Y, present_key, present_value, qk_matmul_output) to return.
        kernel: One of `rapt.kernels()` to force. It is no attribute of the operator.
    """
    return call("onnx_attention", (
        Q, K, V, attn_mask, past_key, past_value, nonpad_kv_seqlen, num_outputs,
        is_causal, q_num_heads, kv_num_heads, qk_matmul_output_mode, scale, softcap,
        softmax_precision, left_window_size, right_window_size, kernel,
    ))  # fmt: skip


_SIGNATURE = inspect.signature(onnx_attention)


def explain_onnx_attention(*inputs: Tensor | None, **options: Any) -> Explanation:
    """Says what `onnx_attention` would do with the same arguments, and runs nothing."""
    bound = _SIGNATURE.bind(*inputs, **options)
    bound.apply_defaults()
    return explanation_of(*_native.explain_onnx_attention(tuple(bound.arguments.values())))
