"""NVIDIA's driver through ctypes, so that the command line needs no framework."""

import contextlib
import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import numpy as np

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call_driver(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        name = c_char_p()
        _driver().cuGetErrorName(status, byref(name))
        raise OSError(f"{function} failed with {name.value.decode() if name.value else status}")


def _ask(kind: Any, function: str, *arguments: Any) -> int:
    answer = kind()
    call_driver(function, byref(answer), *arguments)
    return int(answer.value)


class Gpu:
    """A CUDA device and its memory. Copies wait for the default stream."""

    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = _ask(c_int, "cuDeviceGet", index)
        name = ctypes.create_string_buffer(256)
        call_driver("cuDeviceGetName", name, len(name), self._handle)
        self.name = name.value.decode()
        major, minor = (
            _ask(c_int, "cuDeviceGetAttribute", attribute, self._handle)
            for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR)
        )
        self.architecture = f"sm_{major}{minor}"
        self.bytes = _ask(c_size_t, "cuDeviceTotalMem_v2", self._handle)

    def __str__(self) -> str:
        return f"{self.name}, {self.architecture}, {self.bytes / 2**30:.0f} GiB"

    @functools.cached_property
    def _context(self) -> c_void_p:
        # The primary context is the one that the CUDA runtime, and so rapt, uses.
        return c_void_p(_ask(c_void_p, "cuDevicePrimaryCtxRetain", self._handle))

    def _call(self, function: str, *arguments: Any) -> None:
        call_driver("cuCtxSetCurrent", self._context)
        call_driver(function, *arguments)

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), c_size_t(max(size, 1)))
        return address.value

    def free(self, address: int) -> None:
        # After a kernel's fault every call fails, and that fault has been reported.
        with contextlib.suppress(OSError):
            self._call("cuMemFree_v2", c_uint64(address))

    def wait(self) -> None:
        self._call("cuCtxSynchronize")

    def upload(self, address: int, array: np.ndarray) -> None:
        host = c_void_p(array.ctypes.data)
        self._call("cuMemcpyHtoD_v2", c_uint64(address), host, c_size_t(array.nbytes))

    def download(self, array: np.ndarray, address: int) -> None:
        host = c_void_p(array.ctypes.data)
        self._call("cuMemcpyDtoH_v2", host, c_uint64(address), c_size_t(array.nbytes))


def find_gpus() -> list[Gpu]:
    """Raises OSError, with the cause, where there is no driver or no GPU."""
    call_driver("cuInit", 0)
    return [Gpu(index) for index in range(_ask(c_int, "cuDeviceGetCount"))]


def driver_version() -> str:
    """The newest CUDA that the driver serves."""
    version = _ask(c_int, "cuDriverGetVersion")
    return f"{version // 1000}.{version % 1000 // 10}"
