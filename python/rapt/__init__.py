"""Attention for transformer inference, on CPUs and NVIDIA GPUs."""

import importlib
from types import ModuleType

from rapt import _native, ort
from rapt._attention import Explanation, attention, explain
from rapt._machine import cudnn_plans_built, kernels, num_threads, set_num_threads
from rapt._onnx import explain_onnx_attention, onnx_attention
from rapt._quantized import Quantized, quantize
from rapt._serving import append, merge

__all__ = [
    "Explanation",
    "Quantized",
    "append",
    "attention",
    "cudnn_plans_built",
    "explain",
    "explain_onnx_attention",
    "kernels",
    "merge",
    "num_threads",
    "onnx_attention",
    "ort",
    "quantize",
    "set_num_threads",
]
__version__ = _native.version()


def __getattr__(name: str) -> ModuleType:
    """Loads the front ends that need PyTorch at their first use."""
    if name in ("distributed", "flash_attn2", "flash_attn3", "torch"):
        return importlib.import_module(f"rapt.{name}")
    raise AttributeError(f"module 'rapt' has no attribute {name!r}")
