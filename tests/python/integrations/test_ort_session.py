"""Opening sessions: where nodes are placed, the options, and bad arguments."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from harness.sessions import (
    CPU,
    MOCK,
    Profiled,
    assert_close,
    attention64,
    declare,
    device_of,
    logged_kernels,
    make_model,
    normal,
    on_gpu_targets,
    on_routes,
    on_targets,
    run,
    run_on_rapt,
    session_options,
    without_rapt,
)
from onnx import helper, numpy_helper

import rapt.ort

FEEDS = {name: normal(seed, np.float32, 2, 4, 9, 16) for seed, name in enumerate("qkv")}
Q, K, V = FEEDS.values()
WINDOW = {"left_window_size": 2, "right_window_size": 1}

with_and_without_window = pytest.mark.parametrize(
    ("attributes", "meaning"), [({}, {}), (WINDOW, {"window": (2, 1)})], ids=["plain", "window"]
)


def attention(inputs="qkv", output="y", **attributes):
    return helper.make_node("Attention", list(inputs), [output], **attributes)


def single_node(**attributes):
    return make_model([attention(**attributes)], FEEDS, {"y": Q}, opset=25)


@on_targets
@with_and_without_window
def test_other_nodes_stay_with_onnx_runtime(target, attributes, meaning):
    nodes = [
        helper.make_node("Neg", ["q"], ["negated"]),
        attention(["negated", "k", "v"], "attended", **attributes),
        helper.make_node("Add", ["attended", "v"], ["y"]),
    ]
    with Profiled(make_model(nodes, FEEDS, {"y": Q}, opset=25), target) as profiled:
        for _ in range(3):  # later runs take their memory from a plan
            assert_close(profiled.run(FEEDS)[0], attention64(-Q, K, V, **meaning) + V)
    copies = set() if target == "cpu" else {"MemcpyFromHost", "MemcpyToHost"}
    assert set(profiled.on_rapt()) == {"Attention", *copies}
    assert {name for name, provider in profiled.placed if provider == CPU} == {"Neg", "Add"}


@on_routes
@with_and_without_window
def test_attention_in_a_branch_in_a_loop(target, attributes, meaning):
    def branch(node):
        return helper.make_graph([node], "branch", [], [declare(node.output[0], Q)])

    yes, count = np.array(True), np.array(3)
    choice = helper.make_node(
        "If", ["attend"], ["next"],
        then_branch=branch(attention(["state", "k", "v"], "attended", **attributes)),
        else_branch=branch(helper.make_node("Neg", ["state"], ["negated"])),
    )  # fmt: skip
    body = helper.make_graph(
        [choice, helper.make_node("Identity", ["going"], ["goes_on"])],
        "body",
        [declare("step", count), declare("going", yes), declare("state", Q)],
        [declare("goes_on", yes), declare("next", Q)],
    )
    loop = helper.make_node("Loop", ["count", "", "q"], ["y"], body=body)
    feeds = FEEDS | {"count": count, "attend": yes}
    with Profiled(make_model([loop], feeds, {"y": Q}, opset=25), target) as profiled:
        (attended,) = profiled.run(feeds)
        (negated,) = profiled.run(feeds | {"attend": np.array(False)})
    want = Q
    for _ in range(3):
        want = attention64(want, K, V, **meaning)
    assert_close(attended, want)
    assert np.array_equal(negated, -Q)
    assert profiled.on_rapt().count("Attention") == 3


@on_routes
@with_and_without_window
def test_attention_in_a_function(target, attributes, meaning):
    call = helper.make_node("Layer", list("qkv"), ["y"], domain="local")
    model = make_model([call], FEEDS, {"y": Q}, opset=25)
    model.functions.append(
        helper.make_function(
            "local", "Layer", list("qkv"), ["y"], [attention(**attributes)], model.opset_import
        )
    )
    model.opset_import.add(domain="local", version=1)
    assert_close(run_on_rapt(model, FEEDS, target)[0], attention64(Q, K, V, **meaning))


@on_routes
@with_and_without_window
def test_a_path_with_weights_in_another_file(target, attributes, meaning, tmp_path):
    weights = [numpy_helper.from_array(FEEDS[name], name) for name in "kv"]
    model = make_model([attention(**attributes)], {"q": Q}, {"y": Q}, 25, initializer=weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    assert (tmp_path / "weights").stat().st_size >= K.nbytes + V.nbytes
    (y,) = run_on_rapt(tmp_path / "model.onnx", {"q": Q}, target)
    assert_close(y, attention64(Q, K, V, **meaning))


@on_targets
def test_a_head_too_large_stays_with_onnx_runtime(target):
    feeds = {name: normal(seed, np.float32, 1, 2, 3, 1032) for seed, name in enumerate("qkv")}
    with Profiled(make_model([attention()], feeds, {"y": Q}), target) as profiled:
        assert_close(profiled.run(feeds)[0], attention64(*feeds.values()))
    assert profiled.placed == [("Attention", CPU)]


@on_routes
def test_runs_from_several_threads(target):
    nodes = [attention(output="first"), attention(["first", "k", "v"])]
    with Profiled(make_model(nodes, FEEDS, {"y": Q}), target) as profiled:
        queries = [normal(seed, np.float32, *Q.shape) for seed in range(32)]
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(lambda q: profiled.run(FEEDS | {"q": q})[0], queries))
    for q, y in zip(queries, results, strict=True):
        assert_close(y, attention64(attention64(q, K, V), K, V))
    assert profiled.on_rapt() == ["Attention"] * 64


def test_the_cpu_route_starts_no_threads_of_its_own(tmp_path):
    feeds = {name: normal(0, np.float32, 1, 8, 256, 64) for name in "qkv"}
    onnx.save(make_model([attention()], feeds, {"y": Q}), tmp_path / "model.onnx")
    script = """
import os, sys, numpy, onnxruntime, rapt.ort
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 3
session = rapt.ort.session(sys.argv[1], options=options)
x = numpy.ones((1, 8, 256, 64), "float32")
count = lambda: len(os.listdir("/proc/self/task"))
rapt.set_num_threads(3)
before = count()
session.run(None, {"q": x, "k": x, "v": x})
through_plugin = count()
rapt.attention(x, x, x)
print(through_plugin - before, count() - through_plugin)
"""
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    assert subprocess.check_output(command, text=True).split() == ["0", "2"]


def test_a_rewritten_model_runs_inside_another_provider(capfd):
    """The route beside the CUDA provider, with the CPU provider in its place."""
    options = session_options()
    options.register_custom_ops_library(rapt.ort.library_path())
    options.add_session_config_entry("ep.raptexecutionprovider.log_kernels", "1")
    rewritten = rapt.ort.rewrite(single_node(**WINDOW).SerializeToString())
    session = onnxruntime.InferenceSession(rewritten, options, [CPU])
    assert_close(run(session, FEEDS)[0], attention64(Q, K, V, window=(2, 1)))
    assert logged_kernels(capfd) == [rapt.explain(Q, K, V, window=(2, 1)).kernel]


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_provider_that_does_not_start_is_an_error(monkeypatch):
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("this ONNX Runtime has a CUDA provider")
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(RuntimeError, match="could not start its CUDA provider on cuda:0"):
        rapt.ort.session(single_node().SerializeToString(), device="cuda")


@on_targets
def test_the_kernel_is_logged_once_and_only_on_request(target, capfd):
    run_on_rapt(single_node(), FEEDS, target)
    assert logged_kernels(capfd) == []
    with Profiled(single_node(), target, log_kernels=True) as profiled:
        profiled.run(FEEDS)
        profiled.run(FEEDS)
    want = "sm80_float32" if target == "cuda" else rapt.explain(Q, K, V).kernel
    assert logged_kernels(capfd) == [want]


def test_a_kernel_can_be_forced(capfd):
    (y,) = run_on_rapt(single_node(), FEEDS, "cpu", kernel="cpu_portable_decode", log_kernels=1)
    assert_close(y, attention64(Q, K, V))
    assert logged_kernels(capfd) == ["cpu_portable_decode"]


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"cudnn": "yes"}, "cudnn is 'yes'; it needs default, prefer or forbid"),
        ({"threads": 0}, "threads is '0'"),
        ({"threads": "2x"}, "threads is '2x'"),
        ({"log_kernels": 2}, "log_kernels is '2'"),
        ({"kernal": "cudnn"}, "no provider option 'kernal'"),
    ],
)
def test_a_bad_provider_option_is_named(option, message):
    with pytest.raises(Exception, match=message):
        rapt.ort.session(single_node().SerializeToString(), provider_options=option)


def test_options_serve_several_sessions_of_one_device():
    model, options = single_node().SerializeToString(), session_options()
    for _ in range(2):
        session = rapt.ort.session(model, options=options)
        assert session.get_providers() == [rapt.ort.PROVIDER, CPU]
        assert_close(session.run(None, FEEDS)[0], attention64(Q, K, V))
    with pytest.raises(ValueError, match="options has been used for cpu"):
        rapt.ort.session(model, device="cuda", options=options)


def test_other_sessions_are_as_before():
    rapt.ort.session(single_node().SerializeToString())
    assert without_rapt(single_node()).get_providers() == [CPU]


def test_bad_arguments_are_named():
    model = single_node()
    with pytest.raises(TypeError, match="model is a ModelProto; it needs a path or bytes"):
        rapt.ort.session(model)
    with pytest.raises(TypeError, match="options is a dict"):
        rapt.ort.session(model.SerializeToString(), options={})
    with pytest.raises(ValueError, match="device is 'tpu'"):
        rapt.ort.session(model.SerializeToString(), device="tpu")
    with pytest.raises(TypeError, match="provider_options is a list; it needs a dictionary"):
        rapt.ort.session(model.SerializeToString(), provider_options=[{"threads": 1}])
    with pytest.raises(TypeError, match=r"provider option threads is 1\.5; it needs"):
        rapt.ort.session(model.SerializeToString(), provider_options={"threads": 1.5})


@on_gpu_targets
def test_a_gpu_that_is_not_there_is_named(target):
    with device_of(target), pytest.raises(ValueError, match=r"device is 'cuda:99'.*'cuda:0'"):
        rapt.ort.session(single_node().SerializeToString(), device="cuda:99")


@pytest.mark.parametrize("target", [MOCK])
def test_a_second_gpu(target):
    with device_of(target):
        session = rapt.ort.session(single_node().SerializeToString(), device="cuda:1")
    assert session.get_input_memory_infos()[0].device_id == 1
    assert_close(session.run(None, FEEDS)[0], attention64(Q, K, V))


def test_no_gpu_is_an_error_and_not_a_run_on_the_cpu():
    script = "import rapt.ort; rapt.ort.session(b'', device='cuda')"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert "ValueError: device is 'cuda:0', which rapt cannot use" in done.stderr


def test_what_is_missing_is_named(monkeypatch, tmp_path):
    model = single_node().SerializeToString()
    monkeypatch.setattr("rapt.ort._plugin._LIBRARY", tmp_path / "librapt_ort.so")
    with pytest.raises(ImportError, match=r"no ONNX Runtime plugin.*headers"):
        rapt.ort.session(model)
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    with pytest.raises(ImportError, match=r"needs onnxruntime 1\.24 or later; this is 1\.23\.2"):
        rapt.ort.session(model)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ImportError, match="needs the package onnxruntime"):
        rapt.ort.session(model)
