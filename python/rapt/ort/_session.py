"""Opens a session whose attention runs on rapt."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rapt.ort import _plugin, _providers
from rapt.ort._explain import why_none_is_taken
from rapt.ort._plugin import Model, UnreadableModelError
from rapt.ort._rewrite import check_model, plan_of

_OPTION_PREFIX = f"ep.{_plugin.PROVIDER.lower()}."
_PREPARED_FOR = "rapt.device"
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"
_VALUE_LAYOUT = "session.gqa_value_layout"
# An older ONNX Runtime has no schema for these, which opset 25 added.
_WINDOWS = ("left_window_size", "right_window_size")


def session(
    model: Model | None = None,
    sess_options: Any = None,
    providers: Sequence[Any] | None = None,
    provider_options: Mapping[str, str | int] | Sequence[Mapping[str, Any]] | None = None,
    *,
    device: str | None = None,
    options: Any = None,
    path_or_bytes: Model | None = None,
    **kwargs: Any,
) -> Any:
    """An `onnxruntime.InferenceSession` whose attention runs on rapt.

    It takes InferenceSession's arguments, and `model` and `options` are other names for the first
    two. `device` is "cpu", "cuda" or "cuda:N"; by default `providers` decides. A dictionary as
    `provider_options` holds rapt's own, which docs/onnx.md lists.
    """
    runtime = _plugin.runtime()
    model = _either("model", model, "path_or_bytes", path_or_bytes)
    check_model(model)
    options = _either("options", options, "sess_options", sess_options)
    is_callers = options is not None
    options = options if is_callers else runtime.SessionOptions()
    chosen = _providers.choose(providers, provider_options, device)
    _prepare(options, chosen)
    if device is None and (absent := _providers.missing(providers)):
        warnings.warn(f"this ONNX Runtime has no {' or '.join(absent)}", stacklevel=2)

    def open_model(plan: Any = None) -> Any:
        source, folder = model, None
        if plan and plan.changed:
            folder = None if _entry(options, _WEIGHTS_FOLDER) else plan.weights.follow_links()
            source = plan.to_bytes()
        # With its fallback, ONNX Runtime would answer an error by running without rapt.
        arguments = {"enable_fallback": False} | kwargs
        with _weights_in(folder, options, is_callers):
            opened = runtime.InferenceSession(source, options, chosen.hosts, **arguments)
        needs_cuda = device is not None and chosen.hosts and chosen.device != "cpu"
        if needs_cuda and _providers.CUDA not in opened.get_providers():
            raise RuntimeError(f"ONNX Runtime could not start its CUDA provider on {chosen.device}")
        return opened

    transposes_values = bool(chosen.hosts) and _entry(options, _VALUE_LAYOUT) == "BNHS"
    try:
        plan = plan_of(model, chosen.device, transposes_values=transposes_values)
    except (OSError, UnreadableModelError) as error:
        opened = open_model()  # it reads other formats too, and has its own errors
        warnings.warn(f"rapt could not look for attention: {error}", stacklevel=2)
        return opened
    if chosen.hosts:
        plan.move()
    try:
        opened = open_model(plan)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        if not any(f"Unrecognized attribute: {name}" in str(error) for name in _WINDOWS):
            raise
        plan.move(lambda node: any(name in node.attributes for name in _WINDOWS))
        opened = open_model(plan)
    if not plan.served:
        reasons = why_none_is_taken(plan.findings)
        warnings.warn(f"rapt takes no node of this model: {reasons}", stacklevel=2)
    return opened


def _either(name: str, value: Any, other_name: str, other: Any) -> Any:
    if value is not None and other is not None:
        raise TypeError(f"{name} and {other_name} are one argument; it needs to be given once")
    return other if value is None else value


def _entry(options: Any, key: str) -> str | None:
    try:
        return options.get_session_config_entry(key)
    except RuntimeError:
        return None


def _set(options: Any, key: str, value: str) -> None:
    if _entry(options, key) != value:  # ONNX Runtime warns of every entry that is set twice
        options.add_session_config_entry(key, value)


@contextlib.contextmanager
def _weights_in(folder: Path | None, options: Any, is_callers: bool) -> Iterator[None]:
    """Bytes do not say where their weights are. The next model's must not be sought there."""
    if folder is None:
        yield
        return
    _set(options, _WEIGHTS_FOLDER, str(folder))
    try:
        yield
    finally:
        if is_callers:
            _set(options, _WEIGHTS_FOLDER, "")


def _prepare(options: Any, chosen: _providers.Providers) -> None:
    if not isinstance(options, _plugin.runtime().SessionOptions):
        raise TypeError(
            f"options is a {type(options).__name__}; it needs an onnxruntime.SessionOptions"
        )
    earlier = _entry(options, _PREPARED_FOR)
    if earlier is None:
        if chosen.hosts is None:
            options.add_provider_for_devices([_plugin.find_device(chosen.device)], {})
        options.register_custom_ops_library(_plugin.library_path())
        _set(options, _PREPARED_FOR, chosen.device)
    elif earlier != chosen.device:
        raise ValueError(
            f"options has been used for {earlier}; {chosen.device} needs options of its own"
        )
    threads = options.intra_op_num_threads
    for name, value in (
        ({"threads": str(threads)} if threads > 0 else {}) | chosen.settings
    ).items():
        _set(options, _OPTION_PREFIX + name, value)
