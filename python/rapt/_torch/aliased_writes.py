"""Traced writes to views of one buffer that differ in type, as the fields of a record do.

PyTorch takes a plain view for a write to its whole buffer, but does not see that a view of another
type lies in it too. Writing the buffer back then undoes that other write.
"""

import torch

from rapt._torch.library import library


def _view_if_aliased(tensor: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor:
    aliased = any(tensor.untyped_storage() is other.untyped_storage() for other in others)
    return tensor.view(tensor.dtype) if aliased else tensor


# An operator, because `torch.compile` cannot trace a comparison of storages.
library.impl(
    library.define("view_if_aliased(Tensor(a) tensor, Tensor[] others) -> Tensor(a)"),
    _view_if_aliased,
    "CompositeImplicitAutograd",
)


def set_apart(written: list[torch.Tensor]) -> list[torch.Tensor]:
    """What one operator writes, such that each tensor is written back by itself."""

    def apart(tensor: torch.Tensor) -> torch.Tensor:
        others = [other for other in written if other.dtype != tensor.dtype]
        return torch.ops.rapt.view_if_aliased(tensor, others) if others else tensor

    return [apart(tensor) for tensor in written]
