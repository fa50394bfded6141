"""8-bit tensors with their scales."""

import dataclasses
from typing import Any, Self

from rapt import _native
from rapt._attention import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor whose values are data * scale. Shapes and types are checked where it is used.

    Attributes:
        data: Of type float8_e4m3fn or float8_e5m2.
        scale: For "fp8", float32 of shape (), (H,) or (B, H), where B counts a call's sequences.
            For "mxfp8", a uint8 e, meaning 2^(e - 127), for each 32 elements along `block_axis`.
        format: "fp8" or "mxfp8".
        block_axis: The last for q and k. For v, the last or that of its tokens.
    """

    data: Tensor
    scale: Tensor
    format: str
    block_axis: int = dataclasses.field(default=-1, kw_only=True)

    def __post_init__(self) -> None:
        if self.format not in ("fp8", "mxfp8"):
            raise ValueError(f"format is {self.format!r:.80}; it needs 'fp8' or 'mxfp8'")

    def dequantize(self, layout: str = "bhsd") -> Any:
        """The values in float32. `layout` matters only to scales of shape (H,) or (B, H)."""
        return _native.dequantize(self, layout)

    def to_f8_128x4(self, layout: str = "bhsd") -> Any:
        """The scales of a dense "mxfp8" tensor in cuDNN's F8_128x4 order, as a uint8 vector."""
        return _native.export_scales(self, layout)

    @classmethod
    def from_f8_128x4(
        cls, data: Tensor, tiled: Tensor, *, block_axis: int = -1, layout: str = "bhsd"
    ) -> Self:
        """An "mxfp8" tensor of `data`, from scales of any shape in cuDNN's F8_128x4 order."""
        flat = tiled.reshape(-1) if hasattr(tiled, "reshape") else tiled
        scale = _native.import_scales((data, flat, block_axis, layout))
        return cls(data, scale, "mxfp8", block_axis=block_axis)


def quantize(
    x: Tensor,
    format: str,
    *,
    element: str = "e4m3",
    block_axis: int = -1,
    rounding: str = "up",
    per: str = "tensor",
    layout: str = "bhsd",
) -> Quantized:
    """Converts a float tensor of up to four axes to 8 bits, on its own device.

    Args:
        x: Its finite values choose the scales. An infinity stays one in e5m2, and is NaN in e4m3.
        format: "fp8" or "mxfp8".
        element: "e4m3" or "e5m2".
        block_axis: For "mxfp8", the axis along which 32 elements share a scale.
        rounding: For "mxfp8". "up" takes the least scale that clips nothing; "floor" is OCP's rule.
        per: For "fp8", what shares a scale: "tensor", "head" or "sequence_head".
        layout: That of x, for finding its heads.
    """
    data, scale = _native.quantize((x, format, element, block_axis, rounding, per, layout))
    return Quantized(data, scale, format, block_axis=block_axis)
