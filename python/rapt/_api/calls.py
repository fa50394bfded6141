"""Calling the binding: directly, or through PyTorch where that must see the call."""

import sys
from typing import Any

from rapt import _native


def call(name: str, *arguments: Any) -> Any:
    """Runs the binding's function of that name."""
    compiler = sys.modules.get("torch.compiler")
    if compiler is not None and (compiler.is_dynamo_compiling() or _native.is_watched(arguments)):
        from rapt._torch.calls import watched_call

        return watched_call(name, arguments)
    return getattr(_native, name)(*arguments)
