"""Inputs as users have them give the same bits as clean ones, and results of their own kind."""

import gc
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from harness.checks import check
from harness.memory import same_bits

import rapt

NUMPY_TYPES = {
    torch.float64: np.float64,
    torch.float32: np.float32,
    torch.float16: np.float16,
    torch.bfloat16: ml_dtypes.bfloat16,
}
OPTIONS = {"causal": True, "kv_lens": [70, 33], "sinks": [0.5, -1.0, 2.0, 0.0]}


def clean_call(device="cpu", dtype=torch.float32, **options):
    """q, k and v, and their result under OPTIONS, which has been held to float64."""
    torch.manual_seed(0)
    operands = [
        torch.randn(2, heads, tokens, 64, device=device).to(dtype)
        for heads, tokens in ((4, 5), (2, 70), (2, 70))
    ]
    given = {
        name: torch.tensor(value, device=device) if isinstance(value, list) else value
        for name, value in (OPTIONS | options).items()
    }
    return operands, check(None, *operands, **given)


def to_numpy(tensor):
    return tensor.double().numpy().astype(NUMPY_TYPES[tensor.dtype])


def read_only(array):
    array.flags.writeable = False
    return array


def misaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


def in_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", np.uint8)])
    records["value"] = array
    return records["value"]


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def backwards(array):
    return np.flip(np.flip(array).copy())


WRITABLE_FORMS = [np.copy, np.asfortranarray, backwards, misaligned, in_records, byte_swapped]


@pytest.mark.parametrize("dtype", NUMPY_TYPES, ids=str)
@pytest.mark.parametrize("form", [*WRITABLE_FORMS, read_only])
def test_numpy_arrays(dtype, form):
    if form is byte_swapped and dtype == torch.bfloat16:
        form = np.copy  # ml_dtypes has one byte order
    operands, (expected, expected_lse) = clean_call(dtype=dtype)
    out, lse = rapt.attention(
        *(form(to_numpy(operand)) for operand in operands),
        causal=np.True_,
        kv_lens=form(np.int32(OPTIONS["kv_lens"])),
        sinks=form(np.float32(OPTIONS["sinks"])),
        return_lse=True,
    )
    assert type(out) is np.ndarray and out.dtype == NUMPY_TYPES[dtype] and out.flags.c_contiguous
    assert np.array_equal(out, to_numpy(expected)) and np.array_equal(lse, expected_lse.numpy())


@pytest.mark.parametrize("form", WRITABLE_FORMS)
def test_numpy_masks_slopes_and_page_tables(form):
    (q, k, v), _ = clean_call()
    pools = [x.unflatten(2, (7, 10)).transpose(1, 2).flatten(0, 1) for x in (k, v)]
    options = {
        "mask": torch.randn(2, 4, 5, 70), "alibi_slopes": torch.rand(2, 4) / 8,
        "page_table": torch.randperm(14).view(2, 7), "kv_lens": torch.tensor([70, 33]),
    }  # fmt: skip
    expected, _ = check(None, q, *pools, **options)
    arrays = {name: form(tensor.numpy()) for name, tensor in options.items()}
    assert np.array_equal(rapt.attention(*map(to_numpy, (q, *pools)), **arrays), expected.numpy())


@pytest.mark.parametrize("form", WRITABLE_FORMS)
def test_numpy_out(form):
    operands, (expected, _) = clean_call()
    out = form(np.zeros(expected.shape, np.float32))
    assert rapt.attention(*map(to_numpy, operands), out=out, **OPTIONS) is out
    assert np.array_equal(out, expected.numpy())


def test_lists_and_tuples(device):
    options = {
        "q_lens": [5, 2],
        "kv_starts": [3, 0],
        "q_offset": [60, 10],
        "alibi_slopes": [[0.5, 0.25, 0.125, 0.0625]] * 2,
        "mask": [index % 3 > 0 for index in range(70)],
    }
    operands, (expected, _) = clean_call(device, torch.float16, **options)
    assert same_bits(rapt.attention(*operands, **OPTIONS, **options), expected)
    tuples = {name: tuple(value) for name, value in options.items()}
    assert same_bits(rapt.attention(*operands, **OPTIONS, **tuples), expected)


def test_a_list_of_biases_keeps_its_precision_beside_float64(device):
    biases = [index / 7 for index in range(70)]
    mask = torch.tensor(biases, dtype=torch.float64, device=device)
    operands, (expected, _) = clean_call(device, torch.float64, mask=mask)
    assert same_bits(rapt.attention(*operands, **OPTIONS, mask=biases), expected)


def test_scalars_of_other_types(device):
    operands, (expected, _) = clean_call(device, q_offset=7, scale=0.5, window=(9, -1))
    for options in [
        {"q_offset": np.int64(7), "scale": np.float32(0.5), "window": np.array([9, -1])},
        {"q_offset": torch.tensor(7, device=device), "scale": torch.tensor(0.5), "window": [9, 0]},
        {"q_offset": 7, "scale": 0.5, "window": (9, 10**30)},
        {"q_offset": 7, "scale": 0.5, "window": torch.tensor([9, -1])},
    ]:
        assert same_bits(rapt.attention(*operands, **OPTIONS, **options), expected)


@pytest.mark.parametrize("name", ["float64", "float16", "bfloat16"])
def test_out_dtype_in_any_spelling(device, name):
    dtype = getattr(torch, name)
    operands, (expected, _) = clean_call(device, out_dtype=dtype)
    for spelling in (name, dtype, NUMPY_TYPES[dtype], np.dtype(NUMPY_TYPES[dtype])):
        assert same_bits(rapt.attention(*operands, out_dtype=spelling, **OPTIONS), expected)


class WithoutExchangeTable(torch.Tensor):
    """Read through a DLPack capsule, as other libraries' tensors are."""

    __dlpack_c_exchange_api__ = None


TORCH_FORMS = {
    "requires_grad": lambda x: x.clone().requires_grad_(),
    "parameter": torch.nn.Parameter,
    "no_exchange_table": lambda x: x.as_subclass(WithoutExchangeTable).requires_grad_(),
    "lazily_negated": lambda x: torch.complex(x, -x).conj().imag,
}


@pytest.mark.parametrize("form", TORCH_FORMS)
@pytest.mark.parametrize("num_splits", [None, 2])
def test_torch_tensors(device, form, num_splits):
    operands, (expected, _) = clean_call(device, num_splits=num_splits)
    out = rapt.attention(*map(TORCH_FORMS[form], operands), num_splits=num_splits, **OPTIONS)
    assert out.requires_grad == (form != "lazily_negated") and out.is_contiguous()
    assert same_bits(out.as_subclass(torch.Tensor), expected)


@pytest.mark.parametrize("queries", [0, 1, 5])
def test_results_are_tensors_like_any_other(device, queries):
    (q, k, v), _ = clean_call(device)
    for result in rapt.attention(q[:, :, :queries], k, v, return_lse=True):
        usual = q.new_empty(result.shape)
        assert type(result) is torch.Tensor and not result.is_inference()
        assert (result.device, result.stride()) == (usual.device, usual.stride())
        assert result.resize_(10_000).numel() == 10_000


def test_a_subclass_of_tensor_gets_a_result_of_its_class(device):
    class Tagged(torch.Tensor):
        pass

    (q, k, v), _ = clean_call(device)
    assert type(rapt.attention(q.as_subclass(Tagged), k, v)) is Tagged


def test_short_lived_numpy_dtypes_are_not_mistaken_for_one_another():
    ones = np.ones((1, 1, 2, 8))
    for name in ["<f4", ">f4", "<f8", ">f8", "<f2"] * 8:
        q = ones.astype(np.dtype(name, metadata={"fresh": True}))
        out = rapt.attention(q, q, q)
        assert out.itemsize == q.itemsize and np.array_equal(out, ones)


def test_inference_mode(device):
    with torch.inference_mode():
        operands, (expected, _) = clean_call(device)
        assert same_bits(rapt.attention(*operands, **OPTIONS), expected)


def test_kinds_can_be_mixed_and_q_decides():
    (q, k, v), (expected, _) = clean_call()
    assert same_bits(rapt.attention(q, k.numpy(), v, **OPTIONS), expected)
    out = rapt.attention(q.numpy(), k, v, **OPTIONS)
    assert type(out) is np.ndarray and np.array_equal(out, expected.numpy())


class Foreign:
    """A tensor of a library that rapt knows only through DLPack and the array API standard."""

    def __init__(self, tensor):
        self.tensor, self.device = tensor, tensor.device

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __array_namespace__(self):
        return ForeignNamespace()


class ForeignNamespace:
    def __getattr__(self, dtype):
        return getattr(torch, dtype)

    def empty(self, shape, *, dtype, device):
        return Foreign(torch.empty(shape, dtype=dtype, device=device))

    def asarray(self, values, *, device):
        return Foreign(torch.asarray(values, device=device))


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.tensor.__dlpack__(stream=stream)


@pytest.mark.parametrize("kind", [Foreign, OldForeign])
def test_any_dlpack_producer(device, kind):
    operands, expected = clean_call(device, torch.bfloat16, num_splits=2)
    results = rapt.attention(*map(kind, operands), num_splits=2, return_lse=True, **OPTIONS)
    assert all(same_bits(got.tensor, want) for got, want in zip(results, expected, strict=True))


def test_a_producer_with_no_namespace_gets_numpy_results():
    class Bare:
        __init__, __dlpack__ = Foreign.__init__, Foreign.__dlpack__
        __dlpack_device__ = Foreign.__dlpack_device__

    operands, (expected, _) = clean_call()
    assert np.array_equal(rapt.attention(*map(Bare, operands), **OPTIONS), expected.numpy())


def test_jax(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    operands, (expected, _) = clean_call(device, torch.bfloat16, num_splits=2)
    place = jax.devices(device)[0]
    q, k, v = (jax.device_put(to_numpy(operand.cpu()), place) for operand in operands)
    out = rapt.attention(q, k, v, num_splits=2, **OPTIONS)
    rapt.attention(q, v, k)  # must not land in the first result's memory
    assert isinstance(out, jax.Array) and out.device == place
    assert np.array_equal(np.asarray(out + 0), to_numpy(expected.cpu()))
    with pytest.raises(ValueError, match="out is read-only"):
        rapt.attention(q, k, v, out=out)


@pytest.mark.gpu
def test_cupy_on_its_current_stream():
    cupy = pytest.importorskip("cupy")
    operands, (expected, _) = clean_call("cuda", torch.float16, num_splits=2)
    with cupy.cuda.Stream(non_blocking=True):
        q, k, v = (cupy.asarray(operand.cpu().numpy()) for operand in operands)
        out = rapt.attention(q, k, v, num_splits=2, **OPTIONS)
        assert isinstance(out, cupy.ndarray)
        assert np.array_equal(out.get(), expected.cpu().numpy())


@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy, lambda x: Foreign(torch.tensor(x))])
def test_no_reference_outlives_a_call(kind):
    q = kind(np.ones((1, 1, 2, 8), np.float32))
    before = sys.getrefcount(q)
    results = [weakref.ref(each) for each in rapt.attention(q, q, q, kv_lens=[1], return_lse=True)]
    with pytest.raises(ValueError, match="kv_lens"):
        rapt.attention(q, q, q, kv_lens=[3])
    gc.collect()
    assert sys.getrefcount(q) == before
    assert [result() for result in results] == [None, None]


def test_explain_says_why_faster_kernels_declined(device):
    q = torch.ones(1, 2, 3, 7, device=device, dtype=torch.float64)
    explanation = rapt.explain(q, q, q)
    ours = [name for name in rapt.kernels() if name.startswith("cpu_") == (device == "cpu")]
    assert set(ours[: ours.index(explanation.kernel)]) <= explanation.declined.keys()
    assert str(explanation).startswith(f"{explanation.kernel} runs this call")
    for name, reason in explanation.declined.items():
        assert reason and f"{name} declined: {reason}" in str(explanation)


def test_arguments_bind_as_the_signature_says():
    (q, k, v), (expected, _) = clean_call()
    assert same_bits(rapt.attention(q, v=v, k=k, **OPTIONS), expected)
    built_at_run_time = {name.upper().lower(): value for name, value in OPTIONS.items()}
    assert same_bits(rapt.attention(q, k, v, **built_at_run_time), expected)
    with pytest.raises(TypeError, match="unexpected keyword argument 'casual'"):
        rapt.attention(q, k, v, casual=True)
    with pytest.raises(TypeError, match="takes 3 positional"):
        rapt.attention(q, k, v, "bhsd")


@pytest.mark.parametrize("kind", [torch.as_tensor, torch.Tensor.numpy])
def test_only_fresh_results_are_cleared_past_the_last_sequence(kind):
    ones = kind(torch.ones(64, 2, 16))
    options = {"layout": "thd", "return_lse": True, "cu_seqlens_kv": [0, 64]}
    rapt.attention(ones, ones, ones, cu_seqlens_q=[0, 64], **options)
    for given, rest in ((None, 0), (ones * 7, 7)):
        out, lse = rapt.attention(ones, ones, ones, cu_seqlens_q=[0, 8], out=given, **options)
        assert np.allclose(out[:8], 1) and (out[8:] == rest).all() and (lse[:, 8:] == -np.inf).all()
