"""Rewrites models for sessions that have rapt only as a library of custom operators."""

import os
from typing import TYPE_CHECKING

from rapt.ort._plugin import Model, require
from rapt.ort._providers import is_beside_cuda

if TYPE_CHECKING:
    from rapt.ort._graph.plan import Plan


def check_model(model: Model) -> None:
    if not isinstance(model, str | os.PathLike | bytes):
        raise TypeError(f"model is a {type(model).__name__}; it needs a path or bytes")


def plan_of(model: Model, device: str = "cpu", *, transposes_values: bool = False) -> "Plan":
    check_model(model)
    require("onnx_ir")
    from rapt.ort._graph.host import Host
    from rapt.ort._graph.plan import Plan

    return Plan(model, Host(is_beside_cuda(device), transposes_values))


def rewrite(model: Model) -> bytes:
    """The model, with each attention that rapt can take as a node of the domain "ai.rapt".

    Such nodes run in any session that has `library_path()` as a custom-operator library, ONNX
    Runtime's CUDA provider included. Weights in external files stay there.
    """
    plan = plan_of(model)
    plan.move()
    return plan.to_bytes()
