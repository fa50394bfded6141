"""Seeing which attention calls ran, and on which kernels."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

from rapt import _native


@dataclasses.dataclass(frozen=True)
class Call:
    """An attention call as its kernel got it.

    `queries` and `keys` are what the tensors have room for: in a sequence, or in the whole batch
    where they are packed. `features` has the types and options, in the words of `explain`.
    """

    kernel: str
    batch: int
    q_heads: int
    kv_heads: int
    queries: int
    keys: int
    head_size: int
    v_head_size: int
    features: tuple[str, ...]


_lock = threading.Lock()
_open_lists: dict[int, list[Call]] = {}


def _observe(*fields: Any) -> None:
    values: Any = (*fields[:-1], tuple(fields[-1].split("; ")))
    for calls in list(_open_lists.values()):
        calls.append(Call(*values))


@contextlib.contextmanager
def record() -> Iterator[list[Call]]:
    """Yields a list that gains each attention call of the process, through any front end.

    A CUDA graph's calls are seen as it is captured, and not as it is replayed.
    """
    calls: list[Call] = []
    with _lock:
        _open_lists[id(calls)] = calls
        _native.set_observer(_observe)
    try:
        yield calls
    finally:
        with _lock:
            del _open_lists[id(calls)]
            if not _open_lists:
                _native.set_observer(None)
