"""Bad arguments raise an error that names them, before anything is written."""

import math
import random

import numpy as np
import pytest
import torch
from harness.checks import check
from harness.memory import is_poison, poison

import rapt

SHAPES = {
    "dense": ({"q": (2, 4, 3, 8), "k": (2, 2, 5, 8), "v": (2, 2, 5, 16)}, {}),
    "packed": (
        {"q": (6, 4, 8), "k": (10, 2, 8), "v": (10, 2, 16)},
        {"layout": "thd", "cu_seqlens_q": [0, 2, 6], "cu_seqlens_kv": [0, 3, 10]},
    ),
    "paged": (
        {"q": (2, 4, 3, 8), "k": (5, 2, 4, 8), "v": (5, 2, 4, 16)},
        {"kv_lens": [3, 8], "page_table": [[0, -1], [1, 2]]},
    ),
}


class Ones:
    """Stands for a tensor on the test's device."""

    def __init__(self, *shape, dtype=torch.float32):
        self.shape, self.dtype = shape, dtype


def arguments(device, form, **changes):
    shapes, options = SHAPES[form]
    given = {name: Ones(*shape) for name, shape in shapes.items()} | options | changes
    return {
        name: torch.ones(value.shape, dtype=value.dtype, device=device)
        if isinstance(value, Ones)
        else value
        for name, value in given.items()
    }


BAD_SHAPES_AND_SCALARS = [
    ("dense", {"q": Ones(4, 3, 8)}, r"q has shape \(4, 3, 8\); it needs \(B, H, S, D\)"),
    ("dense", {"q": Ones(1, 2, 4, 3, 8)}, r"q has shape \(1, 2, 4, 3, 8\); it needs"),
    ("dense", {"v": Ones()}, r"v has shape \(\); it needs"),
    ("dense", {"k": Ones(2, 2, 5, 7)}, r"k has shape \(2, 2, 5, 7\); .* = \(2, 2, 5, 8\)"),
    ("dense", {"k": Ones(1, 2, 5, 8)}, r"k has shape \(1, 2, 5, 8\); .* = \(2, 2, 5, 8\)"),
    ("dense", {"v": Ones(2, 2, 6, 16)}, r"v has shape \(2, 2, 6, 16\); .* = \(2, 2, 5, 16\)"),
    ("dense", {"k": Ones(2, 3, 5, 8)}, "k has .* 3 heads; .* divides the 4 of q"),
    ("dense", {"k": Ones(2, 0, 5, 8)}, "k has .* 0 heads; .* divides the 4 of q"),
    ("dense", {"v": Ones(2, 2, 5, 1025)}, "v has .* a head size of at most 1024"),
    ("dense", {"layout": "hbsd"}, "layout is 'hbsd'; it needs 'bhsd', 'bshd' or 'thd'"),
    ("dense", {"scale": math.nan}, "scale is nan; it needs a finite number"),
    ("dense", {"softcap": -1}, "softcap is -1; it needs"),
    ("dense", {"softcap": math.inf}, "softcap is inf; it needs"),
    ("dense", {"window": (-2, 0)}, "window has a left side of -2; it needs"),
    ("dense", {"window": (1, 2, 3)}, r"window is \(1, 2, 3\); it needs two integers"),
    ("dense", {"num_splits": 0}, "num_splits is 0; it needs 1 or more"),
    ("dense", {"kernel": "fastest"}, 'kernel is "fastest"; it needs one of .*cpu_'),
    ("dense", {"mask": Ones(3, 4)}, r"mask has shape \(3, 4\); .* = \(2, 4, 3, 5\)"),
    ("dense", {"mask": Ones(2, 3, 5)}, r"mask has shape \(2, 3, 5\); .* = \(2, 4, 3, 5\)"),
    ("dense", {"mask": Ones(1, 1, 1, 1, 1)}, r"mask has shape \(1, 1, 1, 1, 1\); it needs"),
    ("dense", {"alibi_slopes": Ones(2)}, r"alibi_slopes has shape \(2,\); .* = \(4,\)"),
    ("dense", {"alibi_slopes": Ones(3, 4)}, r"alibi_slopes has shape \(3, 4\); .* = \(2, 4\)"),
    ("dense", {"sinks": Ones(2, 4)}, r"sinks has shape \(2, 4\); it needs \(Hq,\) = \(4,\)"),
    ("dense", {"q_lens": [1]}, r"q_lens has shape \(1,\); it needs \(B,\) = \(2,\)"),
    ("dense", {"kv_lens": [[1], [2]]}, r"kv_lens has shape \(2, 1\); it needs \(B,\)"),
    ("dense", {"kv_starts": [0, 0, 0]}, r"kv_starts has shape \(3,\)"),
    ("dense", {"q_offset": [0]}, r"q_offset has shape \(1,\)"),
    ("dense", {"cu_seqlens_q": [0, 3, 6]}, 'cu_seqlens_q is given; .* unless layout is "thd"'),
    ("dense", {"cu_seqlens_kv": [0, 5, 10]}, "cu_seqlens_kv is given"),
    ("dense", {"out": Ones(2, 4, 3, 8)}, r"out has shape \(2, 4, 3, 8\); .* = \(2, 4, 3, 16\)"),
    ("packed", {"cu_seqlens_q": None}, "cu_seqlens_q and q_lens are both missing"),
    ("packed", {"cu_seqlens_kv": None}, "cu_seqlens_kv and kv_lens are both missing"),
    ("packed", {"cu_seqlens_q": []}, r"cu_seqlens_q has shape \(0,\); it needs \(B \+ 1,\)"),
    ("packed", {"cu_seqlens_kv": [0, 10]}, r"cu_seqlens_kv has shape \(2,\); .* = \(3,\)"),
    ("paged", {"kv_lens": None}, "kv_lens is missing; it is needed with page_table"),
    ("paged", {"cu_seqlens_kv": [0, 3, 11]}, "cu_seqlens_kv is given; .* with page_table"),
    ("paged", {"page_table": [0, 1]}, r"page_table has shape \(2,\); it needs \(B, max_pages\)"),
    ("paged", {"page_table": [[0, 1]]}, r"page_table has shape \(1, 2\); .* = \(2, 2\)"),
    ("paged", {"page_table": [[0], [1, 2]]}, "page_table is a ragged list"),
    ("paged", {"k": Ones(5, 2, 0, 8), "v": Ones(5, 2, 0, 16)}, "k has .* a page size of 1 or"),
]

BAD_TYPES = [
    ({"q": Ones(2, 4, 3, 8, dtype=torch.int8)}, "q has type int8; it needs float64, float32"),
    ({"q": Ones(2, 4, 3, 8, dtype=torch.complex64)}, "q has type complex64"),
    ({"k": Ones(2, 2, 5, 8, dtype=torch.bfloat16)}, "k has type bfloat16; it needs float32"),
    ({"v": Ones(2, 2, 5, 16, dtype=torch.float8_e4m3fn)}, "v has type float8; it needs float32"),
    ({"q": [[1.0]]}, "q is a list; it needs a NumPy array, a PyTorch tensor"),
    ({"k": None}, "k is a NoneType; it needs"),
    ({"k": np.array(["text"])}, "k has type <U4; it needs"),
    ({"k": torch.ones(2, 2, 5, 8, device="meta")}, "k cannot be read through DLPack"),
    ({"mask": Ones(5, dtype=torch.int64)}, "mask has type int64; it needs float64, .* or bool"),
    ({"sinks": Ones(4, dtype=torch.int32)}, "sinks has type int32; it needs float64"),
    ({"alibi_slopes": Ones(4, dtype=torch.int64)}, "alibi_slopes has type int64"),
    ({"kv_lens": Ones(2, dtype=torch.int16)}, "kv_lens has type int16; it needs int32 or int64"),
    ({"q_lens": [1.5, 2.0]}, "q_lens has type float64; it needs int32 or int64"),
    ({"q_lens": "12"}, "q_lens is '12'; it needs a tensor or a list of numbers"),
    ({"q_offset": 1.5}, "q_offset is 1.5; it needs an integer"),
    ({"layout": None}, "layout is None; it needs a string"),
    ({"scale": "1"}, "scale is '1'; it needs a number"),
    ({"causal": "false"}, "causal is 'false'; it needs True or False"),
    ({"window": 3}, "window is 3; it needs two integers"),
    ({"window": (0, 1.5)}, "window's right side is 1.5; it needs an integer"),
    ({"num_splits": 2.0}, "num_splits is 2.0; it needs an integer"),
    ({"out_dtype": torch.int32}, "out_dtype is torch.int32; it needs float64"),
    ({"out_dtype": torch.float16}, "out has type float32; it needs float16, which out_dtype"),
    ({"out": Ones(2, 4, 3, 16, dtype=torch.float16)}, "out has type float16; it needs float32"),
    ({"out": Ones(2, 4, 3, 16, dtype=torch.int32)}, "out has type int32; it needs float64"),
]

BAD_VALUES = [
    ("dense", {"q_lens": [3, 4]}, r"q_lens\[1\] is 4; it needs to be from 0 to 3"),
    ("dense", {"kv_lens": [5, -1]}, r"kv_lens\[1\] is -1; it needs to be from 0 to 5"),
    ("dense", {"kv_lens": [5, 2**32]}, r"kv_lens\[1\] is 4294967296"),
    ("dense", {"kv_starts": [0, -1]}, r"kv_starts\[1\] is -1; it needs 0 or more"),
    ("packed", {"cu_seqlens_q": [-1, 2, 6]}, r"cu_seqlens_q\[0\] is -1; .* at least 0"),
    ("packed", {"cu_seqlens_q": [0, 4, 3]}, r"cu_seqlens_q\[2\] is 3; .* at least 4"),
    ("packed", {"cu_seqlens_kv": [0, 3, 11]}, r"cu_seqlens_kv\[2\] is 11; .* at most 10"),
    ("packed", {"q_lens": [3, 1]}, r"q_lens\[0\] is 3; .* to 2, the gap between its prefix"),
    ("packed", {"cu_seqlens_kv": None, "kv_lens": [6, 5]}, r"kv_lens\[1\] is 5; .* from 0 to 4"),
    ("packed", {"mask": Ones(3, 7)}, r"mask has shape \(3, 7\); .* query extent .* at least 4"),
    ("packed", {"mask": Ones(4, 6)}, r"mask has shape \(4, 6\); .* key extent .* at least 7"),
    ("paged", {"mask": Ones(7)}, r"mask has shape \(7,\); .* key extent .* at least 8"),
    ("paged", {"kv_lens": [3, 9]}, r"kv_lens\[1\] is 9; it needs to be from 0 to 8"),
    ("paged", {"kv_lens": [5, 8]}, r"page_table\[0, 1\] is -1; .* from 0 to 4"),
    ("paged", {"page_table": [[0, 0], [1, 5]]}, r"page_table\[1, 1\] is 5; .* from 0 to 4"),
]


def assert_refused(device, form, changes, error, words):
    out = poison(torch.empty(*SHAPES[form][0]["q"][:-1], 16, device=device))
    given = {"out": out} | arguments(device, form, **changes)
    with pytest.raises(error, match=words):
        rapt.attention(**given)
    assert is_poison(out).all()
    if not {"out", "out_dtype"} & changes.keys():
        with pytest.raises(error, match=words):
            rapt.attention(**given | {"out": None}, return_lse=True)
    assert (rapt.attention(**arguments(device, form)) - 1).abs().max() < 1e-6


@pytest.mark.parametrize(("form", "changes", "words"), BAD_SHAPES_AND_SCALARS)
def test_bad_shapes_and_scalars(device, form, changes, words):
    assert_refused(device, form, changes, ValueError, words)
    with pytest.raises(ValueError, match=words):
        rapt.explain(**arguments(device, form, **changes))


@pytest.mark.parametrize(("changes", "words"), BAD_TYPES)
def test_bad_types(device, changes, words):
    assert_refused(device, "dense", changes, TypeError, words)


@pytest.mark.parametrize(("form", "changes", "words"), BAD_VALUES)
def test_bad_values(device, monkeypatch, form, changes, words):
    if device == "cuda":
        monkeypatch.setenv("RAPT_CHECK", "1")
    assert_refused(device, form, changes, ValueError, words)


def test_checking_reads_strided_integers_and_skips_unreached_pages(device, monkeypatch):
    monkeypatch.setenv("RAPT_CHECK", "1")
    table = torch.tensor([[0, -1], [-1, 2]], device=device).T
    kv_lens = torch.tensor([3, -9, 8], dtype=torch.int32, device=device)[::2]
    given = arguments(device, "paged", page_table=table, kv_lens=kv_lens)
    check(None, **given, window=(1, 0))
    with pytest.raises(ValueError, match=r"page_table\[1, 0\] is -1"):
        rapt.attention(**given, window=(2, 0))


def test_a_kernel_of_the_other_device(device):
    name = "cuda_general" if device == "cpu" else rapt.kernels()[-1]
    assert_refused(device, "dense", {"kernel": name}, NotImplementedError, f"{name} .* tensors are")


def with_every_tensor(device, form):
    given = arguments(
        device, form, mask=Ones(8), sinks=Ones(4), alibi_slopes=Ones(4), q_lens=[2, 3],
        kv_lens=[3, 5], kv_starts=[0, 1], q_offset=[1, 2],
    )  # fmt: skip
    return {
        name: torch.tensor(value, dtype=torch.int32, device=device)
        if type(value) is list
        else value
        for name, value in given.items()
    }


TENSORS = [
    *(("packed", name) for name in ("k", "v", "mask", "sinks", "alibi_slopes", "q_lens")),
    *(("packed", name) for name in ("kv_starts", "q_offset", "cu_seqlens_q", "cu_seqlens_kv")),
    ("paged", "kv_lens"),
    ("paged", "page_table"),
]


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "name"), [*TENSORS, ("paged", "out")])
def test_tensors_on_different_devices(form, name):
    given = with_every_tensor("cuda", form)
    given["out"] = rapt.attention(**given)
    with pytest.raises(ValueError, match=f"{name} is on the CPU; .* device of q, cuda:0"):
        rapt.attention(**given | {name: given[name].cpu()})
    on_cpu = with_every_tensor("cpu", form)
    with pytest.raises(ValueError, match=f"{name} is on cuda:0; .* device of q, the CPU"):
        rapt.attention(**on_cpu | {name: given[name]})


@pytest.mark.parametrize(("form", "name"), TENSORS)
def test_an_out_that_overlaps_any_input(device, form, name):
    given = with_every_tensor(device, form)
    want, original = rapt.attention(**given), given[name]
    memory = torch.zeros(want.numel() + original.numel(), device=device)
    # They share one element.
    out, shared = memory[: want.numel()].view_as(want), memory[want.numel() - 1 : -1]
    given[name] = shared.view(original.dtype).view_as(original).copy_(original)
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        rapt.attention(**given, out=out)
    assert torch.equal(given[name], original) and not memory[: want.numel() - 1].any()


def test_sizes_past_the_limits_are_named_rather_than_allocated():
    one = np.ones((1, 1, 1, 8), np.float32)
    with pytest.raises(ValueError, match=r"q has shape .* a length of at most 2147483647"):
        rapt.attention(np.broadcast_to(one, (1, 1, 2**45, 8)), one, one)
    with pytest.raises(ValueError, match=r"k has shape .* a length of at most 2147483647"):
        rapt.attention(one, np.broadcast_to(one, (1, 1, 2**31, 8)), one)


def test_an_out_that_overlaps(device):
    memory = torch.ones(2, 2, 5, 24, device=device)
    k, v = memory[..., :8], memory[..., 8:16]
    q = torch.ones(2, 2, 5, 8, device=device)
    for out, words in [
        (q, "out overlaps q"),
        (memory[..., 15:23], "out overlaps v"),
        (torch.ones(8, device=device).expand_as(q), "out overlaps itself"),
        (torch.ones(200, device=device).as_strided(q.shape, (80, 40, 7, 1)), "out overlaps itself"),
    ]:
        with pytest.raises(ValueError, match=words):
            rapt.attention(q, k, v, out=out)
    memory[..., 16:] = 0
    rapt.attention(q, k, v, out=memory[..., 16:])
    assert (memory - 1).abs().max() < 1e-6


def test_overlap_is_judged_exactly_for_any_strides():
    rng = random.Random(0)
    memory = np.zeros(2000, np.float32)
    places = np.arange(len(memory), dtype=np.float32)
    shape = (2, 2, 3, 3)
    k = np.ones(shape, np.float32)
    seen = set()

    def view(base, start, steps):
        return np.lib.stride_tricks.as_strided(base[start:], shape, [4 * step for step in steps])

    for _ in range(3000):
        q_place, out_place = (
            (rng.randint(900, 1100), [rng.randint(-60, 60) for _ in shape]) for _ in range(2)
        )
        q_cells, out_cells = (set(view(places, *place).flat) for place in (q_place, out_place))
        expected = "itself" if len(out_cells) < k.size else "q" if q_cells & out_cells else None
        seen.add(expected)
        if expected is None:
            out = rapt.attention(view(memory, *q_place), k, k, out=view(memory, *out_place))
            assert np.allclose(out, 1)
        else:
            with pytest.raises(ValueError, match=f"out overlaps {expected};"):
                rapt.attention(view(memory, *q_place), k, k, out=view(memory, *out_place))
    assert seen == {"itself", "q", None}


def test_a_read_only_out():
    q = np.ones((1, 1, 2, 8), np.float32)
    out = np.zeros_like(q)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        rapt.attention(q, q, q, out=out)


@pytest.mark.parametrize(("threads", "error"), [(-1, ValueError), (1.5, TypeError)])
def test_bad_thread_counts(threads, error):
    with pytest.raises(error, match=f"threads is {threads}; it needs"):
        rapt.set_num_threads(threads)
