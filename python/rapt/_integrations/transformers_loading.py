"""Whether a model can use rapt, which Transformers asks only of its own attentions."""

import inspect
import sys
from typing import Any

import torch

from rapt._integrations.transformers_private import (
    INTERFACE_NAMES,
    PreTrainedModel,
    attention_class_tables,
    unserved_layer,
)


def keep_own_attention(model: Any, name: str) -> None:
    """A layer that looks its class up by the attention's name gets the one of its default."""
    for table in attention_class_tables(type(model)):
        table.setdefault(name, table.get("sdpa", table["eager"]))


def _asks_for_attention(kind: type) -> bool:
    if issubclass(PreTrainedModel, kind):
        return False
    methods = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
    names = {
        name for each in methods if inspect.isfunction(each) for name in each.__code__.co_names
    }
    if not kind.__module__.startswith("transformers."):  # other people's layers may use a helper
        names.update(dir(sys.modules.get(kind.__module__)))
    return not INTERFACE_NAMES.isdisjoint(names)


def _is_being_built_as_a_part(model: Any) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(owner, PreTrainedModel) and owner is not model:
            return True
        frame = frame.f_back
    return False


def require_use(model: torch.nn.Module, name: str) -> None:
    """For a model that has just been built. A part of a larger one may keep its own attention."""
    kinds = {kind for layer in model.modules() for kind in type(layer).__mro__}
    reason = unserved_layer(kinds)
    if not reason and not any(map(_asks_for_attention, kinds)):
        if _is_being_built_as_a_part(model):
            return
        reason = "none of its layers takes its attention from Transformers' AttentionInterface"
    if reason:
        raise ValueError(
            f'{type(model).__name__} cannot use attn_implementation="{name}": {reason}. Load it '
            "without that; rapt.torch.route() then serves any calls of PyTorch's attention"
        )
