"""Refusing what only training needs: dropout, and a backward pass."""

from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from rapt._torch_ops import define, library


def refuse_dropout(name: str, probability: float) -> NoReturn:
    raise NotImplementedError(
        f"{name} is {probability}; rapt is for inference, and needs 0, as after model.eval()"
    )


def _refuse_backward(*_arguments: Any) -> NoReturn:
    raise NotImplementedError("rapt is for inference: its attention has no backward pass")


# An operator, because torch.compile traces the backward pass of a call that may never have one.
_missing_gradient = define(
    "missing_gradient(Tensor incoming, SymInt[] shape, ScalarType dtype) -> Tensor",
    _refuse_backward,
    lambda incoming, shape, dtype: incoming.new_empty(shape, dtype=dtype),
)
_derived_from = define(
    "derived_from(Tensor result, Tensor[] inputs) -> Tensor",
    lambda result, _inputs: result.clone(),
    lambda result, _inputs: torch.empty_like(result),
)


def _note_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.outlines = [(each.shape, each.dtype) for each in inputs[1]]


def _backward(ctx: Any, incoming: torch.Tensor) -> tuple[None, list[torch.Tensor]]:
    return None, [_missing_gradient(incoming, shape, dtype) for shape, dtype in ctx.outlines]


torch.library.register_autograd(_derived_from, _backward, setup_context=_note_inputs, lib=library)


def _has_tangent(given: Any) -> bool:
    return isinstance(given, torch.Tensor) and forward_ad.unpack_dual(given).tangent is not None


def forward_only(result: Any, *inputs: Any) -> Any:
    """`result`, a tensor or a tuple, such that a backward pass through it to `inputs` raises."""
    if forward_ad._current_level >= 0 and any(map(_has_tangent, inputs)):
        raise NotImplementedError("rapt is for inference: it has no forward-mode gradients")
    if not torch.is_grad_enabled():
        return result
    learned = [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]
    if not learned:
        return result
    if isinstance(result, tuple):
        return tuple([_derived_from(each, learned) for each in result])
    return _derived_from(result, learned)
