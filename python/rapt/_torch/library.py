"""Defining PyTorch operators in the namespace `rapt`."""

from typing import Any

import torch

library = torch.library.Library("rapt", "FRAGMENT")


def define(schema: str, run: Any, fake: Any) -> Any:
    """An operator for both devices. `fake` gives its results for fake tensors."""
    name = library.define(schema)
    for device in ("CPU", "CUDA"):
        library.impl(name, run, device)
    torch.library.register_fake(f"rapt::{name}", fake, lib=library)
    return getattr(torch.ops.rapt, name).default
