"""DeepSeek's FP8 cache records, as views that `rapt.attention` reads where they lie."""

from typing import NamedTuple

import torch
from torch import Tensor

import rapt

E4M3 = torch.float8_e4m3fn
LATENT_DIM = 512
ROTARY_DIM = 64
V32_BYTES, V4_BYTES, V41_BYTES = 656, 584, 528
V4_SCALE_BYTES = 8


class Record(NamedTuple):
    """A key is its `latent` part and then its `rotary` one, if that is held apart."""

    latent: rapt.Quantized
    rotary: Tensor | None


def v32_views(records: Tensor) -> Record:
    """512 e4m3, a float32 scale for each 128, and 64 bfloat16."""
    data, scale, rotary = records.split([LATENT_DIM, 16, 2 * ROTARY_DIM], -1)
    latent = rapt.Quantized(data.view(E4M3), scale.view(torch.float32), "fp8", block=128)
    return Record(latent, rotary.view(torch.bfloat16))


def v4_views(pages: Tensor) -> Record:
    """A page's rows of 448 e4m3 and 64 bfloat16, and then its rows of 7 E8M0 and a spare byte."""
    page_size, row_bytes = pages.shape[1], V4_BYTES - V4_SCALE_BYTES
    rows, scales = pages.flatten(1).split([page_size * row_bytes, page_size * V4_SCALE_BYTES], 1)
    data, rotary = rows.unflatten(1, (page_size, 1, row_bytes)).split([448, 2 * ROTARY_DIM], -1)
    scale = scales.unflatten(1, (page_size, 1, V4_SCALE_BYTES))[..., :7]
    latent = rapt.Quantized(data.view(E4M3), scale, "fp8", block=64)
    return Record(latent, rotary.view(torch.bfloat16))


def v41_views(records: Tensor) -> Record:
    """512 e4m3, and an E8M0 scale for each 32."""
    data, scale = records.split([LATENT_DIM, 16], -1)
    return Record(rapt.Quantized(data.view(E4M3), scale, "mxfp8"), None)
