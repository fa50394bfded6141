"""How a row's inputs are stored in 8 bits."""

import math
from dataclasses import dataclass

import torch

import rapt
from rapt._core.reference import MXFP8_BLOCK, values_of
from rapt._integrations.mla_records import LATENT_DIM, V32_BYTES, v32_views

FORMATS = ("fp8", "mxfp8")
RECORDS = "records"  # DeepSeek V3.2's, which hold both k and v


@dataclass(frozen=True)
class Formats:
    """Each is one of FORMATS, or None for the row's own type. `kv` may also be RECORDS."""

    q: str | None = None
    kv: str | None = None
    element: str = "e4m3"
    v_along_tokens: bool = False

    def store(self, x: torch.Tensor, name: str, token_axis: int) -> "torch.Tensor | rapt.Quantized":
        format = self.q if name == "q" else self.kv
        if format is None:
            return x
        if format == RECORDS:
            return to_records(x)
        axis = token_axis if name == "v" and self.v_along_tokens else -1
        return rapt.quantize(x, format, element=self.element, block_axis=axis)


def to_records(keys: torch.Tensor) -> torch.Tensor:
    latent = rapt.quantize(keys[..., :LATENT_DIM], "fp8", block=128)
    parts = (latent.data, latent.scale, keys[..., LATENT_DIM:])
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def from_records(records: torch.Tensor) -> torch.Tensor:
    latent, rotary = v32_views(records)
    assert rotary is not None
    return torch.cat([values_of(torch, latent), rotary.float()], -1)


def row_bytes(format: str | None, dim: int, dtype: torch.dtype) -> int:
    """Of one token of one head, block scales included."""
    if format is None:
        return int(dim * dtype.itemsize)
    if format == RECORDS:
        return V32_BYTES
    return dim + (math.ceil(dim / MXFP8_BLOCK) if format == "mxfp8" else 0)
