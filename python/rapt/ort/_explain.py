"""Says what rapt would do with each attention of a model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rapt import _native
from rapt.ort._plugin import Model, device_name
from rapt.ort._rewrite import plan_of

if TYPE_CHECKING:
    from rapt.ort._graph.plan import Finding
    from rapt.ort._graph.sizes import Sizes

# Of rapt.h.
_DTYPES = {"float16": 0x210, "float32": 0x220, "float64": 0x240, "bfloat16": 0x410}
# These stand for what the graph leaves open.
_TOKENS, _HEAD_SIZE, _PAGE_SIZE = 512, 64, 256


@dataclass(frozen=True)
class Explanation:
    """One attention of a model. It has either a `kernel` or a `reason`."""

    node: str
    operator: str  # "Softmax" for attention that is spelt out
    kernel: str | None
    decode_kernel: str | None  # that of a single query, where the graph allows one
    reason: str | None

    def __str__(self) -> str:
        outcome = self.kernel or f"left to ONNX Runtime: {self.reason}"
        if self.decode_kernel not in (None, self.kernel):
            outcome += f", or {self.decode_kernel} for one query"
        return f"{self.node} ({self.operator}): {outcome}"


def _kernel(sizes: "Sizes", queries: int, device: str) -> str:
    kv_heads = sizes.kv_heads or 1
    heads = sizes.heads if sizes.heads and sizes.heads % kv_heads == 0 else kv_heads
    dim = sizes.dim or sizes.v_dim or _HEAD_SIZE
    keys = sizes.keys or max(queries, _TOKENS)
    return _native.kernel_for_sizes(
        [sizes.batch or 1, heads, kv_heads, queries, keys, dim, sizes.v_dim or dim],
        _DTYPES[sizes.dtype or "float32"],
        None if device == "cpu" else int(device.partition(":")[2]),
        sizes.masked,
        sizes.softcap,
        _PAGE_SIZE if sizes.page_size is None else sizes.page_size,
    )


def explanations(findings: Sequence["Finding"], device: str) -> list[Explanation]:
    def explanation(finding: "Finding") -> Explanation:
        kernel = decode_kernel = None
        if sizes := finding.sizes:
            kernel = _kernel(sizes, sizes.queries or _TOKENS, device)
            decode_kernel = _kernel(sizes, 1, device) if sizes.queries in (None, 1) else None
        return Explanation(finding.name, finding.operator, kernel, decode_kernel, finding.reason)

    return list(map(explanation, findings))


def explain(model: Model, *, device: str = "cpu") -> list[Explanation]:
    """For each attention in the model: the kernel that takes it, or why none does."""
    device = device_name(device)
    return explanations(plan_of(model, device).findings, device)


def why_none_is_taken(findings: Sequence["Finding"]) -> str:
    counts = Counter(finding.reason for finding in findings)
    firsts = {finding.reason: finding.name for finding in reversed(findings)}
    reasons = (
        f"{firsts[reason]!r}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
        for reason, count in counts.items()
    )
    return "; ".join(reasons) or "it found no attention operator, and no Softmax between MatMuls"
