"""Any function of the binding as one operator, for tracers that run a call on real tensors.

`torch.jit.trace` cannot hold the other operators' lists of optional tensors, and the conversions
and ONNX's attention have no operator of their own.
"""

import dataclasses
import json
from typing import Any, NoReturn

import numpy as np
import torch

from rapt import _native
from rapt._core.scaled import Scaled
from rapt._torch.ops import define_function
from rapt._torch.tensors import as_tensor, dtype_spelling


def _encode(given: Any, tensors: list[torch.Tensor]) -> Any:
    """`given` as JSON holds it. Its tensors go to the end of `tensors`."""
    if isinstance(given, np.generic):
        return given.item()
    if given is None or isinstance(given, (int, float, str)):
        return given
    if isinstance(given, (list, tuple)):
        kind = "list" if isinstance(given, list) else "tuple"
        return {kind: [_encode(each, tensors) for each in given]}
    if isinstance(given, dict):
        return {"dict": {name: _encode(each, tensors) for name, each in given.items()}}
    if isinstance(given, Scaled):
        names = [field.name for field in dataclasses.fields(given)]
        return {"quantized": {name: _encode(getattr(given, name), tensors) for name in names}}
    if isinstance(given, (type, np.dtype, torch.dtype)):
        return dtype_spelling(given)
    tensors.append(as_tensor(given, tensors[0]) if tensors else given)
    return {"tensor": len(tensors) - 1}


def _decode(encoded: Any, tensors: list[torch.Tensor]) -> Any:
    if not isinstance(encoded, dict):
        return encoded
    ((kind, value),) = encoded.items()
    if kind == "tensor":
        return tensors[value]
    if kind in ("dict", "quantized"):
        named = {name: _decode(each, tensors) for name, each in value.items()}
        return named if kind == "dict" else Scaled(**named)
    members = [_decode(each, tensors) for each in value]
    return members if kind == "list" else tuple(members)


def _run(name: str, arguments: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    result = getattr(_native, name)(*_decode(json.loads(arguments), tensors))
    return list(result) if isinstance(result, tuple) else [result]


def _refuse_fake(name: str, *_arguments: Any) -> NoReturn:
    raise NotImplementedError(
        f"rapt's {name} needs tensors with values, which torch.export and fake tensors lack; "
        "it needs to be called outside the exported code"
    )


_recorded = define_function(
    "recorded(str name, str arguments, Tensor[] tensors) -> Tensor[]", _run, _refuse_fake
)


def record(name: str, arguments: tuple[Any, ...]) -> Any:
    """Runs a function of the binding that writes nothing in place, such that tracers see it."""
    tensors: list[torch.Tensor] = []
    results = _recorded(name, json.dumps(_encode(arguments, tensors)), tensors)
    return tuple(results) if len(results) > 1 or name == "onnx_attention" else results[0]
