"""A tensor with no plain memory gives the right value, or an error that names it."""

import pytest
import torch
from harness.processes import run_python
from harness.sdpa import assert_as_math, qkv
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.testing._internal.two_tensor import TwoTensor

import rapt


def inside_more(x):
    """The same values, in a view that does not start where its storage does."""
    return torch.stack([x, x])[1]


def with_storage_of(x, change):
    view = inside_more(x)
    view.untyped_storage().resize_(change(view.untyped_storage().nbytes()))
    return view


WITHOUT_MEMORY = {
    "freed": lambda x: with_storage_of(x, lambda _: 0),
    "shrunk": lambda x: with_storage_of(x, lambda size: size - 1),
    "wrapper": lambda x: TwoTensor(inside_more(x), inside_more(x)),
    "fake": lambda x: FakeTensorMode().from_tensor(inside_more(x)),
    "functional": lambda x: torch._to_functional_tensor(inside_more(x)),
    "zeros": lambda x: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
    "sparse": lambda x: x.to_sparse(),
}


def entries(device):
    """Each function, with tensors for its arguments by the names that its errors use."""
    q, k, v = qkv(device, dtype=torch.float32)
    lens, lse = torch.tensor([1, 2], device=device), q[..., 0]
    mask, scale = q[..., :7], torch.ones(4, device=device)
    eight = k.to(torch.float8_e4m3fn)
    return [
        (
            rapt.attention,
            {"q": q, "k": k, "v": v, "mask": mask, "kv_lens": lens, "sinks": scale, "out": q + 1},
        ),
        (rapt.explain, {"q": q, "k": k, "v": v}),
        (rapt.append, {"k_cache": k + 1, "v_cache": v + 1, "k": q, "v": q, "kv_lens": lens}),
        (
            lambda outs, lses, out: rapt.merge([q, outs], [lse, lses], out=out),
            {"outs": q, "lses": lse, "out": q + 1},
        ),
        (rapt.onnx_attention, {"Q": q, "K": k, "V": v, "attn_mask": mask}),
        (lambda x: rapt.quantize(x, "fp8").dequantize(), {"x": q}),
        (lambda scale: rapt.Quantized(eight, scale, "fp8").dequantize(), {"scale": scale}),
    ]


@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
def test_each_argument_is_refused_by_name(device, kind):
    for function, arguments in entries(device):
        for name, tensor in arguments.items():
            bad = arguments | {name: WITHOUT_MEMORY[kind](tensor)}
            with pytest.raises((TypeError, ValueError), match=rf"^(a member of )?{name} "):
                function(**bad)


def test_a_collectives_result_is_waited_for(device):
    for function, arguments in entries(device):
        want = function(**arguments)
        for name, tensor in arguments.items():
            given = arguments | {name: AsyncCollectiveTensor(inside_more(tensor))}
            got = function(**given)
            if function is rapt.append:
                got, want = given["v_cache"], arguments["v_cache"]
            assert got == want if function is rapt.explain else all(map(torch.equal, got, want))
    q, k, v = qkv(device)
    assert_as_math(rapt.attention(q, AsyncCollectiveTensor(inside_more(k)), v), q, k, v)


def test_another_thread_may_point_a_tensor_elsewhere_during_a_call():
    printed = run_python("""
        import torch
        torch.set_num_threads(1)
        # So large that freeing them unmaps them.
        fresh = lambda: torch.ones(1, 4, 40_000, 64)
        q, k, done = torch.ones(1, 4, 8, 64), fresh(), threading.Event()

        def replace():
            while not done.is_set():
                k.data = fresh()

        thread = threading.Thread(target=replace)
        thread.start()
        print(all(rapt.attention(q, k, k).sub(1).abs().max() < 1e-5 for _ in range(30)))
        done.set()
        thread.join()
    """)
    assert printed == "True"


class Meddling:
    """An integer that changes a tensor when it is read, which is after the tensors have been."""

    def __init__(self, change):
        self.change = change

    def __index__(self):
        self.change()
        return 1


def test_a_tensor_keeps_the_memory_that_it_had_when_the_call_began():
    q, k, v = qkv("cpu")
    given = k.clone()
    meddling = Meddling(lambda: (given.set_(), [torch.zeros_like(k) for _ in range(8)]))
    assert_as_math(rapt.attention(q, given, v, num_splits=meddling), q, k, v)


def test_a_storage_that_moves_during_a_call_is_reported():
    q, k, v = qkv("cpu")
    out = torch.empty_like(q)  # a new one could get k's old memory, and be refused as an overlap
    with pytest.raises(RuntimeError, match="resized the storage of k during"):
        rapt.attention(q, k, v, out=out, num_splits=Meddling(lambda: k.resize_(2 * k.numel())))
