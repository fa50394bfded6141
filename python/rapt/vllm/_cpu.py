"""vLLM's CPU platform, but for taking the backend "RAPT". The stock one takes only its own."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform


def _is_rapt(backend: Any) -> bool:
    return backend is not None and backend.name == "RAPT"


class Platform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if not _is_rapt(selected_backend):
            return super().get_attn_backend_cls(selected_backend, attn_selector_config, num_heads)
        backend = selected_backend.get_class()
        configuration = attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=None, **configuration):
            raise ValueError(f"the backend RAPT cannot serve this model: {'; '.join(reasons)}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from vllm.config import get_current_vllm_config  # which imports the platform

        chosen = get_current_vllm_config().attention_config.mla_prefill_backend
        if _is_rapt(chosen):
            return chosen.get_class()
        return super().get_mla_prefill_backend_cls(mla_selector_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        """Undoes the limits that the stock platform sets for the sake of its own MLA."""
        scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
        limited = [
            (scheduler, "enable_chunked_prefill"),
            (scheduler, "max_num_batched_tokens"),
            (cache, "enable_prefix_caching"),
        ]
        asked = [(config, name, getattr(config, name)) for config, name in limited]
        super().check_and_update_config(vllm_config)
        if _is_rapt(vllm_config.attention_config.backend):
            for config, name, value in asked:
                setattr(config, name, value)
