"""rapt as vLLM's attention backend "RAPT". vLLM calls these functions through entry points.

It calls them wherever rapt is installed, so they load no backend, and must not raise.
"""

import os
import warnings
from typing import Any

__all__ = ["RELEASE", "choose_platform", "register"]

RELEASE = "0.36"
"""The tested release. vLLM's interface for backends changes with each one."""


def _is_tested_release() -> bool:
    import vllm

    if vllm.__version__.startswith(f"{RELEASE}."):
        return True
    warnings.warn(
        f"vLLM is version {vllm.__version__}; rapt needs {RELEASE}.x, so the attention backend "
        "RAPT is not available",
        stacklevel=1,
    )
    return False


def register() -> None:
    """Adds the name "RAPT" to vLLM's attention backends, and to its MLA prefill backends."""
    if not _is_tested_release():
        return
    from vllm.v1.attention.backends import registry
    from vllm.v1.attention.backends.mla.prefill import registry as prefill_registry

    if "RAPT" in registry.AttentionBackendEnum.__members__:
        return
    registry.register_backend("RAPT", "rapt.vllm._backends.Selector")
    prefill_registry.register_mla_prefill_backend("RAPT", "rapt.vllm._latent.Prefill")
    for names in (registry.AttentionBackendEnum, prefill_registry.MLAPrefillBackendEnum):
        # A spawned engine unpickles its configuration before it has loaded any plugin.
        names["RAPT"].__reduce_ex__ = lambda _protocol, names=names: (_registered, (names,))


def _registered(names: Any) -> Any:
    register()
    return names["RAPT"]


def choose_platform() -> str | None:
    """Under RAPT_VLLM_CPU=1, a CPU platform that lets the user choose "RAPT"."""
    if os.environ.get("RAPT_VLLM_CPU") == "1" and _is_tested_release():
        return "rapt.vllm._cpu.Platform"
    return None
