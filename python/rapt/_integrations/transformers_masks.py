"""The masks that Transformers asks for, said as lengths, offsets and windows."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from rapt._integrations.transformers_private import (
    BIDIRECTIONAL,
    CAUSAL,
    OPEN,
    Pattern,
    boolean_mask,
    reach_of,
    reads_booleans,
    sdpa_leaves_causality_to_layers,
)
from rapt._torch.private import is_traced, make_wrapper_subclass, tree_map_only

Options = dict[str, Any]

_Tensor = torch.Tensor
_READ_NO_VALUES = frozenset({
    _Tensor.shape.__get__, _Tensor.ndim.__get__, _Tensor.dtype.__get__, _Tensor.device.__get__,
    _Tensor.layout.__get__, _Tensor.is_cuda.__get__, _Tensor.requires_grad.__get__,
    _Tensor.size, _Tensor.dim, _Tensor.numel, _Tensor.__len__, _Tensor.is_floating_point,
    torch.is_floating_point,
})  # fmt: skip
# `generate`, and the hooks of a device map, call these on every mask, mostly to no effect.
_CONVERSIONS = frozenset({_Tensor.to, _Tensor.contiguous})


class LazyMask(torch.Tensor):
    """To a model, the additive mask of eager attention; to rapt, the options that say the same.

    The dense values are made only if a model computes with them. They then replace the options,
    because the model may have changed them in place.
    """

    options: Options
    make_dense: Callable[[], torch.Tensor]
    is_left_to_layers: Callable[[], bool]
    dense: torch.Tensor | None = None

    def materialize(self) -> torch.Tensor:
        if self.dense is None:
            self.dense = self.make_dense()
        return self.dense

    @classmethod
    @torch.compiler.disable
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """The values are swapped in here, since a tracer below would take this for a constant."""
        kwargs = kwargs or {}
        if function in _READ_NO_VALUES:
            return super().__torch_function__(function, types, args, kwargs)
        if function in _CONVERSIONS and isinstance(mask := args[0], cls):
            probe = torch.empty(0, 0, 0, 0, dtype=mask.dtype, device=mask.device)
            if function(probe, *args[1:], **kwargs) is probe:
                return mask
        return _call_on_values(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call_on_values(function, args, kwargs or {})


def _call_on_values(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(LazyMask, LazyMask.materialize, (args, kwargs))
    return function(*args, **kwargs)


def _additive(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)


def _is_recorded(tensor: torch.Tensor) -> bool:
    """Whether this work goes into a graph, which later runs on other values."""
    return is_traced() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _padding_options(valid: torch.Tensor) -> Options:
    """Each sequence's first and last valid key, and a mask over the keys if there may be holes."""
    starts = (valid.cumsum(1) == 0).sum(1)
    ends = valid.shape[1] - (valid.flip(1).cumsum(1) == 0).sum(1)
    options = {"kv_starts": starts, "kv_lens": ends}
    # This waits for a GPU, once for all the layers that share the mask, to spare them reading one.
    if _is_recorded(valid) or (valid.sum(1) < ends - starts).any():
        options["mask"] = valid[:, None, None, :]
    return options


def _band_options(request: Options, reach: tuple[int, int]) -> Options:
    batch, keys, first_key = request["batch_size"], request["kv_length"], request["kv_offset"]
    options: Options = {}
    if reach != (OPEN, OPEN):
        window = tuple(-1 if side == OPEN else side for side in reach)
        offset = request["q_offset"] - first_key
        # A static cache may count its tokens in a tensor of shape (1,).
        options = {
            "window": window,
            "q_offset": offset.squeeze() if torch.is_tensor(offset) else offset,
        }
    if (padding := request["attention_mask"]) is not None:
        # A static cache has more keys than the padding mask has columns.
        valid = padding[:, first_key : first_key + keys].bool()
        valid = torch.nn.functional.pad(valid, (0, keys - valid.shape[1]))
        options |= _padding_options(valid.expand(batch, keys))
    return options


@torch.compiler.disable
def _lazy_mask(request: Options, dtype: torch.dtype) -> LazyMask:
    shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
    mask: LazyMask = make_wrapper_subclass(LazyMask, shape, dtype=dtype, device=request["device"])
    mask.is_left_to_layers = functools.cache(lambda: sdpa_leaves_causality_to_layers(request))
    reach = reach_of(request["mask_function"])
    if reach is None or min(reach) < 0:
        mask.options = {"mask": boolean_mask(request)}
        mask.make_dense = functools.partial(_additive, mask.options["mask"], dtype)
        return mask
    # The values may be made after their owners have changed these, as a static cache does.
    for name in ("q_offset", "attention_mask"):
        if isinstance(request[name], torch.Tensor):
            request[name] = request[name].clone()
    mask.options = _band_options(request, reach)
    mask.make_dense = lambda: _additive(boolean_mask(request), dtype)
    return mask


def _needs_plain_tensors() -> bool:
    """`jit.trace` and a strict export cannot leave their graph to make a lazy mask."""
    strict = torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()
    return strict or torch.jit.is_tracing()


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: Pattern = CAUSAL,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **rest: Any,
) -> torch.Tensor | None:
    unmasked = mask_function is BIDIRECTIONAL and attention_mask is None
    if unmasked and rest.get("allow_is_bidirectional_skip"):
        return None
    request = rest | {
        "batch_size": batch_size, "q_length": q_length, "kv_length": kv_length,
        "q_offset": q_offset, "kv_offset": kv_offset, "mask_function": mask_function,
        "attention_mask": attention_mask, "device": device,
    }  # fmt: skip
    if reads_booleans(rest.get("config")):
        return boolean_mask(request)
    if _needs_plain_tensors():
        return _additive(boolean_mask(request), dtype)
    return _lazy_mask(request, dtype)
