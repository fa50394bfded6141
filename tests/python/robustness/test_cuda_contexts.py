"""A call runs in the caller's CUDA context, such as a green one with a share of the GPU."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

START = """
import torch
from harness.cases import Case
from harness.checks import assert_right
from harness.inputs import build
import rapt

def check(result, call):
    assert_right(*result, **{name: each for name, each in call.items() if name != "kernel"})

def calls():
    for kernel, case in [
        ("sm80_decode", Case([1], [9000], kv_heads=2, group=4, q_form="full")),
        ("sm80_decode", Case([1] * 9, [700] * 9, kv_heads=2, page_size=16)),
        ("sm90_prefill", Case([900, 300], [900, 2000], kv_heads=4, dim=128, v_dim=128)),
        ("sm80_prefill", Case([900], [900], kv_heads=4)),
        ("cuda_general", Case([50], [900], dtype=torch.float32)),
    ]:
        if kernel in rapt.kernels():
            yield build(case, "cuda") | {"kernel": kernel}
"""

GREEN = """
from torch.cuda.green_contexts import GreenContext

todo = list(calls())
whole = [rapt.explain(**call).workspace_bytes for call in todo]
for call in todo:
    rapt.attention(**call)
torch.cuda.synchronize()
context = GreenContext.create(num_sms=16, device_id=0)
context.set_context()
assert [rapt.explain(**call).workspace_bytes for call in todo] != whole, "planned for the whole GPU"
for call in todo * 2:
    fresh = torch.randn_like(call["q"])
    torch.cuda._sleep(50_000_000)
    call["q"].copy_(fresh)
    check(rapt.attention(**call, return_lse=True), call)
torch.cuda.synchronize()
context.pop_context()
for call in todo:
    check(rapt.attention(**call, return_lse=True), call)
"""


def test_a_green_context():
    command = [sys.executable, "-c", START + GREEN]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
