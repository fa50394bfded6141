"""The signature of `rapt.attention`, which is the one list of its options. A new one goes last."""

import inspect
from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

Tensor: TypeAlias = Any
"""A NumPy array, a PyTorch tensor or any other object that speaks DLPack."""


# An option's annotation gives its type in the traced operator, and says what a list stands for.
Integers: TypeAlias = Annotated[Tensor | None, "integers"]
Floats: TypeAlias = Annotated[Tensor | None, "floats"]
Mask: TypeAlias = Annotated[Tensor | None, "mask"]
DType: TypeAlias = Annotated[Any, "dtype"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    layout: str = "bhsd",
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] = (-1, -1),
    q_offset: int | Tensor | None = None,
    softcap: float = 0.0,
    mask: Mask = None,
    alibi_slopes: Floats = None,
    sinks: Floats = None,
    q_lens: Integers = None,
    kv_lens: Integers = None,
    kv_starts: Integers = None,
    cu_seqlens_q: Integers = None,
    cu_seqlens_kv: Integers = None,
    page_table: Integers = None,
    num_splits: int | None = None,
    batch_invariant: bool = False,
    kernel: str | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    out_dtype: DType = None,
    qv: Tensor | None = None,
    indices: Integers = None,
    index_block: Sequence[int] = (1, 1),
    key_ranges: Integers = None,
    shared_prefix: int | Tensor | None = None,
) -> Any:
    """Computes softmax(scale * q k^T) v. Every option combines with every other.

    Args:
        q, k, v: Each `Quantized`, or of one float type, with any strides. k and v may have fewer
            heads than q, and v's head size may differ from q's.
        layout: "bhsd" for (B, H, S, D), "bshd" for (B, S, H, D), or "thd" for packed (T, H, D).
        scale: By default 1 / sqrt(D), or 1 / sqrt(D + Dv) with qv.
        causal: A query at position p sees the keys up to p.
        window: (left, right): it sees keys from p - left to p + right. -1 leaves a side open.
        q_offset: Query i has position i + q_offset; an int or (B,). By default a sequence's last
            query has the position of its last key.
        softcap: Scores become softcap * tanh(score / softcap), before any bias. 0 is off.
        mask: Broadcasts to (B, Hq, Sq, Skv). True attends; a float is added to the score.
        alibi_slopes: (Hq,) or (B, Hq) floats: adds -slope * abs(p - j) for key j.
        sinks: (Hq,) floats: one more logit in each row's denominator.
        q_lens, kv_lens: (B,): the valid tokens of each sequence.
        kv_starts: (B,): keys before this index are padding.
        cu_seqlens_q, cu_seqlens_kv: (B + 1,) prefix sums for "thd", where each side needs these,
            its lengths, or both.
        page_table: (B, max_pages), with kv_lens. k and v are then pools of pages.
        num_splits: Cuts the keys into this many parts. By default chosen from the lengths.
        batch_invariant: A sequence gets the same bits whatever else is in the batch.
        kernel: Forces one of `kernels()`.
        return_lse: Also returns the log of each row's denominator, (B, Hq, Sq) or (Hq, T).
        out: Where to write the result. If it is `Quantized`, the result is rounded once: it is
            divided by the scales of heads, or else gets new scales for its blocks.
        out_dtype: The result's type, by default q's, or bfloat16 if q is `Quantized`.
        qv: Shaped like q, with v's head size. A score is then scale * (q.k + qv.v).
        indices: Broadcasts to (B, Hkv, Sq, n), or (Hkv, T, n): a query sees only the keys that its
            list names. An entry below 0, or past the valid keys, names none.
        index_block: (rows, keys): one list serves `rows` queries, and entry e names the keys from
            e * keys up to (e + 1) * keys.
        key_ranges: Broadcasts to (B, Sq, 2), or (T, 2): a query sees only the keys from its first
            number up to, but not including, its second.
        shared_prefix: With page_table, an int or a tensor of one: the sequences hold their first so
            many keys in the same pages, which are then read once. The result is the same.

    Returns:
        The output, of q's kind, device and layout; or (output, lse).

    Raises:
        ValueError: For a bad shape or value, before anything is written.
        TypeError: For a bad type, likewise.
        NotImplementedError: If the forced kernel cannot serve the call, and in a backward pass.
    """


OPTIONS = {
    name: each
    for name, each in inspect.signature(attention).parameters.items()
    if each.kind is each.KEYWORD_ONLY
}
