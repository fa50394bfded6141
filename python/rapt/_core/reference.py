"""Attention in float64 from its definition, which `rapt selftest` and `rapt bench` hold rapt to."""

import math
from types import ModuleType
from typing import Any

from rapt._core.scaled import Scaled

# The relative error that rapt promises, by the type of q.
BOUNDS = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 5e-3, "8-bit": 4e-2}
MXFP8_BLOCK = 32


def values_of(xp: ModuleType, tensor: Any) -> Any:
    """A tensor's values, found without rapt's kernels. One with FP8 head scales is token-major."""
    if not isinstance(tensor, Scaled):
        return tensor
    values, scale = (xp.asarray(each, dtype=xp.float32) for each in (tensor.data, tensor.scale))
    if tensor.format == "fp8" and not tensor.block:
        return values * scale[..., None]
    if tensor.scale.dtype == xp.uint8:
        scale = xp.exp2(scale - 127)
    axis = tensor.block_axis
    blocks = [index // (tensor.block or MXFP8_BLOCK) for index in range(values.shape[axis])]
    return values * scale.swapaxes(0, axis)[blocks].swapaxes(0, axis)


def exact_attention(
    xp: ModuleType,
    q: Any,
    k: Any,
    v: Any,
    distance: Any,
    *,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    mask: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
) -> tuple[Any, Any]:
    """One sequence's output, (Sq, Hq, Dv), and its LSE, (Sq, Hq).

    Args:
        xp: `numpy` or `torch`, whichever the tensors belong to.
        q, k, v: In float64, as (tokens, heads, head size).
        distance: (Sq, Skv): each query's position less each key's.
    """
    queries, heads, dim = q.shape
    keys, kv_heads, v_dim = v.shape
    grouped = xp.moveaxis(q, 0, 1).reshape(kv_heads, -1, dim)
    scores = (grouped @ xp.moveaxis(k, 0, 2)).reshape(heads, queries, keys) / math.sqrt(dim)
    if softcap:
        scores = softcap * xp.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * abs(distance)
    if mask is not None:
        is_boolean = str(mask.dtype).endswith("bool")
        scores = xp.where(mask, scores, -math.inf) if is_boolean else scores + mask
    left, right = window[0], 0 if causal else window[1]
    if left >= 0:
        scores = xp.where(distance <= left, scores, -math.inf)
    if right >= 0:
        scores = xp.where(-distance <= right, scores, -math.inf)

    row_max = xp.amax(scores, -1)
    if sinks is not None:
        row_max = xp.maximum(row_max, sinks[:, None])
    sees_nothing = row_max == -math.inf
    shift = xp.where(sees_nothing, 0.0, row_max)
    weights = xp.exp(scores - shift[..., None])
    row_sum = xp.where(sees_nothing, 1.0, weights.sum(-1))
    if sinks is not None:
        row_sum = row_sum + xp.exp(sinks[:, None] - shift)
    summed = weights.reshape(kv_heads, -1, keys) @ xp.moveaxis(v, 0, 1)
    out = summed.reshape(heads, queries, v_dim) / row_sum[..., None]
    return xp.moveaxis(out, 0, 1), (row_max + xp.log(row_sum)).T
