"""What a server needs beside attention: filling a cache, and combining partial results."""

from collections.abc import Iterable

from rapt._api.calls import call
from rapt._core.signature import Tensor


def merge(
    outs: Iterable[Tensor],
    lses: Iterable[Tensor],
    *,
    layout: str = "bhsd",
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Combines results over disjoint keys into the (out, lse) of one call over all of them.

    Args:
        outs, lses: What `attention(..., return_lse=True)` gave for each part, as lists or stacked
            along a first axis. Where an LSE is infinite, that part's output is ignored. Give
            `sinks` to exactly one part.
        layout: That of the outputs.
        out: Where to write the output. It has the parts' shape, and overlaps none. It has their
            type, or is `Quantized` as for `attention`.
    """
    out_parts, lse_parts = _parts("outs", outs), _parts("lses", lses)
    if len(lse_parts) != len(out_parts):
        raise ValueError(f"lses has {len(lse_parts)} parts; it needs the {len(out_parts)} of outs")
    return call("merge", out_parts, lse_parts, layout, out)


def _parts(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    try:
        iterator = iter(tensors)
    except TypeError:
        raise TypeError(f"{name} is {tensors!r:.80}; it needs a list of tensors") from None
    parts = list(iterator)
    if not parts:
        raise ValueError(f"{name} has 0 parts; it needs 1 or more")
    return parts


def append(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    *,
    kv_lens: Tensor | None = None,
    layout: str = "bhsd",
    cu_seqlens: Tensor | None = None,
    page_table: Tensor | None = None,
    slots: Tensor | None = None,
) -> None:
    """Writes new tokens in place, after the first `kv_lens` of each sequence, or at `slots`.

    Args:
        k_cache, v_cache: (B, H, capacity, D) for "bhsd", otherwise (B, capacity, H, D). With a
            page table or slots they are pools, as `attention` takes them. A `Quantized` cache gets
            the tokens quantised: with new scales for its blocks, or else by those of its heads.
        k, v: The new tokens, in `layout` and of the type of any cache that is not `Quantized`.
            For a latent cache, v and v_cache are None.
        kv_lens: (B,): the tokens that each sequence has already. It is left as it is.
        layout: "bhsd", "bshd" or "thd".
        cu_seqlens: (B + 1,) prefix sums of the new tokens, which are then packed, (T, H, D).
        page_table: (B, max_pages).
        slots: (T,), in place of those three: token t of packed k and v goes to row
            slots[t] % page_size of page slots[t] // page_size. A negative slot is skipped.

    Raises:
        TypeError: With neither `kv_lens` nor `slots`.
        ValueError: On the CPU, if a token has no place in the cache, or is too large for a scale
            that `quantize` chose. On a GPU the next attention gives NaN.
    """
    if kv_lens is None and slots is None:
        raise TypeError("kv_lens is None; it needs a tensor, or slots in its place")
    call("append", (k_cache, v_cache, k, v, kv_lens, layout, cu_seqlens, page_table, slots))
