"""Importing this makes `attn_implementation="rapt"` work in Hugging Face Transformers."""

import math
from typing import Any

import torch
from transformers import AttentionInterface, masking_utils

import rapt
from rapt._inference_only import forward_only, refuse_dropout
from rapt._transformers_masks import LazyMask, Options, make_mask

# Models forward these to every layer, and they do not change what attention computes.
_IRRELEVANT_ARGUMENTS = frozenset({
    "cache_position", "deterministic", "logits_to_keep", "max_length_k", "max_length_q",
    "num_items_in_batch", "output_hidden_states", "output_router_logits", "position_ids",
    "return_dict", "use_cache",
})  # fmt: skip


def _visibility(
    mask: torch.Tensor | None, shape: tuple[int, ...], causal: bool, sliding_window: int | None
) -> Options:
    """A mask says everything; the module's own settings count only without one."""
    if isinstance(mask, LazyMask):
        intact = mask.dense is None and mask.shape == shape
        return dict(mask.options) if intact else {"mask": mask.materialize()}
    if mask is not None:
        if mask.dim() != 4:
            raise ValueError(f"attention_mask has shape {tuple(mask.shape)}; it needs four axes")
        return {"mask": mask}
    if sliding_window is not None and not causal:
        raise NotImplementedError("rapt needs a mask for a sliding window that is not causal")
    if not causal:
        return {}
    left = -1 if sliding_window is None else sliding_window - 1
    return {"causal": True, "q_offset": 0 if shape[2] > 1 else None, "window": (left, -1)}


def _add_bias(mask: torch.Tensor | None, bias: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return bias
    return torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else mask + bias


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    position_bias: torch.Tensor | None = None,
    **rest: Any,
) -> tuple[torch.Tensor, None]:
    if dropout:
        refuse_dropout("dropout", dropout)
    for name, given in rest.items():
        if given is not None and given is not False and name not in _IRRELEVANT_ARGUMENTS:
            raise NotImplementedError(f'attn_implementation="rapt" does not support {name}')

    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    shape = (query.shape[0], 1, query.shape[2], key.shape[2])
    options = _visibility(attention_mask, shape, causal, sliding_window)
    if position_bias is not None:
        options["mask"] = _add_bias(options.get("mask"), position_bias)
    if s_aux is not None:
        options["sinks"] = s_aux.float()
    options |= {"scale": scaling, "softcap": softcap or 0.0}

    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    out = rapt.attention(q, k, v, layout="bshd", **options)
    return forward_only(out, q, k, v, options.get("mask"), s_aux), None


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


AttentionInterface.register("rapt", _attention_forward)
masking_utils.AttentionMaskInterface.register("rapt", make_mask)
