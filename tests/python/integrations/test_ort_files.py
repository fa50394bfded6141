"""explain, `rapt onnx`, and models as files: external weights, other folders and bad bytes."""

import numpy as np
import onnx
import onnxruntime
import pytest
from harness.sessions import (
    CPU,
    Profiled,
    assert_close,
    logged_kernels,
    normal,
    on_routes,
    run,
    session_options,
    without_rapt,
)
from harness.spelt_out import CONSTANTS, FEEDS, FUSED, PLAIN, model_of

import rapt.ort
from rapt._cli import main

FED = {name: FEEDS[name] for name in ("q", "mask")}
UNFUSED = model_of(PLAIN, outputs=("y", "weights"))


def with_external_weights(folder, seed=0, threshold=0):
    """By default, the scale is in the other file too."""
    weights = {name: normal(seed + ord(name), np.float32, 2, 4, 9, 16) for name in "kv"}
    folder.mkdir(exist_ok=True)
    onnx.save(
        model_of(PLAIN, FED, CONSTANTS | weights), folder / "model.onnx",
        save_as_external_data=True, location="weights.bin", size_threshold=threshold,
    )  # fmt: skip
    return folder / "model.onnx"


def as_custom_operators(path):
    options = session_options()
    options.register_custom_ops_library(rapt.ort.library_path())
    options.add_session_config_entry("ep.raptexecutionprovider.log_kernels", "1")
    return onnxruntime.InferenceSession(path, options, [CPU])


def refusal(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(["onnx", *map(str, words)])
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_explain_names_the_kernels_that_then_run(target, dtype, capfd):
    def feeds(queries):
        shapes = {"q": (1, 4, queries, 64), "k": (1, 4, 512, 64), "mask": (1, 1, queries, 512)}
        shapes["v"] = shapes["k"]
        return {name: normal(0, dtype, *shape) for name, shape in shapes.items()}

    model = model_of(PLAIN, feeds(512), {"quarter": dtype(0.25)}, open_axes=(2,))
    [found] = rapt.ort.explain(model.SerializeToString(), device=target)
    assert (found.node, found.operator, found.reason) == ("weights", "Softmax", None)
    session = rapt.ort.session(
        model.SerializeToString(), device=target, provider_options={"log_kernels": 1}
    )
    for queries in (512, 1):
        run(session, feeds(queries))
    assert logged_kernels(capfd) == list(dict.fromkeys([found.kernel, found.decode_kernel]))


def test_explain_lists_each_attention_and_only_none_at_all_warns(recwarn):
    body = f"""{PLAIN}
        [grouped] a = com.microsoft.GroupQueryAttention<sliding_window_cache = 1>(q)
        [quantised] b = com.microsoft.QAttention(q)
    """
    found = rapt.ort.explain(model_of(body, outputs=("y", "a", "b")).SerializeToString())
    assert [str(each) for each in found[1:]] == [
        "grouped (com.microsoft.GroupQueryAttention): left to ONNX Runtime: "
        "it sets sliding_window_cache=1",
        "quantised (com.microsoft.QAttention): left to ONNX Runtime: "
        "rapt does not have this operator",
    ]
    assert found[0].kernel in rapt.kernels() and found[0].decode_kernel is None
    rapt.ort.session(model_of(PLAIN).SerializeToString())
    assert not recwarn.list
    with pytest.warns(UserWarning, match="takes no node of this model: it found no attention"):
        rapt.ort.session(model_of("y = Neg(q)").SerializeToString())


@on_routes
def test_weights_in_another_file(target, tmp_path):
    path = with_external_weights(tmp_path)
    with Profiled(path, target) as ours:
        assert_close(ours.run(FED)[0], run(without_rapt(path), FED)[0])
    assert FUSED in ours.on_rapt()
    assert len(rapt.ort.rewrite(path)) < FEEDS["k"].nbytes


def test_files_that_are_links_into_the_hubs_cache(tmp_path):
    real = with_external_weights(tmp_path / "blobs")
    want = run(without_rapt(real), FED)[0]
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    for name in ("model.onnx", "weights.bin"):
        real.with_name(name).rename(real.with_name(f"blob_{name[0]}"))
        (snapshot / name).symlink_to(f"../../blobs/blob_{name[0]}")
    with Profiled(snapshot / "model.onnx", "cpu") as ours:
        assert_close(ours.run(FED)[0], want)
    assert ours.on_rapt() == [FUSED]
    assert main(["onnx", str(snapshot / "model.onnx"), "--output", str(tmp_path / "o.onnx")]) == 0
    assert_close(run(as_custom_operators(tmp_path / "o.onnx"), FED)[0], want)


def test_options_do_not_carry_one_models_weights_to_the_next(tmp_path):
    options = session_options()
    paths = [with_external_weights(tmp_path / str(seed), seed) for seed in range(2)]
    for path in paths:
        want = run(without_rapt(path), FED)[0]
        assert_close(run(rapt.ort.session(path, options), FED)[0], want)
    got = run(onnxruntime.InferenceSession(paths[0], options), FED)[0]
    assert_close(got, run(without_rapt(paths[0]), FED)[0])


def test_a_model_over_2_gb(tmp_path):
    """Its table is a file with holes, but for the last row."""
    rows, row = 2**25 + 2**20, normal(0, np.float32, 16)
    with (tmp_path / "table.bin").open("wb") as file:
        file.seek((rows - 1) * row.nbytes)
        file.write(row.tobytes())
    body = f"shift = Gather(table, last)  q = Add(q0, shift) {PLAIN}"
    feeds = {name.replace("q", "q0"): array for name, array in FEEDS.items()}
    feeds["last"] = np.array(rows - 1)
    model = model_of(body, feeds)
    table = model.graph.initializer.add(name="table", data_type=1, dims=[rows, 16], data_location=1)
    table.external_data.add(key="location", value="table.bin")
    table.external_data.add(key="length", value=str(rows * row.nbytes))
    onnx.save(model, tmp_path / "model.onnx")
    want = run(without_rapt(model_of(PLAIN)), FEEDS | {"q": FEEDS["q"] + row})[0]
    with Profiled(tmp_path / "model.onnx", "cpu") as ours:
        assert_close(ours.run(feeds)[0], want)
    assert ours.on_rapt() == [FUSED]
    assert main(["onnx", str(tmp_path / "model.onnx"), "--output", str(tmp_path / "o.onnx")]) == 0
    assert_close(run(as_custom_operators(tmp_path / "o.onnx"), feeds)[0], want)


@pytest.mark.parametrize(("folder", "files"), [("in", 3), ("else where", 2)])
def test_the_command_writes_a_model_for_custom_operators(folder, files, tmp_path, capfd):
    path, output = with_external_weights(tmp_path / "in"), tmp_path / folder / "fast.onnx"
    output.parent.mkdir(exist_ok=True)
    assert main(["onnx", str(path), "--output", str(output)]) == 0
    [found] = rapt.ort.explain(path)
    printed = capfd.readouterr().out.splitlines()
    assert printed == [str(found), "rapt takes 1 of 1 attentions", f"Wrote {output}"]
    assert len(list(output.parent.iterdir())) == files
    assert_close(run(as_custom_operators(output), FED)[0], run(without_rapt(path), FED)[0])
    assert logged_kernels(capfd) == [found.kernel]
    assert [each.kernel for each in rapt.ort.explain(output)] == [found.kernel]


def test_the_command_fails_where_rapt_takes_nothing(tmp_path, capsys):
    onnx.save(UNFUSED, tmp_path / "model.onnx")
    assert main(["onnx", str(tmp_path / "model.onnx"), "--output", str(tmp_path / "o.onnx")]) == 1
    assert "left to ONNX Runtime: the graph uses its scores" in capsys.readouterr().out
    assert not (tmp_path / "o.onnx").exists()


def test_the_command_names_what_is_wrong_and_writes_nothing(tmp_path, capsys):
    path = with_external_weights(tmp_path / "in", threshold=100)
    (tmp_path / "text.onnx").write_text("version https://git-lfs\n")
    assert "No such file" in refusal(capsys, tmp_path / "none.onnx")
    assert "text.onnx cannot be read as ONNX" in refusal(capsys, tmp_path / "text.onnx")
    assert "device is 'tpu'" in refusal(capsys, path, "--device", "TPU")
    assert "the model itself" in refusal(capsys, path, "--output", path)
    assert "the model's weights" in refusal(capsys, path, "--output", path.with_name("weights.bin"))
    assert "a folder that exists" in refusal(capsys, path, "--output", tmp_path / "no" / "o.onnx")
    path.with_name("weights.bin").unlink()
    assert "weights.bin" in refusal(capsys, path, "--output", tmp_path / "o.onnx")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["in", "text.onnx"]


def test_a_session_has_onnx_runtimes_own_errors_and_formats(tmp_path):
    errors = onnxruntime.capi.onnxruntime_pybind11_state
    with pytest.raises(errors.NoSuchFile):
        rapt.ort.session(tmp_path / "none.onnx")
    with pytest.raises(errors.InvalidProtobuf):
        rapt.ort.session(b"no model")
    options = session_options()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    want = run(onnxruntime.InferenceSession(model_of(PLAIN).SerializeToString(), options), FEEDS)
    with pytest.warns(UserWarning, match="could not look for attention.*model.ort"):
        assert_close(run(rapt.ort.session(tmp_path / "model.ort"), FEEDS)[0], want[0])
