"""`rapt.torch.route()` reaches every plain call, and changes nothing about what works."""

import asyncio
import contextlib
import io

import pytest
import torch
from functorch.compile import make_boxed_func
from harness.processes import run_python
from harness.sdpa import TRACERS, Wrapped, assert_as_math, op_info, qkv
from harness.simple import normal
from torch._dynamo.backends.common import aot_autograd
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as pytorch_attention
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

from rapt.torch import route

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def by_attribute(*arguments, **options):
    return functional.scaled_dot_product_attention(*arguments, **options)


def by_name(*arguments, **options):
    return pytorch_attention(*arguments, **options)


on_both_spellings = pytest.mark.parametrize("attend", [by_attribute, by_name])


def is_routed():
    q = torch.ones(1, 1, 2, 8, requires_grad=True)
    try:
        pytorch_attention(q, q, q).sum().backward()
    except NotImplementedError:
        return True
    return False


def test_route_reaches_every_caller(device, rapt_calls):
    operands, mask = qkv(device, dtype=torch.float32), normal(device, 5, 7) > -1
    layer = torch.nn.TransformerEncoderLayer(32, 4, 16, batch_first=True).to(device).eval()

    def run():
        return (
            functional.scaled_dot_product_attention(*operands, is_causal=True),
            pytorch_attention(*operands, mask, scale=0.3),
            layer(operands[0][0]),
        )

    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        rapt_calls.clear()
        with mode():
            with route():
                with route():
                    pass
                got = run()
            assert len(rapt_calls) == 3
            torch.testing.assert_close(got, run(), rtol=1e-4, atol=1e-4)
        assert len(rapt_calls) == 3


def test_route_reaches_a_causal_bias_given_to_the_function_imported_by_name(rapt_calls):
    from torch.nn.attention.bias import causal_lower_right

    operands, bias = qkv("cpu"), causal_lower_right(5, 7)
    with route():
        got = pytorch_attention(*operands, attn_mask=bias)
    assert type(got) is torch.Tensor
    assert_as_math(got, *operands, torch.ones(5, 7, dtype=torch.bool).tril(2))
    assert type(pytorch_attention(*operands, bias)) is torch.Tensor and len(rapt_calls) == 1


def test_route_ends_on_an_error():
    q = qkv("cpu")[0].float().requires_grad_()
    with pytest.raises(NotImplementedError, match="backward"), route():
        pytorch_attention(q, q, q).sum().backward()
    assert functional.scaled_dot_product_attention is pytorch_attention
    assert torch.backends.mha.get_fastpath_enabled()
    pytorch_attention(q, q, q).sum().backward()
    assert q.grad.any()


def test_route_reaches_a_compiled_model(device):
    operators, operands = [], qkv(device)

    def backend(graph, _inputs):
        def run(*inputs):
            operators.append([str(node.target) for node in graph.graph.nodes])
            return graph(*inputs)

        return run

    @torch.compile(fullgraph=True, backend=backend)
    def model(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    model(*operands)
    with route():
        got = model(*operands)
    model(*operands)
    assert ["rapt.attention.default" in names for names in operators] == [False, True, False]
    assert_as_math(got, *operands, is_causal=True)


def test_compiled_modules_are_routed_only_inside_the_block():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 16, batch_first=True).eval()
    tokens, routed = normal("cpu", 2, 5, 32, dtype=torch.float32), []

    def compiler(graph, _inputs):
        return make_boxed_func(lambda *x: (routed.append("rapt" in graph.code), graph(*x))[1])

    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=compiler)
    compiled = torch.compile(lambda x: layer(x), fullgraph=True, backend=backend)
    with torch.no_grad():
        for block in (contextlib.nullcontext, route, contextlib.nullcontext):
            with block():
                got = compiled(tokens)
            torch.testing.assert_close(got, layer(tokens), rtol=1e-4, atol=1e-4)
    assert routed == [False, True, False]


def test_a_function_imported_inside_the_block_is_pytorchs_after_it(rapt_calls):
    with route():
        taken = functional.scaled_dot_product_attention
    taken(*qkv("cpu"))
    assert not rapt_calls


@on_both_spellings
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_graph_follows_its_inputs(tracer, attend):
    q, k, v = qkv("cpu", 4, 4, torch.float32)
    with route():
        graph = TRACERS[tracer](lambda q, k, v: attend(2 * q, k, v, is_causal=True) + q, (q, k, v))
        got = graph(k, v, q)
    assert_as_math(got - k, 2 * k, v, q, is_causal=True)
    assert "rapt" not in getattr(graph, "code", "")


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    q, k, v = qkv("cpu", 4, 4, torch.float32)
    model = Wrapped(lambda q, k, v: by_attribute(2 * q, k, v, is_causal=True) + q).eval()
    with route():
        file = io.BytesIO()
        program = torch.onnx.export(model, (q, k, v), None if dynamo else file, dynamo=dynamo)
    saved = program.model_proto.SerializeToString() if dynamo else file.getvalue()
    session = onnxruntime.InferenceSession(saved)
    names = [each.name for each in session.get_inputs()]
    (got,) = session.run(None, dict(zip(names, (k.numpy(), v.numpy(), q.numpy()), strict=True)))
    assert_as_math(torch.from_numpy(got) - k, 2 * k, v, q, is_causal=True)


def test_symbolic_trace_and_script():
    def model(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    operands = qkv("cpu", dtype=torch.float32)
    with route():
        graphs = [torch.fx.symbolic_trace(model), torch.jit._script.script(model)]
    for graph in graphs:
        assert_as_math(graph(*operands), *operands, is_causal=True)


@pytest.mark.parametrize("tracer", ["eager", "jit_trace", "vmap", "export", "compile"])
def test_opinfo_samples(device, tracer, rapt_calls):
    torch.manual_seed(0)
    samples = list(op_info().sample_inputs(device, torch.float32))
    if tracer in ("export", "compile"):  # one of each kind, since they take a second each
        kinds = [
            (each.input.dim(), *(torch.is_tensor(x) or bool(x) for x in each.kwargs.values()))
            for each in samples
        ]
        samples = list(dict(zip(kinds, samples, strict=True)).values())
    assert any(each.kwargs.get("dropout_p") for each in samples)
    ran = 0
    for sample in samples:
        inputs = (sample.input, *sample.args)

        def run(inputs=inputs, options=sample.kwargs):
            def function(*operands):
                return functional.scaled_dot_product_attention(*operands, **options)

            graph = function if tracer == "eager" else TRACERS[tracer](function, inputs)
            torch.manual_seed(0)
            return graph(*inputs)

        try:
            want = run()
        except RuntimeError:
            continue
        rapt_calls.clear()
        with route():
            got = run()
        ran += 1
        if sample.kwargs.get("dropout_p"):
            assert torch.equal(got, want) and not rapt_calls
        else:
            assert_as_math(got, *inputs, **sample.kwargs)
            assert len(rapt_calls) == (tracer in ("eager", "compile"))
    assert ran >= len(samples) / 2


def _nested():
    rows = [normal("cpu", 4, length, 8, dtype=torch.float32) for length in (3, 5)]
    return [torch.nested.nested_tensor(rows)] * 3


UNSERVED = {
    "meta": lambda: [each.to("meta") for each in qkv("cpu")],
    "nested": _nested,
    "wrapper": lambda: [TwoTensor(each, each.clone()) for each in qkv("cpu")],
    "dropout": lambda: [*qkv("cpu"), None, 0.5],
    "wide_heads": lambda: [normal("cpu", 1, 2, 3, 1032)] * 3,
    "wide_values": lambda: [*qkv("cpu")[:2], normal("cpu", 2, 4, 7, 1032)],
}


@on_both_spellings
@pytest.mark.parametrize("kind", UNSERVED)
def test_what_rapt_cannot_serve_goes_to_pytorch(kind, attend):
    arguments, results = UNSERVED[kind](), []
    for block in (contextlib.nullcontext, route):
        torch.manual_seed(0)
        with block():
            results.append(attend(*arguments))
    want, got = results
    assert type(got) is type(want) and got.device == want.device
    assert got.is_meta or all(map(torch.equal, got.unbind(), want.unbind()))


@pytest.mark.parametrize("kind", ["meta", "dropout", "wide_heads", "wide_values"])
def test_it_goes_to_pytorch_when_compiled_too(kind):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        by_attribute, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    with route():
        compiled(*UNSERVED[kind]())
    assert len(graphs) == 1 and "rapt" not in graphs[0]


def test_a_bad_call_gets_pytorchs_error():
    q, k, v = qkv("cpu")
    with route(), pytest.raises(RuntimeError, match="same dtype"):
        by_attribute(q, k.float(), v)


def test_modules_still_take_nested_tensors(rapt_calls):
    rows = [normal("cpu", length, 32, dtype=torch.float32) for length in (3, 5)]
    tokens = torch.nested.nested_tensor(rows)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 16, batch_first=True).eval()

    def run():
        attended, _ = layer.self_attn(tokens, tokens, tokens, need_weights=False)
        return [*attended.unbind(), *layer(tokens).unbind()]

    with torch.no_grad():
        want = run()
        with route():
            assert all(map(torch.equal, run(), want))
            layer(rows[0][None])
    assert len(rapt_calls) == 1


@on_both_spellings
def test_a_flop_counter_counts_as_outside(attend):
    q, k, v = (each[0] for each in qkv("cpu", dtype=torch.float32))
    with route(), FlopCounterMode(display=False) as counter:
        attend(q, k, v)
    assert counter.get_total_flops() == 4 * 4 * 5 * 7 * 32


@on_both_spellings
def test_subclasses_and_function_modes_know_the_call(attend, rapt_calls):
    seen = []

    def note(function):
        seen.append(function is functional.scaled_dot_product_attention is pytorch_attention)

    class Noting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            note(function)
            return super().__torch_function__(function, types, args, kwargs)

    class NotingMode(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            note(function)
            return function(*args, **(kwargs or {}))

    q, k, v = qkv("cpu")
    with route():
        assert type(attend(q, k.as_subclass(Noting), v)) is Noting
        assert (seen.count(True), len(rapt_calls)) == (1, 0)
        with NotingMode():
            got = attend(q, k, v)
        assert (seen.count(True), len(rapt_calls)) == (2, 1)
    assert_as_math(got, q, k, v)


def test_functional_and_forward_gradients_are_pytorchs():
    q, k, v = (each[0] for each in qkv("cpu", dtype=torch.float32))

    @sdpa_kernel(SDPBackend.MATH)
    def gradients():
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(by_attribute(q, k, torch._make_dual(v, k, 0))).tangent
        return tangent, torch.func.grad(lambda q: by_attribute(q, k, v).sum())(q)

    with route():
        got = gradients()
    assert all(map(torch.equal, got, gradients()))


def test_it_decorates_functions_and_generators():
    @route()
    def generator():
        try:
            sent = yield is_routed()
            yield sent, is_routed()
        except KeyError:
            yield "caught", is_routed()
        finally:
            ends.append(is_routed())

    ends, steps = [], generator()
    assert route()(is_routed)()
    assert next(steps) and not is_routed()
    assert steps.send(3) == (3, True)
    assert steps.throw(KeyError()) == ("caught", True)
    steps.close()
    assert ends == [True] and not is_routed()


def test_it_decorates_coroutines_and_asynchronous_generators():
    @route()
    async def coroutine():
        await asyncio.sleep(0)
        return is_routed()

    @route()
    async def generator():
        for _ in range(2):
            await asyncio.sleep(0)
            yield is_routed()

    async def main():
        unfinished = generator()
        await anext(unfinished)
        await unfinished.aclose()
        return await coroutine(), [(inside, is_routed()) async for inside in generator()]

    assert asyncio.run(main()) == (True, [(True, False)] * 2)


def test_entering_and_leaving_beside_other_threads_and_forks():
    printed = run_python("""
        import os, signal, time, warnings, torch, rapt.torch
        from torch.nn.functional import scaled_dot_product_attention as by_name
        warnings.simplefilter("ignore")  # that forking beside threads is a risk
        torch.set_num_threads(1)
        sys.setswitchinterval(1e-5)
        q, done, routed = torch.randn(1, 2, 4, 16), threading.Event(), []
        want, attention = by_name(q, q, q), rapt.attention
        rapt.attention = lambda *x, **options: routed.append(1) or attention(*x, **options)

        def toggle():
            while not done.is_set():
                with rapt.torch.route():
                    pass

        def call():
            while not done.is_set():
                assert torch.allclose(by_name(q, q, q), want, atol=1e-5)

        threads = [threading.Thread(target=each) for each in (toggle, call, call, call)]
        for thread in threads:
            thread.start()
        statuses = set()
        for _ in range(20):
            time.sleep(0.1)
            if (child := os.fork()) == 0:
                signal.alarm(60)
                routed.clear()
                by_name(q, q, q)  # the other thread's block has ended with it
                with rapt.torch.route():
                    by_name(q, q, q)
                os._exit(len(routed))
            statuses.add(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        done.set()
        for thread in threads:
            thread.join()
        print(statuses, bool(routed), torch.nn.functional.scaled_dot_product_attention is by_name)
    """)
    assert printed == "{1} True True"
