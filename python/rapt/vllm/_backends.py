"""What each backend serves. vLLM refuses the rest at start-up, from these declarations."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf

import rapt
from rapt._integrations.mla_records import LATENT_DIM, ROTARY_DIM
from rapt.vllm import _latent, _standard, _steps

MOST_HEAD_SIZE = 1024
_FLOATS = {"float16": torch.float16, "bfloat16": torch.bfloat16}


class _Backend(AttentionBackend):
    supported_dtypes: ClassVar = [*_FLOATS.values(), torch.float32]

    @staticmethod
    def get_name() -> str:
        return "RAPT"

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # other pages would leave the kernels' fastest loads

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_rest: Any
    ) -> str | None:
        if not current_platform.is_cpu() and all(
            name.startswith("cpu_") for name in rapt.kernels()
        ):
            return "this build of rapt has no kernel for this GPU"
        if _FLOATS.get(kv_cache_dtype or "auto", dtype) != dtype:
            return f"a {kv_cache_dtype} cache needs a model of that type"
        has_record_shape = (head_size, dtype) == (LATENT_DIM + ROTARY_DIM, torch.bfloat16)
        if kv_cache_dtype == "fp8_ds_mla" and not has_record_shape:
            return "fp8_ds_mla needs bfloat16 and a head size of 576"
        return None


class Standard(_Backend):
    """Attention over keys and values."""

    supported_kv_cache_dtypes: ClassVar = ["auto", *_FLOATS, "fp8", "fp8_e4m3", "fp8_e5m2"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_impl_cls() -> type:
        return _standard.Impl

    @staticmethod
    def get_builder_cls() -> type:
        return _steps.Builder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MOST_HEAD_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in (
            AttentionType.DECODER,
            AttentionType.ENCODER,
            AttentionType.ENCODER_ONLY,
            AttentionType.ENCODER_DECODER,
        )

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


class _LatentBackend(_Backend, MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar = ["auto", *_FLOATS, "fp8", "fp8_e4m3", "fp8_ds_mla"]


class Latent(_LatentBackend):
    """MLA over all keys."""

    @staticmethod
    def get_impl_cls() -> type:
        return _latent.DenseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return _latent.DenseBuilder

    @classmethod
    def supports_kv_cache_dtype(cls, kv_cache_dtype: str | None) -> bool:
        # vLLM gathers a chunk's earlier tokens itself, and on a CPU not from 8 bits.
        if current_platform.is_cpu() and (kv_cache_dtype or "").startswith("fp8"):
            return False
        return super().supports_kv_cache_dtype(kv_cache_dtype)


class SparseLatent(_LatentBackend):
    """MLA over the keys that the model's indexer lists."""

    @staticmethod
    def get_impl_cls() -> type:
        return _latent.SparseImpl

    @staticmethod
    def get_builder_cls() -> type:
        return _latent.SparseBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True


def backend_for(*, use_mla: bool, use_sparse: bool, **_rest: Any) -> type[_Backend]:
    return (SparseLatent if use_sparse else Latent) if use_mla else Standard


class Selector(Standard):
    """Lets one name stand for all three backends.

    For each kind of layer, vLLM validates the registered class and then loads the class that it
    names. This one names the backend that it has just validated.
    """

    _validated: type[_Backend] = Standard

    @classmethod
    def validate_configuration(cls, **configuration: Any) -> list[str]:
        Selector._validated = backend_for(**configuration)
        return Selector._validated.validate_configuration(**configuration)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        named, Selector._validated = Selector._validated, Standard
        return named.full_cls_name()
