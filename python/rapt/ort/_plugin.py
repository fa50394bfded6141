"""Finds the plugin library and ONNX Runtime, and introduces them."""

import importlib
import os
import re
import threading
from pathlib import Path
from types import ModuleType
from typing import Any

from rapt import _native

PROVIDER = "RaptExecutionProvider"
DOMAIN = "ai.rapt"

Model = str | os.PathLike[str] | bytes

_LIBRARY = Path(_native.__file__).with_name("librapt_ort.so")
_OLDEST_RUNTIME = (1, 24)
_REGISTRATIONS = {"cpu": "rapt", "cuda": "rapt.cuda"}

_registering = threading.Lock()


class UnreadableModelError(ValueError):
    """The bytes are not those of an ONNX model that rapt can rewrite."""


def library_path() -> str:
    """The plugin library, for ONNX Runtime's interfaces in any language."""
    if not _LIBRARY.exists():
        raise ImportError(
            f"this build of rapt has no ONNX Runtime plugin ({_LIBRARY} is missing). Building it "
            "needs the headers of ONNX Runtime 1.24 or later: run `make plugin`, or name their "
            "folder to CMake as RAPT_ORT_INCLUDE_DIR"
        )
    return str(_LIBRARY)


def require(package: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"rapt.ort needs the package {package} here; rapt-attention[ort] installs it"
        ) from error


def runtime() -> ModuleType:
    module = require("onnxruntime")
    if tuple(map(int, module.__version__.split(".")[:2])) < _OLDEST_RUNTIME:
        raise ImportError(f"rapt.ort needs onnxruntime 1.24 or later; this is {module.__version__}")
    return module


def device_name(device: Any) -> str:
    name = "cuda:0" if str(device) == "cuda" else str(device)
    if not re.fullmatch(r"cpu|cuda:\d+", name):
        raise ValueError(f"device is {device!r}; it needs 'cpu', 'cuda' or 'cuda:N'")
    return name


def _devices(kind: str) -> dict[str, Any]:
    ours = (device for device in runtime().get_ep_devices() if device.ep_name == PROVIDER)
    named = {device.ep_metadata["device"]: device for device in ours}
    return {name: device for name, device in named.items() if name.startswith(kind)}


def find_device(name: str) -> Any:
    """The provider's OrtEpDevice for "cpu" or "cuda:N"."""
    kind = name.partition(":")[0]
    library = library_path()
    with _registering:
        if not _devices(kind):
            try:
                runtime().register_execution_provider_library(_REGISTRATIONS[kind], library)
            except runtime().capi.onnxruntime_pybind11_state.Fail as error:
                raise ValueError(f"device is {name!r}, which rapt cannot use: {error}") from None
    devices = _devices(kind)
    if name not in devices:
        raise ValueError(f"device is {name!r}; it needs to be one of {sorted(devices)}")
    return devices[name]
