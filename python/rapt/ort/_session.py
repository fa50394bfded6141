"""Opens a session whose attention runs on rapt."""

import operator
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rapt.ort import _plugin
from rapt.ort._rewrite import Model, is_about_windows, rewrite, rewrite_windows

_CUDA_PROVIDER = "CUDAExecutionProvider"
_OPTION_PREFIX = f"ep.{_plugin.PROVIDER.lower()}."
_PREPARED_FOR = "rapt.device"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


def session(
    model: Model,
    *,
    device: str = "cpu",
    options: Any = None,
    provider_options: Mapping[str, str | int] | None = None,
) -> Any:
    """An `onnxruntime.InferenceSession` whose attention nodes run on rapt.

    `model` is a path or bytes, and `device` is "cpu", "cuda" or "cuda:N". `options` is an
    `onnxruntime.SessionOptions`; rapt adds itself to it, so it may be used again only for the same
    device. docs/onnx.md lists the `provider_options`.
    """
    runtime = _plugin.runtime()
    if not isinstance(model, str | os.PathLike | bytes):
        raise TypeError(f"model is a {type(model).__name__}; it needs a path or bytes")
    options = runtime.SessionOptions() if options is None else options
    if not isinstance(options, runtime.SessionOptions):
        raise TypeError(
            f"options is a {type(options).__name__}; it needs an onnxruntime.SessionOptions"
        )
    device = _full_name(device)
    settings = _settings(options, {} if provider_options is None else provider_options)
    beside_cuda = device != "cpu" and _CUDA_PROVIDER in runtime.get_available_providers()
    _add_plugin(options, device, as_provider=not beside_cuda)
    for name, value in settings.items():
        _set(options, _OPTION_PREFIX + name, value)

    def open_model(source: Model, providers: list[Any] | None = None) -> Any:
        if isinstance(source, bytes) and not isinstance(model, bytes):
            _set(options, _WEIGHTS_FOLDER, str(Path(model).absolute().parent))
        # With its fallback, ONNX Runtime would answer an error by running without rapt.
        return runtime.InferenceSession(source, options, providers, enable_fallback=False)

    if beside_cuda:
        gpu = {"device_id": int(device.partition(":")[2])}
        opened = open_model(rewrite(model), [(_CUDA_PROVIDER, gpu), "CPUExecutionProvider"])
        if _CUDA_PROVIDER not in opened.get_providers():
            raise RuntimeError(f"ONNX Runtime could not start its CUDA provider on {device}")
        return opened
    try:
        return open_model(model)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        if not is_about_windows(error):
            raise
    return open_model(rewrite_windows(model))


def _full_name(device: Any) -> str:
    name = "cuda:0" if str(device) == "cuda" else str(device)
    if not re.fullmatch(r"cpu|cuda:\d+", name):
        raise ValueError(f"device is {device!r}; it needs 'cpu', 'cuda' or 'cuda:N'")
    return name


def _entry(options: Any, key: str) -> str | None:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return None


def _set(options: Any, key: str, value: str) -> None:
    if _entry(options, key) != value:  # ONNX Runtime warns of every entry that is set twice
        options.add_session_config_entry(key, value)


def _add_plugin(options: Any, device: str, as_provider: bool) -> None:
    earlier = _entry(options, _PREPARED_FOR)
    if earlier == device:
        return
    if earlier is not None:
        raise ValueError(f"options has been used for {earlier}; {device} needs options of its own")
    if as_provider:
        options.add_provider_for_devices([_plugin.find_device(device)], {})
    options.register_custom_ops_library(_plugin.library_path())
    _set(options, _PREPARED_FOR, device)


def _settings(options: Any, given: Mapping[str, str | int]) -> dict[str, str]:
    """The provider options as the plugin reads them."""
    if not isinstance(given, Mapping):
        raise TypeError(f"provider_options is a {type(given).__name__}; it needs a dictionary")
    threads = options.intra_op_num_threads
    settings = {"threads": str(threads)} if threads > 0 else {}
    for name, value in given.items():
        try:
            settings[name] = value if isinstance(value, str) else f"{operator.index(value):d}"
        except TypeError:
            raise TypeError(
                f"the provider option {name} is {value!r}; it needs a string or an integer"
            ) from None
    return settings
