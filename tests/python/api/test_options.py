"""The signature of `rapt.attention` is the one list of its options, and the rest follows it."""

import inspect

import pytest
import torch
from harness.sdpa import assert_as_math, qkv

import rapt
import rapt.torch
from rapt._core.signature import OPTIONS, Floats
from rapt._torch.options import OperatorOptions


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True)


@pytest.mark.parametrize("name", OPTIONS)
def test_the_binding_has_each_option_and_its_default(name):
    q, k, v = qkv("cpu")
    default = {name: OPTIONS[name].default}
    assert torch.equal(rapt.attention(q, k, v, **default), rapt.attention(q, k, v))
    assert rapt.explain(q, k, v, **default) == rapt.explain(q, k, v)


def test_the_operator_has_each_option():
    names = {each.name for each in torch.ops.rapt.attention_into.default._schema.arguments}
    assert names >= set(OPTIONS) - {"qv"}  # which is an operand


def test_a_new_option_comes_last_in_the_operator_with_its_default():
    new = {
        name: inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=value, annotation=kind
        )
        for name, kind, value in [("gain", float, 1.5), ("bias", Floats, None), ("mode", str, "a")]
    }
    today, later = OperatorOptions(OPTIONS), OperatorOptions(OPTIONS | new)
    assert later.schema == f"{today.schema}, float? gain=1.5, Tensor? bias=None, str mode='a'"
    assert torch._C.parse_schema(f"later({later.schema}) -> ()").arguments[-1].default_value == "a"

    q = torch.ones(1)
    stored = today.to_arguments({"causal": True}, q)
    assert later.from_arguments(stored) == today.from_arguments(stored)
    options = later.from_arguments(later.to_arguments({"bias": [1, 2]}, q))
    assert (options["gain"], options["bias"].dtype) == (1.5, torch.float32)


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_arguments_are_bound_as_python_binds_them(wrap):
    q, k, v = qkv("cpu", 7, 7, torch.float32)
    made_at_run_time = "".join(["cau", "sal"])
    got = wrap(lambda: rapt.attention(q, v=v, k=k, **{made_at_run_time: True}))()
    assert_as_math(got, q, k, v, is_causal=True)
    assert_as_math(rapt.attention(q, k, v, **{made_at_run_time: True}), q, k, v, is_causal=True)


def test_the_function_itself_can_be_compiled():
    graphs, (q, k, v) = [], qkv("cpu", 7, 7, torch.float32)
    torch.compiler.reset()
    run = torch.compile(rapt.attention, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_as_math(run(q, k, v, causal=True), q, k, v, is_causal=True)
    assert "rapt.attention" in graphs[0].code


@pytest.mark.parametrize("function", [rapt.attention, rapt.explain])
def test_what_the_signature_lacks_is_refused(function):
    q, k, v = qkv("cpu")
    with pytest.raises(TypeError, match="unexpected keyword argument 'casual'"):
        function(q, k, v, casual=True)
    with pytest.raises(TypeError, match="positional"):
        function(q, k, v, "bshd")
