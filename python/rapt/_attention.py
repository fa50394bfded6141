"""Attention, and the explanation of how a call would run."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar, cast

from rapt import _native
from rapt._calls import call

Tensor: TypeAlias = Any
"""A NumPy array, a PyTorch tensor or any other object that speaks DLPack."""


# An option's annotation gives its type in the traced operator, and says what a list stands for.
Integers: TypeAlias = Annotated[Tensor | None, "integers"]
Floats: TypeAlias = Annotated[Tensor | None, "floats"]
Mask: TypeAlias = Annotated[Tensor | None, "mask"]
DType: TypeAlias = Annotated[Any, "dtype"]

Function = TypeVar("Function", bound=Callable[..., Any])


def _run_by_the_binding(declaration: Function) -> Function:
    """Implements a function of which only the signature and the docstring are written.

    The binding gets just the options that a call names: filling in every default would take Python
    a tenth of a short call's time.
    """

    @functools.wraps(declaration)
    def attention(*operands: Tensor, **options: Any) -> Any:
        compiler = sys.modules.get("torch.compiler")
        if compiler is None or not compiler.is_dynamo_compiling():
            try:
                result = _native.try_attention(operands, options)
                if result is not None:
                    return result
            except (TypeError, ValueError):
                pass  # Nothing was written. The full way serves `vmap`, or raises this again.
        declaration(*operands, **options)  # refuses what the signature does not take
        by_name = [options.pop(name) for name in ("q", "k", "v")[len(operands) :]]
        return call("attention", *operands, *by_name, options)

    return cast(Function, attention)


@_run_by_the_binding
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
) -> Any:
    """Computes softmax(scale * q k^T) v. Every option combines with every other.

    Args:
        q, k, v: Each `Quantized`, or of one float type, with any strides. k and v may have fewer
            heads than q, and v's head size may differ from q's.
        layout: "bhsd" for (B, H, S, D), "bshd" for (B, S, H, D), or "thd" for packed (T, H, D).
        scale: By default 1 / sqrt(D).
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
        out: Where to write the result.
        out_dtype: The result's type, by default q's, or bfloat16 if q is `Quantized`.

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


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How a call would run. `declined` maps each faster kernel to its reason."""

    kernel: str
    workspace_bytes: int
    declined: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{self.kernel} runs this call, with {self.workspace_bytes} bytes of workspace"]
        lines += [f"  {name} declined: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """Says what `attention` would do with the same arguments, and runs nothing."""
    return explanation_of(*_native.explain(q, k, v, options))


def explanation_of(kernel: str, workspace_bytes: int, declined: str) -> Explanation:
    reasons = dict(line.split(": ", 1) for line in declined.splitlines())
    return Explanation(kernel, workspace_bytes, reasons)
