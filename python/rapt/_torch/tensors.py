"""How the front ends for PyTorch read their arguments, and type their results."""

from typing import Any

import torch

from rapt._core.dtypes import float_type_code, type_name
from rapt._torch.private import constant_when_compiled


def require_tensor(name: str, given: Any) -> None:
    if not isinstance(given, torch.Tensor):
        raise TypeError(f"{name} is a {type(given).__name__}; it needs a PyTorch tensor")


def require_tensors(**named: Any) -> None:
    for name, given in named.items():
        require_tensor(name, given)


def as_tensor(given: Any, like: torch.Tensor, dtype: torch.dtype | None = None) -> Any:
    """A list, number or array as a tensor beside `like`. A tensor or None stays as it is."""
    if given is None or isinstance(given, torch.Tensor):
        return given
    return torch.tensor(given, dtype=dtype, device=like.device)


def autocast(*tensors: Any) -> tuple[Any, ...]:
    """As autocast gives them to PyTorch's attention, on the first one's device. None may be one."""
    device_type = "cuda" if tensors[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return tensors
    dtype = torch.get_autocast_dtype(device_type)
    return tuple([each.to(dtype) if _narrows(each) else each for each in tensors])


def _narrows(given: Any) -> bool:
    is_float = isinstance(given, torch.Tensor) and given.is_floating_point()
    return is_float and given.dtype != torch.float64


@constant_when_compiled
def dtype_spelling(dtype: Any) -> str:
    """Any framework's dtype as text, which an operator can take."""
    return dtype.__name__ if isinstance(dtype, type) else str(dtype)


def result_type(q: torch.Tensor, quantized: bool, out_dtype: Any) -> torch.dtype:
    if out_dtype is not None:
        return getattr(torch, type_name(float_type_code(out_dtype)))
    return torch.bfloat16 if quantized else q.dtype


def accumulator_type(q: torch.Tensor) -> torch.dtype:
    """The type in which a call keeps its sums, and gives its LSE."""
    return torch.float64 if q.dtype == torch.float64 else torch.float32
