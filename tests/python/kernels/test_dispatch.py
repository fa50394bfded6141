"""Which kernel a call gets by default, and that a forced kernel refuses what it cannot serve."""

import pytest
import torch
from harness.cases import Case
from harness.inputs import build
from harness.kernels import ALL_KERNELS, KERNELS, REPACK, on_kernels

import rapt

DECODE = {"q_lens": [1, 1], "kv_lens": [900, 300], "q_form": "full", "group": 4}
PREFILL = {"q_lens": [600, 600], "kv_lens": [600, 600], "q_form": "full", "group": 4}
# With no spare rows: the host knows of a packed batch only its rows and its sequences.
PACKED = {"layout": "thd", "q_form": "lens"}
OPTIONS = [
    {},
    {"dtype": torch.bfloat16, "dim": 192, "v_dim": 128, "causal": True},
    {"dim": 72, "v_dim": 72, "window": (64, 0), "sinks": True},
    {"mask": "bool", "softcap": 30.0, "alibi": "head"},
    PACKED,
    PACKED | {"page_size": 1},
]


def chosen(device, **fields):
    return rapt.explain(**build(Case(**fields), device)).kernel


def gpu_prefill():
    return "sm90_prefill" if torch.cuda.get_device_capability() == (9, 0) else "sm80_prefill"


def widest_cpu_kernel(suffix, options):
    dtype = options.get("dtype", torch.float16)
    names = [each.name for each in KERNELS if each.device == "cpu" and each.takes(dtype=dtype)]
    builds = ("avx512bf16", "avx512", "avx2", "portable")
    return next(name for build in builds if (name := f"cpu_{build}_{suffix}") in names)


def test_every_kernel_is_known_to_the_tests():
    assert set(rapt.kernels()) <= {kernel.name for kernel in ALL_KERNELS}


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: "-".join(options))
def test_decode_and_prefill_get_their_tuned_kernels(device, options, monkeypatch):
    if device == "cuda" and torch.cuda.get_device_capability()[0] == 10:
        monkeypatch.setenv("RAPT_CUDNN", "forbid")  # it comes first there
    decode = "sm80_decode" if device == "cuda" else widest_cpu_kernel("decode", options)
    prefill = gpu_prefill() if device == "cuda" else widest_cpu_kernel("prefill", options)
    if device == "cuda" and options.get("page_size") == 1:
        prefill = (
            "mixed_step"  # the batch may hold decodes, which a prefill reads slowly from there
        )
    if prefill == "sm90_prefill" and "mask" in options:
        prefill = REPACK + prefill  # the mask's rows do not start on 16 bytes
    assert chosen(device, **DECODE | options) == decode
    assert chosen(device, **PREFILL | options) == prefill


@pytest.mark.gpu
def test_under_batch_invariant_a_sequence_gets_its_kernel_by_its_own_queries():
    for queries, kernel in ((1, "sm80_decode"), (4, "sm80_decode"), (5, gpu_prefill())):
        call = DECODE | {"q_lens": [queries] * 2}
        assert chosen("cuda", **call, batch_invariant=True) == kernel


@pytest.mark.gpu
def test_on_hopper_a_decode_of_many_short_sequences_goes_to_the_prefill_kernel():
    def chosen_for(heads, keys, **options):
        q = torch.empty(200, heads, 1, 128, dtype=torch.bfloat16, device="cuda")
        k = q.new_empty(200, 4, keys, 128)
        return rapt.explain(q, k, k, **options).kernel

    if gpu_prefill() != "sm90_prefill":
        pytest.skip("this is no Hopper GPU")
    assert chosen_for(48, 600) == "sm90_prefill"
    assert chosen_for(16, 600) == chosen_for(48, 2000) == "sm80_decode"
    assert chosen_for(48, 600, kv_lens=[600] * 200) == "sm80_decode"


@pytest.mark.gpu
def test_short_sequences_get_a_short_kernel(monkeypatch):
    monkeypatch.setenv("RAPT_CUDNN", "forbid")  # it comes first on SM100
    short = gpu_prefill().replace("prefill", "short")
    texts = {"q_lens": [50] * 64, "kv_lens": [50] * 64, "kv_heads": 12}
    padding = {"q_lens": [512] * 4, "kv_lens": [512] * 4, "mask": "bool", "mask_axes": "bk"}
    for call in (texts, texts | PACKED, texts | {"mask": "same", "mask_axes": "hqk"}, padding):
        assert chosen("cuda", **call) == short
    assert chosen("cuda", **texts | {"q_lens": [9] * 64}) == "sm80_short"
    tiny = {"q_lens": [3, 17] * 20, "kv_lens": [3, 17] * 20, "kv_heads": 1}
    assert chosen("cuda", **texts | PACKED | tiny) == short
    for rows in ({"dim": 36}, {"k_style": "shifted"}, {"dim": 256, "q_lens": [20] * 64}):
        assert chosen("cuda", **texts | rows) == "sm80_short"
    many = {"q_lens": [25] * 4000, "kv_lens": [25] * 4000, "kv_heads": 1, "dim": 85}
    assert chosen("cuda", **texts | PACKED | many) == "sm80_short"
    assert chosen("cuda", **texts | PACKED | {"q_lens": [1] * 64}) in ("sm80_decode", "mixed_step")
    assert not chosen("cuda", **texts, batch_invariant=True).endswith("_short")


@pytest.mark.gpu
def test_float32_goes_to_the_tensor_cores():
    wide = {"dtype": torch.float32}
    tall = "sm90_float32" if "sm90_float32" in rapt.kernels() else "sm80_float32"
    assert chosen("cuda", **PREFILL | wide) == tall
    assert chosen("cuda", **DECODE | wide) == "sm80_float32"
    assert chosen("cuda", **PREFILL | wide, dim=46, k_style="every_second") == tall
    assert chosen("cuda", **PREFILL | wide, dim=576, v_dim=512) == "sm80_float32"


UNTUNED = [
    {"dtype": torch.float32, "dim": 644},
    {"dtype": torch.float64},
    {"dim": 46},
    {"v_dim": 648},
    {"k_style": "shifted"},
    {"v_style": "every_second"},
]


@pytest.mark.gpu
@pytest.mark.parametrize("options", UNTUNED, ids=str)
def test_the_rest_is_repacked_or_goes_to_the_general_gpu_kernel(options):
    is_repacked = "dtype" not in options and "v_dim" not in options
    if is_repacked:
        in_place = "dim" in options  # its rows allow loads of two elements
        assert chosen("cuda", **DECODE | options) == REPACK * (not in_place) + "sm80_decode"
        assert chosen("cuda", **PREFILL | options) == REPACK + gpu_prefill()
    else:
        assert chosen("cuda", **DECODE | options) == "cuda_general"
        assert chosen("cuda", **PREFILL | options) == "cuda_general"


@on_kernels()
def test_a_forced_kernel_takes_a_call_or_refuses_it(kernel):
    for options in [*UNTUNED, {"batch_invariant": True}]:
        case = Case(**DECODE | options)
        arguments = build(case, kernel.device) | {"kernel": kernel.name}
        if kernel.takes(**case.needs):
            assert rapt.explain(**arguments).kernel == kernel.name
        else:
            with pytest.raises(NotImplementedError, match=kernel.name):
                rapt.attention(**arguments)
