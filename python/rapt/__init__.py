"""Attention for transformer inference, on CPUs and NVIDIA GPUs."""

import importlib
from types import ModuleType

from rapt import _native, ort
from rapt._api.attention import Explanation, attention, explain
from rapt._api.machine import cudnn_plans_built, kernels, num_threads, set_num_threads
from rapt._api.onnx import explain_onnx_attention, onnx_attention
from rapt._api.record import Call, record
from rapt._api.serving import append, merge
from rapt._quantized import Quantized, quantize

__all__ = [
    "Call",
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
    "record",
    "set_num_threads",
]
__version__ = _native.version()


def __getattr__(name: str) -> ModuleType:
    """Loads the front ends that need PyTorch at their first use."""
    if name in ("distributed", "flash_attn2", "flash_attn3", "flash_mla", "torch"):
        return importlib.import_module(f"rapt.{name}")
    raise AttributeError(f"module 'rapt' has no attribute {name!r}")
