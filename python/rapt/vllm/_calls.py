"""What every backend's calls of rapt have in common."""

from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8StaticTensorSym
from vllm.platforms import current_platform

import rapt

_FP8_TYPES = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def fixed_options(scale: float) -> dict[str, Any]:
    options = {"layout": "thd", "scale": float(scale)}
    if envs.VLLM_BATCH_INVARIANT:
        # Splits would follow a chunk's length, which depends on the rest of the batch.
        options |= {"batch_invariant": True, "num_splits": 1}
    return options


def cached_values(pool: Tensor, kv_cache_dtype: str, scale: Tensor) -> Any:
    """Part of a cache, with its scale if the cache has 8 bits."""
    element = _FP8_TYPES.get(kv_cache_dtype)
    return pool if element is None else rapt.Quantized(pool.view(element), scale, "fp8")


def quantizes_output(key: QuantKey) -> bool:
    """Whether vLLM may leave that quantising of a layer's output to rapt."""
    # On SM100 that would keep prefills off cuDNN, which has no such output.
    return key == kFp8StaticTensorSym and not current_platform.is_device_capability_family(100)


def scaled_output(out: Tensor | None, output_scale: Tensor | None) -> Any:
    return out if output_scale is None else rapt.Quantized(out, output_scale, "fp8")


def append(pools: tuple[Any, Any], k: Tensor, v: Tensor | None, slots: Tensor) -> None:
    if len(k) != len(slots):  # either may be padded for a CUDA graph
        count = min(len(k), len(slots))
        k, v, slots = k[:count], None if v is None else v[:count], slots[:count]
    rapt.append(*pools, k, v, slots=slots, layout="thd")
