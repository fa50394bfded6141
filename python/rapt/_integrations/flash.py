"""The options and operands of FlashAttention 2 and 3, as `rapt.attention` takes them."""

import re
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rapt
from rapt import _native
from rapt._integrations.flash_chunks import chunk_ranges
from rapt._torch.private import is_traced
from rapt._torch.tensors import as_tensor, require_tensor, require_tensors

Options = dict[str, Any]
Names = dict[str, str]
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]

INTEGERS = (int, np.integer, torch.SymInt)
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)

# What every function of FlashAttention calls the arguments that rapt's errors name.
_NAMES = {
    "scale is": "softmax_scale is", "window has": "window_size has", "window's": "window_size's",
    "q_lens": "seqused_q", "kv_lens": "seqused_k", "cu_seqlens_kv": "cu_seqlens_k",
    "q.scale": "q_descale", "k.scale": "k_descale", "v.scale": "v_descale",
}  # fmt: skip


def reword(error: Exception, names: Names) -> None:
    """Makes an error name the caller's arguments, in place of rapt's."""
    names = _NAMES | names
    words = "|".join(map(re.escape, names))
    error.args = (re.sub(rf"(?<![\w.])({words})(?![\w.])", lambda m: names[m[0]], str(error)),)


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    return_lse: bool,
) -> Options:
    """To FlashAttention, any negative side of a window is open, and a negative softcap is off."""
    if not isinstance(window_size, Sized) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r:.80}; it needs (left, right)")
    left, right = window_size
    return {
        "layout": "bshd", "scale": softmax_scale, "causal": causal,
        "window": (-1 if left < 0 else left, -1 if right < 0 else right),
        "softcap": 0.0 if softcap < 0 else softcap, "return_lse": return_lse,
    }  # fmt: skip


def unstack(name: str, stacked: Tensor, parts: int, rank: int) -> tuple[Tensor, ...]:
    require_tensor(name, stacked)
    if stacked.dim() != rank or stacked.shape[-3] != parts:
        tokens = "batch, seqlen" if rank == 5 else "total"
        raise ValueError(
            f"{name} has shape {tuple(stacked.shape)}; it needs ({tokens}, {parts}, heads, dim)"
        )
    return stacked.unbind(-3)


def _descaled(x: Tensor, descale: Tensor | None) -> Any:
    if x.dtype not in FLOAT8:
        return x  # FlashAttention ignores the descale of a wider type, and vLLM always sends one
    if descale is None:
        return rapt.Quantized(x, torch.ones((), dtype=torch.float32, device=x.device), "fp8")
    return rapt.Quantized(x, as_tensor(descale, x, torch.float32), "fp8")


def read_chunk(attention_chunk: int) -> int:
    """To FlashAttention, any that is not positive is off."""
    if not isinstance(attention_chunk, INTEGERS):
        raise TypeError(f"attention_chunk is {attention_chunk!r:.80}; it needs an integer")
    return attention_chunk


def qv_option(qv: Tensor | None, q_descale: Tensor | None) -> Options:
    if qv is None:
        return {}
    require_tensor("qv", qv)
    return {"qv": _descaled(qv, q_descale)}


def operands(q: Tensor, k: Tensor, v: Tensor, descales: Descales | None) -> tuple[Any, Any, Any]:
    if descales is None:
        return q, k, v
    require_tensors(q=q, k=k, v=v)
    q_descale, k_descale, v_descale = descales
    return _descaled(q, q_descale), _descaled(k, k_descale), _descaled(v, v_descale)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    descales: Descales | None = None,
    names: Names | None = None,
    chunk: int = 0,
) -> Any:
    chunk = read_chunk(chunk)
    try:
        inputs = operands(q, k, v, descales)
        if chunk > 0:
            if not is_traced():
                _native.explain(*inputs, options)  # names a bad length before it is used
            options = options | {"key_ranges": chunk_ranges(q, k, options, chunk)}
        return rapt.attention(*inputs, **options)
    except (TypeError, ValueError) as error:
        reword(error, names or {})
        raise
