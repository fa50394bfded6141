"""Keeping memory for as long as a captured CUDA graph uses it.

PyTorch gives each graph a pool of its own. CuPy does not, and would hand out again what a graph
still writes to.
"""

import ctypes
import threading
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

from rapt._core.nvidia import call_driver

_CAPTURE_IS_ACTIVE = 1  # CU_STREAM_CAPTURE_STATUS_ACTIVE
_NO_DESTRUCTOR_SYNC = 1  # CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
_MOVE_REFERENCE = 1  # CU_GRAPH_USER_OBJECT_MOVE
_SEMAPHORE_BYTES = 64  # at least sizeof(sem_t)

_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p

# For each capture: a semaphore, and what is lent. The driver posts it once the graph and all its
# copies are gone. It does so on its own thread, maybe as Python exits, so it cannot call Python.
_loans: dict[int, tuple[c_void_p, list[Any]]] = {}
_taking_back = threading.Lock()


def _semaphore_for(graph: c_void_p) -> c_void_p:
    semaphore, user_object = c_void_p(_libc.malloc(c_size_t(_SEMAPHORE_BYTES))), c_void_p()
    if not semaphore:
        raise MemoryError("no memory to note what a CUDA graph uses")
    _libc.sem_init(semaphore, 0, 0)
    post = ctypes.cast(_libc.sem_post, c_void_p)
    call_driver("cuUserObjectCreate", byref(user_object), semaphore, post, 1, _NO_DESTRUCTOR_SYNC)
    call_driver("cuGraphRetainUserObject", graph, user_object, 1, _MOVE_REFERENCE)
    return semaphore


def lend(stream: int, owners: list[Any]) -> None:
    """Keeps `owners` until the graph that `stream` is capturing has been destroyed."""
    status, capture, graph = c_int(), c_uint64(), c_void_p()
    call_driver(
        "cuStreamGetCaptureInfo_v2",
        c_void_p(stream), byref(status), byref(capture), byref(graph), None, None,
    )  # fmt: skip
    if status.value != _CAPTURE_IS_ACTIVE:
        return
    if capture.value not in _loans:
        _loans.setdefault(capture.value, (_semaphore_for(graph), []))
    _loans[capture.value][1].extend(owners)


def take_back() -> None:
    """Releases what was lent to graphs that are gone."""
    if not _loans or not _taking_back.acquire(blocking=False):
        return
    try:
        for capture, (semaphore, _owners) in list(_loans.items()):
            if _libc.sem_trywait(semaphore) == 0:
                del _loans[capture]
                _libc.free(semaphore)
    finally:
        _taking_back.release()
