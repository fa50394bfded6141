"""Times whole ONNX language models with and without rapt, and compares their first outputs.

A model has Optimum's names for its inputs. A step is a batch, its new tokens and its past.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

import rapt.ort

Step = tuple[int, int, int]
TYPES = {"float": "float32", "double": "float64"}


def make_feeds(session: Any, sizes: Step, head_size: int) -> dict[str, Any]:
    batch, tokens, past = sizes
    generator = np.random.default_rng(0)
    # The sequences of a batch are from full to half full.
    lengths = np.linspace(past + tokens, (past + tokens + 1) // 2, batch).astype(int)
    known = {
        "input_ids": generator.integers(1000, size=(batch, tokens)),
        "token_type_ids": np.zeros((batch, tokens)),
        "position_ids": np.tile(np.arange(past, past + tokens), (batch, 1)),
        "attention_mask": np.arange(past + tokens) < lengths[:, None],
    }
    feeds = {}
    array: Any
    for each in session.get_inputs():
        if each.name.startswith("past_key_values"):
            dim = each.shape[3] if isinstance(each.shape[3], int) else head_size
            array = generator.standard_normal((batch, each.shape[1], past, dim))
        else:
            array = known[each.name]
        name = each.type.removeprefix("tensor(").removesuffix(")")
        feeds[each.name] = array.astype(TYPES.get(name, name))
    return feeds


def bound_run(session: Any, feeds: dict[str, Any], device: str) -> Callable[[], Any]:
    """All inputs and outputs stay on the device."""
    binding = session.io_binding()
    for name, array in feeds.items():
        binding.bind_ortvalue_input(name, onnxruntime.OrtValue.ortvalue_from_numpy(array, device))
    for each in session.get_outputs():
        binding.bind_output(each.name, device)

    def run() -> Any:
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        return binding

    return run


def race(runs: list[Callable[[], Any]], seconds: float) -> list[list[float]]:
    """They take turns, so that a busy machine slows both."""
    times: list[list[float]] = [[] for _ in runs]
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 5:
        for run, own in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            own.append(1e3 * (time.perf_counter() - start))
    return times


def open_both(model: Path, device: str, threads: int) -> list[Any]:
    providers = ["CUDAExecutionProvider"] * (device == "cuda") + ["CPUExecutionProvider"]
    sessions = []
    for open_session in (onnxruntime.InferenceSession, rapt.ort.session):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3
        # One session's threads would otherwise spin through the other's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        with warnings.catch_warnings(action="error"):
            sessions.append(open_session(model, options, providers))
        if sessions[-1].get_providers().count(providers[0]) != 1:
            raise SystemExit(f"{providers[0]} did not start")
    return sessions


def step(text: str) -> Step:
    batch, tokens, past = map(int, text.split(","))
    return batch, tokens, past


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument(
        "--steps", nargs="+", type=step, default=[(1, 512, 0)], metavar="B,NEW,PAST"
    )
    parser.add_argument("--head-size", type=int, default=64, help="of a past that leaves it open")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--seconds", type=float, default=5, help="for each step")
    arguments = parser.parse_args()
    print("model, step: least (median) ms without rapt, and with it; the outputs' difference")
    for model in arguments.models:
        sessions = open_both(model, arguments.device, arguments.threads)
        for sizes in arguments.steps:
            feeds = make_feeds(sessions[0], sizes, arguments.head_size)
            runs = [bound_run(each, feeds, arguments.device) for each in sessions]
            want, got = (run().get_outputs()[0].numpy().astype(np.float32) for run in runs)
            valid = feeds["attention_mask"][:, -want.shape[1] :] > 0
            difference = np.linalg.norm((got - want)[valid]) / np.linalg.norm(want[valid])
            times = race(runs, arguments.seconds)
            cells = (f"{min(each):.3f} ({statistics.median(each):.3f})" for each in times)
            print(f"{model}, {sizes}: {', '.join(cells)}; {difference:.1e}", flush=True)


if __name__ == "__main__":
    main()
