"""The masks that Transformers asks for, said as lengths, offsets, windows and ranges."""

import functools
import math
from typing import Any

import torch

from rapt._integrations.transformers_private import (
    BIDIRECTIONAL,
    CAUSAL,
    Pattern,
    boolean_mask,
    reads_booleans,
    sdpa_leaves_causality_to_layers,
)
from rapt._integrations.transformers_ranges import OPEN, RangeFinder, has_one_run_each, reach_of
from rapt._torch.private import (
    is_compiling,
    is_traced,
    make_wrapper_subclass,
    refuse_item_assignment,
    tree_map,
)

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
_ASSIGNED = (
    'under torch.compile, attn_implementation="rapt" does not support assigning to elements of a '
    "mask; it needs masked_fill_, or a clone to assign to"
)


class LazyMask(torch.Tensor):
    """To a model, the additive mask of eager attention; to rapt, the options that say the same.

    The dense values are made only if a model computes with them. They then replace the options,
    because the model may have changed them in place. Its own memory is one NaN, which only code
    that evades `__torch_function__` can meet. `torch.compile` traces all of this.
    """

    options: Options
    request: Options
    dense: torch.Tensor | None
    left_to_layers: bool | None

    def options_for(self, shape: tuple[int, ...]) -> Options | None:
        """None if they may no longer say what the model means."""
        refuse_item_assignment(self, _ASSIGNED)
        return self.options if self.dense is None and self.shape == shape else None

    def materialize(self) -> torch.Tensor:
        refuse_item_assignment(self, _ASSIGNED)
        if self.dense is None:
            visible = (
                self.options["mask"] if self.request["is_dense"] else boolean_mask(self.request)
            )
            self.dense = _additive(visible, self.request["dtype"])
        return self.dense

    def is_left_to_layers(self) -> bool:
        if self.left_to_layers is None:
            self.left_to_layers = sdpa_leaves_causality_to_layers(self.request)
        return self.left_to_layers

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """The values are swapped in here, since a tracer below would take this for a constant."""
        kwargs = kwargs or {}
        # Between tracing one line and the next, the compiler looks at its real inputs.
        is_inspected = (
            cls is LazyMask and not torch.compiler.is_dynamo_compiling() and is_compiling()
        )
        if function in _READ_NO_VALUES or is_inspected:
            return super().__torch_function__(function, types, args, kwargs)
        if function in _CONVERSIONS and isinstance(mask := args[0], cls):
            probe = torch.empty(0, 0, 0, 0, dtype=mask.dtype, device=mask.device)
            if function(probe, *args[1:], **kwargs) is probe:
                return mask
        return _call_on_values(function, args, kwargs)


class _TracedMask(LazyMask):
    """Has no memory at all, for the tracers whose fake tensors cannot change their class."""

    @classmethod
    def __torch_dispatch__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _call_on_values(function, args, kwargs or {})


def _values_of(given: Any) -> Any:
    return given.materialize() if isinstance(given, LazyMask) else given


def _call_on_values(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(_values_of, (args, kwargs))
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
    if reach == (OPEN, OPEN):
        return {}
    offset = request["q_offset"] - request["kv_offset"]
    if isinstance(offset, torch.Tensor):
        offset = offset.squeeze()  # a static cache may count its tokens in a tensor of shape (1,)
    elif request["q_length"] == 1 and reach[1] == 0 and not request.get("allow_is_causal_skip"):
        # This may be a compiled step, which would need a new CUDA graph for each number.
        offset = torch.full((), offset, device=request["device"])
    return {"window": tuple(-1 if side == OPEN else side for side in reach), "q_offset": offset}


def _is_in_runs(request: Options, kind: str, numbers: torch.Tensor) -> bool:
    if not _is_recorded(numbers):
        return has_one_run_each(numbers)
    # Transformers numbers the documents in order, but a model's own pattern might not.
    return kind == "documents" and not request.get("use_vmap")


def _range_options(request: Options, padding: Options) -> Options | None:
    queries = torch.arange(request["q_length"], device=request["device"]) + request["q_offset"]
    finder = RangeFinder(functools.partial(_is_in_runs, request))
    found = finder.find(request["mask_function"], queries.expand(request["batch_size"], -1))
    if found is None:
        return None
    ranges = (torch.stack(found, -1) - request["kv_offset"]).clamp(0, request["kv_length"])
    if request["q_length"] > 1:
        return padding | {"key_ranges": ranges}
    # The decode kernels take lengths, and no ranges.
    starts, ends = ranges[:, 0, 0], ranges[:, 0, 1]
    if padding:
        starts, ends = starts.maximum(padding["kv_starts"]), ends.minimum(padding["kv_lens"])
    return padding | {"kv_starts": starts, "kv_lens": ends}


def _options_for(request: Options) -> Options | None:
    """None if only a dense mask can say the pattern."""
    batch, keys, first_key = request["batch_size"], request["kv_length"], request["kv_offset"]
    padding: Options = {}
    if (given := request["attention_mask"]) is not None:
        # A static cache has more keys than the padding mask has columns.
        valid = given[:, first_key : first_key + keys].bool()
        valid = torch.nn.functional.pad(valid, (0, keys - valid.shape[1]))
        padding = _padding_options(valid.expand(batch, keys))
    if (reach := reach_of(request["mask_function"])) is not None:
        return _band_options(request, reach) | padding
    return _range_options(request, padding)


def _lazy_mask(request: Options) -> LazyMask:
    shape = (request["batch_size"], 1, request["q_length"], request["kv_length"])
    like = {"dtype": request["dtype"], "device": request["device"]}
    mask: LazyMask
    if is_traced() and not torch.compiler.is_dynamo_compiling():
        mask = make_wrapper_subclass(_TracedMask, shape, **like)
    else:
        mask = torch.full((), math.nan, **like).expand(shape).as_subclass(LazyMask)
    # The values may be made after their owners have changed these, as a static cache does.
    for name in ("q_offset", "attention_mask"):
        if isinstance(request[name], torch.Tensor):
            request[name] = request[name].clone()
    options = _options_for(request)
    mask.options = {"mask": boolean_mask(request)} if options is None else options
    mask.request = request | {"is_dense": options is None}
    mask.dense = mask.left_to_layers = None
    return mask


def _needs_plain_tensors() -> bool:
    """`jit.trace` and a strict export cannot hold a lazy mask."""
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
        "attention_mask": attention_mask, "dtype": dtype, "device": device,
    }  # fmt: skip
    if reads_booleans(rest.get("config")):
        return boolean_mask(request)
    if _needs_plain_tensors():
        return _additive(boolean_mask(request), dtype)
    return _lazy_mask(request)
