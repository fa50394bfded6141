"""The masks that Transformers asks for, said as lengths, offsets and windows."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

Options = dict[str, Any]
Pattern = Callable[..., Any]

# Transformers builds patterns as closures. All that one factory makes share their code.
_ALL_OF = masking_utils.and_masks().__code__
_WINDOW_BEHIND = masking_utils.sliding_window_overlay(1).__code__
_WINDOW_AROUND = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_OPEN = 1 << 62


class LazyMask(torch.Tensor):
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


def _captured(pattern: Any) -> Any:
    (cell,) = pattern.__closure__
    return cell.cell_contents


def _reach(pattern: Pattern) -> tuple[int, int] | None:
    """How far to the left and right a query sees, or None if the pattern is no band."""
    if pattern is masking_utils.causal_mask_function:
        return _OPEN, 0
    if pattern is masking_utils.bidirectional_mask_function:
        return _OPEN, _OPEN
    code = getattr(pattern, "__code__", None)
    if code is _WINDOW_BEHIND:
        return _captured(pattern) - 1, _OPEN
    if code is _WINDOW_AROUND:
        return _captured(pattern), _captured(pattern)
    if code is not _ALL_OF:
        return None
    left = right = _OPEN
    for part in _captured(pattern):
        if (reach := _reach(part)) is None:
            return None
        left, right = min(left, reach[0]), min(right, reach[1])
    return left, right


def _is_recorded(tensor: torch.Tensor) -> bool:
    """Whether this work goes into a graph, which later runs on other values."""
    return torch.compiler.is_compiling() or (
        tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    )


def _padding_options(valid: torch.Tensor) -> Options:
    """Each sequence's first and last valid key, and a mask over the keys if there may be holes."""
    starts = (valid.cumsum(1) == 0).sum(1)
    ends = valid.shape[1] - (valid.flip(1).cumsum(1) == 0).sum(1)
    options = {"kv_starts": starts, "kv_lens": ends}
    # This waits for a GPU, once for all the layers that share the mask, to spare them reading one.
    if _is_recorded(valid) or (valid.sum(1) < ends - starts).any():
        options["mask"] = valid[:, None, None, :]
    return options


def _mask_options(request: Options) -> Options:
    reach, padding = _reach(request["mask_function"]), request["attention_mask"]
    if reach is None or min(reach) < 0:
        return {"mask": masking_utils.sdpa_mask(**request)}
    batch, keys, first_key = request["batch_size"], request["kv_length"], request["kv_offset"]
    options: Options = {}
    if reach != (_OPEN, _OPEN):
        window = tuple(-1 if side == _OPEN else side for side in reach)
        options = {"window": window, "q_offset": request["q_offset"] - first_key}
    if padding is not None:
        # A static cache has more keys than the padding mask has columns.
        valid = padding[:, first_key : first_key + keys].bool()
        valid = torch.nn.functional.pad(valid, (0, keys - valid.shape[1]))
        options |= _padding_options(valid.expand(batch, keys))
    return options


@torch.compiler.disable
def _lazy_mask(request: Options, dtype: torch.dtype) -> LazyMask:
    shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
    mask: LazyMask = torch.Tensor._make_wrapper_subclass(
        LazyMask, shape, dtype=dtype, device=request["device"]
    )
    mask.options = _mask_options(request)
    mask.make_dense = functools.partial(masking_utils.eager_mask, **request, dtype=dtype)
    return mask


def make_mask(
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
    return _lazy_mask(request, dtype)
