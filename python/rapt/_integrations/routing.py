"""Sending PyTorch's own attention calls to rapt, for as long as a block is open."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.compiler import config
from torch.nn import functional
from torch.overrides import has_torch_function

from rapt import _native
from rapt._integrations import sdpa
from rapt._integrations.blocks import Block
from rapt._integrations.sdpa_limits import can_compile, can_try
from rapt._torch.private import attention_builtin, is_compiling, script_as_attention

_FUSED_MODULES = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerEncoder,
)


def route() -> Block:
    """Inside it, rapt serves the calls of PyTorch's attention that it can, in every thread.

    All other calls go to PyTorch. It nests, and also decorates a function, a generator or a
    coroutine.
    """
    return Block(_routing.hold)


def scaled_dot_product_attention(*arguments: Any, **options: Any) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention` inside `rapt.torch.route()`."""
    if not is_compiling():
        return _attend_eagerly(*arguments, **options)
    if _routing.is_on and can_compile(*arguments, **options):
        return sdpa.scaled_dot_product_attention(*arguments, **options)
    return attention_builtin(*arguments, **options)


def _redirected(*arguments: Any, **options: Any) -> Any:
    """What runs for callers that took the function earlier, as by `from ... import`."""
    # Nothing would make a graph that is compiled from such a call notice the end of the block.
    if torch.compiler.is_dynamo_compiling():
        return attention_builtin(*arguments, **options)
    return _attend_eagerly(*arguments, **options)


def _attend_eagerly(*arguments: Any, **options: Any) -> Any:
    if _routing.is_on and can_try(*arguments, **options):
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):
            return sdpa.scaled_dot_product_attention(*arguments, **options)
    if not has_torch_function((*arguments, *options.values())):
        return attention_builtin.__call__(*arguments, **options)
    # A subclass or a mode knows attention by comparing it with what the usual name holds.
    with _public_name.lifted():
        return attention_builtin.__call__(*arguments, **options)


script_as_attention(scaled_dot_product_attention)


def _call_fused_module(self: torch.nn.Module, *arguments: Any, **options: Any) -> Any:
    """Only the fused path of these modules takes nested tensors."""
    given = (*arguments, *options.values())
    if not any(isinstance(each, torch.Tensor) and each.is_nested for each in given):
        return torch.nn.Module.__call__(self, *arguments, **options)
    with _fused_path.lifted():
        return torch.nn.Module.__call__(self, *arguments, **options)


# Reentrant, since collecting a generator may close a block at any time.
_lock = threading.RLock()


class _Change:
    """A change to PyTorch that is in force while a block holds it and no call has lifted it."""

    def __init__(self, apply: Callable[[contextlib.ExitStack], None]) -> None:
        self.is_on = False
        self._apply = apply
        self._undo = contextlib.ExitStack()
        self._holders: dict[object, int] = {}  # each with its thread
        self._lifters: dict[object, int] = {}

    def hold(self) -> contextlib.AbstractContextManager[None]:
        return self._joining(self._holders)

    def lifted(self) -> contextlib.AbstractContextManager[None]:
        return self._joining(self._lifters)

    def forget_other_threads(self) -> None:
        for members in (self._holders, self._lifters):
            for member, thread in list(members.items()):
                if thread != threading.get_ident():
                    del members[member]
        self._update()

    @contextlib.contextmanager
    def _joining(self, members: dict[object, int]) -> Iterator[None]:
        member = object()
        try:
            with _lock:
                members[member] = threading.get_ident()
                self._update()
            yield
        finally:
            with _lock:
                members.pop(member, None)
                self._update()

    def _update(self) -> None:
        wanted = bool(self._holders) and not self._lifters
        if wanted != self.is_on:
            self.is_on = wanted
            if wanted:
                self._apply(self._undo)
            else:
                self._undo.close()


def _replace(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _replace_public_name(undo: contextlib.ExitStack) -> None:
    """`torch.compile` watches this name, and so compiles a model once for each side of a block."""
    # What another library has put there stays, and reaches rapt if it calls PyTorch's function.
    if functional.scaled_dot_product_attention is attention_builtin:
        _replace(undo, functional, "scaled_dot_product_attention", scaled_dot_product_attention)


def _turn_off_fused_path(undo: contextlib.ExitStack) -> None:
    """That of nn.MultiheadAttention and nn.Transformer has attention of its own."""
    mha = torch.backends.mha
    undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
    mha.set_fastpath_enabled(False)


def _install(undo: contextlib.ExitStack) -> None:
    # A TorchFunctionMode would slow every operation of the model, and PyTorch's table of operators
    # cannot be changed while other threads call them.
    _native.redirect(attention_builtin, _redirected)
    undo.callback(_native.redirect, attention_builtin, None)
    undo.enter_context(_public_name.hold())
    undo.enter_context(_fused_path.hold())
    for module in _FUSED_MODULES:
        module.__call__ = _call_fused_module
        undo.callback(delattr, module, "__call__")
    # Compiled code is cached on disk by graphs in which those modules look the same either way.
    _replace(undo, config, "cache_key_tag", config.cache_key_tag + "rapt")


_routing = _Change(_install)
_public_name = _Change(_replace_public_name)
_fused_path = _Change(_turn_off_fused_path)


def _resume_in_child() -> None:
    _lock.release()
    for change in (_routing, _public_name, _fused_path):
        change.forget_other_threads()


os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_resume_in_child
)
