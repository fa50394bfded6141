"""Packed rows of no sequence: filled in a result that rapt allocates, untouched in a given one."""

import math

import pytest
import torch
from harness import c_abi
from harness.checks import assert_right, reported_in_one_line
from harness.draws import draw_case
from harness.inputs import build, integers
from harness.kernels import KERNELS, SM100, SM120, kernel_params, on_kernels
from harness.memory import bits, is_poison, poison, poison_next_allocations
from harness.quantized import quantized_operands
from harness.randomised import precision_for
from harness.reference import heads_first, locate
from harness.simple import normal

import rapt


@pytest.mark.parametrize("kernel", kernel_params([*KERNELS, SM100, SM120]))
def test_generated_problems(kernel):
    cases = (draw_case(kernel, seed, "light") for seed in range(120))
    for case in (case for case in cases if case.layout == "thd"):
        options = build(case, kernel.device)
        inputs, values = quantized_operands(case, options)
        fill = 1 + case.seed % 3
        with reported_in_one_line(case):
            call = options | dict(zip("qkv", inputs, strict=True))
            styles = case.out_style, case.lse_style
            name, (out, lse) = c_abi.attend(**call, kernel=kernel.name, styles=styles, fill=fill)
            assert name == kernel.name
            unowned = torch.ones(len(out), dtype=torch.bool, device=out.device)
            lengths = options["q_lens"], options["cu_seqlens_q"]
            for _, first, length in locate(heads_first(out, "thd"), True, *lengths):
                unowned[first : first + length] = False
            rest_out, rest_lse = out[unowned], lse[:, unowned]
            assert (rest_out == 0 if fill & c_abi.FILL_OUT else is_poison(rest_out)).all()
            assert (rest_lse == -math.inf if fill & c_abi.FILL_LSE else is_poison(rest_lse)).all()
            bits(out)[unowned] = -1  # poison again
            options |= dict(zip("qkv", values, strict=True))
            assert_right(out, lse, **options, precision=precision_for(kernel, case, inputs[0]))


@on_kernels()
@pytest.mark.parametrize("sums", [[0, 8], [5, 6, 7], [0], [64, 64]], ids=str)
@pytest.mark.parametrize("gives_out", [False, True])
def test_no_earlier_result_shows(kernel, sums, gives_out):
    q, k, v = (normal(kernel.device, 64, 2, 64, seed=seed) for seed in range(3))
    given = integers(sums, kernel.device)
    out = poison(torch.empty_like(q)) if gives_out else None
    sinks = torch.ones(2, device=kernel.device)
    poison_next_allocations(kernel.device, q.numel() * 2, 2 * 64 * 4)
    out, lse = rapt.attention(
        q, k, v, layout="thd", cu_seqlens_q=given, cu_seqlens_kv=given, sinks=sinks,
        return_lse=True, out=out, kernel=kernel.name,
    )  # fmt: skip
    for rows in (slice(0, sums[0]), slice(sums[-1], None)):
        assert (is_poison(out[rows]) if gives_out else out[rows] == 0).all()
        assert (lse[:, rows] == -math.inf).all()
    assert out[sums[0] : sums[-1]].isfinite().all()
