"""8-bit tensors with their scales. Pickles name this module, so it cannot move."""

import dataclasses
from typing import Any, Self

from rapt._api.calls import call
from rapt._core.scaled import Scaled
from rapt._core.signature import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized(Scaled):
    """A tensor whose values are data * scale. Shapes and types are checked where it is used.

    Attributes:
        data: Of type float8_e4m3fn or float8_e5m2.
        scale: For "fp8", floats that broadcast to (B, H), where B counts a call's sequences.
            With `block`, floats or E8M0 bytes, shaped (*data.shape[:-1], ceil(D / block)).
            For "mxfp8", a uint8 e, meaning 2^(e - 127), for each 32 elements along `block_axis`.
        format: "fp8" or "mxfp8".
        block_axis: The last for q and k. For v, the last or that of its tokens.
        layout: That of `data`, if it is known. A call that takes other axes for its heads raises.
        per: What `quantize` chose "fp8" scales for, or None if they are the caller's. `append`
            saturates at the caller's scales, and refuses to at those that rapt chose.
        block: For "fp8", how many elements of a row share a scale, if rows have their own.
    """

    def _layout_or_own(self, layout: str | None) -> str:
        return (self.layout or "bhsd") if layout is None else layout

    def dequantize(self, layout: str | None = None) -> Any:
        """The values in float32. `layout` is by default the tensor's own, or else "bhsd"."""
        layout = self._layout_or_own(layout)
        self.check_axes("the tensor", layout, paged=False)
        return call("dequantize", self, layout)

    def to_f8_128x4(self, layout: str | None = None) -> Any:
        """The scales of a dense "mxfp8" tensor in cuDNN's F8_128x4 order, as a uint8 vector."""
        layout = self._layout_or_own(layout)
        self._check_layout("the tensor", layout)
        return call("export_scales", self, layout)

    @classmethod
    def from_f8_128x4(
        cls, data: Tensor, tiled: Tensor, *, block_axis: int = -1, layout: str = "bhsd"
    ) -> Self:
        """An "mxfp8" tensor of `data`, from scales of any shape in cuDNN's F8_128x4 order."""
        flat = tiled.reshape(-1) if hasattr(tiled, "reshape") else tiled
        scale = call("import_scales", (data, flat, block_axis, layout))
        return cls(data, scale, "mxfp8", block_axis=block_axis, layout=layout)


def quantize(
    x: Tensor,
    format: str,
    *,
    element: str = "e4m3",
    block_axis: int = -1,
    rounding: str = "up",
    per: str = "tensor",
    layout: str | None = None,
    block: int | None = None,
) -> Quantized:
    """Converts a float tensor of up to four axes to 8 bits, on its own device.

    Args:
        x: Its finite values choose the scales. An infinity stays one in e5m2, and is NaN in e4m3.
        format: "fp8" or "mxfp8".
        element: "e4m3" or "e5m2".
        block_axis: For "mxfp8", the axis along which 32 elements share a scale.
        rounding: For "mxfp8". "up" takes the least scale that clips nothing; "floor" is OCP's rule.
        per: For "fp8", what shares a scale: "tensor", "head" or "sequence_head".
            A scale leaves room for values 16 times as large as those of x.
        layout: That of x, for finding its heads; by default "bhsd". The result remembers it.
        block: For "fp8", in place of `per`: a scale for each so many elements of a row.
    """
    used = "bhsd" if layout is None else layout
    data, scale = call("quantize", (x, format, element, block_axis, rounding, per, used), block)
    # Only scales by head make the default layout a claim about x.
    return Quantized(
        data, scale, format, block_axis=block_axis, layout=layout if per == "tensor" else used,
        per=per if format == "fp8" and block is None else None, block=block,
    )  # fmt: skip
