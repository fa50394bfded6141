"""The examples run, and give what they claim."""

import re
import runpy
from pathlib import Path

import torch

import rapt


def example(name):
    return runpy.run_path(str(Path(__file__).parents[3] / "examples" / f"{name}.py"))


def test_demo_prints_kernels_and_errors_within_the_bounds(capsys):
    example("demo")["main"]()
    lines = re.findall(r"(\w+) .* keys +(\w+) +(\w+) +error (\S+)", capsys.readouterr().out)
    assert len(lines) == 4
    for phase, dtype, kernel, error in lines:
        assert kernel in rapt.kernels() and kernel.endswith(phase)
        assert float(error) <= {"float32": 1e-5, "bfloat16": 5e-3}[dtype]


def test_serve_finishes_every_request_within_the_bounds(device, capsys):
    example("serve")["main"](["--device", device, "--requests", "12"])
    errors = [float(error) for error in re.findall(r"error (\S+)", capsys.readouterr().out)]
    assert len(errors) == 12
    assert max(errors) <= (1e-5 if device == "cpu" else 1e-3)


def test_generate_gives_the_tokens_of_eager_attention(rapt_calls):
    script = example("generate")
    want, _ = script["generate"](script["PROMPTS"], "eager")
    assert not rapt_calls
    got, _ = script["generate"](script["PROMPTS"], "rapt")
    assert got.shape == (3, 64) and torch.equal(got, want)
    assert len(rapt_calls) == 30 * 64, "each of 30 layers calls rapt for each token"
    assert all(call["kv_starts"].any() and "mask" not in call for call in rapt_calls)
