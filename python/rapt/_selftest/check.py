"""Holds one kernel to float64. As a program, it prints JSON before and after each case."""

import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

import rapt
from rapt._core import nvidia
from rapt._core.cudnn import load_cudnn
from rapt._core.reference import BOUNDS
from rapt._selftest.cases import Case, all_cases
from rapt._selftest.gpu_array import GpuArray
from rapt._selftest.inputs import Inputs

# A bound is on a norm over a sequence. A single row or LSE may lie a few deviations further out.
ROW_ALLOWANCE = 3


def to_gpu(value: Any, gpu: nvidia.Gpu) -> Any:
    if isinstance(value, rapt.Quantized):
        data, scale = to_gpu(value.data, gpu), to_gpu(value.scale, gpu)
        return dataclasses.replace(value, data=data, scale=scale)
    return GpuArray.asarray(value, device=gpu) if isinstance(value, np.ndarray) else value


def placed(inputs: Inputs, gpu: nvidia.Gpu | None) -> dict[str, Any]:
    """The arguments of `rapt.attention`, on the device."""
    arguments = inputs.arguments()
    if gpu is None:
        return arguments
    arguments = {name: to_gpu(value, gpu) for name, value in arguments.items()}
    if inputs.case.v_inside_k:
        arguments["v"] = arguments["k"].first_columns(inputs.case.v_dim)
    return arguments


def to_host(value: Any) -> Any:
    if isinstance(value, rapt.Quantized):
        return dataclasses.replace(value, data=to_host(value.data), scale=to_host(value.scale))
    return value.to_numpy() if isinstance(value, GpuArray) else value


def fetched(results: Iterable[Any]) -> list[Any]:
    return [to_host(each) for each in results]


def errors(got: tuple[Any, Any], want: tuple[Any, Any]) -> tuple[float, float, float]:
    """A sequence's relative error, and those of its worst row and LSE within their allowance."""
    (out, lse), (exact_out, exact_lse) = got, want
    row_errors = np.linalg.norm(out - exact_out, axis=-1)
    row_sizes = np.linalg.norm(exact_out, axis=-1).clip(min=1e-30)
    differs = lse != exact_lse  # both are -inf in a row that sees nothing
    return (
        float(np.linalg.norm(row_errors) / np.linalg.norm(row_sizes)),
        (row_errors / row_sizes).max() / ROW_ALLOWANCE,
        abs(lse[differs] - exact_lse[differs]).max(initial=0) / ROW_ALLOWANCE,
    )


def judge(case: Case, results: Iterable[Any], expected: Iterable[Any]) -> dict[str, Any]:
    bound = BOUNDS[case.precision]
    worst = np.max(list(map(errors, results, expected)), axis=0)
    for name, error in zip(("the output", "a row", "an LSE"), worst, strict=True):
        if not error <= bound:
            return {"fault": f"the error of {name} is {error / bound:.3g} times its bound"}
    return {"share": worst.max() / bound}


def check(case: Case, kernel: str, gpu: nvidia.Gpu | None) -> dict[str, Any]:
    """The largest error as a "share" of its bound, a "fault", or the kernel's "refusal"."""
    inputs = Inputs(case)
    arguments = placed(inputs, gpu)
    try:
        result = fetched(rapt.attention(**arguments, kernel=kernel))
    except NotImplementedError as reason:
        return {"refusal": str(reason)}
    return judge(case, inputs.sequences_of(*result), inputs.expected())


def report(name: str, outcome: Callable[[], dict[str, Any]]) -> None:
    """The name comes first, so that a crash or a hang can be laid at its door."""
    print(json.dumps({"case": name}), flush=True)
    print(json.dumps(outcome()), flush=True)


def load_cudnn_if_present() -> None:
    with contextlib.suppress(OSError):  # its kernel then declines, and says why
        load_cudnn()


def main(device: str, kernel: str) -> None:
    gpu = None if device == "cpu" else nvidia.find_gpus()[int(device.removeprefix("cuda:"))]
    if kernel == "cudnn":
        load_cudnn_if_present()
    for case in all_cases():
        report(str(case), functools.partial(check, case, kernel, gpu))


if __name__ == "__main__":
    main(*sys.argv[1:])
