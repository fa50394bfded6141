"""An 8-bit tensor with its scales, as the binding and the operators take it."""

import dataclasses
from typing import Any

from rapt._core.signature import Tensor

_HEAD_AXES = {"bhsd": -3, "bshd": -2, "thd": -2}


def _has_several_heads(scale: Any) -> bool:
    if isinstance(scale, (list, tuple)):
        return len(scale) > 1 or any(_has_several_heads(row) for row in scale)
    shape: Any = getattr(scale, "shape", ())
    return len(shape) > 0 and shape[-1] > 1


@dataclasses.dataclass(frozen=True, eq=False)
class Scaled:
    """The fields of a `rapt.Quantized`, which documents them, without its conversions."""

    data: Tensor
    scale: Tensor
    format: str
    block_axis: int = dataclasses.field(default=-1, kw_only=True)
    layout: str | None = dataclasses.field(default=None, kw_only=True)
    per: str | None = dataclasses.field(default=None, kw_only=True)
    block: int | None = dataclasses.field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if self.format not in ("fp8", "mxfp8"):
            raise ValueError(f"format is {self.format!r:.80}; it needs 'fp8' or 'mxfp8'")
        if self.layout not in (None, *_HEAD_AXES):
            raise ValueError(f"layout is {self.layout!r:.80}; it needs 'bhsd', 'bshd' or 'thd'")
        if self.per not in (None, "tensor", "head", "sequence_head"):
            raise ValueError(
                f"per is {self.per!r:.80}; it needs 'tensor', 'head' or 'sequence_head'"
            )
        if self.block is None:
            return
        if self.format != "fp8":
            raise ValueError(f"block is {self.block!r:.80}; it needs to be left out for 'mxfp8'")
        if self.per is not None:
            raise ValueError(f"per is {self.per!r}; it needs to be left out with block")
        if self.block_axis not in (-1, getattr(self.data, "ndim", 0) - 1):
            raise ValueError(f"block_axis is {self.block_axis!r:.80}; block needs the last axis")

    def check_axes(self, name: str, layout: str, paged: bool) -> None:
        """Raises if a call in `layout` would apply "fp8" scales along axes that are not theirs."""
        if self.format != "fp8" or self.block or self.per == "tensor" or self.layout is None:
            return
        if paged and self.per == "sequence_head":
            raise ValueError(
                f"{name} is a pool with a scale for each page and head; it needs per='head' or "
                "'tensor', since a pool does not tell its sequences apart"
            )
        if layout != self.layout and _has_several_heads(self.scale):
            self._check_layout(name, layout)

    def _check_layout(self, name: str, layout: str) -> None:
        # The call itself names a layout that does not exist.
        if self.layout is None or layout not in tuple(_HEAD_AXES):
            return
        if _HEAD_AXES[layout] != _HEAD_AXES[self.layout]:
            raise ValueError(
                f"{name} has scales for layout {self.layout!r}, and layout is {layout!r}; "
                "it needs to be quantised with the layout that it is used in"
            )
