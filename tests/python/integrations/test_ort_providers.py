"""`rapt.ort.session` with InferenceSession's own arguments, and beside the CUDA provider."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from harness.sessions import (
    CPU,
    CUDA,
    HAS_CUDA_PROVIDER,
    assert_close,
    attention64,
    logged_kernels,
    make_model,
    normal,
    only_beside_cuda,
    run,
    session_options,
)
from harness.spelt_out import FEEDS, PLAIN, model_of
from packaging.version import Version

import rapt.ort

MODEL = model_of(PLAIN).SerializeToString()
LOGGED = (rapt.ort.PROVIDER, {"log_kernels": "1"})


def exact(feeds):
    mask = torch.from_numpy(feeds["mask"]).double()
    return attention64(*(feeds[name] for name in "qkv"), mask=mask, scale=0.25)


@pytest.mark.parametrize(
    "open_session",
    [
        lambda: rapt.ort.session(MODEL, session_options(), [LOGGED, CPU]),
        lambda: rapt.ort.session(MODEL, None, [LOGGED[0], CPU], [LOGGED[1], {}]),
        lambda: rapt.ort.session(MODEL, providers=(CPU,), provider_options=LOGGED[1]),
        lambda: rapt.ort.session(model=MODEL, options=session_options(), providers=[LOGGED]),
        lambda: rapt.ort.session(
            path_or_bytes=MODEL,
            sess_options=session_options(),
            providers=[LOGGED, "AzureExecutionProvider", (CPU, {})][:: 1 + HAS_CUDA_PROVIDER],
            disabled_optimizers=["ConstantFolding"],
        ),
    ],
)
def test_it_takes_the_arguments_of_inference_session(open_session, capfd, recwarn):
    session = open_session()
    assert session.get_providers() == [rapt.ort.PROVIDER, CPU]
    assert_close(run(session, FEEDS)[0], exact(FEEDS))
    assert len(logged_kernels(capfd)) == 1
    assert not recwarn.list


def test_a_listed_provider_that_is_missing_only_warns():
    with pytest.warns(UserWarning, match="this ONNX Runtime has no OtherExecutionProvider"):
        session = rapt.ort.session(MODEL, providers=["OtherExecutionProvider", CPU])
    assert session.get_providers() == [rapt.ort.PROVIDER, CPU]


@pytest.fixture
def opened_with(monkeypatch):
    """The providers that a session gets from an ONNX Runtime that claims to have CUDA's."""
    seen, original = [], onnxruntime.InferenceSession

    def open_on_cpu(model, options, providers, **others):
        seen.append(providers)
        return original(model, options, [CPU], **others)

    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "InferenceSession", open_on_cpu)
    return seen


def test_the_cuda_providers_options_are_passed_on(opened_with, capfd):
    graphs = {"enable_cuda_graph": True, "device_id": "1"}
    session = rapt.ort.session(MODEL, None, [CUDA, LOGGED[0], CPU], [graphs, LOGGED[1], {}])
    assert opened_with == [[(CUDA, graphs | {"device_id": 1}), (CPU, {})]]
    assert_close(run(session, FEEDS)[0], exact(FEEDS))
    assert len(logged_kernels(capfd)) == 1


def grouped_node(cache, sinks=False):
    """A decode step whose cache is square, so that transposed values have the same shape."""
    feeds = {name: normal(ord(name), np.float16, 1, 1, 32) for name in "qkv"}
    feeds |= {
        name: (20 * normal(seed, np.float32, 1, 1, 32, 32)).clip(-99, 99).astype(cache)
        for seed, name in enumerate(("keys", "values"))
    }
    feeds |= {"last": np.int32([20]), "total": np.array(21, np.int32)}
    inputs, attributes = [*feeds, *[""] * 4, "sinks" * sinks], {"num_heads": 1, "kv_num_heads": 1}
    if sinks:
        feeds["sinks"] = np.float16([1])
    if cache != np.float16:
        feeds["scale"] = np.float32([0.05])
        inputs += ["scale", "scale"]
        attributes |= {f"{side}_quant_type": "PER_TENSOR" for side in "kv"}
        attributes["kv_cache_bit_width"] = 8
    outputs = {"y": feeds["q"], "all_keys": feeds["keys"], "all_values": feeds["values"]}
    node = onnx.helper.make_node(
        "GroupQueryAttention", inputs, outputs, domain="com.microsoft", **attributes
    )
    return make_model([node], feeds, outputs).SerializeToString(), feeds


@pytest.mark.parametrize("cache", [np.int8, ml_dtypes.float8_e4m3fn])
def test_an_8_bit_cache_is_left_to_the_cuda_provider(cache, opened_with):
    [found] = rapt.ort.explain(grouped_node(cache)[0], device="cuda")
    assert found.kernel is None and "over an 8-bit cache faster" in found.reason


def test_a_session_says_that_it_leaves_an_8_bit_cache(opened_with, capfd):
    model, feeds = grouped_node(np.int8)
    with pytest.warns(UserWarning, match="takes no node.* over an 8-bit cache faster"):
        run(rapt.ort.session(model, providers=[CUDA, LOGGED]), feeds)
    assert not logged_kernels(capfd)


@pytest.mark.parametrize("why", ["floats", "sinks", "rewritten"])
def test_other_caches_are_not_left(why, opened_with, capfd):
    model, feeds = grouped_node(np.float16 if why == "floats" else np.int8, why == "sinks")
    model = rapt.ort.rewrite(model) if why == "rewritten" else model
    run(rapt.ort.session(model, providers=[CUDA, LOGGED]), feeds)
    assert len(logged_kernels(capfd)) == 1


@pytest.mark.skipif(Version(onnxruntime.__version__) < Version("1.32"), reason="a newer option")
@pytest.mark.parametrize("beside", [False, True])
def test_a_session_may_transpose_its_value_cache(beside, request, capfd, recwarn):
    model, feeds = grouped_node(np.float16)
    want = run(rapt.ort.session(model), feeds)
    if beside:
        request.getfixturevalue("opened_with")
    options = session_options()
    options.add_session_config_entry("session.gqa_value_layout", "BNHS")
    session = rapt.ort.session(model, options, [CUDA if beside else CPU, LOGGED])
    got = run(session, feeds | {"values": feeds["values"].swapaxes(2, 3)})
    assert_close(got[0], want[0], allowance=2)
    assert_close(got[2].swapaxes(2, 3)[:, :, :21], want[2][:, :, :21])
    assert len(logged_kernels(capfd)) == (not beside)
    assert any("gqa_value_layout" in str(each.message) for each in recwarn) == beside


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"providers": CPU}, TypeError, "providers is a str; it needs a list"),
        ({"providers": [3]}, TypeError, "a provider is 3"),
        ({"providers": [CPU], "provider_options": [{}, {}]}, TypeError, "one for each"),
        ({"path_or_bytes": MODEL}, TypeError, "model and path_or_bytes are one argument"),
        ({"providers": [CUDA], "device": "cpu"}, ValueError, "providers names cuda:0"),
        ({"providers": [(CUDA, {"device_id": 1})], "device": "cuda:0"}, ValueError, "cuda:1"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message, opened_with):
    with pytest.raises(error, match=message):
        rapt.ort.session(MODEL, **arguments)
    assert not opened_with


@pytest.mark.gpu
@only_beside_cuda
@pytest.mark.parametrize(("queries", "kernel"), [(1, "decode"), (200, "prefill")])
@pytest.mark.parametrize("option", ["enable_cuda_graph", "user_compute_stream"])
def test_the_cuda_providers_options_work(option, queries, kernel, capfd):
    def draw(seed):
        shapes = {"q": (2, 4, queries, 64), "k": (2, 4, 900, 64), "mask": (2, 1, queries, 900)}
        shapes["v"] = shapes["k"]
        return {x: normal(seed + ord(x[0]), np.float16, *shape) for x, shape in shapes.items()}

    stream = torch.cuda.Stream()
    value = "1" if option == "enable_cuda_graph" else str(stream.cuda_stream)
    model = model_of(PLAIN + "z = Neg(y)", draw(0), {"quarter": np.float16(0.25)}, ("z",))
    session = rapt.ort.session(
        model.SerializeToString(), providers=[(CUDA, {option: value}), LOGGED]
    )
    assert session.get_provider_options()[CUDA][option] == value
    held = {name: torch.from_numpy(array).cuda() for name, array in draw(0).items()}
    held["z"], binding = torch.empty_like(held["q"]), session.io_binding()
    for name, tensor in held.items():
        bind = binding.bind_output if name == "z" else binding.bind_input
        bind(name, "cuda", 0, np.float16, tuple(tensor.shape), tensor.data_ptr())
    for seed in range(5):  # a graph is captured in an early run, and replayed in the others
        for name, array in (feeds := draw(seed)).items():
            held[name].copy_(torch.from_numpy(array))
        torch.cuda.synchronize()
        session.run_with_iobinding(binding)
        torch.cuda.synchronize()
        assert_close(held["z"].cpu().numpy(), -exact(feeds))
    [ran] = logged_kernels(capfd)
    assert ran.removeprefix("repack+").startswith("sm") and ran.endswith(kernel)
