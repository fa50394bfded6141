"""Finds a type's framework for the binding, which imports this as it loads."""

import sys
from typing import Any

import numpy as np

from rapt._core.frameworks import CuPy, Framework, Jax, NumPy


def framework_of(kind: type) -> Framework | None:
    """The framework that a type belongs to, or None if it is no tensor."""
    if issubclass(kind, np.ndarray):
        return NumPy()
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        from rapt._torch.framework import PyTorch

        return PyTorch(kind)
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        return CuPy(cupy)
    if not hasattr(kind, "__dlpack__") or issubclass(kind, np.generic):
        return None
    return Jax() if kind.__module__.partition(".")[0] in ("jax", "jaxlib") else Framework()


def from_list(name: str, values: Any, meaning: str, gpu_tensor: Any) -> Any:
    """A tensor of a Python list's values, beside `gpu_tensor`, or on the CPU if that is None.

    `meaning` is "integers", "floats", "mask", or "float64 mask", whose floats are not narrowed.
    """
    try:
        array = np.array(values)
    except ValueError as error:
        raise ValueError(f"{name} is a ragged list; it needs rows of one length") from error
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} is {values!r:.80}; it needs a tensor or a list of numbers")
    if meaning == "floats" or (meaning == "mask" and array.dtype.kind == "f"):
        array = array.astype(np.float32)
    elif meaning == "integers" and array.size == 0:
        array = array.astype(np.int64)
    if gpu_tensor is None:
        return array
    framework = framework_of(type(gpu_tensor)) or Framework()
    if framework.is_capturing(gpu_tensor):
        raise ValueError(
            f"{name} is a {type(values).__name__}; it needs to be a tensor on the GPU while a "
            "CUDA graph is captured"
        )
    return framework.to_gpu(gpu_tensor, array)
