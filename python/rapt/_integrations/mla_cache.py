"""A cache of FlashMLA: its formats, and its slots, as `rapt.attention` takes them."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from rapt._integrations import flash, mla_records
from rapt._integrations.flash import Options
from rapt._integrations.mla_records import LATENT_DIM, ROTARY_DIM, V4_BYTES, V32_BYTES, V41_BYTES
from rapt._torch.tensors import require_tensor

Part: TypeAlias = "tuple[Cache, Options]"

# By the head size and a token's bytes.
_VIEWS = {
    (LATENT_DIM + ROTARY_DIM, V32_BYTES): mla_records.v32_views,
    (LATENT_DIM, V4_BYTES): mla_records.v4_views,
    (LATENT_DIM, V41_BYTES): mla_records.v41_views,
}


def require_shape(name: str, tensor: Tensor, **axes: int | None) -> None:
    """An axis of None may have any extent."""
    extents = list(axes.values())
    if tensor.dim() != len(extents) or any(
        wanted is not None and wanted != extent
        for wanted, extent in zip(extents, tensor.shape, strict=True)
    ):
        words = (axis if wanted is None else f"{axis}={wanted}" for axis, wanted in axes.items())
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it needs ({', '.join(words)})")


class Cache:
    """Pages of keys, in q's type or as records, whose first `v_dim` columns are the values."""

    def __init__(self, name: str, pages: Tensor, q: Tensor, v_dim: int, has_records: bool) -> None:
        require_tensor(name, pages)
        require_shape(name, pages, pages=None, page_size=None, kv_heads=None, dim=None)
        self.name, self.pages, self.v_dim, self.has_records = name, pages, v_dim, has_records
        self.q = q
        if has_records:
            self._check_records(q)
            self.pages = pages.view(torch.uint8)
        elif pages.dtype.itemsize == 1:
            raise TypeError(f"{name} has type {pages.dtype}; it needs q's, or is_fp8_kvcache")
        elif pages.shape[-1] != q.shape[-1]:
            raise ValueError(
                f"{name} has shape {tuple(pages.shape)}; it needs q's head size, {q.shape[-1]}"
            )
        elif not 0 < v_dim <= q.shape[-1]:
            raise ValueError(f"the values' head size is {v_dim}; it needs 1 to q's, {q.shape[-1]}")

    def _check_records(self, q: Tensor) -> None:
        name, pages = self.name, self.pages
        if pages.dtype.itemsize != 1:
            raise TypeError(f"{name} has type {pages.dtype}; with is_fp8_kvcache it needs bytes")
        width = pages.shape[-1]
        if (q.shape[-1], width) not in _VIEWS or self.v_dim != LATENT_DIM or pages.shape[2] != 1:
            raise ValueError(
                f"{name} has shape {tuple(pages.shape)}, for head sizes {q.shape[-1]} and "
                f"{self.v_dim}; it needs one KV head, of 656 bytes for 576 and 512, or of 584 or "
                "528 bytes for 512 and 512"
            )
        if width != V41_BYTES and q.dtype != torch.bfloat16:
            raise TypeError(f"q has type {q.dtype}; it needs bfloat16, as in the records of {name}")
        if not (pages[:1] if width == V4_BYTES else pages[:1, :1]).is_contiguous():
            unit = "page" if width == V4_BYTES else "record"
            raise ValueError(f"{name} has strides {pages.stride()}; each {unit} must be contiguous")

    def at_slots(self, slots: Tensor, options: Options) -> Part:
        """For sequences of one query, each of which sees the slots in its row of `slots`."""
        count, page_size, heads, width = self.pages.shape
        if heads != 1:
            raise ValueError(f"{self.name} has {heads} KV heads; with lists of slots it needs 1")
        evenly_spaced = self.pages.stride(0) == page_size * self.pages.stride(1)
        has_scales_apart = self.has_records and width == V4_BYTES
        if count <= 1 or page_size == 0 or (evenly_spaced and not has_scales_apart):
            pool = self.pages.flatten(0, 1).expand(len(slots), -1, -1, -1)
            whole = Cache(self.name, pool, self.q, self.v_dim, self.has_records)
            return whole, options | {"indices": slots[:, None, None]}
        # Each entry gets a page of its own, since a table of the pool would grow with the cache.
        held = slots.clamp(0, count * page_size - 1)
        keys = slots.shape[1] * page_size
        firsts = torch.arange(0, keys, page_size, dtype=slots.dtype, device=slots.device)
        return self, options | {
            "page_table": held // page_size,
            "kv_lens": slots.new_full((len(slots),), keys),
            "indices": torch.where(held == slots, firsts + held % page_size, -1)[:, None, None],
        }

    def attend(self, q: Tensor, out: Tensor, options: Options) -> Tensor:
        """Writes `out`, and gives the LSE."""
        names = {"page_table": "block_table", "kv_lens": "cache_seqlens", "k": self.name}
        options = options | {"layout": "bshd", "return_lse": True, "out_dtype": out.dtype}

        def run(q: Tensor, k: Any, v: Any, into: Tensor, qv: Tensor | None = None) -> Any:
            return flash.attend(q, k, v, options | {"out": into, "qv": qv}, names=names)[1]

        if not self.has_records:
            return run(q, self.pages, self.pages[..., : self.v_dim], out)
        latent, rotary = _VIEWS[q.shape[-1], self.pages.shape[-1]](self.pages)
        if rotary is None:
            return run(q, latent, latent, out)
        split = q.shape[-1] - ROTARY_DIM
        q_latent, q_rotary = q[..., :split], q[..., split:]
        if split < self.v_dim:  # the rotary part is a value too, and a call has one format for v
            run(q_latent, latent, rotary, out[..., split:], qv=q_rotary)
        return run(q_rotary, rotary, latent, out[..., :split], qv=q_latent)
