"""From vLLM's description of a step to the options of `rapt.attention`, once for many layers."""

import dataclasses
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

from rapt.vllm._prefix import PrefixFinder

Sight: TypeAlias = tuple[int | None, bool]
"""A layer's window, and whether its image tokens see their whole image."""

_ALL_KEYS = 2**30


def sight_of(layer: Any) -> Sight:
    return layer.sliding_window, layer.use_mm_prefix


def may_share_prefix(layer: Any) -> bool:
    """A window leaves the prefix behind, and a drafter's graphs are replayed with no `build`."""
    return layer.sliding_window is None and not layer.is_draft_layer


@dataclasses.dataclass
class Step:
    """vLLM's attention metadata. Some models read the fields that have vLLM's names."""

    num_actual_tokens: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool | Tensor
    # One row for each sequence, in any replay too. Only padding, at the end, has no query.
    is_decode: bool
    shared_prefix: Tensor | None = None
    # In place of `causal`, for layers whose queries see past themselves only here and there.
    key_ranges: dict[Sight, Tensor] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, common: Any) -> Any:
        return cls(
            common.num_actual_tokens,
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.causal,
            common.max_query_len == 1 and common.num_actual_tokens == len(common.seq_lens),
        )

    def paging(self) -> dict[str, Tensor]:
        return {
            "cu_seqlens_q": self.query_start_loc,
            "kv_lens": self.seq_lens,
            "page_table": self.block_table[: len(self.seq_lens)],
        }


class Builder(AttentionMetadataBuilder):
    # A step is only views of buffers that vLLM updates in place.
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[n] for n in layer_names]
        self._may_share = any(map(may_share_prefix, layers))
        self._prefixes = PrefixFinder(kv_cache_spec.block_size, vllm_config, device)
        tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._ranges = {
            sight: torch.empty(tokens, 2, dtype=torch.int32, device=device)
            for sight in set(map(sight_of, layers))
        }

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        # A graph is captured with no image, so it could not serve a prompt that has one.
        if vllm_config.model_config.is_mm_prefix_lm:
            return AttentionCGSupport.UNIFORM_BATCH
        return AttentionCGSupport.ALWAYS

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Step:
        common = common_attn_metadata
        step = Step.of(common)
        if self._shares(common):
            step.shared_prefix = self._prefixes.find(common)
        image_ends = self._image_ends(common)
        for sight in self._ranges:
            window, sees_images = sight
            ends = image_ends if sees_images else None
            if ends is not None or isinstance(common.causal, Tensor):
                step.key_ranges[sight] = self._ranges[sight][: common.num_actual_tokens].zero_()
                step.key_ranges[sight][:, 1] = _key_ends(common, window, ends)
        return step

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Step:
        step = self.build(0, common_attn_metadata)
        if self._shares(common_attn_metadata):
            step.shared_prefix = self._prefixes.for_graph(common_attn_metadata.num_reqs)
        return step

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        """There is nothing to update."""

    def _shares(self, common: Any) -> bool:
        return self._may_share and common.causal is True

    def _image_ends(self, common: Any) -> Tensor | None:
        """The position after each token's image, or 0. None if the step has no image token."""
        if not any((common.mm_req_doc_ranges or {}).values()):
            return None
        images = np.full((common.num_actual_tokens, 2), -1, np.int32)
        lengths = common.query_start_loc_cpu, common.seq_lens_cpu_upper_bound
        if not fill_mm_prefix_query_ranges(images, common.mm_req_doc_ranges, *lengths):
            return None
        return torch.from_numpy(images[:, 1] + 1).to(self.device, non_blocking=True)


def _key_ends(common: Any, window: int | None, image_ends: Tensor | None) -> Tensor:
    """The position after the last key that each token sees."""
    last_rows = common.query_start_loc[1:]
    rows = torch.arange(common.num_actual_tokens, dtype=last_rows.dtype, device=last_rows.device)
    sequences = torch.searchsorted(last_rows, rows, right=True).clamp_(max=len(last_rows) - 1)
    positions = rows + (common.seq_lens - last_rows)[sequences]
    ahead = window or _ALL_KEYS
    if isinstance(common.causal, Tensor):
        ends = positions + torch.where(common.causal[sequences].bool(), 1, ahead)
    else:
        ends = positions + (1 if common.causal else ahead)
    return ends if image_ends is None else torch.maximum(ends, image_ends)
