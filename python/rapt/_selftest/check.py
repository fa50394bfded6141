"""Holds one kernel to float64. As a program, it prints JSON before and after each case."""

import contextlib
import dataclasses
import json
import sys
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


def attend(inputs: Inputs, kernel: str, gpu: nvidia.Gpu | None) -> tuple[Any, Any]:
    arguments: dict[str, Any] = {**inputs.arguments(), "kernel": kernel}
    if gpu is None:
        return rapt.attention(**arguments)
    arguments = {name: to_gpu(value, gpu) for name, value in arguments.items()}
    if inputs.case.v_inside_k:
        arguments["v"] = arguments["k"].first_columns(inputs.case.v_dim)
    out, lse = rapt.attention(**arguments)
    if isinstance(out, rapt.Quantized):
        return dataclasses.replace(
            out, data=out.data.to_numpy(), scale=out.scale.to_numpy()
        ), lse.to_numpy()
    return out.to_numpy(), lse.to_numpy()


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


def check(case: Case, kernel: str, gpu: nvidia.Gpu | None) -> dict[str, Any]:
    """The largest error as a "share" of its bound, a "fault", or the kernel's "refusal"."""
    inputs = Inputs(case)
    try:
        result = attend(inputs, kernel, gpu)
    except NotImplementedError as reason:
        return {"refusal": str(reason)}
    bound = BOUNDS[case.precision]
    worst = np.max(list(map(errors, inputs.sequences_of(*result), inputs.expected())), axis=0)
    for name, error in zip(("the output", "a row", "an LSE"), worst, strict=True):
        if not error <= bound:
            return {"fault": f"the error of {name} is {error / bound:.3g} times its bound"}
    return {"share": worst.max() / bound}


def main(device: str, kernel: str) -> None:
    gpu = None if device == "cpu" else nvidia.find_gpus()[int(device.removeprefix("cuda:"))]
    if kernel == "cudnn":
        with contextlib.suppress(OSError):  # the kernel then declines, and says why
            load_cudnn()
    for case in all_cases():
        print(json.dumps({"case": str(case)}), flush=True)
        print(json.dumps(check(case, kernel, gpu)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
