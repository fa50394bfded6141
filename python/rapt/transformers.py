"""Importing this makes `attn_implementation="rapt"` work in Hugging Face Transformers."""

import math
from typing import Any

import torch

import rapt
from rapt._integrations.transformers_masks import LazyMask, Options, make_mask
from rapt._integrations.transformers_private import defaults_to_eager, register, unserved_argument
from rapt._torch.inference_only import refuse_dropout
from rapt._torch.tensors import autocast, require_tensor

Window = int | tuple[int, int]


@torch.compiler.assume_constant_result
def _follows_eager(module: torch.nn.Module) -> bool:
    """Such a layer was never run with "sdpa", so what only that reads may be unset or wrong."""
    return defaults_to_eager(getattr(module, "config", module))


def _is_causal(module: torch.nn.Module, given: bool | None) -> bool:
    """Where there is no mask. "sdpa" then asks the layer, and "eager" is never causal."""
    if given is not None:
        return bool(given)
    stated = getattr(module, "is_causal", None)
    if stated is False or not _follows_eager(module):
        return stated is None or bool(stated)
    # Transformers' own layers may claim it wrongly, as BridgeTower's do; others may count on it.
    return bool(stated) and not type(module).__module__.startswith("transformers.")


def _broadcast(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """Widens a batch or a count of heads that is 1, as "sdpa" does. Any other misfit stays."""
    if q.shape[0] == k.shape[0] and k.shape[:2] == v.shape[:2] and q.shape[1] >= k.shape[1]:
        return [q, k, v]
    batch = next((each.shape[0] for each in (q, k, v) if each.shape[0] != 1), 1)
    heads = max(k.shape[1], v.shape[1])
    return [
        each.expand(
            batch if each.shape[0] == 1 else -1, heads if each.shape[1] == 1 else -1, -1, -1
        )
        for each in (q, k, v)
    ]


def _over_keys(mask: torch.Tensor, keys: int) -> torch.Tensor:
    """A mask may be made for a cache's capacity, and so be longer than the keys."""
    return mask[..., :keys] if mask.dim() and mask.shape[-1] > keys else mask


def _mask_options(mask: torch.Tensor, shape: tuple[int, ...], causal: bool) -> Options:
    require_tensor("attention_mask", mask)
    if isinstance(mask, LazyMask):
        if mask.dense is None and mask.shape == shape:
            # PaliGemma asks for a causal mask, and counts on "sdpa" to drop it.
            return {} if not causal and mask.is_left_to_layers() else dict(mask.options)
        mask = mask.materialize()
    return {"mask": _over_keys(mask, shape[3])}


def _layer_options(queries: int, causal: bool, window: Window | None) -> Options:
    """The window is FlashAttention's: a pair of reaches, or a size that counts the query's key."""
    if window is None and not causal:
        return {}
    if not isinstance(window, tuple):
        window = (-1, -1) if window is None else (window - 1, window - 1)
    return {"causal": causal, "q_offset": 0 if causal and queries > 1 else None, "window": window}


def _add_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias


def _attend_with_sinks(
    operands: list[torch.Tensor], sinks: torch.Tensor | None, options: Options
) -> torch.Tensor:
    if sinks is None:
        return rapt.attention(*operands, **options)
    if sinks.dim() < 4:
        return rapt.attention(*operands, sinks=sinks.flatten(), **options)
    # (B, H, S, 1): each query has its own sink, which takes its share of the row's weight.
    out, lse = rapt.attention(*operands, return_lse=True, **options)
    kept = torch.sigmoid(lse[..., None] - sinks).transpose(1, 2)
    return (out * kept).to(out.dtype).contiguous()


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: Window | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    **rest: Any,
) -> tuple[torch.Tensor, None]:
    if dropout and (module.training or not _follows_eager(module)):
        refuse_dropout("dropout", dropout)
    if name := unserved_argument(rest):
        raise NotImplementedError(f'attn_implementation="rapt" does not support {name}')
    if s_aux is not None and sinks is not None and s_aux is not sinks:
        raise ValueError("s_aux and sinks are two names for one argument; it needs only one")
    sinks = s_aux if sinks is None else sinks

    q, k, v = _broadcast(*autocast(query, key, value))

    causal = _is_causal(module, is_causal)
    if attention_mask is not None:
        options = _mask_options(attention_mask, (q.shape[0], 1, q.shape[2], k.shape[2]), causal)
    else:
        options = _layer_options(q.shape[2], causal, sliding_window)
    if position_bias is not None:
        options["mask"] = _add_bias(options.get("mask"), _over_keys(position_bias, k.shape[2]))
    options |= {"layout": "bshd", "scale": scaling, "softcap": softcap or 0.0}

    return _attend_with_sinks([each.transpose(1, 2) for each in (q, k, v)], sinks, options), None


_attend_untraced = torch.compiler.disable(_attend)


def _attention_forward(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    *settings: Any,
    **named: Any,
) -> tuple[torch.Tensor, None]:
    """`torch.compile` cannot see into a lazy mask, so only calls without one stay in its graph."""
    attend = _attend_untraced if isinstance(attention_mask, LazyMask) else _attend
    return attend(module, query, key, value, attention_mask, *settings, **named)


register("rapt", _attention_forward, make_mask)
