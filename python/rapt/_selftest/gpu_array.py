"""An array in GPU memory, with just enough of DLPack and the array API for `rapt.attention`."""

import copy
import ctypes
import math
import weakref
from typing import Any

import numpy as np

from rapt._core.dtypes import numpy_type_code
from rapt._core.nvidia import Gpu

DLPACK_CUDA = 2
CAPSULE_NAME = b"dltensor"

_new_capsule = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p
)(("PyCapsule_New", ctypes.pythonapi))


class ManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
    )


class GpuArray:
    """Compact, and its own array namespace. Its capsules last only as long as it does."""

    # What rapt allocates beside `out`: the workspace and the LSE.
    uint8, float32, float64 = np.uint8, np.float32, np.float64

    def __init__(self, shape: tuple[int, ...], dtype: Any, device: Gpu) -> None:
        self.shape, self.dtype, self.device = shape, np.dtype(dtype), device
        self._address = device.allocate(math.prod(shape) * self.dtype.itemsize)
        weakref.finalize(self, device.free, self._address)
        code, extents = numpy_type_code(self.dtype), (ctypes.c_int64 * len(shape))(*shape)
        self._tensor = ManagedTensor(
            self._address, DLPACK_CUDA, device.index, len(shape), code >> 8, code & 0xFF, 1, extents
        )

    @classmethod
    def empty(cls, shape: tuple[int, ...], *, dtype: Any, device: Gpu) -> "GpuArray":
        return cls(shape, dtype, device)

    @classmethod
    def asarray(cls, array: np.ndarray, *, device: Gpu) -> "GpuArray":
        made = cls(array.shape, array.dtype, device)
        device.upload(made._address, np.ascontiguousarray(array))
        return made

    def first_columns(self, count: int) -> "GpuArray":
        """A view for `rapt.attention` to read. It lasts only as long as this array."""
        view, extents = copy.copy(self), ctypes.c_int64 * len(self.shape)
        view.shape = (*self.shape[:-1], count)
        view._tensor = ManagedTensor.from_buffer_copy(self._tensor)
        view._tensor.shape = extents(*view.shape)
        strides = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        view._tensor.strides = extents(*strides)
        return view

    def to_numpy(self) -> np.ndarray:
        array = np.empty(self.shape, self.dtype)
        self.device.download(array, self._address)
        return array

    def __array_namespace__(self) -> Any:
        return GpuArray

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.device.index

    def __dlpack__(self, **_: Any) -> Any:
        return _new_capsule(ctypes.addressof(self._tensor), CAPSULE_NAME, None)
