"""The benchmark runs, counts work rightly, and refuses to time a wrong result."""

import dataclasses
import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import rapt
from rapt._cli import main
from rapt.bench import footprint, report, sweep, timing
from rapt.bench.contenders import unquantized_contender
from rapt.bench.footprint import needed_bytes
from rapt.bench.measure import PEERS, measure
from rapt.bench.results import Ceilings, Entry, Record, Result
from rapt.bench.rows import GPU_ROWS, Row
from rapt.bench.shapes import parse_shape
from rapt.bench.workload import Workload

SHAPE = "batch=2,sq=3,skv=600,page_size=16,dtype=float16"
LATENT = "kv_heads=1,d=576,dv=512,latent=1"


def test_own_shape_is_checked_timed_and_written_as_json(device, tmp_path):
    path = tmp_path / "results.json"
    options = ["--device", device, "--quick", "--shape", SHAPE, "--json", path]
    subprocess.run([sys.executable, "-m", "rapt", "bench", *options], check=True)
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
def test_8_bit_shapes_are_checked_and_counted(device, formats, bound, q_bytes, kv_bytes):
    row = parse_shape(f"batch=2,sq=20,skv=300,heads=4,kv_heads=2,d=192,dv=128,{formats}")
    result = measure(row, device, list(PEERS[device]), 1, None)
    entry = result.entries["rapt"]
    assert not result.failed and entry.error <= bound and entry.seconds > 0, result
    assert result.bytes == 2 * (20 * 4 * (q_bytes + 256) + 300 * 2 * kv_bytes)


@pytest.mark.parametrize(
    ("words", "pairs", "key_bytes"),
    [
        (f"{LATENT},page_size=64", 2 * (40 + 640) - 2, (40 + 640) * 1152),
        (f"{LATENT},listed=128", 2 * (40 + 128), (40 + 256) * 1152),
        (f"{LATENT},listed=128,kv=records", 2 * (40 + 128), (40 + 256) * 656),
        ("kv_heads=2,d=576,dv=512,listed=3,block=64", 2 * (40 + 192), (40 + 192) * 4352),
    ],
)
def test_latent_and_listed_shapes_are_checked_and_counted(
    device, monkeypatch, words, pairs, key_bytes
):
    monkeypatch.setitem(footprint.ROTATED_BYTES, device, 1)
    row = parse_shape(f"batch=2,sq=2,skv=640,least_skv=40,heads=8,{words}")
    result = measure(row, device, list(PEERS[device]), 1, None)
    assert not any(entry.failure for entry in result.entries.values()), result
    assert result.entries["rapt"].error <= 5e-3
    assert result.flops == 2 * pairs * 8 * 1088
    assert result.bytes == 4 * 8 * 2 * 1088 + key_bytes


STEP = "sq=5,skv=70,decodes=3,least_decode_skv=10,decode_skv=40,empty=2,spare_rows=3,page_size=4"


@pytest.mark.parametrize(
    ("words", "pairs", "keys"),
    [
        (STEP, 5 * 68 + 70, 140),
        (f"{STEP},window=9", 8 * 10, 14 + 30),
        ("batch=3,sq=20,least_sq=5", 15 + 55 + 210, 35),
        ("batch=3,sq=20,least_sq=5,causal=0,d=13", 25 + 100 + 400, 35),
        ("batch=2,sq=16,mask=padding,causal=0", 16 * (2 + 16), 32),
        ("batch=2,sq=9,mask=head_bias", 2 * 45, 18),
        ("batch=2,skv=20,capacity=50,mask=bias", 2 * 20, 40),
        ("sq=7,skv=20,mask=documents,causal=0", 7 * 17, 20),
        ("sq=4,skv=90,window=7", 4 * 8, 11),
        ("sq=30,window=3,causal=0", 30 * 7 - 12, 30),
        ("batch=3,sq=2,skv=90,least_skv=10", 2 * 130 - 3, 130),
        ("batch=2,skv=90,token_innermost=kv,d=5", 180, 180),
    ],
)
def test_steps_masks_and_windows_are_checked_and_counted(device, monkeypatch, words, pairs, keys):
    monkeypatch.setitem(footprint.ROTATED_BYTES, device, 1)
    monkeypatch.setitem(timing.REST_SECONDS, device, 0)
    row = parse_shape(f"heads=8,kv_heads=2,dtype=float16,{words}")
    result = measure(row, device, list(PEERS[device]), 1, None)
    assert not any(entry.failure for entry in result.entries.values()), result
    assert result.entries["rapt"].error <= 1e-3
    assert result.peer_seconds or (row.page_size and device == "cuda")
    assert result.flops == 4 * pairs * 8 * row.dim
    assert result.bytes == 4 * row.dim * (8 * sum(row.q_lens) + 2 * keys)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("R5", "batch=64,skv=8448,packed=1,page_size=16,shared_prefix=8192,after_matmul=0"),
        ("R7", "sq=40,skv=600,decodes=8,least_decode_skv=100,decode_skv=1500,page_size=16"),
        ("R8", "sq=200,skv=8192,empty=255,spare_rows=56,page_size=16,after_matmul=0"),
        ("V9", "batch=512,sq=128,least_sq=8,heads=12,kv_heads=12,d=32,causal=0,after_matmul=0"),
        ("F2", "batch=2,sq=2048,dtype=float32"),
    ],
)
def test_a_shape_says_what_a_row_does(name, words):
    (row,) = (each for each in GPU_ROWS if each.name == name)
    assert dataclasses.replace(parse_shape(words), name=name, target_us=row.target_us) == row


def test_a_shared_prefix_is_held_and_counted_once():
    work = Workload(parse_shape("batch=3,skv=40,page_size=8,shared_prefix=32"), "cpu")
    assert (work.page_table[:, :4] == work.page_table[0, :4]).all()
    assert len(work.page_table.unique()) == len(work.sets[0].k) == 4 + 3
    assert work.bytes == 512 * (3 * 32 + (32 + 3 * 8) * 8)


def test_documents_as_ranges_are_held_to_their_mask(device):
    row = Row("", [1100], [1100], 2, 2, causal=False, mask="documents", mask_as_ranges=True)
    assert "mask" not in Workload(row, device).options
    assert measure(row, device, [], 1, None).entries["rapt"].error <= 5e-3


def test_a_latent_sweep_has_every_kind_of_shape():
    drawn = sweep.sample_rows("cuda", 40, 0, "latent")
    assert all(row == parse_shape(row.name) for row in drawn)
    kinds = {(row.v_inside_k, row.listed > 0, row.formats.kv) for row in drawn}
    assert len(kinds) == 4 and {row.dim for row in drawn} == {320, 384, 512, 576}


def test_an_8_bit_sweep_has_every_format_storage_and_usual_head_size():
    drawn = sweep.sample_rows("cuda", 100, 1, "8-bit")
    assert drawn == sweep.sample_rows("cuda", 100, 1, "8-bit")
    assert len({row.formats for row in drawn}) == 5 and all(row.formats.kv for row in drawn)
    assert {(row.dim, row.v_dim) for row in drawn} == set(sweep.USUAL_HEAD_SIZES)
    assert len({(row.packed, bool(row.page_size), max(row.q_lens) > 4) for row in drawn}) == 5


@pytest.mark.parametrize("formats", ["kv=fp8", "q=mxfp8,kv=mxfp8,v_blocks=tokens"])
def test_the_unquantized_peer_gets_the_same_values_in_bfloat16(device, formats):
    row = parse_shape(f"sq=40,heads=2,kv_heads=1,{formats}")
    call = unquantized_contender(Workload(row, device)).calls[0]
    assert [each.dtype for each in call.args] == [torch.bfloat16] * 3
    peer = measure(row, device, ["unquantized"], 1, None).entries["unquantized"]
    assert peer.peer and peer.error <= 1e-2 and peer.seconds


def test_a_wrong_result_is_not_timed_and_the_peers_still_are(monkeypatch):
    attention = rapt.attention
    monkeypatch.setattr(rapt, "attention", lambda *qkv, **options: attention(*qkv, **options) * 1.1)
    result = measure(parse_shape("sq=40,dtype=float32"), "cpu", ["torch"], 1, None)
    assert result.failed and result.entries["rapt"].seconds is None
    assert result.entries["torch"].seconds > 0


def test_a_cache_is_timed_as_an_onnx_model_with_and_without_the_plugin():
    row = parse_shape("sq=1,skv=2000,capacity=2500,dtype=float32")
    result = measure(row, "cpu", ["ort", "ort-cache"], 1, None)
    plugin, without = result.entries["plugin"], result.entries["ort-cache"]
    assert plugin.error <= 1e-5 and not plugin.peer and without.peer
    speedup = f"{without.seconds / plugin.seconds:.2f}x the speed without it"
    assert speedup in report.describe(result, "cpu")


def test_a_sweep_follows_its_seed_and_names_the_shapes_where_a_peer_is_ahead():
    for device in ("cpu", "cuda"):
        drawn = sweep.sample_rows(device, 100, 1)
        assert drawn == sweep.sample_rows(device, 100, 1) != sweep.sample_rows(device, 100, 2)
        assert all(row == parse_shape(row.name) for row in drawn)
        assert len({row.dtype for row in drawn}) == 4
        assert {row.mask for row in drawn} == {None, "padding", "bias", "head_bias"}
        assert any(row.dim % 2 for row in drawn) and any(row.dim < 16 for row in drawn)
        assert any(row.batch > 1000 and max(row.kv_lens) <= 256 for row in drawn)
        for name in ("packed", "page_size", "spare_rows", "windowed", "token_innermost"):
            assert any(getattr(row, name) for row in drawn), name

    def result(name, peer_seconds):
        own, peer = Entry(False, seconds=1), Entry(True, seconds=peer_seconds)
        return Result(name, {"rapt": own, "peer": peer})

    results = [result("sq=1", 2), result("sq=2", 0.9), result("sq=3", 0.5)]
    results.append(result("sq=4", 0.97))
    on_cpu, on_gpu = (sweep.summarise(results, device) for device in ("cpu", "cuda"))
    assert re.findall("--shape (.*)", on_gpu) == ["sq=3", "sq=2"]
    assert re.findall("--shape (.*)", on_cpu) == ["sq=3"]


@pytest.mark.parametrize(
    ("leads", "rounds"), [([1.1], [3]), ([0.9, 0.7], [3, 11]), ([0.9, 1.2], [3, 11])]
)
def test_a_close_race_of_a_cpu_sweep_is_decided_by_a_longer_one(leads, rounds):
    asked = []

    def race(count):
        peer = Entry(True, seconds=leads[len(asked)])
        asked.append(count)
        return Result("sq=1", {"rapt": Entry(False, seconds=1), "peer": peer})

    assert sweep.measure_shape(race, "cpu").lead == leads[-1]
    assert asked == rounds


@pytest.mark.parametrize(
    ("turns", "seconds"),
    [
        ([(0.05, 0)], 0.05),
        ([(0.04, 1), (0.06, 0)], 0.06),
        ([(0.08, 4), (0.1, 1), (0.09, 2)], 0.1),
    ],
)
def test_a_cpu_turn_is_retaken_while_the_host_steals_from_it(monkeypatch, tmp_path, turns, seconds):
    left, clocks, statistics = list(turns), {"wall": 0.0, "ticks": 7}, tmp_path / "stat"

    def advance(wall, stolen_ticks=0):
        clocks["wall"] += wall
        clocks["ticks"] += stolen_ticks
        stolen = {"": clocks["ticks"], **dict.fromkeys(range(63), 0), 63: clocks["ticks"]}
        lines = [f"cpu{cpu} 1 2 3 4 5 6 7 {ticks} 0 0" for cpu, ticks in stolen.items()]
        statistics.write_text("\n".join([*lines, "ctxt 99"]))

    advance(0)
    fake_time = SimpleNamespace(perf_counter=lambda: clocks["wall"], sleep=advance)
    monkeypatch.setattr(timing, "time", fake_time)
    monkeypatch.setattr(timing, "CPU_STATISTICS", statistics)
    timer = timing.cpu_timer([lambda: advance(*left.pop(0))], rounds=4)
    assert timer() == pytest.approx(seconds) and not left


@pytest.mark.parametrize(
    "typed",
    [
        " batch=2, sq=4, skv=4096, kv_heads=4, dtype=float16, causal=0,\n",
        "Batch = 2; SQ = 4; SKV = 4K; KV-heads = 4; dtype = FP16; causal = False",
        "'batch=2 sq=4\tskv=4_096\u00a0kv_heads=4 dtype=torch.float16 causal=no'",
        '{"batch": 2, "sq": 4, "skv": 4,096, "kv_heads": 4, "dtype": "half", "causal": false}',
    ],
)
def test_a_shape_as_people_type_it(typed):
    want = Row("", [4, 4], [4096, 4096], kv_heads=4, dtype=torch.float16, causal=False)
    assert dataclasses.replace(parse_shape(typed), name="", after_matmul=False) == want


def test_a_shape_that_the_shell_cut_is_saved_and_found_again(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    words = ["--shape", "batch=2,", "sq=20", "--shape", "batch=2, sq=17", "--json=~/a.json"]
    assert main(["bench", "--device", "cpu", "--quick", *words]) == 0
    names = [result.row for result in Record.load(tmp_path / "a.json").rows]
    assert names == ["batch=2,sq=20", "batch=2,sq=17"]
    capsys.readouterr()
    assert main(["bench", "--load=~/a.json", "--rows", "batch=2, sq=17"]) == 0
    printed = capsys.readouterr().out
    assert names[1] in printed and names[0] not in printed


@pytest.mark.parametrize("typed", [["p1, h,"], ["P1,", "H1"], ["P1", "--rows", "'H1'"]])
def test_rows_as_people_type_them(saved, capsys, typed):
    assert main(["bench", "--load", str(saved), "--rows", *typed]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()[-2:]] == ["P1", "H1"]


def test_the_memory_that_a_shape_needs_covers_its_inputs():
    row = parse_shape("batch=3,sq=20,skv=300,capacity=1000")
    tensors = [each for inputs in Workload(row, "cpu").sets for each in vars(inputs).values()]
    held = sum(each.nbytes for each in tensors)
    assert held < needed_bytes(row, "cpu") < 2 * held


@pytest.fixture
def saved(tmp_path):
    def entries(own, peer):
        return {"rapt": Entry(False, "sm90_prefill", seconds=own), "fa3": Entry(True, seconds=peer)}

    rows = [
        Result("P1", entries(2e-3, 4e-3), flops=10**12, bytes=10**6, ceiling_seconds=1e-3),
        Result("H1", entries(1e-5, None), host_time=True),
    ]
    Record("A GPU", Ceilings(1e15, 3e12), rows).save(tmp_path / "saved.json")
    return tmp_path / "saved.json"


def test_the_plot_has_a_bar_for_each_time_and_a_line_for_each_ceiling(saved):
    from rapt.bench import plot  # here, since a GPU machine may have no matplotlib

    (axes,) = plot.draw(Record.load(saved)).axes
    assert [bar.get_width() for bar in axes.patches] == [0.5, 0.25, 1]
    assert [label.get_text() for label in axes.texts] == ["2000 us", "4000 us", "10.0 us"]
    assert [list(line.get_xdata()) for line in axes.lines] == [[1, 1]]


def test_saved_results_are_shown_and_drawn_without_pytorch(saved, tmp_path):
    program = "import sys; sys.modules['torch'] = None; from rapt._cli import main; main()"
    words = ["bench", "--load", saved, "--rows", "p", "--plot", tmp_path / "plot.png"]
    printed = subprocess.check_output([sys.executable, "-c", program, *words], text=True)
    last_line = " ".join(printed.splitlines()[-1].split())
    assert last_line == "P1 sm90_prefill 2000 4000 500 TFLOP/s 50% 2.00x"
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_saved_shape_is_chosen_by_its_first_letters(tmp_path, capsys):
    rows = [Result(name, {"rapt": Entry(False, seconds=1)}) for name in ("sq=40", "batch=2")]
    Record("A CPU", None, rows).save(tmp_path / "saved.json")
    assert main(["bench", "--load", str(tmp_path / "saved.json"), "--rows", "sq"]) == 0
    printed = capsys.readouterr().out
    assert "sq=40" in printed and "batch=2" not in printed


@pytest.mark.parametrize(
    "rows", [[], [{"row": "P1", "entries": []}], [{"row": "P1", "entries": {}}]], ids=str
)
def test_a_saved_run_with_no_result_of_rapt_is_refused(tmp_path, rows):
    path = tmp_path / "saved.json"
    path.write_text(json.dumps({"machine": "A CPU", "ceilings": None, "rows": rows}))
    with pytest.raises(ValueError, match="is not a file that --json wrote"):
        Record.load(path)


@pytest.mark.parametrize("has_rich", [True, False])
def test_a_terminal_shows_progress_and_the_table(has_rich, monkeypatch, capsys):
    if not has_rich:
        monkeypatch.setitem(sys.modules, "rich", None)
    monkeypatch.setenv("TERM", "xterm")
    for stream in (sys.stdout, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True)
    assert main(["bench", "--device", "cpu", "--quick", "--shape", "sq=40"]) == 0
    printed = capsys.readouterr()
    assert ("0/1" if has_rich else "[1/1] sq=40") in printed.err
    assert "Of ceiling" in printed.out and ("─" in printed.out) == has_rich


@pytest.mark.parametrize(
    ("words", "absent", "message"),
    [
        (["--plot", "a.png"], "matplotlib", "needs matplotlib; rapt-attention[bench]"),
        ([], "torch", "needs torch; rapt-attention[bench]"),
        (["--plot", "a.txt"], None, "needs to end in .png"),
        (["--json", "nowhere/a.json"], None, "there is no folder nowhere"),
        (["--json", "."], None, "cannot be written"),
        (["--load", "absent.json"], None, "No such file"),
        (["--load", __file__], None, "is not a file that --json wrote"),
        (["--load", "saved.json", "--quick"], None, "takes no --quick"),
        (["--load", "saved.json", "--rows", "D"], None, "there are P1, H1"),
        (["--load", "saved.json", "--rows", ","], None, "no row ''"),
        (["--device", "cpu", "--kernel", "fastest"], None, "--kernel is 'fastest'; it needs one"),
        (["--device", "cpu", "--peers", "fa3"], None, "no peer fa3 on cpu"),
        (["--device", " CPU", "--peers", "Torch,", "FA3"], None, "no peer fa3 on cpu"),
        (["--shape", "batch=200000000"], None, "batch=200000000 is too large for memory"),
        (["--shape", "batch=1m,", "skv=1m"], None, "GiB of memory"),
        (["--shape", "sq=2000m"], None, "GiB of memory"),
        (["--shape", "capacity=2000m"], None, "GiB of memory"),
        (["--shape", "page_size=2000m,kv=fp8"], None, "GiB of memory"),
        (["--shape", "heads=1024m,kv_heads=1024m,d=1k"], None, "GiB of memory"),
        (["--shape", "skv=" + "9" * 400], None, "too large"),
        (["--shape", "sq=1, SQ=2"], None, "sq is given twice"),
        (["--shape", "sq=1.5"], None, "sq must be a whole number"),
        (["--shape", "sq=,skv=4"], None, "name=value pairs"),
        (["--shape", "heads=12"], None, "multiple of kv_heads"),
        (["--shape", "causal=maybe"], None, "causal must be 1 or 0"),
        (["--shape", "kv=records"], None, "kv=records needs latent=1"),
        (["--shape", "latent=1,dv=256"], None, "a dv of at most d"),
        (["--shape", "listed=4,causal=1"], None, "listed needs causal=0"),
        (["--shape", "block=4"], None, "block needs listed"),
        (["--shape", "skv=4,least_skv=5"], None, "least_skv must be at most skv"),
        (["--shape", "sq=4,decodes=2,packed=0"], None, "need packed=1"),
        (["--shape", "packed=1,capacity=8"], None, "capacity needs packed=0"),
        (["--shape", "page_size=4,capacity=8"], None, "and no page_size"),
        (["--shape", "decode_skv=8"], None, "decode_skv needs decodes"),
        (["--shape", "skv=64,page_size=16,shared_prefix=8"], None, "must be whole pages"),
        (["--shape", "batch=2,sq=4,least_sq=2,mask=padding"], None, "needs equal lengths"),
        (["--shape", "d=0"], None, "at least 1, got d=0"),
        (["--family", "latent"], None, "--family needs --sweep"),
        (["--sweep", "200000000"], None, "at most 100000 shapes"),
    ],
)
def test_bad_words_are_refused_before_the_run(saved, monkeypatch, capsys, words, absent, message):
    monkeypatch.chdir(saved.parent)
    if absent:
        monkeypatch.setitem(sys.modules, absent, None)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *words])
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out
