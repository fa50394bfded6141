"""`rapt info`, `rapt selftest`, and the names that `rapt bench` takes."""

import faulthandler

import numpy as np
import onnxruntime
import pytest
import torch
from harness.command_line import counts_of, run_rapt
from harness.kernels import ALL_KERNELS, KERNELS, marks_of
from harness.reference import reference

import rapt
from rapt._cli import bench_run, main, make_parser
from rapt._selftest import cases, check, inputs

FASTEST_ON_CPU = next(each.name for each in KERNELS if each.takes(dtype=torch.float32))
GPU_KERNELS = [
    pytest.param(each.name, marks=marks_of(each)) for each in ALL_KERNELS if each.device == "cuda"
]


def test_info_names_the_kernels_and_the_libraries(device):
    done = run_rapt("info")
    facts = {line[:18].strip(): line[18:] for line in done.stdout.splitlines()}
    assert done.returncode == 0 and facts["rapt"].startswith(rapt.__version__)
    assert facts["ONNX Runtime"] == onnxruntime.__version__
    assert facts["Its plugin"] == rapt.ort.library_path()
    assert facts["Instruction sets"].endswith("portable")
    on_device = [name for name in rapt.kernels() if name.startswith("cpu_") == (device == "cpu")]
    assert facts["CPU kernels" if device == "cpu" else "GPU kernels"].split(", ") == on_device
    if device == "cuda":
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(0))
        assert facts["GPU 0"].startswith(f"{torch.cuda.get_device_name(0)}, {architecture}, ")
        assert facts["cuDNN"].startswith("9.") and "sm_" in facts["GPU code"]


@pytest.mark.parametrize("kernel", [FASTEST_ON_CPU, *GPU_KERNELS])
def test_selftest_passes_without_pytorch(kernel):
    # cuDNN's plans take over a minute to compile. The command has a time limit of its own.
    faulthandler.cancel_dump_traceback_later()
    done = run_rapt("selftest", "--kernel", kernel)
    assert done.returncode == 0, done.stdout + done.stderr
    result, passed, failed, declined = counts_of(kernel, done.stdout)
    long_calls = len(cases.trial_cases(True)) * ("The trial of" in done.stdout)
    assert (result, failed) == ("ok", 0)
    assert passed + declined == len(list(cases.all_cases())) + long_calls
    assert declined == 0 or kernel not in (FASTEST_ON_CPU, "cuda_general")


BROKEN_KERNEL = """
import itertools, os, rapt
from rapt._selftest import cases
first_cases, attention = list(itertools.islice(cases.all_cases(), 2)), rapt.attention
cases.all_cases = lambda: first_cases
def broken(**arguments):
    out, lse = attention(**arguments)
    if arguments["kernel"] == "cpu_portable_decode":
        {}
    return out, lse
rapt.attention = broken
"""


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("out *= 1.02", "in bfloat16 dim=64 v_dim=64: the error of the output is 4"),
        ("os.abort()", "in bfloat16 dim=64 v_dim=64: it crashed"),
        ("raise RuntimeError('an illegal address')", "RuntimeError: an illegal address"),
        ("raise NotImplementedError('never')", "it declined every case: never"),
    ],
)
def test_selftest_fails_for_a_broken_kernel_and_goes_on(fault, message):
    kernels = ["--kernel", "cpu_portable_decode", "--kernel", "cpu_portable_prefill"]
    done = run_rapt("selftest", *kernels, prelude=BROKEN_KERNEL.format(fault))
    assert done.returncode == 1 and message in done.stdout
    assert counts_of("cpu_portable_decode", done.stdout)[:2] == ("FAILED", 0)
    assert counts_of("cpu_portable_prefill", done.stdout) == ("ok", 2, 0, 0)


@pytest.mark.parametrize(
    ("result", "change", "message"),
    [(0, 0.01, "a row"), (0, np.nan, "the output"), (1, 0.05, "an LSE"), (1, np.nan, "an LSE")],
)
def test_selftest_sees_one_wrong_row(monkeypatch, result, change, message):
    attention = rapt.attention

    def spoilt(**arguments):
        results = attention(**arguments)
        results[result][1, 3, 2] += change
        return results

    monkeypatch.setattr(rapt, "attention", spoilt)
    assert message in check.check(cases.Case(), FASTEST_ON_CPU, None)["fault"]


def as_tensor(array):
    """PyTorch takes no bfloat16 array, and float32 holds its values exactly."""
    return torch.from_numpy(array.astype(np.float32) if array.dtype.name == "bfloat16" else array)


@pytest.mark.parametrize("options", cases.SCORE_MODIFIERS + cases.OPTIONS, ids=str)
def test_the_selftest_reference_agrees_with_that_of_the_tests(options):
    drawn = inputs.Inputs(cases.Case(((5, 150), *cases.FEW_QUERIES), "float64", **options))
    arguments = {
        name: as_tensor(value) if isinstance(value, np.ndarray) else value
        for name, value in drawn.arguments().items()
        if name not in ("out", "return_lse")
    }
    for (out, lse), want in zip(drawn.expected(), reference(**arguments), strict=True):
        np.testing.assert_allclose(out, want.out.transpose(0, 1)[: len(out)], atol=1e-13, rtol=0)
        np.testing.assert_allclose(lse, want.lse.T[: len(lse)], atol=1e-13, rtol=0)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "required: COMMAND"),
        (["selftest", "--device", "cuda:99"], "this machine has cpu"),
        (["selftest", "--device", "cpu", "--kernel", "sm80_decode"], "needs one of cpu_"),
        (
            ["selftest", "--device", "CPU ", "--kernel", "CPU_Portable_Decode,", "x"],
            "--kernel is 'x'",
        ),
    ],
)
def test_bad_words_are_refused_with_the_cause(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(words)
    assert message in capsys.readouterr().err


def test_bench_takes_all_peers_beside_one_that_must_be_named():
    arguments = make_parser().parse_args(
        ["bench", "--device", "cpu", "--peers", "all,unquantized,torch"]
    )
    assert bench_run.choose_peers(arguments) == [*bench_run.PEERS["cpu"], "unquantized"]


def test_bench_forces_a_gpu_kernel_after_repacking(monkeypatch):
    monkeypatch.setattr(rapt, "kernels", lambda: ["sm90_prefill", "cpu_portable_prefill"])
    arguments = make_parser().parse_args(["bench", "--rows", "P1", "--device", "cuda"])
    arguments.sweep, arguments.kernel = 0, "repack+sm90_prefill"
    assert bench_run.choose_rows(arguments, [])[0].options["kernel"] == arguments.kernel
    arguments.kernel = "repack+cpu_portable_prefill"
    with pytest.raises(ValueError, match="--kernel is 'repack"):
        bench_run.choose_rows(arguments, [])
