"""Finds and loads cuDNN where no framework has done so."""

import ctypes
import importlib.util
import os
from pathlib import Path

_CUDNN = "libcudnn.so.9"


def _in_nvidia_wheels(pattern: str) -> list[str]:
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or []
    return sorted(str(path) for each in folders for path in Path(each).glob(f"*/lib/{pattern}"))


def load_cudnn() -> str:
    """Loads cuDNN for the `cudnn` kernel, and gives its version and file. Raises OSError.

    The copy in NVIDIA's wheels comes before the system's, as it does in a program that has imported
    PyTorch.
    """
    path = os.environ.get("RAPT_CUDNN_LIBRARY") or _CUDNN
    if path == _CUDNN and (copies := _in_nvidia_wheels(_CUDNN)):
        path = copies[0]
        # These are opened by name later, and the loader does not look in wheels.
        for companion in ("libcudart.so.*", "libnvrtc-builtins.so.*", "libnvrtc.so.*"):
            for newest in _in_nvidia_wheels(companion)[-1:]:
                ctypes.CDLL(newest)
    library = ctypes.CDLL(path)
    if not hasattr(library, "cudnnGetVersion"):
        raise OSError(f"{path} is not cuDNN")
    version = library.cudnnGetVersion()
    return f"{version // 10000}.{version // 100 % 100}.{version % 100} ({path})"
