"""How a row's inputs are stored in 8 bits."""

import math
from dataclasses import dataclass

import torch

import rapt
from rapt._core.reference import MXFP8_BLOCK

FORMATS = ("fp8", "mxfp8")


@dataclass(frozen=True)
class Formats:
    """Each is one of FORMATS, or None for the row's own type."""

    q: str | None = None
    kv: str | None = None
    element: str = "e4m3"
    v_along_tokens: bool = False

    def store(self, x: torch.Tensor, name: str, token_axis: int) -> "torch.Tensor | rapt.Quantized":
        format = self.q if name == "q" else self.kv
        if format is None:
            return x
        axis = token_axis if name == "v" and self.v_along_tokens else -1
        return rapt.quantize(x, format, element=self.element, block_axis=axis)


def row_bytes(format: str | None, dim: int, dtype: torch.dtype) -> int:
    """Of one token of one head, block scales included."""
    if format is None:
        return int(dim * dtype.itemsize)
    return dim + (math.ceil(dim / MXFP8_BLOCK) if format == "mxfp8" else 0)
