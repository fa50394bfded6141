"""A layer of attention over keys and values."""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import rapt
from rapt.vllm import _calls
from rapt.vllm._steps import Step, may_share_prefix, sight_of


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype, self.sinks = kv_cache_dtype, sinks
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._reach = -1 if sliding_window is None else sliding_window - 1
        self._options = _calls.fixed_options(scale)
        if logits_soft_cap:
            self._options["softcap"] = logits_soft_cap
        if alibi_slopes is not None:
            # vLLM builds a model with its device as the default.
            self._options["alibi_slopes"] = torch.tensor(alibi_slopes, dtype=torch.float32)

    def fused_output_quant_supported(self, quant_key: Any) -> bool:
        return _calls.quantizes_output(quant_key)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache and kv_cache.numel() > 0:
            _calls.append(self._pools(layer, kv_cache), key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_block_scale is not None:
            raise NotImplementedError("output_block_scale is not served by the backend RAPT")
        step = attn_metadata
        if step is None:  # vLLM is measuring the model's memory
            return output.zero_()
        options = self._options | self._visibility(layer, step)
        options["sinks"] = self.sinks
        if self._has_cache:
            key, value = self._pools(layer, kv_cache)
            options |= step.paging()
            if step.shared_prefix is not None and may_share_prefix(layer):
                options["shared_prefix"] = step.shared_prefix
        else:
            options["cu_seqlens_q"] = options["cu_seqlens_kv"] = step.query_start_loc

        q: Any = query[: step.num_actual_tokens]
        out = output[: step.num_actual_tokens]
        if step.is_decode and self._has_cache and not step.key_ranges:
            # Dense queries spare the launch that looks for a prompt's chunks.
            q, out, options["layout"] = q.unsqueeze(1), out.unsqueeze(1), "bshd"
            del options["cu_seqlens_q"]
        if q.dtype.itemsize == 1:  # a few models quantise it themselves
            q = rapt.Quantized(q, layer._q_scale, "fp8")
            options["out_dtype"] = output.dtype if output_scale is None else None
        rapt.attention(q, key, value, out=_calls.scaled_output(out, output_scale), **options)
        return output

    def _pools(self, layer: Any, kv_cache: Tensor) -> tuple[Any, Any]:
        """vLLM's cache is (pages, heads, page size, K beside V), with any strides."""
        k, v = kv_cache.transpose(1, 2).tensor_split([self.head_size], -1)
        return (
            _calls.cached_values(k, self.kv_cache_dtype, layer._k_scale),
            _calls.cached_values(v, self.kv_cache_dtype, layer._v_scale),
        )

    def _visibility(self, layer: Any, step: Step) -> dict[str, Any]:
        # An image never reaches back past the window: vLLM clamps a longer one, or drops it.
        if (ranges := step.key_ranges.get(sight_of(layer))) is not None:
            return {"key_ranges": ranges, "window": (self._reach, -1)}
        return {"causal": step.causal and self._has_cache, "window": (self._reach, self._reach)}
