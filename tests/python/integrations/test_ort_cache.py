"""An external cache through the plugin: TensorScatter, nonpad_kv_seqlen and the cuDNN tier."""

import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import onnxruntime
import pytest
from harness.sessions import (
    MOCK,
    Profiled,
    assert_close,
    attention64,
    device_of,
    logged_kernels,
    make_model,
    normal,
    on_gpu_targets,
    on_targets,
    run_on_rapt,
    to_array,
    value_on,
)
from onnx import helper

import rapt.ort

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples/onnx_decode.py"))


@on_targets
@pytest.mark.parametrize("rewritten", [False, True], ids=["provider", "custom_operators"])
def test_the_example_decodes_in_place_and_equals_a_prefill(target, rewritten, capfd):
    model = EXAMPLE["build_model"]()
    tokens, device = EXAMPLE["random_tokens"](100), "cpu" if target == "cpu" else "cuda"
    with Profiled(rapt.ort.rewrite(model) if rewritten else model, target, log_kernels=1) as runs:
        decoder = EXAMPLE["Decoder"](runs.session, device)
        caches = decoder.caches
        addresses = (caches["k"].data_ptr(), caches["v"].data_ptr())
        decoded = EXAMPLE["decode"](decoder, tokens)
        prefilled = EXAMPLE["Decoder"](runs.session, device).attend(tokens)

    assert decoder.addresses == {addresses}
    for name, cache in caches.items():
        assert (cache.device_name() == "cpu") == (target == "cpu")
        assert np.array_equal(to_array(cache)[:, :, :100], tokens[name])
    want = attention64(*tokens.values(), causal=True)
    assert_close(decoded, want)
    assert_close(prefilled, want)
    # No copy between the nodes: the cache never leaves the device.
    assert sorted(runs.on_rapt()) == ["Attention"] * 101 + ["TensorScatter"] * 202
    assert len(runs.placed) == 303
    first, *_, last = logged_kernels(capfd)
    assert first.endswith(("decode", "cudnn")) and last.endswith(("prefill", "short", "cudnn"))


@on_targets
def test_the_example_reports_what_it_found(target, capsys):
    with device_of(target) as device:
        EXAMPLE["main"](["--device", device])
    steps, difference = capsys.readouterr().out.splitlines()
    assert steps == f"100 steps on {device}; places of the cache: 1"
    assert float(difference.split()[-1]) <= 1e-3


@on_targets
def test_a_cache_that_grows_through_past_and_present(target):
    """Every run needs memory of a new size."""
    q, k, v = (normal(seed, np.float16, 1, 4, 120, 64) for seed in range(3))
    names = ["y", "present_k", "present_v"]
    node = helper.make_node("Attention", [*"qkv", "", "past_k", "past_v"], names, is_causal=1)
    step = {"q": q, "k": k, "v": v, "past_k": k, "past_v": v}
    model = without_shapes(make_model([node], step, dict.fromkeys(names, q)))
    rows, past_k, past_v = [], k[:, :, :0], v[:, :, :0]
    with Profiled(model, target, cudnn="forbid") as profiled:
        for index in range(0, 120, 2):
            step = {name: x[:, :, index : index + 2] for name, x in (("q", q), ("k", k), ("v", v))}
            y, past_k, past_v = profiled.run(step | {"past_k": past_k, "past_v": past_v})
            rows.append(y)
    assert profiled.on_rapt() == ["Attention"] * 60
    assert np.array_equal(past_k, k) and np.array_equal(past_v, v)
    assert_close(np.concatenate(rows, axis=2), attention64(q, k, v, causal=True))


def without_shapes(model):
    for value in model.graph.input:
        value.type.tensor_type.ClearField("shape")
    return model


def scatter_model(feeds, **attributes):
    node = helper.make_node("TensorScatter", list(feeds), ["present"], **attributes)
    return make_model([node], feeds, {"present": feeds["past"]})


@on_targets
@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "tokens", "starts", "mode"),
    [
        (np.float16, (3, 2, 9, 64), -2, 2, [0, 7, 3], "linear"),
        (ml_dtypes.bfloat16, (2, 9, 3, 5), 1, 9, None, "linear"),
        (np.float32, (3, 2, 5, 4), 2, 3, [4, 11, -1], "circular"),
        (np.int8, (2, 3, 7), -1, 1, [6, 0], "linear"),
        (np.float64, (2, 4, 3), 1, 0, [4, 0], "linear"),
        (np.float16, (2, 8, 600, 128), 2, 500, [100, 3], "linear"),
    ],
)
def test_tensor_scatter(target, dtype, shape, axis, tokens, starts, mode):
    past = (normal(0, np.float32, *shape) * 20).astype(dtype)
    update = np.take((normal(1, np.float32, *shape) * 20).astype(dtype), range(tokens), axis)
    feeds = {"past": past, "update": update} | ({"starts": np.array(starts)} if starts else {})
    want = past.copy()
    for entry, start in enumerate(starts or [0] * shape[0]):
        rows = (start + np.arange(tokens)) % shape[axis]
        np.moveaxis(want, axis, 1)[entry, rows] = np.moveaxis(update, axis, 1)[entry]
    model = scatter_model(feeds, axis=axis, mode=mode)
    assert np.array_equal(run_on_rapt(model, feeds, target, "TensorScatter")[0], want)


def scatter_in_place(target, cache, feeds):
    with Profiled(scatter_model(feeds), target) as profiled:
        binding = profiled.session.io_binding()
        binding.bind_ortvalue_input("past", cache)
        binding.bind_ortvalue_output("present", cache)
        for name in ("update", "starts"):
            binding.bind_cpu_input(name, feeds[name])
        profiled.session.run_with_iobinding(binding)


def ones_into_zeros(starts):
    past = np.zeros((2, 4, 8), np.float32)
    return {"past": past, "update": np.ones((2, 2, 8), np.float32), "starts": np.array(starts)}


@pytest.mark.parametrize("start", [-1, 3, 2**62])
def test_a_write_outside_the_cache_is_refused_before_any_write(start):
    feeds = ones_into_zeros([0, start])
    cache = value_on("cpu", feeds["past"])
    with pytest.raises(Exception, match=rf"write_indices\[1\] is {start}; it needs 0 to 2"):
        scatter_in_place("cpu", cache, feeds)
    assert not to_array(cache).any()


@on_gpu_targets
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8])
@pytest.mark.parametrize("start", [3, -1, 2**63 - 1])
def test_on_a_gpu_a_write_outside_the_cache_makes_its_sequence_nan(target, start, dtype):
    feeds = ones_into_zeros([start, 2])
    feeds |= {name: feeds[name].astype(dtype) for name in ("past", "update")}
    with device_of(target):
        rapt.ort._plugin.find_device("cuda:0")
    cache = value_on(target, feeds["past"])
    scatter_in_place(target, cache, feeds)
    bad, good = to_array(cache)
    assert not bad.any() if dtype == np.int8 else np.isnan(bad).all()
    assert not good[:2].any() and (good[2:] == 1).all()


@on_targets
@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("update", (2, 5, 8), r"update has shape \(2, 5, 8\)"),
        ("update", (2, 1, 4), r"update has shape \(2, 1, 4\)"),
        ("starts", (3,), r"write_indices has shape \(3\); it needs \(2\)"),
    ],
)
def test_tensor_scatter_names_a_bad_shape(target, name, shape, message):
    feeds = ones_into_zeros([0, 0])
    feeds[name] = np.zeros(shape, feeds[name].dtype)
    model = without_shapes(scatter_model(feeds))  # or ONNX Runtime would find the fault first
    with pytest.raises(Exception, match=message):
        run_on_rapt(model, feeds, target)


@pytest.mark.parametrize("target", [MOCK])
def test_a_full_device_is_an_error(target):
    with device_of(target):
        rapt.ort._plugin.find_device("cuda:0")
    with pytest.raises(Exception, match="cuda:0 has no room for"):
        onnxruntime.OrtValue.ortvalue_from_shape_and_type([2**40], np.int8, "gpu", 0, 0x10DE)


def cached(lengths, dtype=np.float16, capacity=192):
    """One new token over a cache whose unused part is NaN."""
    feeds = {"q": normal(0, dtype, 3, 8, 1, 64)}
    feeds |= {name: normal(seed, dtype, 3, 2, capacity, 64) for seed, name in enumerate("kv", 1)}
    for entry, length in enumerate(np.ravel(lengths)[:3]):
        feeds["k"][entry, :, int(length) :] = feeds["v"][entry, :, int(length) :] = np.nan
    return feeds | {"lengths": np.asarray(lengths)}


def cached_model(feeds, **attributes):
    past = ["past_key", "past_value"] if "past_key" in feeds else ["", ""]
    outputs = ["y", "present_key", "present_value"] if "past_key" in feeds else ["y"]
    node = helper.make_node("Attention", [*"qkv", "", *past, "lengths"], outputs, **attributes)
    return make_model([node], feeds, dict.fromkeys(outputs, feeds["q"]))


def cached_reference(feeds):
    return attention64(feeds["q"], feeds["k"], feeds["v"], kv_lens=feeds["lengths"])


@on_targets
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_each_sequence_has_its_own_length(target, dtype, capfd):
    feeds = cached([192, 0, 77], dtype)
    model = cached_model(feeds, is_causal=1)
    (y,) = run_on_rapt(model, feeds, target, cudnn="forbid", log_kernels=1)
    assert_close(y, cached_reference(feeds))
    assert not y[1].any()
    (kernel,) = logged_kernels(capfd)
    on_gpu = {2: "decode", 4: "float32", 8: "general"}[y.itemsize]
    assert kernel.endswith(on_gpu if target == "cuda" else "decode")


@on_targets
@pytest.mark.parametrize(
    "lengths",
    [[5, 5], [5, 5, 5, 5], [[5], [5], [5]], 5],
    ids=["too_few", "too_many", "two_axes", "scalar"],
)
def test_lengths_of_a_wrong_shape_are_named(target, lengths):
    feeds = cached(lengths)
    with pytest.raises(Exception, match="nonpad_kv_seqlen has shape"):
        run_on_rapt(cached_model(feeds), feeds, target)


@on_targets
@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_lengths_of_a_wrong_type_are_named(target, dtype):
    """ONNX Runtime's schema refuses these, by the name that the graph gives them."""
    feeds = cached(np.array([5, 5, 5], dtype))
    with pytest.raises(Exception, match=r"Type .* of input parameter \(lengths\)"):
        run_on_rapt(cached_model(feeds), feeds, target)


@pytest.mark.parametrize("entry", [0, 2])
@pytest.mark.parametrize("length", [-1, 193, 2**32 + 5])
def test_a_length_out_of_range_is_named(entry, length):
    feeds = cached([length if index == entry else 5 for index in range(3)])
    with pytest.raises(Exception, match=rf"nonpad_kv_seqlen\[{entry}\] is {length};"):
        run_on_rapt(cached_model(feeds), feeds, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("length", [-1, 193, 2**32 + 5])
def test_on_a_gpu_a_length_out_of_range_gives_nan(length):
    feeds = cached([192, 0, 77])
    bad = feeds | {"lengths": np.array([192, length, 77])}
    (y,) = run_on_rapt(cached_model(feeds), bad, "cuda", cudnn="forbid")
    assert np.isnan(y[1]).all()
    assert_close(y[::2], cached_reference(feeds)[::2])


@on_targets
def test_lengths_with_a_past_are_named(target):
    feeds = cached([5, 5, 5])
    feeds |= {"past_key": feeds["k"], "past_value": feeds["v"]}
    with pytest.raises(Exception, match=r"nonpad_kv_seqlen.*past_key"):
        run_on_rapt(cached_model(feeds), feeds, target)


@pytest.mark.gpu
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_the_provider_option_reaches_cudnn(is_causal, dtype, capfd):
    """Never skips for want of cuDNN: PyTorch, which the tests need, brings one."""
    feeds = cached([192, 0, 77], dtype)
    model = cached_model(feeds, is_causal=is_causal)
    results = {}
    for choice in ("prefer", "forbid"):
        (results[choice],) = run_on_rapt(model, feeds, "cuda", cudnn=choice, log_kernels=1)
    kernels = logged_kernels(capfd)
    if kernels[0] != "cudnn":
        run_on_rapt(model, feeds, "cuda", kernel="cudnn")  # raises, with the reason
    preferred, own = kernels
    assert preferred == "cudnn" and own.endswith("_decode"), kernels
    for choice, y in results.items():
        assert_close(y, cached_reference(feeds), note=choice)
        assert not y[1].any()
