"""Importing this makes `attn_implementation="rapt"` work in Hugging Face Transformers."""

import math
from typing import Any

import torch

import rapt
import rapt.torch  # a compiled model needs its operators
from rapt._integrations import transformers_packed as packed
from rapt._integrations.transformers_loading import keep_own_attention, require_use
from rapt._integrations.transformers_masks import LazyMask, Options, make_mask
from rapt._integrations.transformers_private import (
    allow_continuous_batching,
    defaults_to_eager,
    register,
    unserved_argument,
    watch_building,
)
from rapt._torch.inference_only import refuse_dropout
from rapt._torch.tensors import autocast, require_tensor

Window = int | tuple[int, int]

_NAME = "rapt"
_TILE_ROWS = 128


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
        if (options := mask.options_for(shape)) is not None:
            # PaliGemma asks for a causal mask, and counts on "sdpa" to drop it.
            return {} if not causal and mask.is_left_to_layers() else dict(options)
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


def _with_indices(
    options: Options, indices: torch.Tensor, q: torch.Tensor, k: torch.Tensor
) -> Options:
    """Each query reads the keys of its own list, whereas a tile of rows shares those of a mask."""
    lists = indices[:, None] if indices.dim() == 3 else indices
    queries, keys = q.shape[2], k.shape[2]
    tiles = -(-queries * (q.shape[1] // k.shape[1]) // _TILE_ROWS)
    if lists.shape[-1] * queries < keys * tiles or lists.shape[1] > 1:
        return options | {"indices": lists}
    named = torch.where((lists >= 0) & (lists < keys), lists, keys).long()
    chosen = lists.new_zeros((*lists.shape[:-1], keys + 1), dtype=torch.bool)
    chosen = chosen.scatter(-1, named, True)[..., :keys]
    if (mask := options.get("mask")) is not None:
        chosen = chosen & mask if mask.dtype == torch.bool else _add_bias(chosen, mask)
    return options | {"mask": chosen}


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
    indices: torch.Tensor | None = None,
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
        # Moonshine's causal layers say that they are not whenever they have a mask.
        causal = causal or (is_causal is not None and bool(getattr(module, "is_causal", False)))
        options = _mask_options(attention_mask, (q.shape[0], 1, q.shape[2], k.shape[2]), causal)
    elif indices is not None:
        options = {}  # the lists are the whole pattern
    else:
        options = _layer_options(q.shape[2], causal, sliding_window)
    if position_bias is not None:
        options["mask"] = _add_bias(options.get("mask"), _over_keys(position_bias, k.shape[2]))
    if indices is not None:
        options = _with_indices(options, indices, q, k)
    operands = [each.transpose(1, 2) for each in (q, k, v)]
    scores: Options = {"scale": scaling, "softcap": softcap or 0.0}

    sums = packed.prefix_sums_in(rest)
    if sums is not None and packed.can_pack(options) and (sinks is None or sinks.dim() < 4):
        scores["sinks"] = None if sinks is None else sinks.flatten()
        return packed.attend_packed(operands, sums, rest, {**options, **scores}), None
    if rest.get("block_table") is not None:
        raise NotImplementedError(
            'attn_implementation="rapt" takes a block_table only with cu_seq_lens_q and no mask'
        )
    if sums is not None:
        options = packed.with_sequences_as_ranges(
            options, sums, (q.shape[0], q.shape[2], k.shape[2])
        )
    return _attend_with_sinks(operands, sinks, {**options, **scores, "layout": "bshd"}), None


register(_NAME, _attend, make_mask)
watch_building(_NAME, keep_own_attention, require_use)
allow_continuous_batching(_NAME)
