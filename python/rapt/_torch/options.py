"""The options of `rapt.attention` as arguments of its operator, derived from its signature."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from rapt._core.signature import OPTIONS, DType, Floats, Integers, Mask
from rapt._torch.tensors import accumulator_type, as_tensor, dtype_spelling

# For each annotation: the type in a schema, and what must be done to a value.
_TYPES: dict[Any, tuple[str, str | None]] = {
    bool: ("bool", None),
    int: ("int", None),
    int | None: ("int?", None),
    float: ("float?", None),
    float | None: ("float?", None),
    str: ("str", None),
    str | None: ("str?", None),
    Sequence[int]: ("SymInt[]?", None),
    DType: ("str?", "dtype"),
    Integers: ("Tensor?", "integers"),
    Floats: ("Tensor?", "floats"),
    Mask: ("Tensor?", "mask"),
}

# Stored programs hold these arguments, in this order. Every other option follows, with its default.
_REQUIRED = (
    "layout", "scale", "causal", "window", "q_offset", "softcap", "num_splits", "batch_invariant",
    "kernel", "return_lse", "out_dtype", "mask", "alibi_slopes", "sinks", "q_lens", "kv_lens",
    "kv_starts", "cu_seqlens_q", "cu_seqlens_kv", "page_table", "q_offsets",
)  # fmt: skip

# An option that is a number or a tensor is two arguments: itself for a number, and this one.
_TENSOR_FORMS = {"q_offset": "q_offsets", "shared_prefix": "shared_prefix_tensor"}


class OperatorOptions:
    """Turns the options of a call into an operator's arguments, and back.

    `out` and `qv` are not among them: `qv` may be `Quantized`, and so is a fourth operand.
    """

    def __init__(self, options: dict[str, inspect.Parameter]) -> None:
        forms = (form for name in options for form in (name, _TENSOR_FORMS.get(name)) if form)
        later = (name for name in forms if name not in (*_REQUIRED, "out", "qv"))
        self._names = (*_REQUIRED, *later)
        self._defaults = {name: each.default for name, each in options.items()}
        self._defaults |= dict.fromkeys(_TENSOR_FORMS.values())
        types: dict[str, tuple[str, str | None]] = dict.fromkeys(_TENSOR_FORMS, ("SymInt?", None))
        types |= dict.fromkeys(_TENSOR_FORMS.values(), _TYPES[Integers])
        types |= {
            name: _TYPES[options[name].annotation] for name in self._names if name not in types
        }
        self._meanings = {name: meaning for name, (_, meaning) in types.items()}
        self.schema = ", ".join(
            f"{types[name][0]} {name}{'' if name in _REQUIRED else _spell(self._defaults[name])}"
            for name in self._names
        )

    def to_arguments(self, given: dict[str, Any], q: torch.Tensor) -> list[Any]:
        options = {**self._defaults, **given}
        for name, tensor_form in _TENSOR_FORMS.items():
            if not isinstance(options[name], (int, torch.SymInt)):
                options[tensor_form], options[name] = options[name], None
        return [_convert(options[name], self._meanings[name], q) for name in self._names]

    def from_arguments(self, values: Sequence[Any]) -> dict[str, Any]:
        """PyTorch leaves out the last arguments where they have their defaults."""
        options = dict(zip(self._names, values, strict=False))
        for name, tensor_form in _TENSOR_FORMS.items():
            if (tensor := options.pop(tensor_form, None)) is not None:
                options[name] = tensor
        return options


def _spell(default: Any) -> str:
    """A schema's optional list can only default to None, which the binding takes as left out."""
    return f"={None if isinstance(default, tuple) else default!r}"


def _convert(given: Any, meaning: str | None, q: torch.Tensor) -> Any:
    if given is None or meaning is None:
        return given
    if meaning == "dtype":
        return dtype_spelling(given)
    tensor = as_tensor(given, q, torch.float32 if meaning == "floats" else None)
    if meaning == "integers" and isinstance(given, (list, tuple)) and tensor.numel() == 0:
        return tensor.long()
    if meaning == "mask" and isinstance(given, (list, tuple)) and tensor.is_floating_point():
        return as_tensor(
            given, q, accumulator_type(q)
        )  # narrowed no further than the accumulator is
    return tensor


operator_options = OperatorOptions(OPTIONS)
