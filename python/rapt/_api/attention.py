"""Attention, and the explanation of how a call would run."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from rapt import _native
from rapt._api.calls import call
from rapt._core import signature
from rapt._core.signature import Tensor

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

    attention.__module__ = __name__  # where pickle finds it
    _native.enter_directly(attention)
    return cast(Function, attention)


attention = _run_by_the_binding(signature.attention)


@dataclasses.dataclass(frozen=True)
class Explanation:
    """How a call would run. `declined` maps each faster kernel to its reason.

    `prefix_kernel` reads a shared prefix, if the call shares one, and `kernel` the other keys.
    """

    kernel: str
    workspace_bytes: int
    declined: dict[str, str]
    prefix_kernel: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.kernel} runs this call, with {self.workspace_bytes} bytes of workspace"]
        if self.prefix_kernel:
            lines.append(f"  {self.prefix_kernel} reads the shared prefix")
        lines += [f"  {name} declined: {reason}" for name, reason in self.declined.items()]
        return "\n".join(lines)


def explain(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Explanation:
    """Says what `attention` would do with the same arguments, and runs nothing."""
    return explanation_of(*_native.explain(q, k, v, options))


def explanation_of(
    kernel: str, workspace_bytes: int, declined: str, prefix_kernel: str = ""
) -> Explanation:
    reasons = dict(line.split(": ", 1) for line in declined.splitlines())
    return Explanation(kernel, workspace_bytes, reasons, prefix_kernel or None)
