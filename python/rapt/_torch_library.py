"""Defining PyTorch operators in the namespace `rapt`."""

from typing import Any

import torch

library = torch.library.Library("rapt", "FRAGMENT")


def define(schema: str, run: Any, outline: Any) -> Any:
    """An operator for both devices. `outline` gives its results' shapes and types."""
    name = library.define(schema)
    for device in ("CPU", "CUDA"):
        library.impl(name, run, device)
    torch.library.register_fake(f"rapt::{name}", outline, lib=library)
    return getattr(torch.ops.rapt, name).default
