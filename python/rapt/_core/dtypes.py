"""Element types as the C ABI numbers them: DLPack's type code times 256, plus the bits."""

import functools
from typing import Any

import ml_dtypes
import numpy as np

_FLOAT_CODES = {"float64": 0x240, "float32": 0x220, "float16": 0x210, "bfloat16": 0x410}
_CODES = _FLOAT_CODES | {"float8_e4m3fn": 0xA08, "float8_e5m2": 0xC08, "float8_e8m0fnu": 0xE08}
_NAMES = {code: name for name, code in _CODES.items()} | {0x108: "uint8", 0x020: "int32"}
_FAMILIES = {"i": 0x000, "u": 0x100, "c": 0x500, "b": 0x600}

_UNKNOWN = 0
_BYTE_SWAPPED = -1


def type_name(code: int) -> str:
    """The name of a type that rapt allocates."""
    return _NAMES[code]


@functools.cache
def numpy_type(code: int) -> np.dtype[Any]:
    name = type_name(code)
    return np.dtype(getattr(ml_dtypes, name, name))


@functools.lru_cache(maxsize=64)
def numpy_type_code(dtype: np.dtype[Any]) -> int:
    if dtype.name in _CODES:
        code = _CODES[dtype.name]
    elif dtype.kind in _FAMILIES and dtype.itemsize <= 16:
        code = _FAMILIES[dtype.kind] + 8 * dtype.itemsize
    else:
        return _UNKNOWN
    return code if dtype.isnative else _BYTE_SWAPPED


def float_type_code(out_dtype: Any) -> int:
    """The code of a float type, given as any framework's dtype or by its name."""
    try:
        return _float_type_code(out_dtype)
    except (KeyError, TypeError):
        raise TypeError(
            f"out_dtype is {out_dtype!r}; it needs float64, float32, float16 or bfloat16"
        ) from None


@functools.cache
def _float_type_code(dtype: Any) -> int:
    name = str(dtype).rpartition(".")[2]
    return _FLOAT_CODES[name if name in _FLOAT_CODES else np.dtype(dtype).name]
