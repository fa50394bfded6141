"""Says which kernel takes each attention of an ONNX model, and can write the model rewritten."""

import argparse
from pathlib import Path

from rapt.ort._explain import explanations, why_none_is_taken
from rapt.ort._plugin import device_name
from rapt.ort._rewrite import plan_of


def path(text: str) -> Path:
    return Path(text).expanduser()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=path, metavar="MODEL", help="an .onnx file")
    parser.add_argument("--device", default="cpu", type=str.lower, help="cpu, cuda or cuda:N")
    parser.add_argument(
        "--output", type=path, metavar="FILE", help="where to write it, for rapt's custom operators"
    )


def run(arguments: argparse.Namespace) -> int:
    output = arguments.output
    try:
        if output and (output.is_dir() or not output.absolute().parent.is_dir()):
            raise ValueError(f"--output is {output}; it needs a file in a folder that exists")
        if output and output.exists() and output.samefile(arguments.model):
            raise ValueError("--output is the model itself; it needs to be another file")
        device = device_name(arguments.device)
        plan = plan_of(arguments.model, device)
        found = explanations(plan.findings, device)
        if output and plan.served:
            plan.move()
            plan.save(output)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        arguments.refuse(str(error))
    for each in found:
        print(each)
    taken = sum(each.kernel is not None for each in found)
    print(
        f"rapt takes {taken} of {len(found)} attentions"
        if found
        else f"rapt takes nothing: {why_none_is_taken([])}"
    )
    if output:
        print(f"Wrote {output}" if plan.served else "Nothing was written")
    return 0 if plan.served else 1
