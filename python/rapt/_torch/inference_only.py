"""Refusing what only training needs: dropout, and a backward pass."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from rapt._torch.library import define, library
from rapt._torch.private import may_have_tangents, run_below_autograd


def refuse_dropout(name: str, probability: float) -> NoReturn:
    raise NotImplementedError(
        f"{name} is {probability}; rapt is for inference, and needs 0, as after model.eval()"
    )


def _refuse_backward(*_arguments: Any) -> NoReturn:
    raise NotImplementedError("rapt is for inference: it has no backward pass")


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
    ctx.descriptors = [(each.shape, each.dtype) for each in inputs[1]]


def _backward(ctx: Any, incoming: torch.Tensor) -> tuple[None, list[torch.Tensor]]:
    return None, [_missing_gradient(incoming, shape, dtype) for shape, dtype in ctx.descriptors]


torch.library.register_autograd(_derived_from, _backward, setup_context=_note_inputs, lib=library)


def _has_tangent(given: Any) -> bool:
    return isinstance(given, torch.Tensor) and forward_ad.unpack_dual(given).tangent is not None


def _learned(inputs: Iterable[Any]) -> list[torch.Tensor]:
    """Those of a call's inputs that a backward pass would look for."""
    if may_have_tangents() and any(map(_has_tangent, inputs)):
        raise NotImplementedError("rapt is for inference: it has no forward-mode gradients")
    if not torch.is_grad_enabled():
        return []
    return [each for each in inputs if isinstance(each, torch.Tensor) and each.requires_grad]


def _takes_gradients(given: Any) -> bool:
    return isinstance(given, torch.Tensor) and given.is_floating_point()


def forward_only(result: Any, *inputs: Any) -> Any:
    """`result`, a tensor or several, such that a backward pass through it to `inputs` raises."""
    learned = _learned(inputs)
    if not learned:
        return result
    if isinstance(result, (tuple, list)):
        return type(result)([forward_only(each, *learned) for each in result])
    return _derived_from(result, learned) if _takes_gradients(result) else result


def note_writes(written: dict[str, Any], inputs: list[Any]) -> None:
    """Makes a backward pass through tensors that a call is about to write from `inputs` raise."""
    learned = _learned(inputs)
    if not learned:
        return
    for name, tensor in written.items():
        if not _takes_gradients(tensor) or tensor.dim() == 0:
            continue
        try:
            # Autograd records a write to a slice on the whole tensor, and an empty one is free.
            nothing = tensor[:0]
            nothing.copy_(_derived_from(nothing.detach(), learned))
        except RuntimeError as error:
            raise RuntimeError(
                f"autograd does not allow {name} to be written in place; "
                "the call needs torch.no_grad() or torch.inference_mode()"
            ) from error


def refuse_gradients(operator: Any, written: tuple[str, ...]) -> None:
    """Does both for an operator, so that a graph that holds it raises too.

    `written` names its first arguments, which it writes in place. Each is a tensor or a list.
    """

    def kernel(keys: Any, *arguments: Any) -> Any:
        inputs = [
            each for given in arguments for each in (given if type(given) is list else [given])
        ]
        for name, given in zip(written, arguments, strict=False):
            for each in given if type(given) is list else [given]:
                note_writes({name: each}, inputs)
        return forward_only(run_below_autograd(operator, keys, arguments), *inputs)

    library.impl(operator, kernel, "Autograd", with_keyset=True)
