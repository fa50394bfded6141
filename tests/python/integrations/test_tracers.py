"""A tracer gets a graph that follows its inputs, or a clear error: never a stored result."""

import io

import pytest
import torch
from harness.sdpa import TRACERS, Wrapped, assert_as_math, qkv
from torch.utils.flop_counter import FlopCounterMode

import rapt
import rapt.flash_attn2
from rapt.torch import scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings(
    "ignore::FutureWarning", "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)


def merged(q, k, v, **options):
    halves = [slice(0, 3), slice(3, None)]
    parts = [rapt.attention(q, k[:, :, each], v[:, :, each], return_lse=True) for each in halves]
    return rapt.merge(*zip(*parts, strict=True), **options)[0]


def into_out(function):
    def write(q, k, v):
        out = torch.zeros_like(q)
        function(q, k, v, out=out)
        return out

    return write


def appended(q, k, v):
    caches = torch.zeros_like(k), torch.zeros_like(v)
    rapt.append(*caches, k, v, kv_lens=[0, 0])
    return rapt.attention(q, *caches)


def flash(function, **options):
    return lambda *x: function(*(each.transpose(1, 2) for each in x), **options).transpose(1, 2)


def cached(q, k, v):
    caches = torch.zeros_like(k), torch.zeros_like(v)
    return rapt.flash_attn2.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0)


FUNCTIONS = {
    "sdpa": scaled_dot_product_attention,
    "attention": lambda q, k, v: rapt.attention(q, k, v, kv_lens=[7, 7], out_dtype=torch.float32),
    "merge": merged,
    "flash": flash(rapt.flash_attn2.flash_attn_func),
}
WRITERS = {
    "attention": into_out(rapt.attention),
    "merge": into_out(merged),
    "append": appended,
    "flash": flash(cached),
}


def trace_and_run(tracer, function):
    """Traces with some inputs, and gives the result for others, and those."""
    q, k, v = qkv("cpu", 7, 7, torch.float32)
    graph = TRACERS[tracer](function, (q, k, v))
    if tracer == "compile":
        graph(q, k, v)
    return graph(k, v, q), k, v, q


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_graph_follows_its_inputs(name, tracer):
    assert_as_math(*trace_and_run(tracer, FUNCTIONS[name]))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", WRITERS)
def test_a_write_is_in_the_graph_or_refused(name, tracer):
    if tracer in ("jit_trace", "vmap", "functionalize"):
        with pytest.raises(RuntimeError, match="rapt"):
            trace_and_run(tracer, WRITERS[name])
    else:
        assert_as_math(*trace_and_run(tracer, WRITERS[name]))


@pytest.mark.parametrize("tracer", TRACERS)
def test_onnx_attention_and_the_conversions(tracer):
    def onnx(q, k, v):
        return rapt.onnx_attention(q, k, v)[0]

    def round_trip(q, _k, _v):
        x = rapt.quantize(q, "mxfp8")
        return rapt.Quantized.from_f8_128x4(x.data, x.to_f8_128x4()).dequantize()

    if "export" in tracer:
        for function in (onnx, round_trip):
            with pytest.raises(RuntimeError, match="rapt"):
                trace_and_run(tracer, function)
        return
    assert_as_math(*trace_and_run(tracer, onnx))
    got, *inputs = trace_and_run(tracer, round_trip)
    assert torch.equal(got, round_trip(*inputs))
    assert (got.double() - inputs[0]).norm() < 4e-2 * inputs[0].norm()


def test_a_mode_that_only_watches_changes_no_result():
    operands = qkv("cpu", dtype=torch.float32)
    with FlopCounterMode(display=False):
        results = [function(*operands) for function in (merged, appended)]
        results += rapt.onnx_attention(*operands)
    for got in results:
        assert_as_math(got, *operands)


def test_torch_func_drops_no_gradient():
    q, k, v = qkv("cpu", dtype=torch.float32)
    with pytest.raises(RuntimeError):
        torch.func.grad(lambda q: (q + rapt.attention(q, k, v)).sum())(q)
    with pytest.raises(RuntimeError):
        torch.func.jvp(lambda q: q + rapt.attention(q, k, v), (q,), (q,))


def test_a_numpy_query_cannot_hide_traced_keys():
    q = qkv("cpu", 7, 7, torch.float32)[0].numpy()
    with pytest.raises(TypeError, match="first argument is a ndarray"):
        trace_and_run("make_fx", lambda _q, k, v: torch.from_numpy(rapt.attention(q, k, v)))


def test_symbolic_trace():
    q, k, v = qkv("cpu")
    graph = torch.fx.symbolic_trace(lambda q, k, v: scaled_dot_product_attention(q, k, v))
    assert_as_math(graph(q, k, v), q, k, v)
    graph = torch.fx.symbolic_trace(lambda mask: scaled_dot_product_attention(q, k, v, mask))
    assert_as_math(graph(q[0, 0, :, :7]), q, k, v, q[0, 0, :, :7])
    with pytest.raises(TypeError, match=r"k is a .*Proxy"):
        torch.fx.symbolic_trace(lambda k: rapt.attention(q, k, v))


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export(dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    q, k, v = qkv("cpu", 7, 7, torch.float32)

    def export(function):
        file = None if dynamo else io.BytesIO()
        program = torch.onnx.export(Wrapped(function).eval(), (q, k, v), file, dynamo=dynamo)
        return program.model_proto.SerializeToString() if dynamo else file.getvalue()

    session = onnxruntime.InferenceSession(export(scaled_dot_product_attention))
    names = [each.name for each in session.get_inputs()]
    (got,) = session.run(None, dict(zip(names, (k.numpy(), v.numpy(), q.numpy()), strict=True)))
    assert_as_math(torch.from_numpy(got), k, v, q)
    with pytest.raises(RuntimeError, match="rapt"):
        export(rapt.attention)


def test_the_operators_keep_the_schemas_that_saved_programs_hold():
    assert str(torch.ops.rapt.merge.default._schema) == (
        "rapt::merge(Tensor[] outs, Tensor[] lses, str layout) -> (Tensor, Tensor)"
    )
    names = [each.name for each in torch.ops.rapt.attention.default._schema.arguments]
    assert " ".join(names).startswith(
        "operands scales formats block_axes layout scale causal window q_offset softcap num_splits "
        "batch_invariant kernel return_lse out_dtype mask alibi_slopes sinks q_lens kv_lens "
        "kv_starts cu_seqlens_q cu_seqlens_kv page_table q_offsets"
    )
