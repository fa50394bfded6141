"""Layers of latent attention (MLA), dense and sparse."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import mla_attention as mla
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, MLAAttentionImpl
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

import rapt
from rapt._integrations.mla_records import v32_views
from rapt.vllm import _calls
from rapt.vllm._steps import Step

# Up to so many queries attend to the latent cache itself. For more, expanding it into each head's
# keys and values takes fewer FLOPs: with DeepSeek's sizes the two are equal near 170.
MOST_LATENT_QUERIES = 128


class _LatentCache:
    """Writes and reads a cache of (pages, page size, latent then rotary)."""

    kv_cache_dtype: str
    kv_lora_rank: int
    _options: dict[str, Any]
    supports_pcp = False

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if kv_cache.numel() > 0:
            pools = self._pools(kv_cache, k_scale)
            rotary = None if pools[1] is None else k_pe
            _calls.append(pools, kv_c_normed.unsqueeze(1), rotary, slot_mapping.flatten())

    def _pools(self, kv_cache: Tensor, scale: Tensor) -> tuple[Any, Any]:
        """The latent part, and the rotary part if there is one."""
        if self.kv_cache_dtype == "fp8_ds_mla":
            return v32_views(kv_cache.unsqueeze(2))
        latent, rotary = (
            _calls.cached_values(part, self.kv_cache_dtype, scale) if part.shape[-1] else None
            for part in kv_cache.unsqueeze(2).tensor_split([self.kv_lora_rank], -1)
        )
        return latent, rotary

    def _attend(self, q: Any, kv_cache: Tensor, layer: Any, **options: Any) -> Tensor:
        q_latent, q_rotary = q if isinstance(q, tuple) else q.tensor_split([self.kv_lora_rank], -1)
        latent, rotary = self._pools(kv_cache, layer._k_scale)
        if rotary is None:
            return rapt.attention(q_latent, latent, latent, **self._options, **options)
        return rapt.attention(q_rotary, rotary, latent, qv=q_latent, **self._options, **options)


class DenseBuilder(mla.MLACommonMetadataBuilder):
    _cudagraph_support: ClassVar = AttentionCGSupport.UNIFORM_BATCH
    query_len_support: ClassVar = mla.QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode: ClassVar = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        # Under batch invariance, a chunk's length must not choose how its tokens are computed.
        self.reorder_batch_threshold = (
            vllm_config.scheduler_config.max_num_batched_tokens
            if envs.VLLM_BATCH_INVARIANT
            else MOST_LATENT_QUERIES
        )
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)


class DenseImpl(_LatentCache, mla.MLACommonImpl):
    """vLLM expands the cache for long chunks, and gives those to `Prefill`."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.supports_quant_query_input = False
        self._options = _calls.fixed_options(self.scale)
        # The layer chooses its prefill backend next, and separately.
        config = get_current_vllm_config().attention_config
        config.mla_prefill_backend = config.mla_prefill_backend or MLAPrefillBackendEnum.RAPT

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[Tensor, None]:
        step = attn_metadata
        options = {
            "causal": step.causal,
            "cu_seqlens_q": step.query_start_loc[: step.num_decodes + 1],
            "kv_lens": step.decode.seq_lens,
            "page_table": step.decode.block_table,
        }
        return self._attend(q, kv_c_and_k_pe_cache, layer, **options), None


class Prefill(MLAPrefillBackend):
    """Attention over expanded keys and values: a chunk's own, and then runs of earlier ones."""

    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "RAPT"

    def supports_out(self) -> bool:
        return True

    def supports_quant_output(self, quant_key: Any) -> bool:
        return _calls.quantizes_output(quant_key)

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Any:
        sums = self._prefill_metadata.query_start_loc
        result = rapt.attention(
            q, k, v, causal=True, cu_seqlens_q=sums, cu_seqlens_kv=sums,
            return_lse=return_softmax_lse, out=_calls.scaled_output(out, output_scale),
            **_calls.fixed_options(self.scale),
        )  # fmt: skip
        if output_scale is None:
            return result
        return (out, result[1]) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return rapt.attention(
            q, k, v, cu_seqlens_q=chunk.query_start_loc, cu_seqlens_kv=chunk.cu_seq_lens,
            return_lse=True, out=out, **_calls.fixed_options(self.scale),
        )  # fmt: skip


class SparseStep(Step):
    """Tells vLLM's layer that every token attends to the latent cache itself."""

    num_prefills = 0
    prefill = shardq = None

    @property
    def num_decodes(self) -> int:
        return len(self.seq_lens)

    @property
    def num_decode_tokens(self) -> int:
        return self.num_actual_tokens


class SparseBuilder(AttentionMetadataBuilder):
    _cudagraph_support: ClassVar = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)  # which is abstract

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> SparseStep:
        return SparseStep.of(common_attn_metadata)

    def update_draft_decode_metadata(self, metadata: SparseStep) -> None:
        """There is nothing to update."""


class SparseImpl(_LatentCache, MLAAttentionImpl, SharedTopkIndicesBuffer):
    """Takes the indexer's lists as they are: positions in each query's own sequence."""

    is_sparse = True
    supports_dense_mha_prefill = False

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        kv_cache_dtype: str,
        kv_lora_rank: int,
        indexer: Any = None,
        topk_indices_buffer: Tensor | None = None,
        sinks: Tensor | None = None,
        sliding_window: int | None = None,
        **_unused: Any,
    ) -> None:
        if sliding_window is not None:
            raise NotImplementedError("a window over sparse MLA is not served by the backend RAPT")
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.kv_cache_dtype, self.kv_lora_rank, self.sinks = kv_cache_dtype, kv_lora_rank, sinks
        self._options = _calls.fixed_options(scale)
        self.init_topk_indices_buffer(indexer, topk_indices_buffer)

    def record_logical_topk_ready(self) -> None:
        """Other backends turn the lists into slots on another stream, which this would start."""

    def forward_mqa(
        self, q: Any, kv_c_and_k_pe_cache: Tensor, attn_metadata: SparseStep, layer: Any
    ) -> tuple[Tensor, None]:
        lists = self.topk_indices_buffer[None, : attn_metadata.num_actual_tokens]
        options = attn_metadata.paging() | {"indices": lists, "sinks": self.sinks}
        return self._attend(q, kv_c_and_k_pe_cache, layer, **options), None
