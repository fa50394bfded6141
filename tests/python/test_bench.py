"""The benchmark runs, counts work rightly, and refuses to time a wrong result."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import rapt

ROOT = Path(__file__).parents[2]
SHAPE = "batch=2,sq=3,skv=600,page_size=16,dtype=float16"


def test_own_shape_is_checked_timed_and_written_as_json(device, tmp_path):
    path = tmp_path / "results.json"
    options = ["--device", device, "--quick", "--shape", SHAPE, "--json", path]
    subprocess.run([sys.executable, "-m", "bench", *options], cwd=ROOT, check=True)
    (row,) = json.loads(path.read_text())["rows"]
    entry = row["entries"]["rapt"]
    assert entry["kernel"] in rapt.kernels() and entry["error"] <= 1e-3 and entry["seconds"] > 0
    assert row["flops"] == 2 * (598 + 599 + 600) * 32 * 4 * 128


@pytest.mark.parametrize(
    ("formats", "bound", "q_bytes", "kv_bytes"),
    [
        ("q=fp8,kv=fp8", 4e-2, 192, 320),
        ("q=mxfp8,kv=mxfp8,v_blocks=tokens,page_size=48", 4e-2, 198, 330),
        ("kv=mxfp8,element=e5m2", 5e-3, 384, 330),
    ],
)
def test_8_bit_shapes_are_checked_and_counted(
    device, monkeypatch, formats, bound, q_bytes, kv_bytes
):
    monkeypatch.syspath_prepend(ROOT)
    from bench.measure import PEERS, measure
    from bench.rows import parse_shape

    row = parse_shape(f"batch=2,sq=20,skv=300,heads=4,kv_heads=2,d=192,dv=128,{formats}")
    result = measure(row, device, list(PEERS[device]), 1, None)
    entry = result.entries["rapt"]
    assert not result.failed and entry.error <= bound and entry.seconds > 0, result
    assert result.bytes == 2 * (20 * 4 * (q_bytes + 256) + 300 * 2 * kv_bytes)


def test_a_wrong_result_is_not_timed_and_the_peers_still_are(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench.measure import measure
    from bench.rows import parse_shape

    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda *qkv, **options: attention(*qkv, **options) * 1.1)
    result = measure(parse_shape("sq=40,dtype=float32"), "cpu", ["torch"], 1, None)
    assert result.failed and result.entries["rapt"].seconds is None
    assert result.entries["torch"].seconds > 0


def test_a_cache_is_timed_as_an_onnx_model_with_and_without_the_plugin(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench import measure, report, rows

    row = rows.parse_shape("sq=1,skv=2000,capacity=2500,dtype=float32")
    result = measure.measure(row, "cpu", ["ort", "ort-cache"], 1, None)
    plugin, without = result.entries["plugin"], result.entries["ort-cache"]
    assert plugin.error <= 1e-5 and not plugin.peer and without.peer
    speedup = f"{without.seconds / plugin.seconds:.2f}x the speed without it"
    assert speedup in report.describe(result, "cpu")


def test_a_sweep_follows_its_seed_and_names_the_shapes_where_a_peer_is_ahead(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from bench import measure, rows, sweep

    for device, most_keys in (("cpu", 32768), ("cuda", 131072)):
        drawn = sweep.sample_rows(device, 100, 1)
        assert drawn == sweep.sample_rows(device, 100, 1) != sweep.sample_rows(device, 100, 2)
        assert all(row == rows.parse_shape(row.name) for row in drawn)
        assert all(64 <= row.kv_lens[0] <= most_keys for row in drawn)

    def result(name, peer_seconds):
        own, peer = measure.Entry(False, seconds=1), measure.Entry(True, seconds=peer_seconds)
        return measure.Result(name, {"rapt": own, "peer": peer})

    results = [result("sq=1", 2), result("sq=2", 0.97), result("sq=3", 0.5)]
    on_cpu, on_gpu = (sweep.summarise(results, device) for device in ("cpu", "cuda"))
    assert "sq=1" not in on_cpu and on_cpu.index("sq=3") < on_cpu.index("sq=2")
    assert "sq=2" not in on_gpu and "sq=3" in on_gpu
