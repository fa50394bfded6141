"""Importing this makes `attn_implementation="rapt"` work in Hugging Face Transformers."""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_map_only
from transformers import AttentionInterface, masking_utils

import rapt

Options = dict[str, Any]

# Models forward these to every layer, and they do not change what attention computes.
_IRRELEVANT_ARGUMENTS = frozenset({
    "cache_position", "deterministic", "logits_to_keep", "max_length_k", "max_length_q",
    "num_items_in_batch", "output_hidden_states", "output_router_logits", "position_ids",
    "return_dict", "use_cache",
})  # fmt: skip


class _LazyMask(torch.Tensor):
    """To a model, the additive mask of eager attention; to rapt, the options that say the same.

    The dense values are made only if a model computes with them. They then replace the options,
    because the model may have changed them in place.
    """

    options: Options
    make_dense: Callable[[], torch.Tensor]
    dense: torch.Tensor | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl

    def materialize(self) -> torch.Tensor:
        if self.dense is None:
            self.dense = self.make_dense()
        return self.dense

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls.materialize, (args, kwargs or {}))
        return function(*args, **kwargs)


def _padding_options(valid: torch.Tensor) -> Options:
    """Lengths where each sequence's valid keys are one run, and otherwise a mask over the keys."""
    if not (valid.is_cuda and torch.cuda.is_current_stream_capturing()):
        starts = (valid.cumsum(1) == 0).sum(1)
        ends = starts + valid.sum(1)
        key = torch.arange(valid.shape[1], device=valid.device)
        if torch.equal(valid, (key >= starts[:, None]) & (key < ends[:, None])):
            return {"kv_starts": starts, "kv_lens": ends}
    return {"mask": valid[:, None, None, :]}


def _mask_options(request: Options) -> Options:
    pattern, padding = request["mask_function"], request["attention_mask"]
    batch, keys, first_key = request["batch_size"], request["kv_length"], request["kv_offset"]
    options: Options = {}
    if pattern is masking_utils.causal_mask_function:
        offset = request["q_offset"] - first_key
        offset = offset.expand(batch) if isinstance(offset, torch.Tensor) else offset
        options = {"causal": True, "q_offset": offset}
    elif pattern is not masking_utils.bidirectional_mask_function:
        return {"mask": masking_utils.sdpa_mask(**request)}
    if padding is not None:
        # A static cache has more keys than the padding mask has columns.
        valid = padding[:, first_key : first_key + keys].bool()
        valid = torch.nn.functional.pad(valid, (0, keys - valid.shape[1]))
        options |= _padding_options(valid.expand(batch, keys))
    return options


@torch.compiler.disable
def _make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **rest: Any,
) -> torch.Tensor | None:
    unmasked = mask_function is masking_utils.bidirectional_mask_function and attention_mask is None
    if unmasked and rest.get("allow_is_bidirectional_skip"):
        return None
    request = rest | {
        "batch_size": batch_size, "q_length": q_length, "kv_length": kv_length,
        # A static cache advances its offset in place.
        "q_offset": q_offset.clone() if isinstance(q_offset, torch.Tensor) else q_offset,
        "kv_offset": kv_offset, "mask_function": mask_function, "attention_mask": attention_mask,
        "device": device, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False,
    }  # fmt: skip
    shape = (batch_size, 1, q_length, kv_length)
    mask: _LazyMask = torch.Tensor._make_wrapper_subclass(
        _LazyMask, shape, dtype=dtype, device=device
    )
    mask.options = _mask_options(request)
    mask.make_dense = functools.partial(masking_utils.eager_mask, **request, dtype=dtype)
    return mask


def _visibility(
    mask: torch.Tensor | None, shape: tuple[int, ...], causal: bool, sliding_window: int | None
) -> Options:
    """A mask says everything; the module's own settings count only without one."""
    if isinstance(mask, _LazyMask):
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


class _ForwardOnly(torch.autograd.Function):
    """Lets a model run outside `no_grad`, and fails a backward pass that would miss gradients."""

    @staticmethod
    def forward(_context: Any, compute: Callable[[], Any], *_inputs: torch.Tensor) -> Any:
        return compute()

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> NoReturn:
        raise NotImplementedError("rapt is for inference: its attention has no backward pass")


@torch.compiler.disable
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
        raise NotImplementedError(f"rapt is for inference: dropout is {dropout}; call model.eval()")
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

    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    compute = functools.partial(rapt.attention, q, k, v, layout="bshd", **options)
    if not torch.is_grad_enabled():
        return compute(), None
    learned = [options[name] for name in ("mask", "sinks") if name in options]
    return _ForwardOnly.apply(compute, q, k, v, *learned), None


AttentionInterface.register("rapt", _attend)
masking_utils.AttentionMaskInterface.register("rapt", _make_mask)
