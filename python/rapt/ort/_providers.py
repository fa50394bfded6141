"""Reads InferenceSession's `providers` and `provider_options`, with rapt's own among them."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rapt.ort._plugin import PROVIDER, device_name, runtime

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
# It takes no node of an ordinary model, and get_available_providers() lists it.
_REMOTE = "AzureExecutionProvider"


@dataclass(frozen=True)
class Providers:
    device: str
    hosts: list[Any] | None  # that rapt runs inside, or None where it is a provider itself
    settings: dict[str, str]  # rapt's options, as the plugin reads them


def _setting(name: str, value: Any) -> str:
    try:
        return value if isinstance(value, str) else f"{operator.index(value):d}"
    except TypeError:
        raise TypeError(
            f"the provider option {name} is {value!r}; it needs a string or an integer"
        ) from None


def _with_options(providers: Any, options: Any) -> dict[str, dict[str, Any]]:
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise TypeError(f"providers is a {type(providers).__name__}; it needs a list")
    if options is not None:
        if (
            isinstance(options, str)
            or not isinstance(options, Sequence)
            or len(options) != len(providers)
        ):
            raise TypeError(
                f"provider_options is a {type(options).__name__}; it needs a dictionary of rapt's "
                "options, or a list with one for each of providers"
            )
        providers = list(zip(providers, options, strict=True))
    named: dict[str, dict[str, Any]] = {}
    for provider in providers:
        match provider:
            case str():
                named.setdefault(provider, {})
            case (str(name), Mapping() as its_options):
                named.setdefault(name, dict(its_options))
            case _:
                raise TypeError(f"a provider is {provider!r}; it needs a name, or (name, options)")
    return named


def is_beside_cuda(device: str) -> bool:
    """Whether a session on this device runs on ONNX Runtime's CUDA provider."""
    return device != "cpu" and CUDA in runtime().get_available_providers()


def choose(providers: Any, provider_options: Any, device: Any) -> Providers:
    is_ours = isinstance(provider_options, Mapping)
    named = _with_options(providers or [], None if is_ours else provider_options or None)
    ours = named.pop(PROVIDER, {}) | (dict(provider_options) if is_ours else {})
    settings = {name: _setting(name, value) for name, value in ours.items()}
    available = runtime().get_available_providers()
    others = [name for name in named if name in available and name not in (CPU, _REMOTE)]
    listed = f"cuda:{named[CUDA].get('device_id', 0)}" if CUDA in others else "cpu"
    if device is None or (str(device) == "cuda" and CUDA in others):
        device = listed
    device = device_name(device)
    if CUDA in others and device != listed and (device == "cpu" or "device_id" in named[CUDA]):
        raise ValueError(f"device is {device!r}, and providers names {listed}; they need to agree")

    if is_beside_cuda(device):
        gpu = named.get(CUDA, {}) | {"device_id": int(device.partition(":")[2])}
        named = named | {CUDA: gpu} if CUDA in named else {CUDA: gpu} | named
        return Providers(device, list(named.items()), settings)
    return Providers(device, list(named.items()) if others else None, settings)


def missing(providers: Any) -> list[str]:
    """Those that this ONNX Runtime does not have."""
    names = (each if isinstance(each, str) else each[0] for each in providers or [])
    return [name for name in names if name not in (*runtime().get_available_providers(), PROVIDER)]
